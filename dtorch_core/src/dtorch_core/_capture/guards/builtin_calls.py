"""Which calls of C functions a replay may leave out. Their code cannot be read, so an unknown one may not."""

from __future__ import annotations

import re
import threading
from types import BuiltinFunctionType, ModuleType

import torch

# What these do depends only on their arguments, which a Guard looks into.
PURE_MODULES = frozenset(
    """
    abc bisect builtins cmath codecs collections contextvars functools hashlib heapq itertools json math numpy
    operator re sre string struct thread torch types typing unicodedata warnings weakref array einops optree
    """.split()  # noqa: SIM905
)
_PURE = re.compile(
    r"sys\.(_getframe.*|exc_info|exception|intern|getrecursionlimit|getsizeof)|posix\.(fspath|getpid)"
)
_IMPURE = re.compile(
    r"builtins\.(print|input|open|breakpoint)|numpy\.(fromfile|tofile)|torch\.(from_file|.*memory[A-Z_].*)"
)
_GETTER = re.compile(r"(^|_)(get|is|are)[_A-Z]")
_SETTER = re.compile(r"(^|_)set[_A-Z]")
# A call's signature holds these, and must be the same after the call.
_SWITCH = re.compile(
    r"grad|autocast|sdp|mkldnn|cudnn|deterministic|tf32|precision|default_dtype|checkpoint"
    r"|eval_frame|guard_eval|fullgraph|graph_break"
)


def package_of(module: object) -> str:
    return str(module).partition(".")[0].lstrip("_")


def _is_method(function: BuiltinFunctionType) -> bool:
    owner = function.__self__
    return owner is not None and function.__module__ is None and not issubclass(type(owner), ModuleType)


def _package(function: BuiltinFunctionType) -> str:
    owner, name = function.__self__, function.__name__
    if not _is_method(function):
        return package_of(function.__module__ or getattr(owner, "__name__", "builtins"))
    kinds = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
    return package_of(next((k for k in reversed(kinds) if name in vars(k)), type(owner)).__module__)


def objection_to(function: BuiltinFunctionType) -> str | None:
    """Why a replay cannot leave out a call of `function`, or None if it can."""
    package, name = _package(function), function.__name__
    if issubclass(type(function.__self__), torch.Generator) and name != "get_state":
        return "it seeds a random generator. Seed it before the call"
    if package == "random" or str(type(function.__self__).__module__).startswith("numpy.random"):
        return "it draws from Python's or numpy's random numbers. Use torch's"
    if package == "queue" or (package == "thread" and name.startswith("start_")):
        return "it hands work to another thread"
    full = f"{package}.{name}"
    sets = package == "torch" and not _is_method(function) and _SETTER.search(name)
    pure = (package in PURE_MODULES or _PURE.fullmatch(full)) and not _IMPURE.fullmatch(full)
    if pure and not (sets and not _SWITCH.search(name)):
        return None
    return f"it calls {full}, which a replay would not. Do that outside, and pass any result in a tensor"


def is_getter(function: BuiltinFunctionType) -> bool:
    """Whether it may report a setting of torch's or of the thread, which a guard can then ask for again."""
    if function is threading.get_ident:
        return True
    return (
        not _is_method(function) and _package(function) == "torch" and bool(_GETTER.search(function.__name__))
    )
