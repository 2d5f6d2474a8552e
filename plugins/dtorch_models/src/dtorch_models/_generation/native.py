"""This pack's uses of the native pack, which may not be installed."""

from __future__ import annotations

from contextlib import suppress


def start_build() -> None:
    with suppress(ImportError):
        import dtorch_native

        dtorch_native.start_build()


def available() -> bool:
    """Whether CPU devices have its runner and kernels. The first call may wait for the build."""
    try:
        import dtorch_native
    except ImportError:
        return False
    return dtorch_native.available()
