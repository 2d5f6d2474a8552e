"""Which indices of a tensor each device holds, as a value that attention can edit and move a tensor to."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import cast

import torch

import dtorch_core as dt

Cut = tuple[dt.Ranges, ...]
"""The indices of one dim that each device holds, in the mesh's row-major order."""


@dataclass(frozen=True)
class Sharding:
    """Which indices of a tensor each device of a mesh holds.

    `sharded` has the tensor dim that each mesh dim shards, or None. `cuts` has each sharded dim's Cut. Tensor
    dims count from the right, so that a mask's line up with the queries'.
    """

    mesh: dt.DeviceMesh
    sharded: tuple[int | None, ...]
    cuts: dict[int, Cut]

    @classmethod
    def of(cls, x: dt.Operand) -> Sharding:
        sharded = tuple(p.dim - x.ndim if isinstance(p, dt.Shard) else None for p in x.placements)
        regions = [x.ranges(device) for device in range(x.device_mesh.size())]
        cuts = {dim: tuple(region[dim] for region in regions) for dim in sharded if dim is not None}
        return cls(x.device_mesh, sharded, cuts)

    def mesh_dims(self, dim: int) -> list[int]:
        return [mesh_dim for mesh_dim, own in enumerate(self.sharded) if own == dim]

    def cut(self, dim: int, length: int) -> Cut:
        return self.cuts.get(dim) or (dt.Ranges.span(0, length),) * self.mesh.size()

    def keeping(self, wanted: Callable[[int], bool]) -> Sharding:
        """This sharding of the `wanted` tensor dims, with the others whole."""
        sharded = tuple(dim if dim is not None and wanted(dim) else None for dim in self.sharded)
        return Sharding(self.mesh, sharded, {dim: cut for dim, cut in self.cuts.items() if wanted(dim)})

    def with_cut(self, dim: int, cut: Iterable[dt.Ranges], mesh_dims: Iterable[int]) -> Sharding:
        """This sharding, but with `dim` cut as given, by just these mesh dims."""
        rest, chosen = self.keeping(lambda other: other != dim), set(mesh_dims)
        sharded = tuple(dim if mesh_dim in chosen else own for mesh_dim, own in enumerate(rest.sharded))
        return Sharding(self.mesh, sharded, rest.cuts | ({dim: tuple(cut)} if chosen else {}))

    def whole_along(self, mesh_dim: int) -> Sharding:
        """The sharding after an all-gather along a mesh dim."""
        dim = self.sharded[mesh_dim]
        if dim is None:
            return self
        groups = [self._peers(device, mesh_dim) for device in range(self.mesh.size())]
        held = {
            peers: dt.Ranges(pair for peer in peers for pair in self.cuts[dim][peer]) for peers in set(groups)
        }
        cut = [held[peers] for peers in groups]
        return self.with_cut(dim, cut, set(self.mesh_dims(dim)) - {mesh_dim})

    def split_along(self, mesh_dim: int, dim: int, length: int, block: int = 1) -> Sharding:
        """The sharding after each device's part of `dim` is dealt out along a mesh dim, in blocks."""
        count, cut = self.mesh.shape[mesh_dim], []
        for held, coordinate in zip(self.cut(dim, length), self.mesh.coordinates, strict=True):
            start, stop = (-(-held.size // block * (coordinate[mesh_dim] + end) // count) for end in (0, 1))
            cut.append(held.pick(dt.Ranges.span(start * block, stop * block)))
        return self.with_cut(dim, cut, [*self.mesh_dims(dim), mesh_dim])

    def shifted(self, mesh_dim: int) -> Sharding:
        """The sharding after each device passes its shard to the next one around a mesh dim."""
        dim = self.sharded[mesh_dim]
        assert dim is not None
        places = enumerate(self.mesh.coordinates)
        cut = [self.cuts[dim][self._peers(device, mesh_dim)[at[mesh_dim] - 1]] for device, at in places]
        return self.with_cut(dim, cut, self.mesh_dims(dim))

    def _peers(self, device: int, mesh_dim: int) -> range:
        step = math.prod(self.mesh.shape[mesh_dim + 1 :])
        first = device - self.mesh.coordinates[device][mesh_dim] * step
        return range(first, first + self.mesh.shape[mesh_dim] * step, step)

    def move(self, tensor: torch.Tensor) -> torch.Tensor:
        """Redistribute a distributed tensor to this sharding."""
        return cast(dt.Tensor, tensor).redistribute(placements=self.placements(tensor.shape))

    def placements(self, shape: Sequence[int]) -> list[dt.Placement]:
        placements: list[dt.Placement] = [dt.Replicate()] * self.mesh.ndim
        inner = self
        for mesh_dim, dim in reversed(list(enumerate(self.sharded))):
            if dim is None:
                continue
            outer = inner.whole_along(mesh_dim)
            pieces, earlier = outer.cut(dim, shape[dim]), outer.mesh_dims(dim)
            ranges = [
                [pieces[device].locate(inner.cuts[dim][peer]) for peer in self._peers(device, mesh_dim)]
                for device, coordinate in enumerate(self.mesh.coordinates)
                if not any(at for other, at in enumerate(coordinate) if other not in earlier)
            ]
            placements[mesh_dim], inner = dt.Shard(dim, ranges=ranges), outer
        return placements
