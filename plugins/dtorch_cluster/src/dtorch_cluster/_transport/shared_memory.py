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

MOST_DEVICES = 1024  # of each type
_PLACES = 2 * MOST_DEVICES
SLOTS = 2
SLOT_BYTES = 2 * extend.Communicator.error_bytes
_LANES = ("compute", "communicate")
_AREAS = (*_LANES, "mailbox")  # of each pair of devices
_HEAD_BYTES = 64 * 1024  # a multiple of every page size
_AREA_BYTES = max(_HEAD_BYTES + SLOTS * SLOT_BYTES, extend.Communicator.mailbox_bytes)
_SPILL_BYTES = 1 << 48  # each process's own range of the file. The rings lie in the first
_FILE_BYTES = (_PLACES + 2) * _SPILL_BYTES


def check_limit() -> None:
    if 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < _FILE_BYTES:
        raise dt.DeviceError(
            "worker processes share a huge sparse file in memory, which the limit on file sizes forbids. "
            "Lift it with `ulimit -f unlimited`, or use the executor 'threads' or 'cluster'."
        )


def create(size: int = _FILE_BYTES) -> int:
    file = os.memfd_create("dtorch")
    os.fchmod(file, 0o600)
    os.ftruncate(file, size)
    return file


def _place(device: dt.Device) -> int:
    return 2 * device.id + (device.type == "cuda")


def area(file: int, sender: dt.Device, receiver: dt.Device, name: str) -> mmap.mmap:
    number = (_place(sender) * _PLACES + _place(receiver)) * len(_AREAS) + _AREAS.index(name)
    return mmap.mmap(file, _AREA_BYTES, offset=number * _AREA_BYTES)


class Ring:
    """A few slots that one worker fills and another empties, in turn. Each end has a Ring of its own."""

    def __init__(self, file: int, sender: dt.Device, receiver: dt.Device, lane: str) -> None:
        self.memory = area(file, sender, receiver, lane)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.filled, self.empty = _libc.Semaphore(start), _libc.Semaphore(start + 128)
        self.reports = (ctypes.c_int64 * SLOTS).from_address(start + 256)  # the length of each slot's, or 0
        self.turn = 0

    def slot(self, turn: int) -> memoryview:
        start = _HEAD_BYTES + turn * SLOT_BYTES
        return memoryview(self.memory)[start : start + SLOT_BYTES]

    def views(self, meta: dt.TensorMeta) -> list[torch.Tensor]:
        """Each slot as such a tensor."""
        flat = [torch.frombuffer(self.slot(turn), dtype=meta.dtype) for turn in range(SLOTS)]
        return [each.as_strided(meta.shape, meta.stride) for each in flat]


def add_rings(file: int, newcomer: dt.Device, others: Iterable[dt.Device]) -> None:
    """Before a worker starts: set up the rings between it and those that have."""
    for pair in [pair for other in others for pair in ((newcomer, other), (other, newcomer))]:
        for lane in _LANES:
            ring = Ring(file, *pair, lane)
            _libc.init(ring.filled, 0)
            _libc.init(ring.empty, SLOTS)


class Spill:
    """Passes bulk bytes to one reader. `writer` is None for the controller."""

    def __init__(self, file: int, writer: dt.Device | None) -> None:
        self._file = file
        self._start = (1 if writer is None else _place(writer) + 2) * _SPILL_BYTES
        self._used = 0

    def write(self, data: memoryview) -> int:
        """Returns where it lies. Calls must not overlap."""
        room = _whole_pages(len(data))
        self._used = room if self._used + room > _SPILL_BYTES else self._used + room
        offset, done = self._start + self._used - room, 0
        while done < len(data):
            done += os.pwrite(self._file, data[done:], offset + done)
        return offset

    def move(self, offset: int, target: memoryview) -> None:
        """Read what any process wrote, and free it."""
        done = 0
        while done < len(target):
            done += os.preadv(self._file, [target[done:]], offset + done)
        _libc.discard(self._file, offset, _whole_pages(done))


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
