"""Which devices hold which blocks of a tensor, as a grid."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import product

import dtorch_core as dt

_MAX_RUNS = 16  # with more, the runs that one device holds of a dim share a cell


class Blocks:
    """The blocks that a tensor's shards divide it into.

    `cuts[d]` are the parts of dim `d`, in order. `holders` has the device ids that hold each block, and
    `idle` those that hold nothing.
    """

    def __init__(self, x: dt.Tensor) -> None:
        mesh, placements = x.device_mesh, x.placements
        operand = dt.Operand.of(dt.TensorMeta.contiguous(x.shape, x.dtype), mesh, placements)
        regions = [operand.ranges(index) for index in range(mesh.size())]
        self.device_type = mesh.device_type
        self.idle = sorted(d.id for d, region in zip(mesh.devices, regions, strict=True) if not all(region))
        self.reduce_op = next((p.reduce_op for p in placements if isinstance(p, dt.Partial)), None)
        parts = [_parts({region[dim] for region in regions}) for dim in range(x.ndim)]
        self.cuts = [sorted(part for own in each.values() for part in own) for each in parts]
        self.holders: defaultdict[tuple[dt.Ranges, ...], list[int]] = defaultdict(list)
        for device, region in zip(mesh.devices, regions, strict=True):
            for block in product(*[each[held] for each, held in zip(parts, region, strict=True)]):
                self.holders[block].append(device.id)

    def grid(self, horizontal: bool) -> list[list[tuple[str, int | None]]]:
        """The rows of a table. A cell is a text, with its block's first device, or None for a header.

        With `horizontal`, the last dim that is cut runs from left to right, unless it is a matrix's first.
        """
        if not self.holders:
            return []
        cut = [dim for dim, parts in enumerate(self.cuts) if len(parts) > 1]
        if not horizontal or not cut or (cut == [0] and len(self.cuts) > 1):
            return [[(_format_index(block), None), self._cell(block)] for block in product(*self.cuts)]
        dim, columns = cut[-1], self.cuts[cut[-1]]
        rows: list[list[tuple[str, int | None]]] = [
            [("", None), *[(_format_ranges(part), None) for part in columns]]
        ]
        for rest in product(*self.cuts[:dim], *self.cuts[dim + 1 :]):
            cells = [self._cell((*rest[:dim], part, *rest[dim:])) for part in columns]
            rows.append([(_format_index([*rest[:dim], None, *rest[dim:]]), None), *cells])
        return rows

    def _cell(self, block: tuple[dt.Ranges, ...]) -> tuple[str, int | None]:
        return self.name(self.holders[block]), min(self.holders[block])

    def name(self, devices: Sequence[int]) -> str:
        """A short name for some device ids, such as cpu:0-3,6."""
        runs = dt.Ranges((number, number + 1) for number in devices)
        texts = [f"{a}-{b - 1}" if b - a > 2 else ",".join(map(str, range(a, b))) for a, b in runs]
        return f"{self.device_type}:{','.join(texts)}"


def _parts(held: set[dt.Ranges]) -> dict[dt.Ranges, list[dt.Ranges]]:
    if sum(map(len, held)) > _MAX_RUNS:
        return {ranges: [ranges] if ranges else [] for ranges in held}
    return {ranges: [dt.Ranges([run]) for run in ranges] for ranges in held}


def _format_ranges(ranges: dt.Ranges) -> str:
    texts = [f"{start}:{stop}" for start, stop in ranges]
    return " ".join(texts if len(texts) <= 3 else [*texts[:2], "...", texts[-1]])


def _format_index(block: Sequence[dt.Ranges | None]) -> str:
    return f"[{', '.join('*' if part is None else _format_ranges(part) for part in block)}]"
