"""transformers' Trainer, and so TRL's trainers: their count of devices, and their checkpoints."""

from __future__ import annotations

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.serialization import config

import dtorch_core as dt
from dtorch_models._checkpoint.files import Checkpoint, check_optimizer_file, read_json, stored_shapes
from dtorch_models._checkpoint.matching import check_keys, check_weights, shapes_of, tied_keys
from dtorch_models._checkpoint.saving import SavePretrained
from dtorch_models._checkpoint.writing import staged_weights
from dtorch_models._common.patching import Function, is_distributed, overriding, wrap

_STATE = "trainer_state.json"


def _serves(trainer: Any) -> bool:
    return trainer.args.world_size == 1 and is_distributed(trainer.model)


def _init(init: Function, /, self: Any, *args: Any, **kwargs: Any) -> None:
    """Where it sees several GPUs, Trainer would multiply the batch and wrap the model in DataParallel."""
    init(self, *args, **kwargs)
    if _serves(self) and self.args.n_gpu > 1:
        self.args._n_gpu = 1
        self._train_batch_size = self.args.train_batch_size


def _save_checkpoint(save: Function, /, self: Any, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
    """Have Trainer save into a hidden run. What it does with a finished checkpoint is done afterwards."""
    if not _serves(self):
        save(self, model, trial, *args, **kwargs)
        return
    run, state, pushes = self._get_output_dir(trial=trial), self.state, list[str]()
    folder, best = (os.path.join(run, f"checkpoint-{n}") for n in (state.global_step, state.best_global_step))
    with staged_weights(folder, "model", None) as staging, ExitStack() as stack:
        hidden = {
            "_get_output_dir": lambda trial: str(staging.parent),
            "_push_from_checkpoint": pushes.append,
        }
        stack.enter_context(overriding(self, **hidden))
        stack.callback(setattr, state, "best_model_checkpoint", state.best_model_checkpoint)
        # Trainer loads by the model's own keys, and would pass over those that are saved in another form.
        if isinstance(stream := vars(self.model).get("save_pretrained"), SavePretrained):
            own_keys = partial(stream, save_original_format=False)
            stack.enter_context(overriding(self.model, save_pretrained=own_keys))
        save(self, model, trial, *args, **kwargs)
        stack.close()
        if best == folder or os.path.isdir(best):
            state.best_model_checkpoint = best
        state.save_to_json(staging / _STATE)
    if pushes:
        self._push_from_checkpoint(folder)
    _rotate(self, run)


def _rotate(trainer: Any, run: str) -> None:
    """Delete the checkpoints that are over `save_total_limit`."""
    if hasattr(trainer, "_rotate_checkpoints"):  # the first releases of transformers 5
        trainer._rotate_checkpoints(use_mtime=True, output_dir=run)
        return
    from transformers.trainer_utils import rotate_checkpoints

    best = trainer.state.best_model_checkpoint
    rotate_checkpoints(run, trainer.args.save_total_limit, best_model_checkpoint=best, use_mtime=True)


def _check_model(model: Any, folder: Path) -> None:
    """Frozen weights may be absent, as some trainers save only the others."""
    if (sources := Checkpoint(str(folder), {}).sources("model")) is not None:
        stored = shapes_of(sources)
        frozen = {key for key, x in model.named_parameters(remove_duplicate=False) if not x.requires_grad}
        frozen |= {key for key, _ in model.named_buffers(remove_duplicate=False)}
        unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
        check_weights(str(folder), model, stored, optional={*frozen, *unsaved, *tied_keys(model, stored)})
        return
    for name in getattr(model, "peft_config", ()) if hasattr(model, "get_base_model") else ():
        from peft import get_peft_model_state_dict

        if (path := folder / ("" if name == "default" else name) / "adapter_model.safetensors").exists():
            wanted = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
            others = model.state_dict().keys() - wanted.keys()  # such as a resized embedding
            check_keys(str(path), model, shapes_of(wanted), stored_shapes(path), others)
    if not hasattr(model, "peft_config") and (folder / "adapter_config.json").exists():
        raise dt.InputError(f"{folder} holds an adapter, and this {type(model).__name__} has none")


def _load_from_checkpoint(
    load: Function, /, self: Any, resume_from_checkpoint: Any, model: Any = None
) -> Any:
    """Trainer only warns of weights that do not fit, and reads the other files after it has loaded these."""
    folder = Path(resume_from_checkpoint)
    if _serves(self) and folder.is_dir():
        _check_model(self.model if model is None else model, folder)
        if self.is_in_train:
            if not (folder / _STATE).exists():
                raise dt.InputError(f"{folder} has no {_STATE}, so training cannot resume from it")
            read_json(folder / _STATE)
            if (path := folder / "optimizer.pt").exists():
                self.create_optimizer()
                optimizer = getattr(self.optimizer, "optimizer", self.optimizer)  # inside accelerate's
                check_optimizer_file(path, optimizer, partial(torch.load, weights_only=True, mmap=True))
    return load(self, resume_from_checkpoint, model)


def _load_optimizer(load: Function, /, self: Any, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        if _serves(self):
            stack.enter_context(config.patch("load.mmap", True))  # type: ignore[attr-defined]
        return load(self, *args, **kwargs)


def patch(module: Any) -> None:
    wrap(module.Trainer, "__init__", _init)
    wrap(module.Trainer, "_save_checkpoint", _save_checkpoint)
    wrap(module.Trainer, "_load_from_checkpoint", _load_from_checkpoint)
    wrap(module.Trainer, "_load_optimizer_and_scheduler", _load_optimizer)
