"""Executors that run DTorch on worker processes and on several hosts. `dt.init` finds them by name."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec

import dtorch_core as dt
from dtorch_core import extend

__all__: list[str] = []


def _processes(
    *, timeout: float | None = None, fold: bool | None = None, keep_warm: bool | None = None
) -> extend.Executor:
    from dtorch_cluster._executors.processes import ProcessesExecutor

    return ProcessesExecutor(timeout, fold, keep_warm)


def _cluster(
    *,
    address: str | None = None,
    secret_file: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    connect_timeout: float | None = None,
) -> extend.Executor:
    from dtorch_cluster._executors.cluster import ClusterExecutor

    return ClusterExecutor(address, secret_file, timeout, connect_timeout)


@dt.hookimpl
def dtorch_executors() -> Mapping[str, Callable[..., extend.Executor]]:
    """Offer `processes` and `cluster`, on Linux."""
    # `auto` takes `processes` if it is offered, so it must not be where it cannot run.
    usable = sys.platform == "linux" and all(map(find_spec, ("zmq", "cloudpickle")))
    return {"processes": _processes, "cluster": _cluster} if usable else {}
