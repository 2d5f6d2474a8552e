"""The runner and the collectives of CUDA devices: one graph for each captured step, with NCCL inside it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import dtorch_core as dt
from dtorch_core import extend
from dtorch_cuda._collective import Collective
from dtorch_cuda._runner import GraphRunner

__all__: list[str] = []


@dt.hookimpl
def dtorch_runner(
    program: extend.Program, device: extend.DeviceContext
) -> Callable[[list[Any]], Sequence[Any]] | None:
    """Replay a capture as one CUDA graph."""
    if device.torch_device.type != "cuda" or program.once:
        return None
    return GraphRunner.of(program, device)


@dt.hookimpl
def dtorch_collective(inferred: extend.InferredOp, device: extend.DeviceContext) -> Collective | None:
    """Run collectives between GPUs on NCCL."""
    return Collective.of(inferred, device) if device.torch_device.type == "cuda" else None
