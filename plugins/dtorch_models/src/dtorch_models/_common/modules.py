"""Telling kinds of module apart, replacing a module's method, and rewriting what a module returns."""

from __future__ import annotations

import copy
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any, Self

import torch
from torch import nn

import dtorch_core as dt

ModuleMeshes = dict[nn.Module, dt.DeviceMesh]
"""The mesh that each module of a model runs on. Under `pp`, that is the sub-mesh of its stage."""

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and keyword arguments of a call of a module."""

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class StandIn:
    """The base of what replaces the `method` of one module. A pickle holds what it replaced instead."""

    method = "forward"
    inner: Callable[..., Any] | None = None  # what the module had set in that place, if anything

    def arguments(self) -> tuple[object, ...]:
        """The arguments that it was made with, the module first."""
        raise NotImplementedError

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(*copy.deepcopy(self.arguments(), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        if self.inner is not None:
            return partial, (self.inner,)
        return getattr, (self.arguments()[0], self.method)  # as any bound method is pickled


def is_transposed(module: nn.Module) -> bool:
    """Whether a layer's weight has its inputs first, as transformers' Conv1D, a linear layer, does."""
    return type(module).__name__ == "Conv1D" or (isinstance(module, CONVOLUTIONS) and module.transposed)


def is_layer(module: object) -> bool:
    """Whether a module is a linear layer, or a convolution that mixes all channels."""
    if isinstance(module, CONVOLUTIONS):
        return module.groups == 1
    return isinstance(module, nn.Module) and (isinstance(module, nn.Linear) or is_transposed(module))


def output_head(model: nn.Module) -> nn.Module | None:
    """The layer of a transformers model that gives the logits, if it has one."""
    getter = getattr(model, "get_output_embeddings", None)
    head = getter() if getter else None
    return head if isinstance(head, nn.Module) else None


def map_outputs(function: Callable[[dt.Tensor], torch.Tensor], output: Any) -> Any:
    """Replace the distributed tensors in what a module returned."""
    if isinstance(output, dt.Tensor):
        return function(output)
    if isinstance(output, MutableMapping):
        for name in list(output):
            output[name] = map_outputs(function, output[name])
    elif type(output) in (tuple, list):
        return type(output)([map_outputs(function, item) for item in output])
    return output
