"""The memory that a controller shares with its local workers.

It is one sparse file with no name. No other user can open it, and it is gone once its last holder is.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import resource
from collections.abc import Iterable

import torch

import dtorch_core as dt
from dtorch_cluster import _libc
from dtorch_core import extend

MAX_DEVICE_IDS = 1024  # of each type
_POSITIONS = 2 * MAX_DEVICE_IDS
SLOTS = 2
SLOT_BYTES = 2 * extend.Communicator.error_bytes
_STREAMS = ("compute", "communicate")
_AREAS = (*_STREAMS, "mailbox")  # of each pair of devices
_HEADER_BYTES = 64 * 1024  # a multiple of every page size
_AREA_BYTES = max(_HEADER_BYTES + SLOTS * SLOT_BYTES, extend.Communicator.mailbox_bytes)
_BULK_BYTES = 1 << 48  # each process's own range of the file. The rings lie in the first
_FILE_BYTES = (_POSITIONS + 2) * _BULK_BYTES


def check_limit() -> None:
    """Raise `dt.DeviceError` if the limit on file sizes is too low for the shared file."""
    if 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < _FILE_BYTES:
        raise dt.DeviceError(
            "worker processes share a huge sparse file in memory, which the limit on file sizes forbids. "
            "Lift it with `ulimit -f unlimited`, or use the executor 'threads' or 'cluster'."
        )


def create(size: int = _FILE_BYTES) -> int:
    """Make a sparse file in memory, and return its descriptor."""
    file = os.memfd_create("dtorch")
    os.fchmod(file, 0o600)
    os.ftruncate(file, size)
    return file


def _position(device: dt.Device) -> int:
    return 2 * device.id + (device.type == "cuda")


def map_pair(file: int, sender: dt.Device, receiver: dt.Device, name: str) -> mmap.mmap:
    """Map the part of the file that holds one stream's ring, or the mailbox, of a pair of devices."""
    number = (_position(sender) * _POSITIONS + _position(receiver)) * len(_AREAS) + _AREAS.index(name)
    return mmap.mmap(file, _AREA_BYTES, offset=number * _AREA_BYTES)


class Ring:
    """One end of a ring buffer between two workers. `index` is the slot that this end uses next."""

    def __init__(self, file: int, sender: dt.Device, receiver: dt.Device, stream: str) -> None:
        self.memory = map_pair(file, sender, receiver, stream)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.full_slots, self.free_slots = _libc.Semaphore(start), _libc.Semaphore(start + 128)
        self.report_lengths = (ctypes.c_int64 * SLOTS).from_address(start + 256)  # 0 for a slot with data
        self.index = 0

    def slot(self, index: int) -> memoryview:
        start = _HEADER_BYTES + index * SLOT_BYTES
        return memoryview(self.memory)[start : start + SLOT_BYTES]

    def views(self, meta: dt.TensorMeta) -> list[torch.Tensor]:
        """Each slot, viewed as the dense tensor `meta`."""
        flat = [torch.frombuffer(self.slot(index), dtype=meta.dtype) for index in range(SLOTS)]
        return [each.as_strided(meta.shape, meta.stride) for each in flat]


def add_rings(file: int, device: dt.Device, others: Iterable[dt.Device]) -> None:
    """Set up the rings between a worker that is about to start and those that run already."""
    for pair in [pair for other in others for pair in ((device, other), (other, device))]:
        for stream in _STREAMS:
            ring = Ring(file, *pair, stream)
            _libc.init(ring.full_slots, 0)
            _libc.init(ring.free_slots, SLOTS)


class BulkBuffer:
    """Passes large uploads and results through the file. `writer` is None for the controller."""

    def __init__(self, file: int, writer: dt.Device | None) -> None:
        self._file = file
        self._start = (1 if writer is None else _position(writer) + 2) * _BULK_BYTES
        self._used = 0

    def write(self, data: memoryview) -> int:
        """Store bytes for one reader, and return their offset. Calls must not overlap."""
        room = _whole_pages(len(data))
        self._used = room if self._used + room > _BULK_BYTES else self._used + room
        offset, done = self._start + self._used - room, 0
        while done < len(data):
            done += os.pwrite(self._file, data[done:], offset + done)
        return offset

    def take(self, offset: int, target: memoryview) -> None:
        """Read what any process wrote at `offset` into `target`, and free it."""
        done = 0
        while done < len(target):
            done += os.preadv(self._file, [target[done:]], offset + done)
        _libc.discard(self._file, offset, _whole_pages(done))


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
