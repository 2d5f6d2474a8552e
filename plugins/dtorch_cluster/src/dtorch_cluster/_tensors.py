"""Dense CPU tensors as bytes, and back."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

import dtorch_core as dt


def empty(meta: dt.TensorMeta) -> torch.Tensor:
    """An uninitialised CPU tensor with this shape, strides and dtype."""
    return torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device="cpu")


def as_meta(tensor: torch.Tensor, meta: dt.TensorMeta) -> torch.Tensor:
    """The tensor's values on the CPU, laid out as the dense `meta` says. It is copied only if need be."""
    fits = tensor.is_cpu and tensor.stride() == meta.stride and not (tensor.is_conj() or tensor.is_neg())
    return tensor if fits else empty(meta).copy_(tensor)


def memory(tensor: torch.Tensor) -> memoryview:
    """A view of the bytes of a dense CPU tensor, which keeps the tensor alive."""
    # Each length is a class of its own, which is slow to make, so only powers of two are used.
    array: Any = (ctypes.c_char * (1 << tensor.nbytes.bit_length())).from_address(tensor.data_ptr())
    array.owner = tensor
    return memoryview(array).cast("B")[: tensor.nbytes]


def copy(target: memoryview, source: memoryview) -> None:
    """Copy as many bytes as both have, without holding the GIL."""
    addresses = [ctypes.addressof(ctypes.c_char.from_buffer(view)) for view in (target, source)]
    ctypes.memmove(addresses[0], addresses[1], min(len(target), len(source)))


def view(data: torch.Tensor, start: int, meta: dt.TensorMeta) -> torch.Tensor:
    """View a tensor of bytes, from `start` on, as the dense tensor `meta`."""
    return data[start : start + meta.nbytes].view(meta.dtype).as_strided(meta.shape, meta.stride)
