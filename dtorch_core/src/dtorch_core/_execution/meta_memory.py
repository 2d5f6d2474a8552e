"""The memory that a program would take under the `meta` executor, from its specs alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from dtorch_core._execution.memory import DeviceMemory, MemoryStats
from dtorch_core._graph.graph import Handle, Node
from dtorch_core._layout.mesh import Device
from dtorch_core._layout.spec import Spec

_CACHED_SPECS = 8192


class _Group:
    """Devices that have held equal bytes of every tensor so far. One sum serves all, however many."""

    def __init__(self, devices: set[Device], now: int = 0, peak: int = 0) -> None:
        self.devices, self.now, self.peak = devices, now, peak


class _Storage:
    holders = 0

    def __init__(self, spec: Spec) -> None:
        self.spec = spec


class MemorySimulator:
    """Follows nodes and frees as the workers would: a storage lives until its last view is freed."""

    def __init__(self) -> None:
        self._groups: dict[Device, _Group] = {}
        self._peaks: dict[Device, int] = {}  # from before another member's reset restarted the group's
        self._storages: dict[Handle | None, _Storage] = {}
        self._shards: dict[Spec, Sequence[tuple[_Group, int]]] = {}

    def run(self, node: Node) -> None:
        bases = {position: node.inputs[source] for position, source, _ in node.inferred.shared}
        for position, (handle, spec) in enumerate(zip(node.outputs, node.inferred.outputs, strict=True)):
            storage = self._storages.get(bases.get(position))
            if storage is None:
                storage = _Storage(spec)
                for group, size in self._shards_of(spec):
                    group.now += size
                    group.peak = max(group.peak, group.now)
            storage.holders += 1
            self._storages[handle] = storage

    def free(self, handle: Handle) -> None:
        storage = self._storages.pop(handle, None)
        if storage is not None:
            storage.holders -= 1
            for group, size in () if storage.holders else self._shards_of(storage.spec):
                group.now -= size

    def stats(self, device: Device, reset_peak: bool) -> MemoryStats:
        group = self._groups.get(device) or _Group(set())
        peak = max(group.peak, self._peaks.get(device, 0))
        if reset_peak:
            for member in group.devices if group.peak > group.now else ():
                self._peaks[member] = max(group.peak, self._peaks.get(member, 0))
            group.peak, self._peaks[device] = group.now, 0
        return MemoryStats(group.now, peak, group.now, peak)

    def _shards_of(self, spec: Spec) -> Sequence[tuple[_Group, int]]:
        shards = self._shards.get(spec)
        if shards is None:
            alike: defaultdict[tuple[_Group | None, int], set[Device]] = defaultdict(set)
            for device, count in zip(spec.mesh.devices, spec.local_counts, strict=True):
                alike[self._groups.get(device), count * spec.meta.dtype.itemsize].add(device)
            shards = [(self._split(group, devices), size) for (group, size), devices in alike.items()]
            if len(self._shards) >= _CACHED_SPECS:
                self._shards.clear()
            self._shards[spec] = shards
        return shards

    def _split(self, group: _Group | None, devices: set[Device]) -> _Group:
        """A group of just these devices, which are all in `group` or all new."""
        if group is None:
            part = _Group(devices)
        elif devices == group.devices:
            return group
        else:
            part = _Group(devices, group.now, group.peak)
            group.devices -= devices
            self._shards.clear()
        self._groups.update(dict.fromkeys(devices, part))
        return part


class SimulatedMemory(DeviceMemory):
    """One device's figures in a MemorySimulator."""

    def __init__(self, simulator: MemorySimulator, device: Device) -> None:
        self._simulator, self._device = simulator, device

    def stats(self, reset_peak: bool = False) -> MemoryStats:
        return self._simulator.stats(self._device, reset_peak)
