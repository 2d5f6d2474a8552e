"""Reading column-then-row pairs, and their cuts, from what a dry run joined."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from dtorch_models._tensor_parallel.derive.dataflow import Attention, Dataflow
from dtorch_models._tensor_parallel.derive.features import Axis, Indices


class Segment(NamedTuple):
    """A run of features that holds `units` pieces in order, each of `block` features."""

    units: int
    block: int


@dataclass(frozen=True)
class Pair:
    """Weights whose outputs are split, and those that take the split features and sum over them."""

    columns: dict[Axis, list[Segment]]
    rows: dict[Axis, list[Segment]]
    attentions: list[Attention]

    @property
    def weights(self) -> list[str]:
        return [axis.weight for axis in self.columns | self.rows]

    @property
    def fewest_units(self) -> int:
        return min(segment.units for segments in self.rows.values() for segment in segments)


def _segments(roots: Indices, orders: dict[int, Indices]) -> list[Segment] | None:
    """Cut an axis into segments, given each index's unit. `orders` has each segment seen, by first unit.

    None unless a segment holds the same units, in the same order, on every axis where it appears.
    """
    starts = np.flatnonzero(np.diff(roots, prepend=-1))
    units, blocks = roots[starts], np.diff(starts, append=len(roots))
    segments, at = [], 0
    while at < len(units):
        first = int(units[at])
        if first not in orders:
            ends = (units[at + 1 :] == first) | (blocks[at + 1 :] != blocks[at])
            order = units[at : at + 1 + (ends.argmax() if ends.any() else len(ends))]
            if any(np.isin(order, other).any() for other in orders.values()):
                return None
            orders[first] = order
        span = slice(at, at + len(orders[first]))
        if not np.array_equal(units[span], orders[first]) or (blocks[span] != blocks[at]).any():
            return None
        segments.append(Segment(len(orders[first]), int(blocks[at])))
        at = span.stop
    return segments


def _candidates(run: Dataflow) -> Iterator[Pair]:
    gives, takes = {use.gives for use in run.uses.values()}, {use.takes for use in run.uses.values()}
    attended = run.features.roots(np.array([attention.label for attention in run.attentions], np.int32))
    for family in run.features.families():
        if takes.isdisjoint(family) or max(Counter(axis.weight for axis in family).values()) > 1:
            continue
        orders: dict[int, Indices] = {}
        cuts: dict[Axis, Any] = {axis: _segments(roots, orders) for axis, roots in family.items()}
        if all(cuts.values()) and not gives.isdisjoint(family):
            own = np.flatnonzero(np.isin(attended, np.concatenate(list(orders.values()))))
            yield Pair(
                {axis: cut for axis, cut in cuts.items() if axis not in takes},
                {axis: cut for axis, cut in cuts.items() if axis in takes},
                [run.attentions[index] for index in own],
            )


def find_pairs(run: Dataflow, weights: Mapping[str, nn.Parameter]) -> list[Pair]:
    """The pairs of a dry run. A weight joins only the one that splits the most for each reduced feature."""

    def worth(pair: Pair) -> float:
        outputs = [run.uses[axis.weight].gives for axis in pair.rows]
        reduced = sum(weights[axis.weight].shape[axis.dim] for axis in outputs)
        return sum(math.prod(weights[name].shape) for name in pair.weights) / reduced

    chosen: list[Pair] = []
    taken: set[str] = set()
    for pair in sorted(_candidates(run), key=worth, reverse=True):
        if taken.isdisjoint(pair.weights) and (pair.fewest_units > 1 or pair.attentions):
            chosen.append(pair)
            taken.update(pair.weights)
    return chosen
