"""A device's memory: asked of CUDA's allocator, counted by storage on CPUs, or worked out from specs."""

from __future__ import annotations

import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

COUNTED_BYTES = 32 * 1024  # counting a smaller result would cost a good part of its kernel's time


@dataclass(frozen=True)
class MemoryStats:
    """One device's memory in bytes. Read a field as `stats.allocated` or `stats["allocated"]`.

    `allocated` is what tensors take, and `reserved` what the allocator holds, which on a CPU is the same.
    """

    allocated: int
    peak_allocated: int
    reserved: int
    peak_reserved: int

    def __getitem__(self, name: str) -> int:
        value: int = vars(self)[name]
        return value


class DeviceMemory(ABC):
    """One device's memory counter. An operator with no tensors finds it in `shard.memory`."""

    exact = False
    """Whether it must be told of every result, however small."""

    @abstractmethod
    def stats(self, reset_peak: bool = False) -> MemoryStats:
        """The figures now. With `reset_peak`, later peaks count from here."""


class CudaMemory(DeviceMemory):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def stats(self, reset_peak: bool = False) -> MemoryStats:
        found = torch.cuda.memory_stats(self._device)
        if reset_peak:
            torch.cuda.reset_peak_memory_stats(self._device)
        names = [f"{kind}_bytes.all.{at}" for kind in ("allocated", "reserved") for at in ("current", "peak")]
        return MemoryStats(*[found.get(name, 0) for name in names])


class CpuMemory(DeviceMemory):
    """Counts each storage that it is shown until torch frees it, so freeing costs the workers nothing.

    Small results are left out of the peak, except from a reset of the peak until the next plain reading.
    """

    def __init__(self, held: Callable[[], Iterable[torch.Tensor]]) -> None:
        self._held = held
        self._sizes: dict[weakref.ref[torch.UntypedStorage], int] = {}
        # The callback that fills it is a C function: any thread may run it, at any time.
        self._freed: deque[weakref.ref[torch.UntypedStorage]] = deque()
        self._lock = threading.RLock()
        self._now = self._peak = 0

    @property
    def threshold(self) -> int:
        """The bytes from which a result counts."""
        return 0 if self.exact else COUNTED_BYTES

    def allocated(self) -> int:
        """The bytes of the counted storages that still live."""
        with self._lock:
            while self._freed:
                self._now -= self._sizes.pop(self._freed.popleft(), 0)
            return self._now

    def reached(self, allocated: int) -> None:
        """For a runner that counts its own intermediate results: the most that the device has held."""
        self._peak = max(self._peak, allocated)

    def count(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        key = weakref.ref(storage, self._freed.append)
        if key not in self._sizes:
            with self._lock:
                self._sizes[key] = size = storage.nbytes()
                self._now += size
                self.reached(self.allocated())

    def note(self, result: torch.Tensor) -> None:
        if self.exact or result.nbytes >= COUNTED_BYTES:
            self.count(result)

    def stats(self, reset_peak: bool = False) -> MemoryStats:
        # Counted afresh, since a storage that another device or the controller still holds is not ours.
        self._sizes, self._now = {}, 0
        for tensor in self._held():
            self.count(tensor)
        found = MemoryStats(self._now, self._peak, self._now, self._peak)
        self.exact = reset_peak
        if reset_peak:
            self._peak = self._now
        return found
