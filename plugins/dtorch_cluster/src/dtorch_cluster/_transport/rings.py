"""Collectives between the processes of one host, through shared memory."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dtorch_core as dt
from dtorch_cluster import _libc, _tensors
from dtorch_cluster._libc import post, try_wait
from dtorch_cluster._transport.base import Exchange, Transport
from dtorch_cluster._transport.shared_memory import SLOT_BYTES, SLOTS, Ring, area

_SPIN_SECONDS = 1e-3  # a peer in step arrives within this, and sooner than a sleeper could be woken
_GLANCE_SECONDS = 40e-6
_CROWDED_SECONDS = 0.05

Use = Callable[[Any], Any]


class RingTransport(Transport):
    """Pieces on a GPU can pass through it too."""

    def __init__(self, file: int, device: dt.Device) -> None:
        self._file = file
        self._device = device
        self._spinner = _Spinner()
        self._rings: dict[tuple[dt.Device, dt.Device, str], Ring] = {}

    def _ring(self, sender: dt.Device, receiver: dt.Device, lane: str) -> Ring:
        if (key := (sender, receiver, lane)) not in self._rings:
            self._rings[key] = Ring(self._file, sender, receiver, lane)
        return self._rings[key]

    def mailbox(self, sender: dt.Device, receiver: dt.Device) -> memoryview:
        return memoryview(area(self._file, sender, receiver, "mailbox"))

    def prepare(self, exchange: Exchange) -> Callable[[Any, Use], Any]:
        own, lane = self._device, exchange.stream
        sends = [
            (self._ring(own, receiver, lane), meta, index)
            for index, (meta, receivers) in enumerate(exchange.sends)
            for receiver in receivers
        ]
        receives = [(self._ring(sender, own, lane), meta) for meta, sender in exchange.receives]
        longest = max(
            [meta.nbytes for meta, _ in exchange.sends] + [meta.nbytes for _, meta in receives], default=0
        )
        if longest <= SLOT_BYTES:
            # Spinning on the communicate stream would take the GIL from the kernels that it should overlap.
            return _InPlace(sends, receives, self._spinner.wait if lane == "compute" else _libc.wait).swap
        return _Streamed(sends, receives, longest).swap


class _Spinner:
    """Waits by yielding the core, which the peer or the controller may need.

    A yield to a busy process loses a whole time slice, where a sleeper would be woken at once. So after one
    of those it sleeps for a while.
    """

    _crowded_until = 0.0

    def wait(self, semaphore: _libc.Semaphore) -> None:
        started = now = time.perf_counter()
        while try_wait(semaphore):
            if now > started + (_GLANCE_SECONDS if now < self._crowded_until else _SPIN_SECONDS):
                return _libc.wait(semaphore)
            if now >= self._crowded_until:
                os.sched_yield()
            before, now = now, time.perf_counter()
            if now - before > _SPIN_SECONDS:
                self._crowded_until = now + _CROWDED_SECONDS


def _write_report(ring: Ring, report: bytes) -> None:
    ring.slot(ring.turn)[: len(report)] = report
    ring.reports[ring.turn] = len(report)


def _read_report(ring: Ring) -> bytes:
    report = bytes(ring.slot(ring.turn)[: ring.reports[ring.turn]])
    ring.reports[ring.turn] = 0
    return report


class _InPlace:
    """The hot path: each piece fits a slot, and its receiver uses it there."""

    def __init__(
        self,
        sends: Sequence[tuple[Ring, dt.TensorMeta, int]],
        receives: Sequence[tuple[Ring, dt.TensorMeta]],
        wait: Callable[[_libc.Semaphore], None],
    ) -> None:
        self._sends = [(ring, ring.views(meta), index) for ring, meta, index in sends]
        self._receives = [(ring, ring.views(meta)) for ring, meta in receives]
        self._wait = wait

    def swap(self, pieces: Any, use: Use) -> Any:
        for ring, views, index in self._sends:
            if try_wait(ring.empty):
                self._wait(ring.empty)
            if type(pieces) is bytes:
                _write_report(ring, pieces)
            else:
                views[ring.turn].copy_(pieces[index])
            post(ring.filled)
            ring.turn = (ring.turn + 1) % SLOTS
        arrived, reports = [], []
        for ring, views in self._receives:
            if try_wait(ring.filled):
                self._wait(ring.filled)
            arrived.append(views[ring.turn])
            if ring.reports[ring.turn]:
                reports.append(_read_report(ring))
        result = use(reports[0] if reports else arrived)
        for ring, _ in self._receives:
            post(ring.empty)
            ring.turn = (ring.turn + 1) % SLOTS
        return result


class _Streamed:
    """Each round sends a slot's worth to every receiver, then takes one from every sender."""

    def __init__(
        self,
        sends: Sequence[tuple[Ring, dt.TensorMeta, int]],
        receives: Sequence[tuple[Ring, dt.TensorMeta]],
        longest: int,
    ) -> None:
        self._sends = sends
        self._receives = receives
        self._longest = longest

    def swap(self, pieces: Any, use: Use) -> Any:
        metas = {} if type(pieces) is bytes else {index: meta for _, meta, index in self._sends}
        sources = {index: _tensors.memory(_tensors.as_meta(pieces[index], metas[index])) for index in metas}
        arrived, reports = [_tensors.empty(meta) for _, meta in self._receives], []
        targets = list(map(_tensors.memory, arrived))
        for start in range(0, self._longest, SLOT_BYTES):
            self._send(start, pieces, sources)
            for (ring, _), target in zip(self._receives, targets, strict=True):
                if part := target[start : start + SLOT_BYTES]:
                    _libc.wait(ring.filled)
                    if ring.reports[ring.turn]:
                        reports.append(_read_report(ring))
                    _tensors.copy(part, ring.slot(ring.turn))
                    post(ring.empty)
                    ring.turn = (ring.turn + 1) % SLOTS
        return use(reports[0] if reports else arrived)

    def _send(self, start: int, pieces: Any, sources: Mapping[int, memoryview]) -> None:
        for ring, meta, index in self._sends:
            if start < meta.nbytes:
                _libc.wait(ring.empty)
                if sources:
                    _tensors.copy(ring.slot(ring.turn), sources[index][start : start + SLOT_BYTES])
                elif not start:
                    _write_report(ring, pieces)
                post(ring.filled)
                ring.turn = (ring.turn + 1) % SLOTS
