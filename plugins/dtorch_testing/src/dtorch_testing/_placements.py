"""Drawing meshes and placements: those of a row, with any cut that it allows, or any at all."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

import dtorch_core as dt
from dtorch_testing._case import Case
from dtorch_testing._choices import Choices

# Small meshes come more often, since a case takes time in proportion to its devices or worse.
MESHES = (*((2,), (3,), (2, 2)) * 3, (2,), (4,), (1, 2), (3, 2), (2, 3), (2, 1, 2), (2, 2, 2))
_CUTS = ("chunk", "uneven", "hole", "block", "grouped", "periodic")


def _sizes(choices: Choices, length: int, count: int) -> list[int]:
    stops = sorted(choices.below(length + 1) for _ in range(count - 1))
    return [b - a for a, b in pairwise([0, *stops, length])]


def _cut(choices: Choices, style: str, length: int, count: int) -> dict[str, Any]:
    """The keywords of a Shard that cuts `length` units."""
    if style == "uneven":
        return {"sizes": _sizes(choices, length, count)}
    if style == "hole":  # unequal shards, and an empty one
        sizes = [0] * (count - 1)
        sizes[0] = length // 3 or min(length, 1)
        sizes[-1] += length - sizes[0]
        sizes.insert(choices.below(count), 0)
        return {"sizes": sizes}
    if style == "block":
        return {"block": choices.pick((2, 3))}
    if style == "grouped":
        first = choices.pick((length // 2, choices.below(length + 1)))
        groups = [first, length - first]
        if length < 4 or choices.one_in(2):  # each group is cut differently, so even 3 units can interleave
            return {"groups": groups, "sizes": [_sizes(choices, n, count) for n in groups]}
        return {"groups": groups}
    if style == "periodic" and (counts := [n for n in range(2, length // 2 + 1) if length % n == 0]):
        period = length // choices.pick(counts)
        return {"groups": [period] * (length // period), "sizes": _sizes(choices, period, count)}
    return {}


def _shard(dim: int, cut: dict[str, Any], block: int) -> dt.Shard:
    def scale(value: Any) -> Any:
        return [scale(item) for item in value] if isinstance(value, list) else value * block

    return dt.Shard(dim, **{name: scale(value) for name, value in ({"block": 1} | cut).items()})


def _can_be(x: torch.Tensor, placement: dt.Placement, before: Sequence[dt.Placement]) -> bool:
    if not isinstance(placement, dt.Partial):
        return True
    if (x.is_complex() and placement.reduce_op != "sum") or (x.is_floating_point() and x.element_size() == 1):
        return False
    return all(p == placement for p in before if p.is_partial())


def on_rows(
    case: Case, mesh_shape: tuple[int, ...], rows: Sequence[Any], choices: Choices, style: str | None = None
) -> Case:
    """The case with the input placements of one row for each mesh dim, cut in a `style` or in any."""
    placed: list[list[dt.Placement]] = [[] for _ in case.inputs]
    for row, count in zip(rows, mesh_shape, strict=True):
        entries = [
            (x, p, own) for x, p, own in zip(case.inputs, row.inputs, placed, strict=True) if x is not None
        ]
        usable = all(
            _can_be(x, p, own) and not (isinstance(p, dt.Shard) and x.shape[p.dim] % p.block)
            for x, p, own in entries
        )
        nested = any(q.is_shard(p.dim) for _, p, own in entries if isinstance(p, dt.Shard) for q in own)
        styles = ("chunk", "block") if nested else _CUTS if row.any_split else _CUTS[:-2]
        chosen = style or choices.pick(styles)
        cuts: dict[int, dict[str, Any]] = {}
        for x, p, own in entries:
            if usable and isinstance(p, dt.Shard):
                units = x.shape[p.dim] // p.block
                if units not in cuts:
                    cuts[units] = _cut(choices, chosen, units, count) if count > 1 else {}
                p = _shard(p.dim, cuts[units], p.block)
            own.append(p if usable else dt.Replicate())
    return _with(case, mesh_shape, placed)


def anywhere(case: Case, mesh_shape: tuple[int, ...], choices: Choices) -> Case:
    """The case with each input placed by itself, so that most often no row matches."""
    placed: list[list[dt.Placement]] = [[] for _ in case.inputs]
    for x, own in zip(case.inputs, placed, strict=True):
        for count in mesh_shape if x is not None else ():
            assert x is not None
            partial = dt.Partial(choices.pick(("sum", "sum", "max", "min")))
            p = choices.pick([dt.Replicate(), *[dt.Shard(dim) for dim in range(x.ndim)] * 2, partial])
            if isinstance(p, dt.Shard) and count > 1 and not any(q.is_shard(p.dim) for q in own):
                p = _shard(p.dim, _cut(choices, choices.pick(_CUTS), x.shape[p.dim], count), 1)
            own.append(p if _can_be(x, p, own) else dt.Replicate())
    return _with(case, mesh_shape, placed)


def on_each_length(case: Case, choices: Choices) -> Iterator[Case]:
    """Cases that shard one dim of one input, alone or with the dims of that length in the other inputs."""
    seen = set()
    for index, x in enumerate(case.inputs):
        for dim, length in enumerate(() if x is None else x.shape):
            assert x is not None
            alone = [dim if k == index else None for k in range(len(case.inputs))]
            together = [
                None if y is None else _nearest(y.shape, length, dim + y.ndim - x.ndim) for y in case.inputs
            ]
            for dims in (tuple(alone), tuple(together)):
                if dims in seen:
                    continue
                seen.add(dims)
                style, count = choices.pick((("chunk", 2), ("hole", 3)))
                cut = _cut(choices, style, length, count)
                yield _with(
                    case, (count,), [[dt.Replicate() if d is None else _shard(d, cut, 1)] for d in dims]
                )


def _nearest(shape: Sequence[int], length: int, dim: int) -> int | None:
    return min((d for d, n in enumerate(shape) if n == length), key=lambda d: abs(d - dim), default=None)


def _with(case: Case, mesh_shape: tuple[int, ...], placed: Sequence[Sequence[dt.Placement]]) -> Case:
    placements = [None if x is None else own for x, own in zip(case.inputs, placed, strict=True)]
    return replace(case, mesh_shape=mesh_shape, placements=placements)
