"""Choosing between a kernel and its composite."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_fused._kernels import native, store, toolchain, triton
from dtorch_ops_fused._kernels.formulas import ELEMENTWISE
from dtorch_ops_fused._kernels.spec import KernelSpec

SMALLEST = 100_000  # elements on a device. A smaller call on one device keeps torch's very bits.
SMALLEST_ELEMENTWISE = 300_000  # such a kernel has only two passes to join
NARROWEST = 32  # on several CPU devices, rows this long take a kernel however few they are
_DTYPES = {
    dtype: str(dtype).removeprefix("torch.") for dtype in (torch.float32, torch.bfloat16, torch.float16)
}


def _size(result: torch.Tensor | dt.Operand) -> int:
    """The elements on the fullest device, which decides for all, so that they all run the same code."""
    if isinstance(result, torch.Tensor):
        return result.numel()
    devices = range(result.device_mesh.size())
    return max(math.prod(ranges.size for ranges in result.ranges(k)) for k in devices)


def is_worthwhile(formula: str, result: torch.Tensor | dt.Operand) -> bool:
    """Whether a result is large enough for a kernel to beat the composite."""
    if isinstance(result, dt.Operand):
        mesh, count = result.device_mesh, result.meta.numel
        if mesh.device_type == "cpu" and mesh.size() > 1 and count and result.shape[-1:] >= (NARROWEST,):
            return True
    smallest = SMALLEST_ELEMENTWISE if formula in ELEMENTWISE else SMALLEST
    return math.prod(result.shape) >= smallest and _size(result) >= smallest


def choose(
    formula: str, inputs: Sequence[Any], constants: Sequence[float], result: torch.Tensor | dt.Operand
) -> KernelSpec | None:
    """The kernel for a result that `is_worthwhile`, or None if its device or dtypes have none."""
    device = result.device.type if isinstance(result, torch.Tensor) else result.device_mesh.device_type
    if not all(x is None or x.dtype in _DTYPES for x in (result, *inputs)):
        return None
    on_cuda = device == "cuda" and _size(result) <= triton.LARGEST and toolchain.available()
    if not on_cuda and not (device == "cpu" and native.INSTALLED):
        return None
    width = None if formula in ELEMENTWISE else int(result.shape[-1])
    names = tuple([None if x is None else _DTYPES[x.dtype] for x in inputs])
    return KernelSpec(formula, device, names, _DTYPES[result.dtype], width, tuple(map(float, constants)))


def runs(spec: KernelSpec) -> bool:
    """Whether the kernel runs, as far as this process knows."""
    return native.available() if spec.device == "cpu" else not store.has_failed(spec)


def is_traceable(spec: KernelSpec | None) -> bool:
    """Whether the work is all torch calls. A Triton kernel is launched outside torch's dispatcher."""
    return spec is None or spec.device == "cpu" or not runs(spec)


def memory_order(formula: str, stride: Sequence[int]) -> tuple[int, ...]:
    """The dims of a kernel's result from outermost to innermost, as near to these strides as it can."""
    last = None if formula in ELEMENTWISE else len(stride) - 1
    return tuple(sorted(range(len(stride)), key=lambda dim: (dim == last, -stride[dim])))


def launch(spec: KernelSpec, inputs: Sequence[Any], dims: tuple[int, ...]) -> torch.Tensor | None:
    """Run a kernel, giving a result whose dims lie in the order `dims`. None if the composite must run."""
    if spec.device == "cpu":
        return native.launch(spec, inputs, dims) if native.available() else None
    return triton.launch(spec, inputs, dims)
