"""Meshes and placements: those of an operator's row, with any cut that it allows, or any at all."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Protocol

import torch
from hypothesis import strategies as st

import dtorch_core as dt
from dtorch_testing._call import Call
from dtorch_testing._shards import distribute
from dtorch_testing._strategies.shapes import pick
from dtorch_testing._strategies.tensors import as_strategy, seeds, tensors

# Small meshes come more often, since a check takes time in proportion to its devices or worse.
MESH_SHAPES = (*((2,), (3,), (2, 2)) * 3, (2, 2), (4,), (1, 2), (3, 2), (2, 3), (2, 1, 2), (2, 2, 2))

_NESTED_STYLES = ("even", "block")
_CONTIGUOUS_STYLES = (*_NESTED_STYLES, "uneven", "hole")
_STYLES = (*_CONTIGUOUS_STYLES, "grouped", "periodic")

Cut = dict[str, Any]
"""The keywords of a `dt.Shard`."""

Cutter = Callable[[Sequence[str], int, int], Cut]
"""Cuts a length among a number of devices, in one of the given styles."""


class Row(Protocol):
    """One of `Operator.rows`."""

    @property
    def inputs(self) -> Sequence[dt.Placement | None]: ...
    @property
    def outputs(self) -> Sequence[dt.Placement]: ...
    @property
    def any_split(self) -> bool: ...


def meshes(device: str = "cpu", *, max_devices: int = 8) -> st.SearchStrategy[dt.DeviceMesh]:
    """Meshes of 1 to 3 dims and from 2 devices up, most of them small."""
    shapes = [shape for shape in MESH_SHAPES if torch.Size(shape).numel() <= max_devices]
    if not shapes:
        raise dt.InputError(f"max_devices must be 2 or more, not {max_devices}")
    return st.sampled_from(shapes).map(lambda shape: dt.init_device_mesh(device, shape))


def placements(
    mesh: dt.DeviceMesh, shape: Sequence[int], dtype: torch.dtype = torch.float32
) -> st.SearchStrategy[list[dt.Placement]]:
    """Any placements of such a tensor: replicated, pending, or in even, uneven, empty or grouped shards."""
    return any_placements(mesh.shape, shape, dtype)


def distributed_tensors(
    mesh: dt.DeviceMesh | st.SearchStrategy[dt.DeviceMesh] | None = None,
    values: torch.Tensor | st.SearchStrategy[torch.Tensor] | None = None,
) -> st.SearchStrategy[dt.Tensor]:
    """`dt.Tensor`s with any `placements`, by default of any of `tensors()` on any of `meshes()`.

    Each device holds a different term of a Partial, and `full_tensor()` gives exactly the value drawn.
    """
    return _distributed_tensors(
        as_strategy(meshes() if mesh is None else mesh), as_strategy(tensors() if values is None else values)
    )


@st.composite
def _distributed_tensors(
    draw: st.DrawFn, meshes: st.SearchStrategy[dt.DeviceMesh], values: st.SearchStrategy[torch.Tensor]
) -> dt.Tensor:
    mesh, x = draw(meshes), draw(values)
    return distribute(x, mesh, draw(placements(mesh, x.shape, x.dtype)), draw(seeds))


@st.composite
def any_placements(
    draw: st.DrawFn, mesh_shape: Sequence[int], shape: Sequence[int], dtype: torch.dtype
) -> list[dt.Placement]:
    found: list[dt.Placement] = []
    shards, partials = [dt.Shard(dim) for dim in range(len(shape))], ["sum", "sum", "max", "min"]
    for count in mesh_shape:
        p = pick(draw, [dt.Replicate(), *shards * 2, dt.Partial()])
        if p.is_partial():
            p = dt.Partial(pick(draw, partials))
        elif isinstance(p, dt.Shard) and count > 1 and not any(q.is_shard(p.dim) for q in found):
            p = _shard(p.dim, draw(_cuts(_STYLES, shape[p.dim], count)), 1)
        found.append(p if _can_be(dtype, p, found) else dt.Replicate())
    return found


@st.composite
def _cuts(draw: st.DrawFn, styles: Sequence[str], length: int, count: int) -> Cut:
    def sizes(total: int) -> list[int]:
        stops = sorted(draw(st.integers(0, total)) for _ in range(count - 1))
        return [b - a for a, b in pairwise([0, *stops, total])]

    style = pick(draw, styles)
    if style == "uneven":
        return {"sizes": sizes(length)}
    if style == "hole":
        return _with_empty_shard(length, count, draw(st.integers(0, count - 1)))
    if style == "block":
        return {"block": draw(st.integers(2, 3))}
    if style == "grouped":
        first = draw(st.just(length // 2) | st.integers(0, length))
        groups = [first, length - first]
        if length < 4 or draw(st.booleans()):  # each group is cut differently, so even 3 units can interleave
            return {"groups": groups, "sizes": [sizes(n) for n in groups]}
        return {"groups": groups}
    if style == "periodic" and (counts := [n for n in range(2, min(length // 2, 32) + 1) if length % n == 0]):
        period = length // pick(draw, counts)
        return {"groups": [period] * (length // period), "sizes": sizes(period)}
    return {}


def _with_empty_shard(length: int, count: int, at: int) -> Cut:
    sizes = [0] * (count - 1)
    sizes[0] = length // 3 or min(length, 1)
    sizes[-1] += length - sizes[0]
    sizes.insert(at, 0)
    return {"sizes": sizes}


def _shard(dim: int, cut: Cut, block: int) -> dt.Shard:
    def scale(value: Any) -> Any:
        return [scale(item) for item in value] if isinstance(value, list) else value * block

    return dt.Shard(dim, **{name: scale(value) for name, value in ({"block": 1} | cut).items()})


def _can_be(dtype: torch.dtype, placement: dt.Placement, before: Sequence[dt.Placement]) -> bool:
    if not isinstance(placement, dt.Partial):
        return True
    if (dtype.is_complex and placement.reduce_op != "sum") or (
        dtype.is_floating_point and dtype.itemsize == 1
    ):
        return False
    return all(p == placement for p in before if p.is_partial())


def _on_rows(call: Call, mesh_shape: tuple[int, ...], rows: Sequence[Row], cutter: Cutter) -> Call:
    """The call with the input placements of one row for each mesh dim."""
    placed: list[list[dt.Placement]] = [[] for _ in call.inputs]
    for row, count in zip(rows, mesh_shape, strict=True):
        entries = [
            (x, p, own)
            for x, p, own in zip(call.inputs, row.inputs, placed, strict=True)
            if x is not None and p
        ]
        usable = all(
            _can_be(x.dtype, p, own) and not (isinstance(p, dt.Shard) and x.shape[p.dim] % p.block)
            for x, p, own in entries
        )
        nested = any(q.is_shard(p.dim) for _, p, own in entries if isinstance(p, dt.Shard) for q in own)
        styles = _NESTED_STYLES if nested else _STYLES if row.any_split else _CONTIGUOUS_STYLES
        cuts: dict[int, Cut] = {}
        for x, p, own in entries:
            if usable and isinstance(p, dt.Shard):
                units = x.shape[p.dim] // p.block
                if units not in cuts:
                    cuts[units] = cutter(styles, units, count) if count > 1 else {}
                p = _shard(p.dim, cuts[units], p.block)
            own.append(p if usable else dt.Replicate())
    return _with(call, mesh_shape, placed)


@st.composite
def on_rows(draw: st.DrawFn, call: Call, mesh_shape: tuple[int, ...], rows: Sequence[Row]) -> Call:
    """The call on these rows, one for each mesh dim, with any cuts that they allow."""
    return _on_rows(call, mesh_shape, rows, lambda *arguments: draw(_cuts(*arguments)))


@st.composite
def anywhere(draw: st.DrawFn, call: Call, mesh_shape: tuple[int, ...]) -> Call:
    """The call with each input placed by itself, so that most often no row matches."""
    placed = [[] if x is None else draw(any_placements(mesh_shape, x.shape, x.dtype)) for x in call.inputs]
    return _with(call, mesh_shape, placed)


def on_row(call: Call, row: Row, turn: int) -> Call:
    """The call on one row. Even turns give 2 devices, interleaved if the row allows it. Odd turns give 3
    devices with unequal shards, of which one is empty."""

    def cutter(styles: Sequence[str], length: int, count: int) -> Cut:
        if turn % 2:
            return _with_empty_shard(length, count, turn // 2 % count)
        return {"groups": [length // 2, length - length // 2]} if row.any_split and length > 2 else {}

    return _on_rows(call, (2 + turn % 2,), [row], cutter)


def on_each_dim(call: Call) -> Iterator[Call]:
    """The call with one dim of one input sharded, alone or with the others' dims of that length."""
    seen = set()
    for index, x in enumerate(call.inputs):
        for dim, length in enumerate(() if x is None else x.shape):
            assert x is not None
            alone = [dim if k == index else None for k in range(len(call.inputs))]
            together = [
                None if y is None else _nearest(y.shape, length, dim + y.ndim - x.ndim) for y in call.inputs
            ]
            for dims in (tuple(alone), tuple(together)):
                if dims not in seen:
                    seen.add(dims)
                    count = 2 + (len(seen) + call.seed) % 2
                    cut = _with_empty_shard(length, count, len(seen) % count) if count > 2 else {}
                    placed = [[dt.Replicate() if d is None else _shard(d, cut, 1)] for d in dims]
                    yield _with(call, (count,), placed)


def _nearest(shape: Sequence[int], length: int, dim: int) -> int | None:
    return min((d for d, n in enumerate(shape) if n == length), key=lambda d: abs(d - dim), default=None)


def _with(call: Call, mesh_shape: tuple[int, ...], placed: Sequence[Sequence[dt.Placement]]) -> Call:
    placements = [None if x is None else own for x, own in zip(call.inputs, placed, strict=True)]
    return replace(call, mesh_shape=mesh_shape, placements=placements)
