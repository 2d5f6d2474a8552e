"""A tensor in the graph."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import TYPE_CHECKING

import torch

from dtorch_core._layout.layout import Layout
from dtorch_core._layout.mesh import DeviceMesh
from dtorch_core._layout.meta import TensorMeta
from dtorch_core._layout.placement import Placement
from dtorch_core._layout.ranges import Region
from dtorch_core._layout.spec import Spec

if TYPE_CHECKING:
    from dtorch_core._graph.graph import Node

ABSENT = 0
"""The id that stands for an optional input which was not given."""

next_id = count(1).__next__


class Operand:
    """One version of one view of a storage. It holds no data: the workers know its shards by `id`.

    A write to a tensor makes a new Operand with the same `storage` and the next `version`. `producer` and
    `consumers` are the nodes that have not been handed to the workers yet.
    """

    # Class-level defaults keep the constructor, which runs for every call, to two stores.
    producer: Node | None = None
    version = 0
    reduced: Operand | None = None  # of a Partial: its copy with the reduction done
    _storage: int | None = None
    _consumers: list[Node] | None = None

    def __init__(self, spec: Spec) -> None:
        self.id = next_id()
        self.spec = spec

    @classmethod
    def of(cls, meta: TensorMeta, mesh: DeviceMesh, placements: Sequence[Placement] | None = None) -> Operand:
        """A stand-in outside any graph, to run inference on. By default it is replicated."""
        return cls(Spec.of(meta, mesh, Layout.of(placements, mesh, meta.shape)))

    def ranges(self, device: int) -> Region:
        """The indices of each dim that the mesh's device number `device`, in row-major order, holds."""
        return self.spec.region(device)

    @property
    def storage(self) -> int:
        """The id of the operand that allocated this memory."""
        return self._storage or self.id

    @property
    def consumers(self) -> tuple[Node, ...]:
        return tuple(self._consumers or ())

    @property
    def meta(self) -> TensorMeta:
        return self.spec.meta

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.meta.shape

    @property
    def stride(self) -> tuple[int, ...]:
        return self.spec.meta.stride

    @property
    def dtype(self) -> torch.dtype:
        return self.spec.meta.dtype

    @property
    def ndim(self) -> int:
        return len(self.spec.meta.shape)

    @property
    def device_mesh(self) -> DeviceMesh:
        return self.spec.mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        return self.spec.placements

    def __repr__(self) -> str:
        return f"Operand(%{self.id}: {self.spec})"
