"""Plain tensors: their dtypes, memory layouts and values.

Hypothesis draws a style, a magnitude and a seed for the values. Drawn one by one, the elements of a tensor
with a thousand rows would take a hundred times as long as checking it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, TypeVar

import torch
from hypothesis import strategies as st

from dtorch_testing._memory import LAYOUTS, rearranged
from dtorch_testing._strategies.shapes import shapes

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
COMPLEX = (torch.complex64, torch.complex128)

_STYLES = ("integers", "normal", "normal", "resampled", "resampled", "special", "shifted")
_EXPONENTS = (0, 0, 0, 0, 0, 0, 5, -6, 12, -20)
_SPECIAL = (0.0, -0.0, -math.inf, math.inf, math.nan)

_T = TypeVar("_T")


class Values(NamedTuple):
    """How to fill tensors. Floats are scaled by 2 ** `exponent`."""

    style: str = "resampled"
    exponent: int = 0


values = st.builds(Values, st.sampled_from(_STYLES), st.sampled_from(_EXPONENTS))

# Hypothesis would favour, among larger integers, those in the source of whatever modules are loaded.
seeds = st.builds(lambda high, low: 64 * high + low, st.integers(0, 63), st.integers(0, 63))


def dtypes_like(dtype: torch.dtype, device: str) -> Sequence[torch.dtype]:
    """The dtypes of the same kind: floating, integer or complex."""
    floats = [each for each in FLOATS if device == "cpu" or each != torch.float64]
    return next((kind for kind in (floats, INTEGERS, COMPLEX) if dtype in kind), [dtype])


@cache
def layouts(ndim: int) -> st.SearchStrategy[tuple[str, int]]:
    """The arguments of `rearranged`."""
    return st.tuples(st.sampled_from(LAYOUTS), st.integers(0, max(ndim - 1, 0)))


def filled(
    shape: Sequence[int],
    dtype: torch.dtype,
    how: Values,
    generator: torch.Generator,
    *,
    example: torch.Tensor | None = None,
    integers: tuple[int, int] | None = None,
    finite: bool = False,
) -> torch.Tensor:
    """A contiguous tensor. "resampled" reshuffles `example`, and `integers` bounds integers at both ends."""

    def between(low: int, high: int) -> torch.Tensor:
        return torch.randint(low, high + 1, shape, generator=generator)

    if dtype == torch.bool:
        return between(0, 1 if how.style == "integers" else 3) > 0
    if how.style == "resampled" and example is not None and example.numel():
        found = example.flatten()[between(0, example.numel() - 1).flatten()].reshape(shape)
    elif not (dtype.is_floating_point or dtype.is_complex):
        found = between(*(integers or ((-100, 100) if how.style == "special" else (-3, 4))))
    elif how.style == "integers":
        found = between(-3, 4) + (between(-3, 3) * 1j if dtype.is_complex else 0.0)
    else:
        found = torch.randn(
            shape, generator=generator, dtype=torch.cdouble if dtype.is_complex else torch.double
        )
        found = found + 30 if how.style == "shifted" else found * 2
    if not (dtype.is_floating_point or dtype.is_complex) or dtype.itemsize == 1:
        return found.to(dtype)
    exponent = max(-6, min(how.exponent, 5)) if dtype == torch.float16 else how.exponent
    found = found.to(dtype) * 2.0**exponent
    if how.style != "special" or finite or dtype.is_complex:
        return found
    # Not always all of them, since a NaN would hide what an infinity does.
    special = torch.tensor(_SPECIAL, dtype=dtype)[
        between(0, int(torch.randint(2, 5, (), generator=generator)))
    ]
    return torch.where(between(0, max(3, max([1, *shape]))) == 0, special, found)


def tensors(
    shape: Sequence[int] | st.SearchStrategy[tuple[int, ...]] | None = None,
    dtype: torch.dtype | st.SearchStrategy[torch.dtype] | None = None,
    *,
    finite: bool = False,
) -> st.SearchStrategy[torch.Tensor]:
    """Plain CPU tensors: contiguous, transposed, sliced, broadcast or channels-last.

    By default they have any of `shapes()` and a floating dtype. Unless `finite`, some hold inf and NaN.
    """
    return _tensors(
        as_strategy(shapes() if shape is None else shape),
        as_strategy(st.sampled_from(FLOATS) if dtype is None else dtype),
        finite,
    )


def as_strategy(value: _T | st.SearchStrategy[_T]) -> st.SearchStrategy[_T]:
    return value if isinstance(value, st.SearchStrategy) else st.just(value)


@st.composite
def _tensors(
    draw: st.DrawFn,
    shapes: st.SearchStrategy[Sequence[int]],
    dtypes: st.SearchStrategy[torch.dtype],
    finite: bool,
) -> torch.Tensor:
    shape, dtype, how = draw(shapes), draw(dtypes), draw(values)
    dense = filled(shape, dtype, how, torch.Generator().manual_seed(draw(seeds)), finite=finite)
    return rearranged(dense, *draw(layouts(len(shape))))
