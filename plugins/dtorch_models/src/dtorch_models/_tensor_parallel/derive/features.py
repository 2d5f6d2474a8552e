"""Numbering the indices along the dims of weights, and joining those that must lie on one device.

A tensor's labels have its shape, and say which index of which weight each element came from, or 0 for none.
They are expanded along the dims where they do not vary, so they take little memory.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Indices = NDArray[np.int32]


class Axis(NamedTuple):
    """One dim of one weight."""

    weight: str
    dim: int


def narrowed(labels: torch.Tensor) -> torch.Tensor:
    """The labels with length 1 on each expanded dim."""
    shape = [length if step else 1 for length, step in zip(labels.shape, labels.stride(), strict=True)]
    return labels.as_strided(shape, labels.stride())


def varies(labels: torch.Tensor, dim: int) -> bool:
    return labels.shape[dim] > 1 and labels.stride(dim) != 0


def compact(labels: torch.Tensor) -> torch.Tensor:
    """The same labels, expanded along each dim where they do not vary."""
    small = narrowed(labels)
    for dim in range(small.ndim):
        if small.shape[dim] > 1 and bool((small == small.narrow(dim, 0, 1)).all()):
            small = small.narrow(dim, 0, 1)
    return small.clone().expand(labels.shape)


class Features:
    """A union-find over the indices of all axes. A set of joined indices is a unit, such as a head."""

    def __init__(self) -> None:
        self.spans: dict[Axis, range] = {}
        self.whole: set[Axis] = set()  # the axes that cannot be split
        self._axes: list[Axis] = []
        self._parents = np.zeros(1, np.int32)
        self._starts = np.zeros(0, np.int32)
        self._count = 1

    def labels(self, axis: Axis, length: int) -> torch.Tensor:
        """The labels of an axis's indices, which are numbered when it is first seen."""
        if axis not in self.spans:
            self.spans[axis] = range(self._count, self._count + length)
            self._axes.append(axis)
            self._starts = np.append(self._starts, self._count)
            self._count += length
            if self._count > len(self._parents):
                more = np.arange(len(self._parents), self._count * 3 // 2, dtype=np.int32)
                self._parents = np.concatenate([self._parents, more])
        return torch.arange(self.spans[axis].start, self.spans[axis].stop, dtype=torch.int32)

    def axes_of(self, labels: torch.Tensor | Indices) -> list[Axis]:
        """The axes that these labels belong to."""
        flat = np.asarray(narrowed(labels) if isinstance(labels, torch.Tensor) else labels).ravel()
        flat = flat[flat > 0]
        if not len(flat):
            return []
        first, last = np.searchsorted(self._starts, [flat.min(), flat.max()], "right")
        found = [first] if first == last else np.unique(np.searchsorted(self._starts, flat, "right"))
        return [self._axes[index - 1] for index in found]

    def roots(self, indices: NDArray[np.integer] | list[int]) -> Indices:
        """For each index, the lowest index of its unit."""
        found = self._parents[indices]
        while not np.array_equal(above := self._parents[found], found):
            found = above
        self._parents[indices] = found
        return found

    def join(self, first: torch.Tensor, second: torch.Tensor) -> None:
        """Join labels element by element."""
        a, b = (x.ravel() for x in np.broadcast_arrays(narrowed(first).numpy(), narrowed(second).numpy()))
        apart = (a != b) & (a > 0) & (b > 0)
        while apart.any():
            a, b = self.roots(a[apart]), self.roots(b[apart])
            apart = a != b
            np.minimum.at(self._parents, np.maximum(a, b)[apart], np.minimum(a, b)[apart])

    def mix(self, labels: torch.Tensor, dims: Iterable[int]) -> torch.Tensor:
        """Join the labels along some dims, and return them narrowed, with length 1 there."""
        small = narrowed(labels)
        dims = [dim for dim in dims if small.shape[dim] > 1]
        if not dims:
            return small
        mixed = small.amax(dims, keepdim=True)
        self.join(small, mixed)
        return mixed

    def keep_whole(self, labels: torch.Tensor) -> None:
        """Forbid splitting the axes that these labels belong to."""
        self.whole.update(self.axes_of(labels))

    def is_whole(self, labels: torch.Tensor) -> bool:
        return self.whole.issuperset(self.axes_of(labels))

    def families(self) -> list[dict[Axis, Indices]]:
        """The sets of axes that are split together or not at all, with the unit of each index."""
        units = {
            axis: self.roots(np.arange(span.start, span.stop))
            for axis, span in self.spans.items()
            if axis not in self.whole
        }
        family_of: dict[Axis, set[Axis]] = {}
        for axis in self.whole:  # an axis that is joined to a whole one has a root there, or the reverse
            span = self.spans[axis]
            for other in self.axes_of(self.roots(np.arange(span.start, span.stop))):
                family_of[other] = {other, axis}
        for axis, roots in units.items():
            members = set().union(*(family_of.get(other, {other}) for other in (axis, *self.axes_of(roots))))
            family_of |= dict.fromkeys(members, members)
        distinct = {id(family_of[axis]): family_of[axis] for axis in units}.values()
        return [
            {axis: units[axis] for axis in sorted(members, key=lambda axis: self.spans[axis].start)}
            for members in distinct
            if members.isdisjoint(self.whole)
        ]
