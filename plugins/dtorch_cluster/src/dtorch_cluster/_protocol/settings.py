"""The state of a process that kernels heed. Threads share it with the program; processes must be told."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

_backends: Any = torch.backends
_FLAGS = [
    *[
        (owner, "fp32_precision")
        for owner in (_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn)
    ],
    *[(owner, "fp32_precision") for owner in (_backends.mkldnn.matmul, _backends.mkldnn.conv)],
    *[(_backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")],
    (_backends.mkldnn, "enabled"),
    *[(_backends.cuda.matmul, f"allow_{kind}_reduced_precision_reduction") for kind in ("fp16", "bf16")],
    (_backends.cuda.matmul, "allow_fp16_accumulation"),
]
_SWITCHES: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    *[
        (getattr(_backends.cuda, f"{kind}_sdp_enabled"), getattr(_backends.cuda, f"enable_{kind}_sdp"))
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    ],
    (_backends.cuda.fp16_bf16_reduction_math_sdp_allowed, _backends.cuda.allow_fp16_bf16_reduction_math_sdp),
    (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),  # it has no getter, but floats obey it
    # The older forms of `fp32_precision`. They set it too, so switches are applied before flags.
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (partial(getattr, _backends.cudnn, "allow_tf32"), partial(setattr, _backends.cudnn, "allow_tf32")),
]
_STDLIB = os.path.basename(os.path.dirname(os.__file__))


def _folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _switch(get: Callable[[], Any]) -> Any:
    try:
        return get()
    except RuntimeError:  # an older form that disagrees with `fp32_precision`
        return None


def read() -> tuple[Any, ...]:
    strict = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    flags, switches = [getattr(*flag) for flag in _FLAGS], [_switch(get) for get, _ in _SWITCHES]
    return torch.get_default_dtype(), strict, flags, switches, _folder(), list(sys.path)


def apply(settings: tuple[Any, ...]) -> None:
    """The folder and the import path count where they exist, as on a shared file system."""
    dtype, strict, flags, switches, folder, path = settings
    _, was_strict, _, old_switches, *_ = read()
    torch.set_default_dtype(dtype)
    if strict != was_strict:  # it imports the compiler
        torch.use_deterministic_algorithms(strict[0], warn_only=strict[1])
    for (_, assign), value, old in zip(_SWITCHES, switches, old_switches, strict=True):
        if value not in (None, old):
            assign(value)
    for (owner, name), value in zip(_FLAGS, flags, strict=True):
        if value != getattr(owner, name):
            setattr(owner, name, value)
    with suppress(OSError):
        os.chdir(folder or ".")
    # The program's own folders come first, as they do for it. Its installed packages must not hide a host's.
    own = next((at for at, entry in enumerate(path) if str(entry).endswith(os.sep + _STDLIB)), 0)
    sys.path[:] = dict.fromkeys([*path[:own], *sys.path, *path[own:]])
