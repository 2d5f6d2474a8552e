"""The global settings that kernels depend on. A controller reads its own, and its workers apply them."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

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
_SWITCHES: list[tuple[Callable[[], object], Callable[[Any], object]]] = [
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


class Settings(NamedTuple):
    """`deterministic` has `warn_only` too. `flags` and `switches` follow `_FLAGS` and `_SWITCHES`."""

    dtype: torch.dtype
    deterministic: tuple[bool, bool]
    flags: list[object]
    switches: list[object]
    flush_denormal: bool
    folder: str | None
    path: list[str]


def _working_folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _read_switch(get: Callable[[], object]) -> object:
    try:
        return get()
    except RuntimeError:  # an older form that disagrees with `fp32_precision`
        return None


def read() -> Settings:
    """The settings of this process and thread."""
    deterministic = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    flags, switches = [getattr(*flag) for flag in _FLAGS], [_read_switch(get) for get, _ in _SWITCHES]
    flush = sys.float_info.min / 2 == 0  # `torch.set_flush_denormal` has no getter, but floats obey it
    dtype = torch.get_default_dtype()
    return Settings(dtype, deterministic, flags, switches, flush, _working_folder(), list(sys.path))


def apply(settings: Settings) -> None:
    """Adopt a controller's settings. Its folder and import path count only where they exist on this host."""
    dtype, deterministic, flags, switches, flush_denormal, folder, path = settings
    _, was_deterministic, _, old_switches, *_ = read()
    torch.set_default_dtype(dtype)
    torch.set_flush_denormal(flush_denormal)
    if deterministic != was_deterministic:  # it imports the compiler
        torch.use_deterministic_algorithms(deterministic[0], warn_only=deterministic[1])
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
