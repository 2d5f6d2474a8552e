"""Plain tensors: copies with given strides, and tests of how they lie in memory."""

from __future__ import annotations

from collections.abc import Sequence

import torch


def strided(values: torch.Tensor, stride: Sequence[int], device: str | torch.device) -> torch.Tensor:
    """A copy with these strides. A dim of stride 0 repeats its first slice."""
    kept = values
    for dim, step in enumerate(stride):
        if step == 0 and values.shape[dim] > 1:
            kept = kept.narrow(dim, 0, 1)
    base = torch.empty_strided(kept.shape, stride, dtype=values.dtype, device=device).copy_(kept)
    return base if kept is values else base.expand(values.shape)


def duplicate(tensor: torch.Tensor, device: str | torch.device) -> torch.Tensor:
    """A copy with the same strides, even where elements overlap."""
    if not tensor.numel():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    flat = tensor.as_strided((span,), (1,)).to(device, copy=True)
    return flat.as_strided(tensor.shape, tensor.stride())


def laid_out_like(values: torch.Tensor, model: torch.Tensor, device: str | torch.device) -> torch.Tensor:
    """A copy of another shape that has `model`'s order of dims, its gaps and its broadcast dims."""
    stride, step, packed = [0] * model.ndim, 1, 1
    for dim in sorted(range(model.ndim), key=lambda dim: (model.stride(dim), -dim)):
        if model.shape[dim] > 1:
            if model.stride(dim) == 0 and model.numel():
                continue
            step *= 1 if model.stride(dim) == packed else 2
            packed = model.stride(dim) * model.shape[dim]
        stride[dim] = step
        step *= max(values.shape[dim], 1)
    return strided(values, stride, device)


def rearranged(values: torch.Tensor, layout: str, dim: int) -> torch.Tensor:
    """The tensor in one of the LAYOUTS, which may single out `dim`."""
    dense = values.clone(memory_format=torch.contiguous_format)
    if layout == "transposed" and values.ndim > 1:
        other = (dim - 1) % values.ndim
        return dense.transpose(dim, other).contiguous().transpose(dim, other)
    if layout == "channels-last" and values.ndim > 2:
        return dense.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "sliced" and values.ndim:
        stride = [step * 2 if other <= dim else step for other, step in enumerate(dense.stride())]
        return strided(values, stride, values.device)
    if layout == "broadcast" and values.numel() and values.ndim:
        return dense.narrow(dim, 0, 1).contiguous().expand(values.shape)
    return dense


LAYOUTS = ("contiguous", "transposed", "sliced", "broadcast", "channels-last")


def shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() != 0


def same_strides(shape: Sequence[int], a: Sequence[int], b: Sequence[int]) -> bool:
    """Strides mean nothing on a dim of length 1, or in an empty tensor."""
    return 0 in shape or all(n == 1 or x == y for n, x, y in zip(shape, a, b, strict=True))


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def duplicates(tensors: Sequence[torch.Tensor | None], device: torch.device) -> list[torch.Tensor | None]:
    return [None if x is None else duplicate(x, device) for x in tensors]
