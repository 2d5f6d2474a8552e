"""Getting from any layout to any other: which collectives, and which device sends what to which."""

from __future__ import annotations

import math
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple

import torch

from dtorch_core._layout.cost import CostModel
from dtorch_core._layout.layout import Layout
from dtorch_core._layout.placement import Shard
from dtorch_core._layout.ranges import Ranges, Region, region_shape
from dtorch_core._layout.spec import Spec

_COST = CostModel()
_NCCL_SUMS = {torch.float64, torch.float32, torch.float16, torch.bfloat16}
_NCCL_SUMS |= {torch.int64, torch.int32, torch.int8, torch.uint8}


class Route(NamedTuple):
    """One part of a new shard: where it lies in the senders' shards, and where it goes.

    Several senders are reduced, in this order on every device and in every run.
    """

    senders: tuple[int, ...]
    source: Region
    target: Region


class Transfer:
    """One collective from one spec to another. Devices are known by their row-major position in the mesh."""

    def __init__(self, source: Spec, target: Spec) -> None:
        self.source = source
        self.target = target
        self.same_mesh = source.mesh == target.mesh
        before, after = source.layout.kinds, target.layout.kinds
        self.reduced = tuple(
            dim
            for dim, kind in enumerate(before)
            if isinstance(kind, str) and not (self.same_mesh and after[dim] == kind)
        )
        # Where a sum begins, each element goes to one device and the others hold zero.
        self.spread = tuple(
            dim
            for dim, kind in enumerate(after)
            if kind == "sum" and not (self.same_mesh and before[dim] == kind)
        )
        self._routes: dict[int, list[Route]] = {}

    def routes(self, index: int) -> list[Route]:
        """The parts of the new shard of device `index`. Whatever they leave out is zero."""
        if index not in self._routes:
            self._routes[index] = self._find_routes(index)
        return self._routes[index]

    def _find_routes(self, index: int) -> list[Route]:
        source, shape = self.source, self.source.mesh.shape
        coordinate = self.target.mesh.coordinates[index]
        if any(coordinate[dim] and not (self.same_mesh and self._shards(dim)) for dim in self.spread):
            return []
        device, senders = self.target.mesh.devices[index], source.mesh.devices
        # Of several replicas read the nearest; on another mesh, share the load between them.
        near = source.mesh.coordinates[senders.index(device) if device in senders else index % len(senders)]
        fetched = [
            self._shards(dim) and not (self.same_mesh and dim in self.spread) for dim in range(len(shape))
        ]
        wanted, routes = self.target.region(index), []
        for owner in product(*(range(n) if fetched[dim] else (near[dim],) for dim, n in enumerate(shape))):
            group = product(
                *(range(n) if dim in self.reduced else (owner[dim],) for dim, n in enumerate(shape))
            )
            positions = tuple([_position(member, shape) for member in group])
            held = source.region(positions[0])
            common = [a & b for a, b in zip(held, wanted, strict=True)]
            if all(common):
                routes.append(Route(positions, _locate(held, common), _locate(wanted, common)))
        return routes

    def _shards(self, mesh_dim: int) -> bool:
        return isinstance(self.source.layout.kinds[mesh_dim], int)

    @cached_property
    def _traffic(self) -> tuple[int, tuple[int, ...]]:
        source, target = self.source.mesh, self.target.mesh
        elements, crossed = 0, set[int]()
        for index, device in enumerate(target.devices):
            for route in self.routes(index):
                remote = [sender for sender in route.senders if source.devices[sender] != device]
                elements += len(remote) * math.prod(region_shape(route.source))
                for sender in remote if self.same_mesh else ():
                    pairs = zip(source.coordinates[sender], target.coordinates[index], strict=True)
                    crossed.update(dim for dim, (a, b) in enumerate(pairs) if a != b)
        return elements * self.source.meta.dtype.itemsize, tuple(sorted(crossed))

    @cached_property
    def sums_in_transit(self) -> bool:
        """Whether it is a sum that NCCL can do. Its maximum would drop a NaN, and it lacks some dtypes."""
        source = self.source
        summed = bool(self.reduced) and source.layout.reduce_op == "sum" and source.meta.dtype in _NCCL_SUMS
        return summed and self.same_mesh and not self.spread and source.mesh.device_type == "cuda"

    @cached_property
    def bytes(self) -> int:
        """The bytes that pass between devices, over all devices. GPUs all-reduce as a ring does."""
        source, indices = self.source, range(self.source.mesh.size())
        if self.sums_in_transit and all(source.region(k) == self.target.region(k) for k in indices):
            parts = math.prod([source.mesh.shape[dim] for dim in self.reduced])
            return 2 * (parts - 1) * (sum(source.local_counts) // parts) * source.meta.dtype.itemsize
        return self.direct_bytes

    @cached_property
    def direct_bytes(self) -> int:
        """The same where no NCCL sums them on the way, so each device reads its parts from their holders."""
        apart = not self.same_mesh and set(self.source.mesh.devices).isdisjoint(self.target.mesh.devices)
        if apart and not (self.spread or self.reduced):
            return sum(self.target.local_counts) * self.source.meta.dtype.itemsize
        if self.spread or not self.same_mesh:
            return self._traffic[0]
        # Matching asks this of many transfers that never run, so it is counted without finding routes.
        parts, elements = math.prod([self.source.mesh.shape[dim] for dim in self.reduced]), 0
        for index in range(self.source.mesh.size()):
            wanted = own = 1
            for held, needed in zip(self.source.region(index), self.target.region(index), strict=True):
                size = needed.size
                wanted *= size
                own *= size if held == needed else (held & needed).size
            elements += parts * wanted - own
        return elements * self.source.meta.dtype.itemsize

    @property
    def seconds(self) -> float:
        """The time by the default cost model. A local slice counts as one byte, so that fewer steps win."""
        if not self.bytes:
            return 1 / _COST.link_bandwidth
        return _COST.collective_seconds(self.bytes // self.target.mesh.size())

    @cached_property
    def mesh_dims(self) -> tuple[int, ...]:
        """The mesh dims along which data passes. Empty for a send between meshes."""
        if not (self.same_mesh and self.bytes):
            return ()
        # Finding all routes takes the square of the devices, and mostly only one dim can be meant.
        before, after = self.source.layout, self.target.layout
        changed = [
            dim
            for dim, kind in enumerate(before.kinds)
            if self.source.mesh.shape[dim] > 1
            and (
                (before.pieces[kind], before.mesh_dims(kind)) != (after.pieces[kind], after.mesh_dims(kind))
                if isinstance(kind, int)
                else dim in self.reduced
            )
        ]
        moved = [dim for dim in changed if before.kinds[dim] != after.kinds[dim]]
        if len(changed) > len(moved) == 1 and not self.reduced:  # the others' cuts may only be spelt anew
            nearby = self.source.moved(before.storing(moved).gathered(self.source.mesh))
            changed = moved if _reduces_in_place(nearby, self.target, ()) else changed
        return tuple(changed) if len(changed) == 1 and not self.spread else self._traffic[1]

    @cached_property
    def kind(self) -> str:
        """The collective's usual name, such as "all_gather", or "local_slice" if no data passes."""
        if not self.bytes:
            return "local_slice"
        if not self.same_mesh:
            return "send"
        sharded = any(isinstance(self.target.layout.kinds[dim], int) for dim in self.mesh_dims)
        if self.reduced:
            return "reduce_scatter" if sharded else "all_reduce"
        if sharded and self._shifts():
            return "shift"
        return "all_to_all" if sharded else "all_gather"

    @cached_property
    def phases(self) -> tuple[Transfer, ...]:
        """An all-reduce as a reduce-scatter and an all-gather where those are quicker. No bit differs."""
        source, target = self.source, self.target
        parts = math.prod([source.mesh.shape[dim] for dim in self.reduced])
        if self.kind != "all_reduce" or parts < 3 or target.partial:
            return (self,)
        for dim in target.meta.dim_order:
            if target.meta.shape[dim] >= parts and target.layout.pieces[dim] is None:
                cut = [Shard(dim) if k in self.reduced else p for k, p in enumerate(target.placements)]
                middle = target.moved(Layout.of(cut, target.mesh, target.meta.shape))
                scatter, gather = Transfer(source, middle), Transfer(middle, target)
                return (scatter, gather) if scatter.seconds + gather.seconds < self.seconds else (self,)
        return (self,)

    def _shifts(self) -> bool:
        """Whether each device passes its whole shard to the next one around one mesh dim."""
        mesh, (dim, *others) = self.source.mesh, self.mesh_dims
        if others or self.source.layout.kinds != self.target.layout.kinds:
            return False
        return all(
            self.source.region(index)
            == self.target.region(
                _position((*at[:dim], (at[dim] + 1) % mesh.shape[dim], *at[dim + 1 :]), mesh.shape)
            )
            for index, at in enumerate(mesh.coordinates)
        )


def _position(coordinate: tuple[int, ...], shape: tuple[int, ...]) -> int:
    position = 0
    for at, count in zip(coordinate, shape, strict=True):
        position = position * count + at
    return position


def _locate(shard: Region, part: list[Ranges]) -> Region:
    return tuple([ranges.locate(inside) for ranges, inside in zip(shard, part, strict=True)])


@lru_cache(maxsize=2048)
def transfers(source: Spec, target: Spec) -> tuple[Transfer, ...]:
    """The collectives that turn `source` into `target`: at most a reduction and then a move."""
    direct = Transfer(source, target)
    if not direct.reduced:
        return (direct,)
    if direct.same_mesh and not direct.spread and _reduces_in_place(source, target, direct.reduced):
        return (direct,)
    kinds = tuple(None if dim in direct.reduced else kind for dim, kind in enumerate(source.layout.kinds))
    middle = Spec.of(target.meta, source.mesh, Layout(kinds, source.layout.pieces))
    return Transfer(source, middle), Transfer(middle, target)


def _reduces_in_place(source: Spec, target: Spec, reduced: tuple[int, ...]) -> bool:
    """Whether every device wants only elements that its own reduction group holds."""
    if any(isinstance(target.layout.kinds[dim], str) for dim in reduced):
        return False
    return all(
        not all(wanted := target.region(index))
        or all(a & b == b for a, b in zip(source.region(index), wanted, strict=True))
        for index in range(source.mesh.size())
    )
