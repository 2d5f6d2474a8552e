"""Observing which Python code, and which C functions, one thread runs during a recording."""

from __future__ import annotations

import cProfile
import gc
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from types import BuiltinFunctionType, CodeType, FrameType, ModuleType
from typing import Any

from dtorch_core import _compat
from dtorch_core._capture.guards.builtin_calls import is_getter, objection_to
from dtorch_core._capture.guards.bytecode import is_users
from dtorch_core._tensor.tensor import Tensor

_CORE = os.path.dirname(_compat.__path__[0]) + os.sep
_UNOBSERVED = (_CORE, _compat.RULES_FILE, "<frozen importlib")
_WRITE_COUNT = vars(Tensor)["write_count"].fget.__code__

_lock = threading.Lock()
_pauses: list[bool] = []  # for each recording under way, whether the collector was on before the first


def can_observe() -> bool:
    """False under a profiler that could not be started again afterwards."""
    profiler = sys.getprofile()
    return profiler is None or callable(profiler) or isinstance(profiler, cProfile.Profile)


@contextmanager
def collector_paused() -> Iterator[None]:
    """The garbage collector runs finalizers and callbacks, which would pass for the function's own code."""
    with _lock:
        _pauses.append(_pauses[0] if _pauses else gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _lock:
            if _pauses.pop() and not _pauses:
                gc.enable()


def unobserved(function: Callable[..., Any], *args: object) -> Any:
    """Make a call whose inside does not count, and if possible without the cost of observing it."""
    if sys.version_info >= (3, 12):  # there, each switch makes Python instrument all code anew
        return function(*args)
    observer = sys.getprofile()
    try:
        sys.setprofile(None)
        return function(*args)
    finally:
        sys.setprofile(observer)


class CodeObserver:
    """What ran, other than in the core and in whatever the core called.

    `codes` pairs each piece of code with its globals. The core's `wrappers` only pass a call on, so what
    they call counts. Nothing counts beneath the `hidden` code. `check` is shown each frame that counts, and
    each C function that one calls, beforehand. `take_over` is shown a frame first: if it returns a function,
    the frame does not count, and that function gets its result.
    """

    def __init__(
        self,
        wrappers: Collection[CodeType],
        hidden: Collection[CodeType] = (),
        check: Callable[[FrameType, BuiltinFunctionType | None], None] | None = None,
        take_over: Callable[[FrameType], Callable[[Any], None] | None] | None = None,
    ) -> None:
        self._hidden, self._check, self._take_over = set(map(id, hidden)), check, take_over
        self.codes: dict[tuple[int, int], tuple[CodeType, dict[str, Any]]] = {}
        self._wrappers = set(map(id, wrappers))
        self._builtins: dict[object, BuiltinFunctionType] = {}
        self._objection: str | None = None
        self.interrupted = False

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer: Any = sys.getprofile()
        if isinstance(outer, cProfile.Profile):
            outer.disable()
        observer = self._observer()
        try:
            sys.setprofile(observer)
            return function(*args, **kwargs)
        finally:
            if sys.getprofile() is not observer:
                self.interrupted = True
                self._objection = "a profiler was started or stopped inside it"
            if isinstance(outer, cProfile.Profile):
                sys.setprofile(None)
                outer.enable()
            else:
                sys.setprofile(outer)
            if isinstance(function, BuiltinFunctionType):
                self._builtins[function] = function

    def _observer(self) -> Callable[[FrameType, str, Any], None]:
        codes, builtins, wrappers = self.codes, self._builtins, self._wrappers
        hiding, check, take_over = self._hidden, self._check, self._take_over
        hidden: FrameType | None = None  # nothing counts until it returns
        on_return: Callable[[Any], None] | None = None

        def observe(frame: FrameType, event: str, called: Any) -> None:
            nonlocal hidden, on_return
            if hidden is not None:
                if frame is hidden and event == "return":
                    hidden, waiting, on_return = None, on_return, None
                    if waiting:
                        waiting(called)
            elif event == "call":
                code = frame.f_code
                if not code.co_filename.startswith(_UNOBSERVED) and id(code) not in hiding:
                    if take_over and (on_return := take_over(frame)):
                        hidden = frame
                        return
                    codes[id(code), id(frame.f_globals)] = code, frame.f_globals
                    if check:
                        check(frame, None)
                elif id(code) not in wrappers:
                    hidden = frame
                    if code is _WRITE_COUNT and frame.f_back and is_users(frame.f_back.f_globals):
                        self._objection = "it reads a write_count, which a replay would not"
            elif event == "c_call" and not frame.f_code.co_filename.startswith(_CORE):
                owner = getattr(called, "__self__", None)
                alone = owner is None or type(owner) is ModuleType or isinstance(owner, type)
                key = id(owner if alone else type(owner)), called.__name__, called.__module__
                if key not in builtins:
                    builtins[key] = called
                if check:
                    check(frame, called)

        return observe

    def conclude(self) -> tuple[str | None, list[Callable[[], object]]]:
        """Why no replay can stand for the C calls, or None, and the getters of the settings that were read.

        It lets go of the methods, which hold the tensors that they were called on.
        """
        self._take_over = None
        called, self._builtins = list(self._builtins.values()), {}
        getters: list[Callable[[], object]] = []
        for getter in filter(is_getter, called):
            with suppress(TypeError, RuntimeError):  # it takes arguments
                if getter() == getter():
                    getters.append(getter)
        return self._objection or next(filter(None, map(objection_to, called)), None), getters
