"""Whether Triton kernels can be compiled on this machine."""

from __future__ import annotations

import importlib.util
import os
import shutil
import warnings
from functools import cache


def _missing() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]  # for Triton's launchers
    return None if any(map(shutil.which, names)) else f"there is no compiler {' or '.join(names)}"


@cache
def available() -> bool:
    """Whether torch's compiler has the tools that it needs for CUDA devices. If not, warn once."""
    reason = _missing()
    if reason:
        warnings.warn(
            f"DTorch runs fused operators on cuda as separate torch calls, since {reason}",
            stacklevel=2,
        )
    return reason is None
