"""Sharding a batch inside `torch.func`'s transforms, whose tensors only wrap those that hold the data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from dtorch_models import _compat

Split = Callable[[torch.Tensor], torch.Tensor]


class _Split(torch.autograd.Function):
    """Values are global, so to every transform this is the identity."""

    @staticmethod
    def forward(value: torch.Tensor, split: Split) -> torch.Tensor:
        return split(value.detach())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        ctx.split = inputs[1]

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grads[0], None

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor) -> Any:
        return split_in_transform(tangents[0], ctx.split).clone()

    @staticmethod
    def vmap(info: object, in_dims: tuple[Any, ...], value: torch.Tensor, split: Split) -> tuple[Any, int]:
        return split_in_transform(value.movedim(in_dims[0], 0), split), 0


def split_in_transform(value: torch.Tensor, split: Split) -> Any:
    """Apply `split` to the tensor beneath the wrappers. The dim of the outermost `vmap` is its first."""
    if _compat.is_functionalizing():  # which takes no autograd Function
        return value
    return _Split.apply(value, split)  # type: ignore[no-untyped-call]
