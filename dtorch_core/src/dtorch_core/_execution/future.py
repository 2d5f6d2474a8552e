"""A result that the devices deliver later."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, Generic, TypeVar

from dtorch_core._errors import WorkerError, worker_error
from dtorch_core._interrupts import Monitor
from dtorch_core._tracing import spans

T = TypeVar("T")


def report(error: Exception) -> Exception:
    """Mark an error as seen, and return a copy to raise: a traceback would keep the user's tensors alive."""
    if not isinstance(error, WorkerError):
        return error
    error.reported, error.reported_at = True, time.monotonic_ns()
    return worker_error(str(error), error.__cause__)


class Future(Generic[T]):
    """A result that the devices deliver later. Wait for it with `result()`, or `await` it."""

    def __init__(self, count: int, finish: Callable[[list[Any]], T]) -> None:
        self._values: list[Any] = [None] * count
        self._errors: dict[int, Exception] = {}
        self._missing = count
        self._finish = finish
        self._result: list[T] = []
        self._monitor = Monitor()
        self._callbacks: list[Callable[[], object]] = []

    def deliver(self, index: int, value: Any = None, error: Exception | None = None) -> None:
        """For executors: give the answer of the mesh's device number `index`."""
        with self._monitor.lock:
            if self._missing:  # or else it was aborted
                self._values[index] = value
                if error is not None:
                    self._errors[index] = error
                self._count_down(1)

    def abort(self, error: Exception) -> None:
        """For executors: end it with an error, since some device will never answer."""
        with self._monitor.lock:
            if self._missing:
                self._errors[-1] = error
                self._count_down(self._missing)

    def _count_down(self, answers: int) -> None:
        self._missing -= answers
        if not self._missing:
            self._monitor.notify()
            while self._callbacks:
                self._callbacks.pop()()

    def done(self) -> bool:
        """Whether every device has answered, so that `result()` will not wait."""
        return not self._missing

    def result(self, timeout: float | None = None) -> T:
        """The value. Raises the worker's error, or TimeoutError after `timeout` seconds."""
        if self._missing:
            start = time.perf_counter_ns()
            arrived = self._monitor.wait_for(self.done, timeout)
            spans.note_span("wait for a result", start, spans.WAIT)
            if not arrived:
                raise TimeoutError(f"the devices have not answered within {timeout} seconds")
        with self._monitor.lock:
            if self._errors:
                raise report(self._errors[min(self._errors)])
            if not self._result:
                self._result.append(self._finish(self._values))
                self._values = []
            return self._result[0]

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio  # slow to import, and few programs await

        loop, arrived = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(arrived.set)

        with self._monitor.lock:
            self._callbacks.append(wake) if self._missing else arrived.set()
        yield from arrived.wait().__await__()
        return self.result()
