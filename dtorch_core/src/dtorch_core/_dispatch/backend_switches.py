"""Giving each call the switches that held when it was made: `sdpa_kernel`, TF32, flushed denormals and so on.

Torch reads them as a kernel runs. So before one is set, the calls so far are run.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from dtorch_core import _compat
from dtorch_core._execution import streams
from dtorch_core._runtime import runtime as _runtime


def _after_the_calls(setter: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(setter)
    def set_switch(*args: Any, **kwargs: Any) -> Any:
        if (rt := _runtime.active) is not None and not streams.on_worker() and not rt.is_busy():
            if recorder := rt.recorder():
                recorder.refuse("it sets one of torch's backend switches. Set it before the call")
            rt.eager.catch_up()
        return setter(*args, **kwargs)

    return set_switch


@cache
def install() -> None:
    _compat.wrap_switch_setters(_after_the_calls)
