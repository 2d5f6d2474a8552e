"""`torch.compile` of code that uses distributed tensors: that code runs as it would uncompiled.

Dynamo can trace neither a dt.Tensor nor the core. Tracing has no effects, so it is given up where it first
meets either. Compiled functions that meet neither are compiled as usual.
"""

from __future__ import annotations

import os
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._call_site import current_site
from dtorch_core._layout.mesh import DeviceMesh
from dtorch_core._runtime import runtime as _runtime
from dtorch_core._tensor.tensor import Tensor
from dtorch_core._tracing.trace import note_fallback

_CORE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MARK = "uses_dtorch"
_can_give_up = ContextVar("can_give_up", default=False)


class _GiveUp(BaseException):
    """Ends a trace. Dynamo would turn an Exception into an error of its own."""


def _is_distributed(value: Any) -> bool:
    """A module counts too, since its hooks may run before any of its weights is used."""
    if issubclass(type(value), torch.nn.Module):
        return any(isinstance(weight, Tensor) for weight in _compat.weights_in(value))
    return issubclass(type(value), Tensor | DeviceMesh)


def _watch(value: object) -> None:
    if _can_give_up.get() and _is_distributed(value):
        raise _GiveUp


def _note_uncompiled() -> None:
    reason = "it uses distributed tensors, so it ran uncompiled. dt.capture is what speeds those up"
    note_fallback("torch.compile", reason, current_site())


def _frame_callback(owner: Any, compile_frame: Any) -> Any:
    rt = _runtime.active
    if rt is None:
        return compile_frame
    if rt.recorder():
        return None
    if getattr(owner, _MARK, False):
        _note_uncompiled()
        return None

    def callback(frame: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(owner, _MARK, False):
            token = _can_give_up.set(True)
            try:
                own = frame.f_code.co_filename.startswith(_CORE)
                if not (own or any(map(_is_distributed, frame.f_locals.values()))):
                    return compile_frame(frame, *args, **kwargs)
            except _GiveUp:
                pass
            finally:
                _can_give_up.reset(token)
            setattr(owner, _MARK, True)
            _note_uncompiled()
        return _compat.skipped_frame()

    return callback


def _patch() -> None:
    _compat.watch_traced_values(_watch)
    _compat.wrap_frame_callbacks(_frame_callback)


@cache
def install() -> None:
    _compat.once_dynamo_is_imported(_patch)
