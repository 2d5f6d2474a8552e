"""Collectives between the processes of one host, through shared memory."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence

import dtorch_core as dt
from dtorch_cluster import _libc, _tensors
from dtorch_cluster._libc import post, try_wait
from dtorch_cluster._transport.base import Exchange, Pieces, SendReceive, T, Transport
from dtorch_cluster._transport.shared_memory import SLOT_BYTES, SLOTS, Ring, map_pair

_SPIN_SECONDS = 1e-3  # a peer in step arrives within this, and sooner than a sleeper could be woken
_SHORT_SPIN_SECONDS = 40e-6
_BACKOFF_SECONDS = 0.05


class RingTransport(Transport):
    """Copies pieces, from a CPU or a GPU, through a ring buffer for each pair of devices and each stream."""

    def __init__(self, file: int, device: dt.Device) -> None:
        self._file = file
        self._device = device
        self._spinner = _Spinner()
        self._rings: dict[tuple[dt.Device, dt.Device, str], Ring] = {}

    def _ring(self, sender: dt.Device, receiver: dt.Device, stream: str) -> Ring:
        if (key := (sender, receiver, stream)) not in self._rings:
            self._rings[key] = Ring(self._file, sender, receiver, stream)
        return self._rings[key]

    def mailbox(self, sender: dt.Device, receiver: dt.Device) -> memoryview:
        return memoryview(map_pair(self._file, sender, receiver, "mailbox"))

    def prepare(self, exchange: Exchange) -> SendReceive:
        own, stream = self._device, exchange.stream
        sends = [
            (self._ring(own, receiver, stream), meta, piece)
            for piece, (meta, receivers) in enumerate(exchange.sends)
            for receiver in receivers
        ]
        receives = [(self._ring(sender, own, stream), meta) for meta, sender in exchange.receives]
        longest = max(
            [meta.nbytes for meta, _ in exchange.sends] + [meta.nbytes for _, meta in receives], default=0
        )
        if longest <= SLOT_BYTES:
            # Spinning on the communicate stream would take the GIL from the kernels that it should overlap.
            wait = self._spinner.wait if stream == "compute" else _libc.wait
            return _SingleSlot(sends, receives, wait).send_receive
        return _Chunked(sends, receives, longest).send_receive


class _Spinner:
    """Waits for a semaphore by yielding the core, which the peer or the controller may need.

    A yield to a busy process loses a whole time slice, where a sleeper would be woken at once. So after one
    such yield it backs off: for a while it only spins briefly, and then sleeps.
    """

    _backoff_until = 0.0

    def wait(self, semaphore: _libc.Semaphore) -> None:
        started = now = time.perf_counter()
        while try_wait(semaphore):
            if now > started + (_SHORT_SPIN_SECONDS if now < self._backoff_until else _SPIN_SECONDS):
                return _libc.wait(semaphore)
            if now >= self._backoff_until:
                os.sched_yield()
            before, now = now, time.perf_counter()
            if now - before > _SPIN_SECONDS:
                self._backoff_until = now + _BACKOFF_SECONDS


def _write_report(ring: Ring, report: bytes) -> None:
    ring.slot(ring.index)[: len(report)] = report
    ring.report_lengths[ring.index] = len(report)


def _read_report(ring: Ring) -> bytes:
    report = bytes(ring.slot(ring.index)[: ring.report_lengths[ring.index]])
    ring.report_lengths[ring.index] = 0
    return report


class _SingleSlot:
    """An exchange in which each piece fits one slot, so that its receiver uses it in place."""

    def __init__(
        self,
        sends: Sequence[tuple[Ring, dt.TensorMeta, int]],
        receives: Sequence[tuple[Ring, dt.TensorMeta]],
        wait: Callable[[_libc.Semaphore], None],
    ) -> None:
        self._sends = [(ring, ring.views(meta), piece) for ring, meta, piece in sends]
        self._receives = [(ring, ring.views(meta)) for ring, meta in receives]
        self._wait = wait

    def send_receive(self, pieces: Pieces, use: Callable[[Pieces], T]) -> T:
        for ring, views, piece in self._sends:
            if try_wait(ring.free_slots):
                self._wait(ring.free_slots)
            if isinstance(pieces, bytes):
                _write_report(ring, pieces)
            else:
                views[ring.index].copy_(pieces[piece])
            post(ring.full_slots)
            ring.index = (ring.index + 1) % SLOTS
        received, reports = [], []
        for ring, views in self._receives:
            if try_wait(ring.full_slots):
                self._wait(ring.full_slots)
            received.append(views[ring.index])
            if ring.report_lengths[ring.index]:
                reports.append(_read_report(ring))
        result = use(reports[0] if reports else received)
        for ring, _ in self._receives:
            post(ring.free_slots)
            ring.index = (ring.index + 1) % SLOTS
        return result


class _Chunked:
    """An exchange of larger pieces. Each round fills a slot for each receiver, then empties each sender's."""

    def __init__(
        self,
        sends: Sequence[tuple[Ring, dt.TensorMeta, int]],
        receives: Sequence[tuple[Ring, dt.TensorMeta]],
        longest: int,
    ) -> None:
        self._sends = sends
        self._receives = receives
        self._longest = longest

    def send_receive(self, pieces: Pieces, use: Callable[[Pieces], T]) -> T:
        sources: bytes | dict[int, memoryview]
        if isinstance(pieces, bytes):
            sources = pieces
        else:
            metas = {piece: meta for _, meta, piece in self._sends}
            sources = {k: _tensors.memory(_tensors.as_meta(pieces[k], meta)) for k, meta in metas.items()}
        received, reports = [_tensors.empty(meta) for _, meta in self._receives], []
        targets = list(map(_tensors.memory, received))
        for start in range(0, self._longest, SLOT_BYTES):
            self._send(start, sources)
            for (ring, _), target in zip(self._receives, targets, strict=True):
                if part := target[start : start + SLOT_BYTES]:
                    _libc.wait(ring.full_slots)
                    if ring.report_lengths[ring.index]:
                        reports.append(_read_report(ring))
                    _tensors.copy(part, ring.slot(ring.index))
                    post(ring.free_slots)
                    ring.index = (ring.index + 1) % SLOTS
        return use(reports[0] if reports else received)

    def _send(self, start: int, sources: bytes | Mapping[int, memoryview]) -> None:
        for ring, meta, piece in self._sends:
            if start < meta.nbytes:
                _libc.wait(ring.free_slots)
                if not isinstance(sources, bytes):
                    _tensors.copy(ring.slot(ring.index), sources[piece][start : start + SLOT_BYTES])
                elif not start:
                    _write_report(ring, sources)
                post(ring.full_slots)
                ring.index = (ring.index + 1) % SLOTS
