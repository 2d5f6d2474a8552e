"""Choosing a row for each mesh dim, and with them the layouts that a call runs on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from dtorch_core._layout.layout import Kind, Layout, kind_of, subdivide
from dtorch_core._layout.mesh import DeviceMesh
from dtorch_core._layout.placement import Cut, Shard
from dtorch_core._layout.ranges import Ranges
from dtorch_core._layout.spec import Spec
from dtorch_core._layout.tensor_meta import TensorMeta
from dtorch_core._layout.transfer import transfers
from dtorch_core._operators.signature import Row

_MAX_RANGES = 1024  # beyond this many ranges on a device, a cut is no longer compact
_MAX_COMBINATIONS = 256


class Match(NamedTuple):
    """The layouts that the inputs must have, and those that the outputs then get."""

    inputs: tuple[Layout | None, ...]
    outputs: tuple[Layout, ...]


def match(
    rows: Sequence[Row],
    inputs: Sequence[Spec | None],
    outputs: Sequence[TensorMeta],
    mesh: DeviceMesh,
    mutated: Sequence[int],
) -> Match:
    """The match that needs no redistribution, or else the cheapest. An absent input is None."""
    given = tuple([spec.layout if spec else None for spec in inputs])
    kinds = [
        [layout.kinds[mesh_dim] if layout else None for layout in given] for mesh_dim in range(mesh.ndim)
    ]
    wanted = {row: [kind_of(p) if p else None for p in row.inputs] for row in rows}

    for choice in product(*([row for row in rows if wanted[row] == have] for have in kinds)):
        found = _resolve(choice, inputs, outputs, mesh, mutated)
        if found and found.inputs == given:
            return found

    options = []
    for have in kinds:
        reachable = [row for row in rows[1:] if _worth_trying(have, wanted[row])]
        reachable.sort(key=lambda row: sum(a != b for a, b in zip(have, wanted[row], strict=True)))
        options.append([rows[0], *reachable])
    while math.prod(map(len, options)) > _MAX_COMBINATIONS:
        max(options, key=len).pop()
    matches = (_resolve(choice, inputs, outputs, mesh, mutated) for choice in product(*options))
    # min() keeps the first of equals, and the all-Replicate row comes first.
    return min(filter(None, matches), key=lambda found: _seconds(found, inputs, mutated))


def _worth_trying(have: Sequence[Kind], want: Sequence[Kind]) -> bool:
    """Leave out rows that look cheap only because they put off communication until later."""
    pairs = list(zip(have, want, strict=True))
    if any(isinstance(b, str) and a not in (None, b) for a, b in pairs):
        return False
    if any(isinstance(b, int) for b in want):
        return any(isinstance(a, int) for a in have)
    return any(a is not None and a == b for a, b in pairs)


def _seconds(found: Match, inputs: Sequence[Any], mutated: Sequence[int]) -> float:
    """The time of the redistributions that a match needs. A written input moves there and back."""
    total = 0.0
    for index, (spec, layout) in enumerate(zip(inputs, found.inputs, strict=True)):
        if layout is not None and layout != spec.layout:
            moved = spec.moved(layout)
            steps = transfers(spec, moved) + (transfers(moved, spec) if index in mutated else ())
            total += sum(step.seconds for step in steps)
    return total


def _resolve(
    choice: Sequence[Row],
    inputs: Sequence[Spec | None],
    outputs: Sequence[TensorMeta],
    mesh: DeviceMesh,
    mutated: Sequence[int],
) -> Match | None:
    """The layouts under one row for each mesh dim, or None if those rows cannot be combined."""
    metas = [*(spec and spec.meta for spec in inputs), *outputs]
    pieces: list[list[Cut | None]] = [[None] * (meta.ndim if meta else 0) for meta in metas]
    for row in dict.fromkeys(choice):
        sharded = [(k, p) for k, p in enumerate((*row.inputs, *row.outputs)) if isinstance(p, Shard)]
        if not sharded:
            continue
        mesh_dims = tuple([mesh_dim for mesh_dim, other in enumerate(choice) if other is row])
        cuts = _cuts(row, sharded, mesh_dims, inputs, metas, mesh, mutated)
        if cuts is None or any(pieces[k][shard.dim] for k, shard in sharded):
            return None
        for (k, shard), cut in zip(sharded, cuts, strict=True):
            pieces[k][shard.dim] = cut
    layouts: list[Any] = []
    for k, placements in enumerate(zip(*[(*row.inputs, *row.outputs) for row in choice], strict=True)):
        kinds = tuple([kind_of(p) for p in placements if p])
        if len({kind for kind in kinds if isinstance(kind, str)}) > 1:
            return None
        layouts.append(Layout(kinds, tuple(pieces[k])) if metas[k] else None)
    return Match(tuple(layouts[: len(inputs)]), tuple(layouts[len(inputs) :]))


def _cuts(
    row: Row,
    sharded: list[tuple[int, Shard]],
    mesh_dims: tuple[int, ...],
    inputs: Sequence[Any],
    metas: Sequence[Any],
    mesh: DeviceMesh,
    mutated: Sequence[int],
) -> list[Cut] | None:
    """The cut of each sharded operand of a row. Inputs keep their own where the row allows it."""
    lengths = {k: divmod(metas[k].shape[shard.dim], shard.block) for k, shard in sharded}
    if any(remainder for _, remainder in lengths.values()):
        return None
    given = [(k, shard) for k, shard in sharded if k < len(inputs)]
    kept = {k: _cut_in_blocks(inputs[k], shard, mesh_dims, row.any_split) for k, shard in given}

    def even(k: int) -> Cut:
        cut: Cut = (Ranges.span(0, lengths[k][0]),)
        for mesh_dim in mesh_dims:
            cut = subdivide(cut, Shard(0), mesh.shape[mesh_dim])
        return cut

    if row.derive:
        cuts = [tuple([ranges.scale(shard.block) for ranges in kept[k] or even(k)]) for k, shard in given]
        derived: list[Any] = [row.derive(*held) for held in zip(*cuts, strict=True)]
        if any(held is None or any(len(ranges) > _MAX_RANGES for ranges in held) for held in derived):
            return None
        return cuts + list(zip(*derived, strict=True))
    if len(set(lengths.values())) > 1:
        return None
    leaders = sorted(kept, key=lambda k: (k not in mutated, -metas[k].nbytes))
    common = next(filter(None, (kept[k] for k in leaders)), None) or even(sharded[0][0])
    return [tuple([ranges.scale(shard.block) for ranges in common]) for _, shard in sharded]


def _cut_in_blocks(spec: Spec, shard: Shard, mesh_dims: tuple[int, ...], any_split: bool) -> Cut | None:
    """An input's present cut, counted in blocks, if the row can take it."""
    cut = spec.layout.pieces[shard.dim]
    if cut is None or spec.layout.mesh_dims(shard.dim) != mesh_dims:
        return None
    blocks: list[Any] = [ranges.blocks(shard.block) for ranges in cut]
    if any(ranges is None or (len(ranges) > 1 and not any_split) for ranges in blocks):
        return None
    return tuple(blocks)
