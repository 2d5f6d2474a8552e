"""Running a backward pass on the thread that asked for it, as torch does for CPU tensors.

For CUDA tensors autograd has a thread for each GPU, where `dt.strict`, a capture and the user's line are
unknown. Those threads gain nothing here, since the devices' workers launch the kernels.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, wraps
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._runtime import runtime as _runtime


class _surroundings:
    """Has only the core's own frames, so that a capture takes none of them for the user's code."""

    def __init__(self, outputs: Any) -> None:
        self._outputs, self._entered = outputs, ExitStack()

    def __enter__(self) -> None:
        recorder = _runtime.active and _runtime.active.recorder()
        if recorder:
            self._entered.enter_context(recorder.backward(self._outputs))
        if recorder or any(mesh.device_type == "cuda" for mesh in _runtime.used_meshes()):
            self._entered.enter_context(torch.autograd.set_multithreading_enabled(False))

    def __exit__(self, *error: object) -> None:
        self._entered.close()


def _on_this_thread(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run_backward)
    def run(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        with _surroundings(outputs):
            return run_backward(outputs, *args, **kwargs)

    return run


@cache
def install() -> None:
    _compat.wrap_backward(_on_this_thread)
