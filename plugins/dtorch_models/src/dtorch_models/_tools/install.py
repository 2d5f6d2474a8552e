"""Wrapping each library's functions once the program imports it."""

from __future__ import annotations

from functools import cache

from dtorch_models._common.patching import after_import
from dtorch_models._tools import accelerate, distributed_checkpoint, peft, safetensors, trainer
from dtorch_models._weights.optimizers import install_optimizer_loading


@cache
def install_tools() -> None:
    install_optimizer_loading()
    after_import(
        {
            "accelerate.accelerator": accelerate.patch,
            "peft.peft_model": peft.patch,
            "safetensors.torch": safetensors.patch,
            "torch.distributed.checkpoint._state_dict_stager": distributed_checkpoint.patch_stager,
            "torch.distributed.checkpoint.state_dict_loader": distributed_checkpoint.patch_loader,
            "torch.distributed.checkpoint.state_dict_saver": distributed_checkpoint.patch_saver,
            "transformers.trainer": trainer.patch,
        }
    )
