"""Running a backward pass on the thread that asked for it, as torch does for CPU tensors.

For CUDA tensors autograd has a thread for each GPU, where `dt.strict`, a capture and the user's line are
unknown. Those threads gain nothing here, since the devices' workers launch the kernels.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._runtime.runtime import used_meshes


def _on_this_thread(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run_backward)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not any(mesh.device_type == "cuda" for mesh in used_meshes()):
            return run_backward(*args, **kwargs)
        with torch.autograd.set_multithreading_enabled(False):
            return run_backward(*args, **kwargs)

    return run


@cache
def install() -> None:
    _compat.wrap_backward(_on_this_thread)
