"""Windows that slide along a dim, as in convolution and pooling, and the shards that they stay inside."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import dtorch_core as dt


def for_each_dim(values: Sequence[int] | int, count: int) -> list[int]:
    """An option's value for each of `count` spatial dims. Torch lets one value stand for all."""
    listed = [values] if isinstance(values, int) else list(values)
    if len(listed) not in (1, count):
        raise dt.InputError(f"expected 1 or {count} values, one for each spatial dim, not {listed}")
    return listed * (count // len(listed))


class Sliding(NamedTuple):
    """`windows` windows of `extent` indices, `stride` apart, along a dim with no padding."""

    extent: int
    stride: int
    windows: int

    def within(self, held: dt.Ranges) -> list[dt.Ranges] | None:
        """The windows that start in a shard, or None if one of them leaves it."""
        if len(held) > 1:
            return None
        stop = held.start + held.size
        first, last = (min(-(-index // self.stride), self.windows) for index in (held.start, stop))
        if first < last and (last - 1) * self.stride + self.extent > stop:
            return None
        return [dt.Ranges.span(first, last)]

    def span(self, held: dt.Ranges, windows: dt.Ranges) -> tuple[int, int]:
        """The start and length of what these windows cover in a shard."""
        return windows.start * self.stride - held.start, (windows.size - 1) * self.stride + self.extent
