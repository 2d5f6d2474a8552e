"""Launching the kernels that torch.compile writes for CUDA devices, on tensors of any layout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

import dtorch_core as dt
from dtorch_ops_fused import _compat
from dtorch_ops_fused._kernels import store
from dtorch_ops_fused._kernels.spec import LEADING, KernelSpec

LARGEST = 2**31 - 1  # Triton kernels index with 32 bits
_UNIT = 16  # the only divisor of an argument that Triton can be told of


class _Launch(NamedTuple):
    """Inputs seen as `shape` with these `strides` give a result that is then seen with `stride`.

    The first two are counted as `KernelSpec.unit` says.
    """

    shape: tuple[int, ...]
    strides: tuple[Any, ...]
    stride: tuple[int, ...]
    unit: int


@lru_cache(maxsize=1024)
def _arrange(layouts: tuple[Any, ...], order: tuple[int, ...], flat: bool) -> _Launch | None:
    """Put the leading dims in `order` and join those that can be. None if the kernel cannot take the rest."""
    shape, dims = layouts[0][0], list[tuple[int, list[int]]]()

    def steps(dim: int) -> list[int]:
        at = dim - len(shape)
        return [x[1][at] if x and len(x[0]) >= -at and x[0][at] > 1 else 0 for x in layouts]

    for dim in order:
        length, inner, apart = shape[dim], steps(dim), dim == order[-1] and not flat
        if length == 1 and not apart:
            continue
        if dims and not apart and dims[-1][1] == [step * length for step in inner]:
            dims[-1] = dims[-1][0] * length, inner
        else:
            dims.append((length, inner))
    if dims and dims[-1][0] > 1 and dims[-1][1] != [int(x is not None) for x in layouts]:
        return None
    if flat and len(dims) == 1:  # threads share out rows, so one long row would leave all to the first
        row = math.gcd(dims[0][0], 2**12 * 3**2 * 5)
        if row >= 64:
            dims = [(dims[0][0] // row, [step * row for step in dims[0][1]]), (row, dims[0][1])]
    if len(dims) > LEADING + 1:
        return None
    dims = [(1, [0] * len(layouts))] * (LEADING + 1 - len(dims)) + dims
    width, outer = dims[-1][0], [step for _, each in dims[:-1] for step in each]
    unit = math.gcd(width, _UNIT)
    if flat:  # its bits do not depend on the unit, and two variants are enough
        unit = _UNIT if math.gcd(unit, *outer) == _UNIT else 1
    elif math.gcd(unit, *outer) != unit:
        return None
    scaled = [[step // unit for step in each] for _, each in dims[:-1]]
    lengths = (*[length for length, _ in dims[:-1]], width // unit if flat else width)
    stride = dt.TensorMeta.dense(shape, torch.float32, order).stride
    return _Launch(lengths, tuple(zip(*scaled, [1] * len(layouts), strict=True)), stride, unit)


def launch(spec: KernelSpec, inputs: Sequence[Any], dims: tuple[int, ...]) -> torch.Tensor | None:
    """Run a kernel, giving a result whose dims lie in the order `dims`. None if the composite must run."""
    x = inputs[0]
    if _compat.is_intercepted() or type(x) is not torch.Tensor or not x.numel():
        return None
    if store.has_failed(spec):
        return None
    inputs = [each if each is None or not each.is_neg() else each.resolve_neg() for each in inputs]
    layouts = tuple([None if each is None else (each.shape, each.stride()) for each in inputs])
    found = _arrange(layouts, dims, spec.width is None)
    if found is None or not all(map(_suits_triton, inputs)):
        # Rare layouts are copied, so that sizes alone decide whether the kernel runs.
        dense = dt.TensorMeta.dense(x.shape, x.dtype, dims).stride
        inputs = [
            None if each is None else each.new_empty_strided(x.shape, dense).copy_(each) for each in inputs
        ]
        layouts = tuple([None if each is None else (x.shape, dense) for each in inputs])
        found = _arrange(layouts, dims, spec.width is None)
        assert found is not None
    shape, strides, stride, unit = found
    compiled = store.kernel_for(spec._replace(unit=unit), x.device)
    if compiled is None:
        return None
    arguments = [
        inputs[k].as_strided(shape, strides[k])
        if kind == "tensor"
        else (shape if kind == "length" else strides[k])[dim]
        for kind, k, dim in compiled.arguments
    ]
    result: torch.Tensor = compiled.call(arguments)[0]
    # Not a view of the kernel's buffer, which autograd would forbid writing to later.
    return result.set_(result.untyped_storage(), 0, x.shape, stride)


def _suits_triton(x: torch.Tensor | None) -> bool:
    reach = (
        0 if x is None else sum(step * (length - 1) for step, length in zip(x.stride(), x.shape, strict=True))
    )
    return x is None or (reach < LARGEST and x.data_ptr() % 16 == 0)
