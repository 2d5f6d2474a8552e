"""Asking the devices of a mesh about their memory, and waiting for them."""

from __future__ import annotations

from typing import Any

import dtorch_core as dt
from dtorch_ops_system._operators import EmptyCacheParam, MemoryStatsParam, SyncParam


def check_mesh(mesh: object) -> dt.DeviceMesh:
    """Return the argument if it is a mesh, and raise `dt.InputError` if not."""
    if not isinstance(mesh, dt.DeviceMesh):
        raise dt.InputError(f"expected a dt.DeviceMesh, such as x.device_mesh, not a {type(mesh).__name__}")
    return mesh


def _call_on(param: dt.OpParam, mesh: dt.DeviceMesh) -> dt.Future[list[Any]]:
    future: dt.Future[list[Any]] = dt.call(param, device_mesh=check_mesh(mesh))
    return future


def memory_stats(mesh: dt.DeviceMesh, reset_peak: bool = False) -> list[dt.MemoryStats]:
    """Wait for the calls so far, and return each device's memory use, in the mesh's row-major order.

    With `reset_peak`, the result still has the peaks until now, and later peaks count from this call.
    """
    return _call_on(MemoryStatsParam(bool(reset_peak)), mesh).result()


def empty_cache(mesh: dt.DeviceMesh) -> None:
    """Wait for the calls so far, then release the memory that the mesh's allocators hold unused."""
    _call_on(EmptyCacheParam(), mesh).result()


def sync(mesh: dt.DeviceMesh) -> dt.Future[list[None]]:
    """Return a future that is done when the mesh's devices have run all calls so far.

    Other devices are not waited for. The future does not raise a kernel's error: a read that depends on
    that kernel does, or `dt.synchronize()`.
    """
    return _call_on(SyncParam(), mesh)
