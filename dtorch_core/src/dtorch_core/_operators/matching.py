"""Choosing a row for each mesh dim, and with them the layouts that a call runs on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from itertools import compress, product
from operator import or_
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
    if any(spec and spec.layout.stored for spec in inputs):
        bare = [spec and spec.moved(spec.layout.storing(())) for spec in inputs]
        return _still_stored(match(rows, bare, outputs, mesh, mutated), inputs, mutated)
    given = tuple([spec.layout if spec else None for spec in inputs])
    kinds = [
        [layout.kinds[mesh_dim] if layout else None for layout in given] for mesh_dim in range(mesh.ndim)
    ]
    wanted = {row: [kind_of(p) if p else None for p in row.inputs] for row in rows}

    fitting = list(product(*([row for row in rows if wanted[row] == have] for have in kinds)))
    for choice in fitting:
        found = _resolve(choice, inputs, outputs, mesh, mutated)
        if found and found.inputs == given:
            return found
    for choice in fitting if len(inputs) == len(outputs) == 1 else ():
        if inputs[0] and (layout := _crossed(choice, inputs[0], outputs[0])):
            return Match(given, (layout,))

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


def _still_stored(found: Match, inputs: Sequence[Spec | None], mutated: Sequence[int]) -> Match:
    """Rows know no stored shards. An input that stays keeps its own, and so does what is made of them."""
    given = [spec.layout if spec else None for spec in inputs]
    layouts = [
        own if own and own.storing(()) == to else to for own, to in zip(given, found.inputs, strict=True)
    ]
    deciding = list(filter(None, [layouts[mutated[0]]] if mutated else given))
    stored = {k for layout in deciding for k in layout.stored}
    stored -= {k for x in deciding for k in stored if isinstance(x.kinds[k], int) and k not in x.stored}
    return Match(tuple(layouts), tuple([layout.storing(stored) for layout in found.outputs]))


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


def _crossed(choice: Sequence[Row], given: Spec, output: TensorMeta) -> Layout | None:
    """The output's layout where deriving rows share a tensor dim, as when a reshape merges two sharded dims.

    Each row picks a set of elements, and a device holds those that all its rows pick.
    """
    mesh = given.mesh
    dims = {
        row: (kind_of(x), kind_of(row.outputs[0])) for row in choice if isinstance(x := row.inputs[0], Shard)
    }
    shared = any(len(set(side)) < len(dims) for side in zip(*dims.values(), strict=True))
    if not shared or not all(row.derive and row.any_split and row.outputs[0].is_shard() for row in dims):
        return None
    kinds, devices = tuple([kind_of(row.outputs[0]) for row in choice]), range(mesh.size())
    before = [[Ranges.span(0, length) for length in given.meta.shape] for _ in devices]
    after = [[Ranges.span(0, length) for length in output.shape] for _ in devices]
    source: Any
    target: Any
    for row, (source, target) in dims.items():
        positions = [tuple(compress(at, [each is row for each in choice])) for at in mesh.coordinates]
        for position in set(positions):
            group = [k for k in devices if positions[k] == position]
            held = reduce(or_, [given.region(k)[source] for k in group])
            made = row.derive and held.blocks(row.inputs[0].block) is not None and row.derive(held)  # type: ignore[union-attr]
            if not made:
                return None
            for k in group:
                before[k][source] &= held
                after[k][target] &= made[0]
    if any(tuple(before[k]) != given.region(k) or max(map(len, after[k])) > _MAX_RANGES for k in devices):
        return None

    def cut(dim: int) -> Cut | None:
        cutting = [kind == dim for kind in kinds]
        found = {tuple(compress(at, cutting)): after[k][dim] for k, at in enumerate(mesh.coordinates)}
        return tuple(found.values()) if dim in kinds else None

    return Layout(kinds, tuple(map(cut, range(output.ndim))))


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
