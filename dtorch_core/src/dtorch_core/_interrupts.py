"""Keeping Ctrl-C out of steps that must happen wholly or not at all, and waits that it cannot break.

Python can raise KeyboardInterrupt after any call, also inside threading.Condition, which then keeps its lock.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` converts to enums, which costs microseconds
import threading
import time
from collections.abc import Callable
from types import FrameType, TracebackType

_PATIENCE_SECONDS = 1.0


class uninterrupted:
    """A `with` block that defers Ctrl-C until its end. Use each instance once.

    A second Ctrl-C, a second or more after the first, is raised at once: some kernel may never end.
    """

    _handler: Callable[[int, FrameType | None], object] | None = None
    _since: float | None = None

    def __enter__(self) -> None:
        handler = _signal.getsignal(_signal.SIGINT)
        if callable(handler) and type(handler) is not uninterrupted and _on_main_thread():
            self._handler = handler
            _signal.signal(_signal.SIGINT, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._since is None:
            self._since = time.monotonic()
        elif self._handler and time.monotonic() > self._since + _PATIENCE_SECONDS:
            self._since = None
            self._handler(number, frame)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._since is not None:
                self._handler(_signal.SIGINT, None)


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class Monitor:
    """A condition variable that Ctrl-C cannot leave locked. Change the shared state under its `lock`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._sleepers: list[threading.Lock] = []

    def notify(self) -> None:
        """Wake the threads in `wait_for`. Call it after a change."""
        with self.lock:
            while self._sleepers:
                self._sleepers.pop().release()

    def wait_for(self, holds: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait, without the lock, until `holds()` is true under it. False if the time runs out first."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            gate = threading.Lock()
            gate.acquire()
            with self.lock:
                if holds():
                    return True
                self._sleepers.append(gate)
            left = -1 if deadline is None else min(max(0, deadline - time.monotonic()), threading.TIMEOUT_MAX)
            if not gate.acquire(timeout=left):
                with self.lock:
                    self._sleepers = [other for other in self._sleepers if other is not gate]
                    return bool(holds())
