"""A tensor in the graph."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from dtorch_core._layout.layout import Layout
from dtorch_core._layout.mesh import DeviceMesh
from dtorch_core._layout.placement import Placement
from dtorch_core._layout.ranges import Region
from dtorch_core._layout.spec import Spec
from dtorch_core._layout.tensor_meta import TensorMeta


class Link(Protocol):
    """What an operand knows of a node of the graph, which is an `extend.Node`."""

    @property
    def inputs(self) -> Sequence[object]: ...

    @property
    def outputs(self) -> Sequence[object]: ...


class Operand:
    """A tensor as an operator sees it in inference: a global shape, strides, dtype and placements.

    It holds no data. In the graph it is one version of one view of a storage, whose shards the workers keep
    under `handle`. A write makes a new Operand with the same `storage` and the next `version`.
    """

    # Class-level defaults, since the hot path makes an operand for every call.
    handle: Any = None  # an `extend.Handle`, or None for a placeholder, which is in no graph
    version = 0
    reduced: Operand | None = None  # of a Partial: its copy with the reduction done
    _storage: object = None

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @classmethod
    def of(cls, meta: TensorMeta, mesh: DeviceMesh, placements: Sequence[Placement] | None = None) -> Operand:
        """A placeholder outside any graph, to run inference on. By default it is replicated."""
        return cls(Spec.of(meta, mesh, Layout.of(placements, mesh, meta.shape)))

    def ranges(self, device: int) -> Region:
        """The indices of each dim that the mesh's device number `device`, in row-major order, holds."""
        return self.spec.region(device)

    @property
    def storage(self) -> object:
        """A token that all operands in the same memory share."""
        return self._storage or self.handle or self

    def _pending_nodes(self) -> list[Link]:
        entries: list[Any] = self.handle.__callback__.__self__ if self.handle else []
        return [entry for entry in entries[:] if not isinstance(entry, weakref.ref)]

    @property
    def producer(self) -> Link | None:
        """The node that makes it, until that is handed to the workers."""
        return next((node for node in self._pending_nodes() if self.handle in node.outputs), None)

    @property
    def consumers(self) -> list[Link]:
        """The nodes that read it and have not been handed to the workers yet."""
        return [node for node in self._pending_nodes() if self.handle in node.inputs]

    @property
    def meta(self) -> TensorMeta:
        """The global shape, strides and dtype."""
        return self.spec.meta

    @property
    def shape(self) -> tuple[int, ...]:
        """The global shape."""
        return self.spec.meta.shape

    @property
    def stride(self) -> tuple[int, ...]:
        """The global strides, in elements."""
        return self.spec.meta.stride

    @property
    def dtype(self) -> torch.dtype:
        """The type of the elements."""
        return self.spec.meta.dtype

    @property
    def ndim(self) -> int:
        """The number of dims."""
        return len(self.spec.meta.shape)

    @property
    def device_mesh(self) -> DeviceMesh:
        """The mesh that it lies on."""
        return self.spec.mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        """Its placement on each mesh dim."""
        return self.spec.placements

    def __repr__(self) -> str:
        return f"Operand({self.spec})"
