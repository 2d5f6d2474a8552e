"""Indexing with boolean masks. Only a mask is gathered, for its positions, never the tensor it indexes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard._compat import OpOverload
from dtorch_ops_standard._indexing.index import Index, IndexPut, is_mask


def _check(x: torch.Tensor, mask: torch.Tensor, dim: int) -> None:
    if mask.shape != x.shape[dim : dim + mask.ndim]:
        raise dt.DimError(
            f"The shape of the mask {list(mask.shape)} does not match the shape of the indexed tensor "
            f"{list(x.shape)} at index {dim}"
        )


def _positions(x: torch.Tensor, indices: Sequence[Any]) -> list[Any]:
    found: list[Any] = []
    for index in indices:
        if is_mask(index):
            _check(x, index, len(found))
        found += index.nonzero().unbind(1) if is_mask(index) else [index]
    if all(index is None for index in found):
        raise dt.DimError("at least one index must be provided")
    return found


def _read(op: OpOverload, x: torch.Tensor, indices: Sequence[Any]) -> Any:
    return op(x, _positions(x, indices))


def _write(
    op: OpOverload, x: torch.Tensor, indices: Sequence[Any], values: torch.Tensor, *options: bool
) -> Any:
    """Write through masks. One value under one mask needs no positions. The first option is `accumulate`."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or values.ndim or values.dtype != x.dtype or any(options[:1]):
        return op(x, _positions(x, indices), values, *options)
    ((dim, mask),) = given
    _check(x, mask, dim)
    mask = mask.bool()[(..., *[None] * (x.ndim - dim - mask.ndim))]
    return (x if op.__name__.split(".")[0].endswith("_") else x.clone()).masked_fill_(mask, values)


MASKED: dict[OpOverload, Callable[..., Any]] = {
    **{op: partial(_read, op) for op in Index.torch_ops},
    **{op: partial(_write, op) for op in IndexPut.torch_ops},
}
"""The functions that serve the calls with masks, which `Index` and `IndexPut` decline."""
