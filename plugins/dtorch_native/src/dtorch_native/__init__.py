"""The native runner and vector kernels for CPU devices."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

import dtorch_core as dt
from dtorch_core import extend
from dtorch_native import _build, _offers, _runner
from dtorch_native._cache import BuildError
from dtorch_native._extensions import load_ops

__all__ = ["BuildError", "available", "load_ops", "start_build"]


def _is_disabled() -> bool:
    """Other packs import this one directly, so it has to read the core's variable for itself."""
    names = os.environ.get("DTORCH_DISABLE_PLUGINS", "").lower().replace("_", "-").split(",")
    return not {"native", "dtorch-native"}.isdisjoint(map(str.strip, names))


def available() -> bool:
    """Whether `torch.ops.dtorch_native` has its operators. The first call may wait for the build."""
    return not _is_disabled() and _build.load() is not None


def start_build() -> None:
    """Begin the build in the background if the cache lacks it, so that the first call waits less."""
    if not _is_disabled():
        _build.start()


@dt.hookimpl(trylast=True)  # a pack's own kernel for its operator comes first
def dtorch_kernel(operator: dt.Operator, shard: dt.ShardInfo) -> Callable[..., torch.Tensor] | None:
    return _offers.offer(operator, shard)


@dt.hookimpl
def dtorch_runner(
    program: extend.Program, device: extend.DeviceContext
) -> Callable[[list[Any]], Sequence[Any]] | None:
    return _runner.runner(program, device)


@dt.hookimpl
def dtorch_status() -> str | None:
    problem = _build.problem()
    return problem and f"not in use, so CPU devices run in Python, since {problem}"
