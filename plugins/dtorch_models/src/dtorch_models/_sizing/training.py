"""The step that `dtorch plan --train` sizes: that of a plain loop, once the optimizer has its state."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import dtorch_core as dt
from dtorch_models._common.modules import output_head
from dtorch_models._sizing.optimizers import OPTIMIZERS

# The method's name in transformers, in its older versions, and in diffusers.
_CHECKPOINTING = (
    "activation_checkpointing_enable",
    "gradient_checkpointing_enable",
    "enable_gradient_checkpointing",
)


def _lora_targets(model: nn.Module, typed: Sequence[str]) -> list[str] | str:
    """The names as the model spells them. peft would pass over a misspelt one, and size too little."""
    if [name.lower().replace("_", "-") for name in typed] == ["all-linear"]:
        return "all-linear"
    layers = [name for name, module in model.named_modules() if list(module.parameters(recurse=False))]
    found: set[str] = set()
    for name in typed:
        ends = {layer[-len(name) :] for layer in layers if f".{layer.lower()}".endswith(f".{name.lower()}")}
        if not ends:
            known = ", ".join(dict.fromkeys(layer.rpartition(".")[2] for layer in layers))
            raise dt.InputError(f"--lora-targets names {name!r}, but the layers with weights are {known}")
        found |= {name} & ends or ends
    return sorted(found)


@dataclass(frozen=True)
class Training:
    """The options of `dtorch plan` that describe a training job."""

    optimizer: str
    mixed_precision: str | None
    checkpointing: bool
    lora: int | None
    lora_targets: tuple[str, ...] | None

    def prepare(self, model: Any) -> nn.Module:
        """A plain model in training mode, with the checkpointing and the adapter that were asked for."""
        if self.checkpointing:
            if not (methods := [name for name in _CHECKPOINTING if hasattr(model, name)]):
                raise dt.InputError(f"{type(model).__name__} has no activation checkpointing")
            getattr(model, methods[0])()
        if self.lora:
            model = self._with_adapter(model, self.lora)
        return model.train()  # type: ignore[no-any-return]

    def _with_adapter(self, model: Any, rank: int) -> Any:
        try:
            import peft
        except ImportError:
            raise dt.InputError("--lora needs peft: pip install peft") from None
        targets = _lora_targets(model, self.lora_targets) if self.lora_targets else None
        config = peft.LoraConfig(r=rank, target_modules=targets)
        with torch.device("meta"):
            return peft.get_peft_model(model, config).get_base_model()

    def started_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """An optimizer that has taken one step, and so holds its state."""
        name, options, _ = OPTIMIZERS[self.optimizer]
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer: torch.optim.Optimizer = getattr(torch.optim, name)(weights, **options)
        for weight in weights:
            weight.grad = torch.empty_like(weight)
        optimizer.step()
        optimizer.zero_grad()
        return optimizer

    def loss(self, model: nn.Module, inputs: Mapping[str, Any], mesh: dt.DeviceMesh) -> Any:
        """A language model's own loss, or else the mean square of the first output."""
        labels = inputs.get("decoder_input_ids", inputs.get("input_ids"))
        takes = inspect.signature(model.forward).parameters
        if self.checkpointing and "use_cache" in takes:  # transformers would turn it off, with a warning
            inputs = {**inputs, "use_cache": False}
        dtype = getattr(torch, self.mixed_precision) if self.mixed_precision else None
        with torch.autocast(mesh.controller_device.type, dtype, enabled=dtype is not None):
            if labels is not None and "labels" in takes and output_head(model) is not None:
                return model(**inputs, labels=labels).loss
            output = model(**inputs)
            return (output if isinstance(output, torch.Tensor) else output[0]).float().square().mean()


def state_tensors(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (x for state in optimizer.state.values() for x in state.values() if isinstance(x, torch.Tensor))
