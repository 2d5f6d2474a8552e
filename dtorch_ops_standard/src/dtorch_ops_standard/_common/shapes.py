"""Arithmetic on dims, shapes and strides, as torch does it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import cast

import torch

import dtorch_core as dt

PARTIALS = (dt.Partial("sum"), dt.Partial("max"), dt.Partial("min"))


def wrap_dim(dim: int, ndim: int) -> int:
    """A dim counted from 0. A 0-d tensor takes 0 and -1, as in torch."""
    count = max(ndim, 1)
    if not -count <= dim < count:
        raise dt.DimError(
            f"Dimension out of range (expected to be in range of [{-count}, {count - 1}], but got {dim})"
        )
    return dim % count


def broadcast_shapes(shapes: Iterable[Sequence[int]]) -> tuple[int, ...]:
    """The shape that these broadcast to. Raises `dt.InputError` with torch's message if there is none."""
    result: list[int] = []
    for shape in shapes:
        result = [1] * (len(shape) - len(result)) + result
        for dim, length in enumerate(shape, len(result) - len(shape)):
            if length != 1 and result[dim] not in (1, length):
                raise dt.InputError(
                    f"The size of tensor a ({result[dim]}) must match the size of tensor b ({length}) "
                    f"at non-singleton dimension {dim}"
                )
            result[dim] = result[dim] if length == 1 else length
    return tuple(result)


def along(operand: dt.Operand, dim: int, length: int) -> dt.Placement:
    """The placement of an operand that broadcasts to a result sharded on `dim`, counted from the right."""
    return dt.Shard(dim) if operand.ndim >= -dim and operand.shape[dim] == length else dt.Replicate()


def count_before(held: dt.Ranges, index: int) -> int:
    """How many of a shard's indices come before a global one."""
    return sum([min(stop, index) - start for start, stop in held if start < index])


def partials(dtype: torch.dtype) -> Sequence[dt.Partial]:
    """The Partials that pass through an operator which only moves elements of this dtype."""
    return PARTIALS[:1] if dtype.is_complex else PARTIALS


def is_safe_factor(factor: complex, dtype: torch.dtype) -> bool:
    """Whether each part of a pending sum may be scaled by a number: no part overflows, and none vanishes."""
    if not is_inexact(dtype) or factor in (1, -1):
        return True
    # A sum of float16 overflows at ordinary sizes, which smaller parts would hide.
    return dtype.itemsize > 1 and dtype != torch.float16 and not factor.imag and 2**-60 <= abs(factor) < 1


def pointwise_meta(shape: Sequence[int], dtype: torch.dtype, operands: Sequence[dt.Operand]) -> dt.TensorMeta:
    """A new result whose dims lie in the order that its operands agree on, the earlier deciding first."""
    ndim = len(shape)
    if all(x.shape == tuple(shape) and x.meta.has_order(range(ndim)) for x in operands):
        return dt.TensorMeta.contiguous(shape, dtype)
    strides = [
        [0] * (ndim - x.ndim)
        + [
            step if own == length else 0
            for step, own, length in zip(x.stride, x.shape, shape[ndim - x.ndim :], strict=True)
        ]
        for x in operands
    ]

    def is_outer(a: int, b: int) -> bool | None:
        for stride in strides:
            if stride[a] and stride[b] and (stride[a] != stride[b] or shape[a] > shape[b]):
                return stride[a] >= stride[b]
        return None

    # An insertion sort from the innermost dim, which steps over pairs that no operand orders.
    order = list(reversed(range(ndim)))
    for start in range(1, ndim):
        moving = start
        for other in reversed(range(start)):
            verdict = is_outer(order[other], order[moving])
            if verdict:
                order[other], order[moving], moving = order[moving], order[other], other
            elif verdict is not None:
                break
    return dt.TensorMeta.dense(shape, dtype, order[::-1])


def _channels_last(ndim: int) -> list[int]:
    return [0, *range(2, ndim), 1]


def looks_channels_last(x: dt.Operand | dt.TensorMeta) -> bool:
    """Whether torch's kernels would keep a channels-last layout for this operand."""
    if x.ndim not in (4, 5) or not x.stride[1] or 0 in x.shape:
        return False
    least = x.stride[1]
    for dim in reversed(_channels_last(x.ndim)):
        if x.stride[dim] < least or (dim == 0 and least == x.stride[1]):
            return False
        least = x.stride[dim] * x.shape[dim]
    return True


def suggested_meta(
    shape: Sequence[int], dtype: torch.dtype, operands: Sequence[dt.Operand | dt.TensorMeta]
) -> dt.TensorMeta:
    """A new result that is channels-last if all of `operands` are, and otherwise contiguous."""
    last = all(looks_channels_last(x) for x in operands)
    return dt.TensorMeta.dense(shape, dtype, _channels_last(len(shape)) if last else range(len(shape)))


def formatted_meta(
    x: dt.Operand, dtype: torch.dtype, memory_format: torch.memory_format | None
) -> dt.TensorMeta:
    """A new tensor like `x`, in a memory format that has been checked against its rank."""
    if memory_format == torch.contiguous_format:
        return dt.TensorMeta.contiguous(x.shape, dtype)
    if memory_format in (torch.channels_last, torch.channels_last_3d):
        return dt.TensorMeta.dense(x.shape, dtype, _channels_last(x.ndim))
    if x.meta.compact() is x.meta:
        return dt.TensorMeta(x.shape, x.stride, dtype)
    return pointwise_meta(x.shape, dtype, [x])


def is_sharded(tensor: torch.Tensor | dt.Operand, dims: Iterable[int]) -> bool:
    """Whether one of these dims has a Shard placement, even on a mesh dim of one device."""
    wanted = set(dims)
    return any(isinstance(p, dt.Shard) and p.dim in wanted for p in cast(dt.Tensor, tensor).placements)


def reduced(tensor: torch.Tensor) -> torch.Tensor:
    """Do a tensor's pending reduction now. In a decomposition this is explicit, so `strict` allows it."""
    x = cast(dt.Tensor, tensor)
    return x.redistribute(placements=[dt.Replicate() if p.is_partial() else p for p in x.placements])


def is_inexact(dtype: torch.dtype) -> bool:
    """Whether a dtype is floating-point or complex."""
    return dtype.is_floating_point or dtype.is_complex


def accumulator(dtype: torch.dtype, mesh: dt.DeviceMesh) -> torch.dtype:
    """The dtype in which torch's kernels for variances and scans keep their running values."""
    if is_half(dtype):
        return torch.float32
    return (
        torch.promote_types(dtype, torch.float64)
        if is_inexact(dtype) and mesh.device_type == "cpu"
        else dtype
    )


def is_half(dtype: torch.dtype) -> bool:
    """Whether a dtype is float16 or bfloat16."""
    return dtype in (torch.float16, torch.bfloat16)
