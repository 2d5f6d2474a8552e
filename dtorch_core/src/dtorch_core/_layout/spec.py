"""Everything that inference knows of a distributed tensor, interned so that it hashes by identity."""

from __future__ import annotations

import math
import threading
import weakref
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from dtorch_core._errors import DTorchError, PlacementError
from dtorch_core._layout.layout import Layout
from dtorch_core._layout.mesh import DeviceMesh
from dtorch_core._layout.placement import Placement
from dtorch_core._layout.ranges import Region, region_shape
from dtorch_core._layout.tensor_meta import TensorMeta, dense_stride

_FIRST_SWEEP = 1024
_Key = tuple[TensorMeta, DeviceMesh, Layout]


class _Interned:
    """The living specs. A WeakValueDictionary's callback is Python code, and would swallow a Ctrl-C."""

    def __init__(self) -> None:
        self.refs: dict[_Key, weakref.ref[Spec]] = {}
        self._sweep_at = _FIRST_SWEEP
        self._lock = threading.RLock()

    def find(self, key: _Key) -> Spec | None:
        ref = self.refs.get(key)
        return ref() if ref else None

    def add(self, key: _Key) -> Spec:
        with self._lock:
            if len(self.refs) >= self._sweep_at:
                self.refs = {old: ref for old, ref in self.refs.items() if ref()}
                self._sweep_at = _FIRST_SWEEP + 2 * len(self.refs)
            spec = self.find(key) or Spec(*key)
            self.refs[key] = weakref.ref(spec)
            return spec


_interned = _Interned()


class Spec:
    """A distributed tensor's meta, mesh and layout. Make one with `Spec.of`, so that equal specs are one."""

    def __init__(self, meta: TensorMeta, mesh: DeviceMesh, layout: Layout) -> None:
        self.meta = meta
        self.mesh = mesh
        self.layout = layout
        self.partial = layout.reduce_op is not None
        self.large = meta.nbytes >= 1 << 20
        self.retired: str | None = None  # why its tensors have no data
        self.wrapper_args: tuple[Any, ...] | None = None  # kept here to save the hot path a lookup
        self._regions: dict[int, Region] = {}

    @staticmethod
    def of(meta: TensorMeta, mesh: DeviceMesh, layout: Layout | None = None) -> Spec:
        key = (meta, mesh, layout or Layout.replicated(mesh, meta.ndim))
        spec = _interned.find(key)
        if spec is None:
            if key[2].reduce_op in ("max", "min") and meta.dtype.is_complex:
                raise PlacementError(f"complex numbers have no order, so no Partial({key[2].reduce_op!r})")
            spec = _interned.add(key)
        return spec

    def moved(self, layout: Layout, mesh: DeviceMesh | None = None) -> Spec:
        """The spec of the same tensor in another layout, or on another mesh."""
        return Spec.of(self.meta, mesh or self.mesh, layout)

    def check_live(self) -> None:
        """Raise if its tensors have lost their data, after `dt.shutdown()` or a fork."""
        if self.retired:
            raise DTorchError(f"this tensor {self.retired}")

    @cached_property
    def placements(self) -> tuple[Placement, ...]:
        return self.layout.placements(self.mesh)

    @cached_property
    def whole(self) -> bool:
        """Whether every device holds the whole value."""
        return all(kind is None or n == 1 for kind, n in zip(self.layout.kinds, self.mesh.shape, strict=True))

    def region(self, index: int) -> Region:
        """The indices that the mesh's device number `index`, in row-major order, holds."""
        region = self._regions.get(index)
        if region is None:
            region = self.layout.region(self.mesh, self.meta.shape, self.mesh.coordinates[index])
            self._regions[index] = region
        return region

    def local_shape(self, index: int) -> tuple[int, ...]:
        return region_shape(self.region(index))

    @cached_property
    def local_counts(self) -> tuple[int, ...]:
        """How many elements each device holds."""
        if self.whole:
            return (self.meta.numel,) * self.mesh.size()
        return tuple([math.prod(self.local_shape(index)) for index in range(self.mesh.size())])

    def local_meta(self, index: int) -> TensorMeta:
        """The meta of a new shard. It keeps the global order of dims, so every global view is legal on it.

        Broadcast dims go outermost, since kernels are chosen by whether a dim's stride is 1.
        """
        shape, order = self.local_shape(index), self.meta.dim_order
        if self.meta.overlaps:
            order.sort(key=lambda dim: bool(self.meta.stride[dim]))
        return TensorMeta(shape, dense_stride(shape, order), self.meta.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Spec.of, (self.meta, self.mesh, self.layout)

    def __repr__(self) -> str:
        return f"{str(self.meta.dtype).removeprefix('torch.')}{list(self.meta.shape)} {list(self.placements)}"


def retire_specs(reason: str) -> None:
    """Mark the specs of all present tensors as dead. They then miss every cache, and a miss checks them."""
    global _interned
    old, _interned = _interned, _Interned()
    for ref in list(old.refs.values()):
        if spec := ref():
            spec.retired = reason


def allocate(meta: TensorMeta, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device=device)


@dataclass(frozen=True)
class ShardInfo:
    """What `Operator.compute` may know of the device that it runs on.

    Attributes:
        device: Where to allocate.
        coordinate: The device's position in the mesh.
        input_ranges: `input_ranges[i][d]` is the `Ranges` of global indices of dim `d` that the shard of
            input `i` holds. The entry of an absent optional input is None.
        output_ranges: The same for each output.
        memory: The device's `DeviceMemory`, for an operator with no tensors at all. Otherwise None.
    """

    device: torch.device
    coordinate: tuple[int, ...]
    input_ranges: tuple[Any, ...]
    output_ranges: tuple[Region, ...]
    memory: Any = field(default=None, compare=False, repr=False)

    @cached_property
    def input_shapes(self) -> tuple[Any, ...]:
        """The shape of each input's shard, or None for an absent input."""
        return tuple(None if region is None else region_shape(region) for region in self.input_ranges)

    @cached_property
    def output_shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shape that each output's shard must have."""
        return tuple(region_shape(region) for region in self.output_ranges)
