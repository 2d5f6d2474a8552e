"""The normal form of a tensor's placements on a whole mesh."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

from dtorch_core._errors import PlacementError
from dtorch_core._layout.mesh import DeviceMesh
from dtorch_core._layout.placement import Cut, Partial, Placement, Replicate, Shard, cut_pieces, describe_cuts
from dtorch_core._layout.ranges import Ranges, Region

Kind = int | str | None
"""A placement without its cut: the sharded tensor dim, a Partial's reduce op, or None for Replicate."""


def kind_of(placement: Placement) -> Kind:
    """The Kind of a placement."""
    if isinstance(placement, Shard):
        return placement.dim
    return placement.reduce_op if isinstance(placement, Partial) else None


def subdivide(pieces: Cut, shard: Shard, count: int) -> Cut:
    """Cut every piece again, for one more mesh dim."""
    cuts = cut_pieces(shard, [piece.size for piece in pieces], count)
    return tuple([piece.pick(part) for piece, cut in zip(pieces, cuts, strict=True) for part in cut])


class Layout(NamedTuple):
    """A tensor's placements in normal form: which indices each device holds.

    `kinds` has an entry for each mesh dim, and `pieces` for each tensor dim: None if it is whole, or else the
    Ranges at each position of the mesh dims that shard it, in row-major order. `stored` has the mesh dims of
    its `Shard(stored=True)`.
    """

    kinds: tuple[Kind, ...]
    pieces: tuple[Cut | None, ...]
    stored: tuple[int, ...] = ()

    @classmethod
    def replicated(cls, mesh: DeviceMesh, ndim: int) -> Layout:
        return cls((None,) * mesh.ndim, (None,) * ndim)

    @classmethod
    def of(cls, placements: Sequence[Placement] | None, mesh: DeviceMesh, shape: Sequence[int]) -> Layout:
        """Check placements that a user wrote, and put them in normal form."""
        if placements is None:
            return cls.replicated(mesh, len(shape))
        check_placements(placements, mesh, len(shape))
        kinds: list[Kind] = []
        pieces: list[Cut | None] = [None] * len(shape)
        for placement, count in zip(placements, mesh.shape, strict=True):
            if isinstance(placement, Shard):
                dim = placement.dim % len(shape)
                pieces[dim] = subdivide(pieces[dim] or (Ranges.span(0, shape[dim]),), placement, count)
                kinds.append(dim)
            else:
                kinds.append(kind_of(placement))
        stored = [
            k for k, placement in enumerate(placements) if isinstance(placement, Shard) and placement.stored
        ]
        return cls(tuple(kinds), tuple(pieces), tuple(stored))

    @property
    def reduce_op(self) -> str | None:
        return next((kind for kind in self.kinds if isinstance(kind, str)), None)

    def mesh_dims(self, kind: Kind) -> tuple[int, ...]:
        return tuple([mesh_dim for mesh_dim, own in enumerate(self.kinds) if own == kind])

    def reduced(self) -> Layout:
        """This layout with Replicate in place of Partial."""
        return self._replace(kinds=tuple([None if isinstance(kind, str) else kind for kind in self.kinds]))

    def storing(self, mesh_dims: Iterable[int]) -> Layout:
        """This layout, with its shards stored on just these mesh dims."""
        return self._replace(stored=tuple(sorted(k for k in mesh_dims if isinstance(self.kinds[k], int))))

    def gathered(self, mesh: DeviceMesh) -> Layout:
        """This layout with Replicate in place of its stored shards."""
        pieces = list(self.pieces)
        for dim, cut in enumerate(self.pieces):
            cutting = self.mesh_dims(dim)
            joined: dict[tuple[int, ...], Ranges] = {}
            for at, piece in zip(product(*(range(mesh.shape[k]) for k in cutting)), cut or (), strict=False):
                rest = tuple(
                    [position for k, position in zip(cutting, at, strict=True) if k not in self.stored]
                )
                joined[rest] = joined.get(rest, piece) | piece
            pieces[dim] = None if () in joined else tuple(joined.values()) or None
        kinds = [None if k in self.stored else kind for k, kind in enumerate(self.kinds)]
        return Layout(tuple(kinds), tuple(pieces))

    def region(self, mesh: DeviceMesh, shape: Sequence[int], coordinate: Sequence[int]) -> Region:
        """The indices that the device at `coordinate` holds."""
        positions = [0] * len(shape)
        for kind, count, position in zip(self.kinds, mesh.shape, coordinate, strict=True):
            if isinstance(kind, int):
                positions[kind] = positions[kind] * count + position
        held = zip(self.pieces, positions, shape, strict=True)
        return tuple([cut[at] if cut else Ranges.span(0, length) for cut, at, length in held])

    def placements(self, mesh: DeviceMesh) -> tuple[Placement, ...]:
        return tuple(self._placement(mesh, mesh_dim) for mesh_dim in range(mesh.ndim))

    def _placement(self, mesh: DeviceMesh, mesh_dim: int) -> Placement:
        kind = self.kinds[mesh_dim]
        if not isinstance(kind, int):
            return Replicate() if kind is None else Partial(kind)
        count = mesh.shape[mesh_dim]
        inner = math.prod(mesh.shape[other] for other in self.mesh_dims(kind) if other > mesh_dim)
        parts = _merge(self.pieces[kind] or (), inner)
        cuts = tuple(
            tuple(outer.locate(part) for part in parts[k * count : (k + 1) * count])
            for k, outer in enumerate(_merge(parts, count))
        )
        return describe_cuts(kind, len(self.pieces), cuts, mesh_dim in self.stored)


def _merge(pieces: Sequence[Ranges], count: int) -> list[Ranges]:
    """Join each run of `count` pieces."""
    runs = (pieces[k : k + count] for k in range(0, len(pieces), count))
    return [Ranges(pair for piece in run for pair in piece) for run in runs]


def check_placements(placements: Sequence[Placement], mesh: DeviceMesh, ndim: int) -> None:
    """Raise PlacementError unless these placements suit a tensor of `ndim` dims on `mesh`."""
    if not isinstance(mesh, DeviceMesh):
        raise PlacementError(f"expected a dt.DeviceMesh, not {mesh!r}")
    if not isinstance(placements, Sequence) or not all(
        isinstance(p, Shard | Replicate | Partial) for p in placements
    ):
        raise PlacementError(
            f"placements must be a list of dt.Shard, dt.Replicate and dt.Partial, not {placements!r}"
        )
    if len(placements) != mesh.ndim:
        raise PlacementError(f"{mesh} needs {mesh.ndim} placements, one for each dim, not {list(placements)}")
    for placement in placements:
        if isinstance(placement, Shard) and not -ndim <= placement.dim < ndim:
            raise PlacementError(f"{placement} is out of range for a tensor of {ndim} dims")
    if len({p.reduce_op for p in placements if isinstance(p, Partial)}) > 1:
        raise PlacementError(f"a tensor can carry only one kind of Partial, not {list(placements)}")
