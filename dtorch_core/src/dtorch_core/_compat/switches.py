"""Torch's global switches: those of its backends, and `torch.compiler.is_compiling`."""

from __future__ import annotations

import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_C: Any = torch._C

_set_flush_denormal = torch.set_flush_denormal  # before `wrap_switch_setters` replaces it


def flushes_denormals() -> bool:
    """Whether `torch.set_flush_denormal` is on in this thread. It has no getter, but floats obey it."""
    return sys.float_info.min / 2 == 0


def flush_denormals(on: bool) -> None:
    """Set that switch for this thread, without waiting for the devices."""
    if on != flushes_denormals():
        _set_flush_denormal(on)


BACKEND_SWITCHES: tuple[Callable[[], object], ...] = (
    _C._get_deterministic_algorithms,
    _C._get_mkldnn_enabled,
    _C._get_cudnn_enabled,
    _C._get_flash_sdp_enabled,
    _C._get_mem_efficient_sdp_enabled,
    _C._get_math_sdp_enabled,
    _C._get_cudnn_sdp_enabled,
    lambda: _C._get_fp32_precision_getter("mkldnn", "matmul"),
    lambda: _C._get_fp32_precision_getter("cuda", "matmul"),
    flushes_denormals,
)
_SWITCH_SETTER = re.compile(
    r"_set_(sdp_|math_sdp|mkldnn|onednn|nnpack|cudnn|cublas|cpu_allow|deterministic|float32_matmul|fp32_precision"
    r"|(linalg|blas)_preferred).*"
)


def wrap_switch_setters(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replace each function that sets a backend switch, also where a property of torch.backends holds it."""
    setters = {name: getattr(_C, name) for name in dir(_C) if _SWITCH_SETTER.fullmatch(name)}
    wrapped = {setter: wrap(setter) for setter in setters.values()}
    for name, setter in setters.items():
        setattr(_C, name, wrapped[setter])
    vars(torch)["set_flush_denormal"] = wrap(_set_flush_denormal)
    for module in list(vars(torch.backends).values()):
        for member in vars(type(module)).values():
            if isinstance(member, torch.backends.ContextProp):
                member.setter = wrapped.get(member.setter, member.setter)


# `_is_compiling` runs with the globals of torch.compiler, so these two names are looked up there.
_is_compiling_flag = False
_dtorch_recording_threads: list[int] = vars(torch.compiler).setdefault("_dtorch_recording_threads", [])
_IS_COMPILING = torch.compiler.is_compiling
_TORCHS_IS_COMPILING = _IS_COMPILING.__code__
_compiling_lock = threading.Lock()


def _is_compiling() -> bool:
    import inspect
    import threading

    frame = inspect.currentframe()
    if frame and frame.f_back and frame.f_back.f_code.co_qualname == "Module._call_impl":
        return _is_compiling_flag  # or an exception would skip the forward hooks that are always called
    for _ in range(2):
        frame = frame.f_back if frame else None
        # This class of transformers and of kernels would turn into a global, which all threads would share.
        if frame and frame.f_code.co_qualname.startswith("CompileableContextVar."):
            return _is_compiling_flag
    return _is_compiling_flag or threading.get_ident() in _dtorch_recording_threads


@contextmanager
def compiling() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true on this thread. Libraries then avoid reading values.

    The function's code is replaced, since libraries import the function itself.
    """
    with _compiling_lock:
        _dtorch_recording_threads.append(threading.get_ident())
        _IS_COMPILING.__code__ = _is_compiling.__code__
    try:
        yield
    finally:
        with _compiling_lock:
            _dtorch_recording_threads.remove(threading.get_ident())
            if not _dtorch_recording_threads:
                _IS_COMPILING.__code__ = _TORCHS_IS_COMPILING
