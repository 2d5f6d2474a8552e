"""How a tensor lies along one mesh dim, as users write it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import index
from typing import Any, NamedTuple

from dtorch_core._errors import PlacementError
from dtorch_core._layout.ranges import Ranges, chunk_sizes, consecutive

Cut = tuple[Ranges, ...]
"""The indices of one tensor dim that each position of a mesh dim holds."""

REDUCE_OPS = ("sum", "max", "min")


class Placement:
    """How a tensor lies along one mesh dim: the base of `Shard`, `Replicate` and `Partial`."""

    def is_shard(self, dim: int | None = None) -> bool:
        """Whether it is a Shard, of tensor dim `dim` if that is given."""
        return isinstance(self, Shard) and dim in (None, self.dim)

    def is_replicate(self) -> bool:
        """Whether it is Replicate."""
        return isinstance(self, Replicate)

    def is_partial(self, reduce_op: str | None = None) -> bool:
        """Whether it is a Partial, with this `reduce_op` if that is given."""
        return isinstance(self, Partial) and reduce_op in (None, self.reduce_op)


@dataclass(frozen=True)
class Replicate(Placement):
    """Every device holds the whole value."""


@dataclass(frozen=True)
class Partial(Placement):
    """The value is a pending reduction of what the devices hold. `reduce_op` is "sum", "max" or "min"."""

    reduce_op: str = "sum"

    def __post_init__(self) -> None:
        if self.reduce_op not in REDUCE_OPS:
            raise PlacementError(f"reduce_op must be one of {REDUCE_OPS}, not {self.reduce_op!r}")

    def __repr__(self) -> str:
        return "Partial()" if self.reduce_op == "sum" else f"Partial({self.reduce_op!r})"


class _Origin(NamedTuple):
    """The exact cuts of the tensor that a Shard was read from. With `Shard(ranges=)`, `ndim` is 0."""

    ndim: int
    cuts: tuple[Cut, ...]  # one for each piece that outer mesh dims leave
    irregular: bool  # the pieces are cut in different ways, so only `cuts` can describe them


def _counts(values: object, name: str) -> tuple[int, ...]:
    if not isinstance(values, Sequence) or any(type(value) is not int or value < 0 for value in values):
        raise PlacementError(f"{name} must be a sequence of integers from 0 up, not {values!r}")
    return tuple(values)


def _checked_cuts(ranges: Any) -> tuple[Cut, ...]:
    try:
        cuts = tuple(
            tuple(Ranges((index(start), index(stop)) for start, stop in held) for held in cut)
            for cut in ranges
        )
    except (TypeError, ValueError):
        cuts = ()
    if len({len(cut) for cut in cuts}) != 1:
        raise PlacementError(
            f"ranges needs, for each piece, a list of (start, stop) pairs for each device, not {ranges!r}"
        )
    for cut, length in zip(cuts, _lengths(cuts), strict=True):
        if Ranges(pair for held in cut for pair in held) != Ranges.span(0, length):
            raise PlacementError(f"ranges must give each index of a piece to exactly one device, not {cut}")
    return cuts


@dataclass(frozen=True, eq=False, init=False)
class Shard(Placement):
    """Each device holds a part of tensor dim `dim`, by default as `torch.chunk` cuts it.

    `sizes` gives each device's length outright. `block` allows cuts only at its multiples. `groups` is a
    number of equal segments, or their lengths, and each segment is cut by itself; `sizes` then applies to
    every segment, or has one row for each.

    `ranges` replaces those three, for any cut at all. For each piece that earlier mesh dims leave of the dim,
    it has each device's `(start, stop)` pairs, counted within that piece.

    `stored` is for a weight that is cut only to save memory. A call that applies it to another tensor gathers
    it first, and frees the copy after. Its views, casts and elementwise results stay cut, and are stored too.

    A Shard read from a tensor equals every Shard that would cut that tensor alike, stored or not.
    """

    dim: int
    sizes: tuple[int, ...] | tuple[tuple[int, ...], ...] | None
    block: int
    groups: int | tuple[int, ...]
    _origin: _Origin | None
    stored: bool = False

    def __init__(
        self,
        dim: int,
        *,
        sizes: Sequence[int] | Sequence[Sequence[int]] | None = None,
        block: int = 1,
        groups: int | Sequence[int] = 1,
        ranges: Sequence[Sequence[Sequence[tuple[int, int]]]] | None = None,
        stored: bool = False,
    ) -> None:
        if type(dim) is not int:
            raise PlacementError(f"Shard needs an integer dim, not {dim!r}")
        if type(block) is not int or block < 1:
            raise PlacementError(f"block must be a positive integer, not {block!r}")
        if type(groups) is not int or groups < 1:
            groups = _counts(groups, "groups, unless a positive integer,")
        if isinstance(sizes, Sequence) and sizes and isinstance(sizes[0], Sequence):
            sizes = tuple(_counts(row, "each row of sizes") for row in sizes)
        elif sizes is not None:
            sizes = _counts(sizes, "sizes")
        if ranges is not None and (sizes, block, groups) != (None, 1, 1):
            raise PlacementError("ranges gives the whole cut, so it takes no sizes, block or groups")
        if type(stored) is not bool:
            raise PlacementError(f"stored must be True or False, not {stored!r}")
        origin = None if ranges is None else _Origin(0, _checked_cuts(ranges), irregular=True)
        self.__dict__.update(dim=dim, sizes=sizes, block=block, groups=groups, _origin=origin, stored=stored)

    def _fields(self) -> tuple[object, ...]:
        irregular = self._origin.cuts if self._origin and self._origin.irregular else None
        return self.dim, self.sizes, self.block, self.groups, irregular

    def _was_read(self) -> bool:
        return bool(self._origin and self._origin.ndim)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Shard):
            return NotImplemented
        if self._fields() == other._fields():
            return True
        if self._was_read() == other._was_read():
            return False
        known, written = (self, other) if self._was_read() else (other, self)
        assert known._origin is not None
        ndim, cuts, _ = known._origin
        return written.dim in (known.dim, known.dim - ndim) and _reproduces(written, cuts)

    def __hash__(self) -> int:
        return hash(Shard)  # equal Shards need share no field

    def __repr__(self) -> str:
        if self._origin and self._origin.irregular:
            return f"Shard({self.dim}, ranges={self._origin.cuts}{', stored=True' * self.stored})"
        defaults = {"sizes": None, "block": 1, "groups": 1, "stored": False}
        given = [
            f", {name}={getattr(self, name)}"
            for name, value in defaults.items()
            if getattr(self, name) != value
        ]
        return f"Shard({self.dim}{''.join(given)})"


def placement_key(placement: Placement) -> object:
    """A cache key: unlike `==`, it never joins Shards that would cut some tensor differently."""
    return (*placement._fields(), placement.stored) if isinstance(placement, Shard) else placement


def cut_pieces(shard: Shard, lengths: Sequence[int], count: int) -> tuple[Cut, ...]:
    """Cut each piece that the outer mesh dims leave into `count` parts."""
    origin = shard._origin
    if origin is None or not origin.irregular:
        return tuple([_cut(shard, length, count) for length in lengths])
    if _lengths(origin.cuts) != list(lengths) or len(origin.cuts[0]) != count:
        raise PlacementError(f"{shard} cannot cut pieces of lengths {list(lengths)} over {count} devices")
    return origin.cuts


def _cut(shard: Shard, length: int, count: int) -> Cut:
    groups = shard.groups
    segments = (length // groups,) * groups if isinstance(groups, int) else groups
    if sum(segments) != length:
        raise PlacementError(f"the groups of {shard} do not make up a dim of length {length}")
    rows: Any
    if shard.sizes is None:
        rows = [chunk_sizes(segment, count, shard.block) for segment in segments]
    else:
        nested = shard.sizes and isinstance(shard.sizes[0], tuple)
        rows = shard.sizes if nested else [shard.sizes] * len(segments)
        if [sum(row) for row in rows] != list(segments) or any(len(row) != count for row in rows):
            wanted = length if len(segments) == 1 else segments
            raise PlacementError(f"{shard} needs {count} sizes, one a device, that add up to {wanted}")
        if any(sum(row[:k]) % shard.block and sum(row[k:]) for row in rows for k in range(count)):
            raise PlacementError(f"the sizes of {shard} cut inside a block")
    spans = consecutive([size for row in rows for size in row])
    if len(segments) == 1:
        return tuple(spans)
    return tuple(Ranges(pair for span in spans[k::count] for pair in span) for k in range(count))


def _lengths(cuts: Sequence[Cut]) -> list[int]:
    return [sum(ranges.size for ranges in cut) for cut in cuts]


def _reproduces(shard: Shard, cuts: tuple[Cut, ...]) -> bool:
    try:
        return cut_pieces(shard, _lengths(cuts), len(cuts[0])) == cuts
    except PlacementError:
        return False


def _spell(dim: int, cut: Cut) -> Shard:
    """A Shard that gives this cut. A new segment starts wherever the owners stop ascending."""
    rows: list[list[int]] = []
    previous = len(cut)
    for start, stop, owner in sorted((*pair, owner) for owner, ranges in enumerate(cut) for pair in ranges):
        if owner <= previous:
            rows.append([0] * len(cut))
        rows[-1][owner], previous = stop - start, owner
    segments = [sum(row) for row in rows] or [0]
    alike = all(row == rows[0] for row in rows)
    groups = len(segments) if alike else segments
    if all(row == chunk_sizes(sum(row), len(cut)) for row in rows):
        return Shard(dim, groups=groups)
    return Shard(dim, sizes=rows[0] if alike else rows, groups=groups)


def describe_cuts(dim: int, ndim: int, cuts: tuple[Cut, ...], stored: bool) -> Shard:
    """The Shard that a tensor reports for these cuts."""
    shard = _spell(dim, max(cuts, key=lambda cut: _lengths([cut])))
    if not _reproduces(shard, cuts):
        shard = Shard(dim)
    shard.__dict__.update(_origin=_Origin(ndim, cuts, irregular=not _reproduces(shard, cuts)), stored=stored)
    return shard
