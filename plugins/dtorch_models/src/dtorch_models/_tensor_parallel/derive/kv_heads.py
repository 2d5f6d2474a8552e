"""Cutting attention inside its KV groups, when there are fewer of those than devices.

Keys and values are then replicated, and each device reads the KV heads that its query heads need. That is
only a placement, so no module, hook or cache sees a repeated head.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from dtorch_models._tensor_parallel.derive.dataflow import WeightUse
from dtorch_models._tensor_parallel.derive.pairs import Pair


class SharedHeads(NamedTuple):
    """Each of `heads` KV groups is cut into `parts`.

    `weights` names those that make keys or values, with True for one that makes nothing else.
    """

    heads: int
    parts: int
    weights: dict[str, bool]


def _parts(heads: int, group: int, devices: int) -> int:
    """The fewest parts of a KV group that leave no device idle, and the fullest with the fewest heads."""
    divisors = [n for n in range(1, group + 1) if group % n == 0 and (n * heads >= devices or n == group)]
    return min(divisors, key=lambda n: -(-heads * n // devices) * (group // n))


def shared_heads(pair: Pair, uses: Mapping[str, WeightUse], devices: int) -> SharedHeads | None:
    """How to cut a pair's KV groups. None if whole ones fill the devices, or keys look like queries."""
    segments = {segment for cut in pair.rows.values() for segment in cut}
    if not pair.attentions or len(segments) > 1 or pair.fewest_units >= devices:
        return None
    ((heads, block),) = segments
    sizes = pair.attentions[0].key_size, pair.attentions[-1].value_size
    group = block // sizes[1]
    marks = {axis.weight: [each.block in sizes for each in cut] for axis, cut in pair.columns.items()}
    weights = {name: all(marked) for name, marked in marks.items() if any(marked)}
    # A weight that another module applies has no output to gather.
    if group < 2 or not weights or any(uses[name].module != name.rpartition(".")[0] for name in weights):
        return None
    return SharedHeads(heads, _parts(heads, group, devices), weights)
