"""The buffers that no checkpoint holds, such as rotary frequencies, of a model built on the meta device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import nn

import dtorch_core as dt
from dtorch_core import extend
from dtorch_models import _compat
from dtorch_models._common.patching import Function, is_distributed, wrap


def _compute(module: nn.Module, initialise: Function) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each unsaved buffer on the meta device, with the value that `initialise` gives it, if it gives one."""
    buffers = {name: x for name, x in _compat.unsaved_buffers(module).items() if x.is_meta}
    if not buffers or not all(x.is_meta for x in chain(module.parameters(), module.buffers())):
        return
    blanks = {name: torch.zeros_like(x, device="cpu") for name, x in buffers.items()}
    counts = {name: _compat.write_count(x) for name, x in blanks.items()}
    try:
        for name, blank in blanks.items():
            setattr(module, name, blank)
        with torch.device("cpu"), torch.random.fork_rng([]), torch.no_grad():
            initialise(module)
        values = {name: getattr(module, name) for name in buffers}
    finally:
        for name, buffer in buffers.items():
            setattr(module, name, buffer)
    for name, value in values.items():
        written = value is not blanks[name] or _compat.write_count(value) != counts[name]
        if written and not value.is_meta and value.shape == buffers[name].shape:
            yield buffers[name], value


def _computed(module: nn.Module, initialise: Function | None) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    if initialise := _compat.initialiser(module) or initialise:
        yield from _compute(module, initialise)
    for child in module.children():
        yield from _computed(child, initialise)


@contextmanager
def computing_buffers(model: nn.Module) -> Iterator[None]:
    """Once the block has distributed a transformers model's unsaved buffers, compute their values."""
    with torch.inference_mode(False):  # which counts no writes
        values = list(_computed(model, None)) if extend.holds_values() else []
    yield
    for buffer, value in values:
        with torch.inference_mode(buffer.is_inference()):
            buffer.copy_(value)


def _to_empty(to_empty: Function, /, self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Keep the distributed buffers that loading a checkpoint would not bring back."""
    kept = [
        (module, name, x)
        for module in (nn.Module.modules(self) if is_distributed(self) else ())
        for name, x in _compat.unsaved_buffers(module).items()
        if isinstance(x, dt.Tensor) and x.has_values
    ]
    result = to_empty(self, *args, **kwargs)
    for module, name, buffer in kept:
        if isinstance(getattr(module, name), dt.Tensor):
            setattr(module, name, buffer)
    return result


@cache
def install_to_empty() -> None:
    wrap(nn.Module, "to_empty", _to_empty)
