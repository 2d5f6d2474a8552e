"""When the interpreter exits, queued calls still run, and an error that nobody has read fails the process."""

from __future__ import annotations

import ctypes
import os
import sys
import traceback
from collections.abc import Callable

from dtorch_core._errors import WorkerError


def finish(synchronize: Callable[[], None]) -> None:
    """A program that Ctrl-C has ended does not wait."""
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1"):
        return
    try:
        synchronize()
    except WorkerError as error:
        print("A call failed whose result was never read:", file=sys.stderr)
        traceback.print_exception(error.with_traceback(None))
        _exit_with_failure()


def _exit_with_failure() -> None:
    """Set the status, but let Python end first: `os._exit` would lose the buffers of open files."""
    if os.name != "posix":
        sys.stdout.flush()
        os._exit(1)
    libc = ctypes.CDLL(None)
    at_exit = libc["__cxa_atexit"]
    at_exit(libc["_exit"], ctypes.c_void_p(1), None)
    at_exit(libc.fflush, None, None)  # the later one runs first
