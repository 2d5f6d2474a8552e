"""What all attention operators share: the shapes that they take, and how those may be split."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.shapes import along, broadcast_shapes

Shaped = dt.Operand | torch.Tensor


def is_regular(q: Shaped, k: Shaped, v: Shaped, mask: Shaped | None, grouped: bool) -> bool:
    """Whether no input but the mask is broadcast. With `grouped`, several query heads may share a KV head."""
    if q.ndim < 3 or not q.ndim == k.ndim == v.ndim or (mask is not None and mask.ndim < 2):
        return False
    if not (q.shape[-3] and k.shape[-3]):
        return False  # torch's kernels divide by these sizes
    heads_fit = q.shape[-3] % k.shape[-3] == 0 if grouped else q.shape[-3] == k.shape[-3]
    return q.shape[:-3] == k.shape[:-3] and k.shape[:-1] == v.shape[:-1] and heads_fit


def check_shapes(q: dt.Operand, k: dt.Operand, masks: Sequence[dt.Operand]) -> None:
    if q.shape[-1] != k.shape[-1]:
        raise dt.InputError(f"query and key must have one head size, not {q.shape} and {k.shape}")
    scores = (*q.shape[:-1], k.shape[-2])
    if broadcast_shapes([scores, *(mask.shape for mask in masks)]) != scores:
        raise dt.InputError(f"a mask of {masks[0].shape} does not fit attention scores of {scores}")


def splits(
    q: dt.Operand, k: dt.Operand, masks: Sequence[dt.Operand], by_query: bool
) -> Iterator[list[dt.Placement]]:
    """The ways to split attention, each as the placements of the queries, the keys and any mask.

    A causal mask and dropout count positions from the start of a shard, so they rule out `by_query`.
    """
    heads = q.ndim - 3
    ways: list[tuple[dt.Shard, dt.Placement]] = [(dt.Shard(dim), dt.Shard(dim)) for dim in range(heads)]
    ways.append((dt.Shard(heads, block=q.shape[heads] // k.shape[heads]), dt.Shard(heads)))
    if k.shape[heads] == 1 < q.shape[heads]:
        ways.append((dt.Shard(heads), dt.Replicate()))
    if by_query:
        ways.append((dt.Shard(heads + 1), dt.Replicate()))
    for queries, keys in ways:
        dim = queries.dim - q.ndim
        masked = [along(mask, dim, q.shape[dim]) for mask in masks]
        yield [queries, keys, *[dt.Shard(dim, block=queries.block) if p.is_shard() else p for p in masked]]


def flops(q: dt.Operand, k: dt.Operand, v: dt.Operand) -> int:
    return 2 * math.prod(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])
