"""The few calls of Linux's C library that Python lacks."""

from __future__ import annotations

import ctypes
import errno
import os
import signal
from collections.abc import Callable

_without_gil = ctypes.CDLL(None, use_errno=True)
_with_gil = ctypes.PyDLL(None)  # for calls that end sooner than the GIL could be released
_PR_SET_PDEATHSIG = 1
_PUNCH_HOLE_KEEP_SIZE = 3

Semaphore = ctypes.c_void_p
post: Callable[[Semaphore], int] = _with_gil.sem_post
try_wait: Callable[[Semaphore], int] = _with_gil.sem_trywait
"""Returns 0 if it took the semaphore."""


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def init(semaphore: Semaphore, value: int) -> None:
    """Set up a semaphore that processes share. Taking and posting it also orders memory, on any CPU."""
    _check(_without_gil.sem_init(semaphore, 1, value))


def wait(semaphore: Semaphore) -> None:
    """Sleep until the semaphore can be taken, and take it."""
    while (result := _without_gil.sem_wait(semaphore)) and ctypes.get_errno() == errno.EINTR:
        pass
    _check(result)


def discard(file: int, offset: int, size: int) -> None:
    """Give this part of a file in memory back to the system."""
    _check(_without_gil.fallocate(file, _PUNCH_HOLE_KEEP_SIZE, ctypes.c_int64(offset), ctypes.c_int64(size)))


def die_with_parent() -> None:
    """Have this process killed when the thread that forked it ends."""
    _check(_without_gil.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)))
