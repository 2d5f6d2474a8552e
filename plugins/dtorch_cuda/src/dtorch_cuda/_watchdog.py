"""Ending a collective that takes too long, with an error that names the devices that it waits for.

Each member numbers its waits alike. One that has waited for half the timeout says so in the store, so those
that have said nothing by the end are the ones that never came.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch

import dtorch_core as dt
from dtorch_core import extend
from dtorch_cuda import _compat

Members = tuple[dt.Device, ...]
_VARIABLE = "DTORCH_COLLECTIVE_TIMEOUT"


def _timeout() -> float:
    given = os.environ.get(_VARIABLE, "").strip() or "1800"
    with suppress(ValueError):
        if 0 < float(given) < math.inf:
            return float(given)
    raise dt.InputError(f"{_VARIABLE} must be a positive number of seconds, not {given!r}")


@dataclass
class _Wait:
    """A wait for peers. On a GPU it lies between two events, and on the host it has none."""

    members: Members
    number: int
    work: extend.Node | str
    start: torch.cuda.Event | None
    end: torch.cuda.Event | None = None
    left: bool = False  # whether the host has gone on

    def has_begun(self) -> bool:
        return self.start is None or bool(self.start.query())

    def is_over(self) -> bool:
        return self.left and (self.end is None or bool(self.end.query()))

    def key(self, device: dt.Device) -> str:
        return f"{device} waits in {self.number} of {' '.join(map(str, self.members))}"


class Watchdog:
    """Watches one device's oldest wait, from a thread that lasts as long as the worker's process."""

    def __init__(self, device: dt.Device, gpu: torch.device, communicator: extend.Communicator) -> None:
        self._device, self._gpu, self._communicator = device, gpu, communicator
        self._seconds = _timeout()
        self._counts = Counter[Members]()
        self._waits: deque[_Wait] = deque()
        threading.Thread(target=self._watch, name=f"dtorch-{device}-watchdog", daemon=True).start()

    def _add(self, members: Members, work: extend.Node | str, start: torch.cuda.Event | None) -> _Wait:
        self._counts[members] += 1
        self._waits.append(wait := _Wait(members, self._counts[members], work, start))
        return wait

    @contextmanager
    def on_host(self, members: Members, work: extend.Node | str) -> Iterator[None]:
        """A block that waits for the members."""
        wait = self._add(members, work, None)
        yield
        wait.left = True

    @contextmanager
    def on_gpu(self, members: Members, work: extend.Node | str) -> Iterator[None]:
        """A block that launches, on the current stream, what waits for the members."""
        stream = torch.cuda.current_stream()
        wait = self._add(members, work, stream.record_event())
        yield
        wait.end, wait.left = stream.record_event(), True

    def _watch(self) -> None:
        try:
            torch.cuda.set_device(self._gpu)  # or asking about an event would make a context on GPU 0
            message = self._await_timeout()
        except RuntimeError as error:  # a broken context, whose collectives will never end
            message = f"a kernel failed on {self._device}: {error}"
        self._communicator.abandon(dt.WorkerError(message))

    def _await_timeout(self) -> str:
        waits, oldest, since = self._waits, None, 0.0
        store: _compat.Store | None = None
        said = None
        while True:
            time.sleep(min(0.5, self._seconds / 16))
            while waits and waits[0].is_over():
                waits.popleft()
            if not waits or not waits[0].has_begun():
                continue
            if waits[0] is not oldest:
                oldest, since = waits[0], time.monotonic()
            waited = time.monotonic() - since
            if waited > self._seconds / 2 and said is not oldest:
                store, said = store or self._communicator.connect_store(), oldest
                store.set(oldest.key(self._device), "")
            elif waited > self._seconds and store is not None:
                return self._describe(oldest, [x for x in oldest.members if not store.check([oldest.key(x)])])

    def _describe(self, wait: _Wait, absent: list[dt.Device]) -> str:
        work = wait.work
        name = work if isinstance(work, str) else f"{work.operator.describe()}, called at {work.location}"
        cause = (
            f"{', '.join(map(str, absent))} did not reach it"
            if absent
            else f"all of {', '.join(map(str, wait.members))} reached it, so NCCL or a link has stalled"
        )
        return f"{self._device} waited {self._seconds:g} seconds ({_VARIABLE}) in {name}: {cause}"
