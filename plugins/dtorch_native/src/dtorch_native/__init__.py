"""A runner in C++ and vector kernels for CPU devices. Both are built at first use, and cached."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

import dtorch_core as dt
from dtorch_core import extend
from dtorch_native import _kernels, _loader, _quantized, _runner
from dtorch_native._cache import BuildError
from dtorch_native._custom_ops import load_ops

__all__ = ["BuildError", "available", "load_ops", "quantized_available", "start_build"]


def _is_disabled() -> bool:
    """Whether DTORCH_DISABLE_PLUGINS names this pack. Other packs import it without the core's loader."""
    names = os.environ.get("DTORCH_DISABLE_PLUGINS", "").lower().replace("_", "-").split(",")
    return not {"native", "dtorch-native"}.isdisjoint(map(str.strip, names))


def available() -> bool:
    """Return whether the native runner and the operators of `torch.ops.dtorch_native` can be used.

    The first call builds the pack if the cache lacks it, and waits for that. It is false if the pack is
    disabled or cannot be built, and `dtorch plugins` then says why.
    """
    return not _is_disabled() and _loader.load() is not None


def quantized_available() -> bool:
    """Return whether `torch.ops.dtorch_native.quantized_linear` can be used.

    It is built apart from the other operators. The first call does that if the cache lacks it, and waits.
    """
    return available() and _quantized.load()


def start_build() -> None:
    """Start building the pack in the background, unless the cache has it, and return at once.

    Call it before other slow work, such as imports, so that the first use of the pack waits less.
    """
    if not _is_disabled():
        _loader.start()


@dt.hookimpl(trylast=True)  # a pack's own kernel for its operator comes first
def dtorch_kernel(operator: dt.Operator, shard: dt.ShardInfo) -> Callable[..., torch.Tensor] | None:
    """Offer a vector kernel for a matrix product, attention, a norm, GELU or an embedding on a CPU."""
    return _kernels.offer(operator, shard)


@dt.hookimpl
def dtorch_runner(
    program: extend.Program, device: extend.DeviceContext
) -> Callable[[list[Any]], Sequence[Any]] | None:
    """Run the Programs of CPU devices in C++."""
    return _runner.runner(program, device)


@dt.hookimpl
def dtorch_status() -> str | None:
    """Say why the pack is not in use, if it is not."""
    problem = _loader.problem()
    return problem and f"not in use, so CPU devices run in Python, since {problem}"
