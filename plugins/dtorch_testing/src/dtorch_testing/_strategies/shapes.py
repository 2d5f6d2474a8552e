"""Shapes: mostly small, and now and then past the edges of tiles, vectors and narrow floats."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import TypeVar

from hypothesis import strategies as st

import dtorch_core as dt

MAX_ELEMENTS = 20_000
SMALL_LENGTHS = (1, 2, 3, 4, 5, 0, 7, 8, 12)
LARGE_LENGTHS = (16, 17, 33, 64, 65, 128, 129, 129, 130, 256, 257, 257, 300, 513, 1025)


_T = TypeVar("_T")


def pick(draw: st.DrawFn, options: Sequence[_T]) -> _T:
    """As drawing from `st.sampled_from`, but hypothesis need not validate a new strategy each time."""
    return options[draw(_positions(len(options)))]


@cache
def _positions(count: int) -> st.SearchStrategy[int]:
    return st.sampled_from(range(count))


@cache
def chance(one_in: int) -> st.SearchStrategy[bool]:
    """True about once in so many draws. It shrinks to False."""
    return st.sampled_from([False] * (one_in - 1) + [True])


def shapes(*, min_dims: int = 0, max_dims: int = 4) -> st.SearchStrategy[tuple[int, ...]]:
    """Shapes whose dims have lengths from 0 to 12. In one of four, one dim has 16 to 1,025."""
    if not 0 <= min_dims <= max_dims:
        raise dt.InputError(f"expected 0 <= min_dims <= max_dims, not {min_dims} and {max_dims}")
    return _shapes(min_dims, max_dims)


@st.composite
def _shapes(draw: st.DrawFn, min_dims: int, max_dims: int) -> tuple[int, ...]:
    shape = [pick(draw, SMALL_LENGTHS) for _ in range(draw(st.integers(min_dims, max_dims)))]
    if len(shape) > 0 and draw(chance(4)):
        shape[draw(st.integers(0, len(shape) - 1))] = pick(draw, LARGE_LENGTHS)
    while not fits([shape]):
        shape[shape.index(sorted(shape)[-2])] //= 2
    return tuple(shape)


def fits(shapes: Sequence[Sequence[int]]) -> bool:
    """Whether tensors of these shapes are small enough to check quickly."""
    return all(math.prod(shape) <= MAX_ELEMENTS for shape in shapes)
