"""Dynamo, the tracer of `torch.compile`: making it leave a compiled function alone."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch

_C: Any = torch._C
_DYNAMO = "torch._dynamo"


class _AfterImport(MetaPathFinder):
    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _DYNAMO else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self._function()

            loader.exec_module = exec_module
        return spec


def once_dynamo_is_imported(function: Callable[[], None]) -> None:
    """Call it now or then. Importing Dynamo takes seconds, which a program that does not use it is spared."""
    if _DYNAMO in sys.modules:
        function()
    else:
        sys.meta_path.insert(0, _AfterImport(function))


def watch_traced_values(watch: Callable[[object], None]) -> None:
    """Show `watch` each object from outside that a trace is about to use."""
    from torch._dynamo.variables.builder import VariableBuilder

    build = VariableBuilder.__call__

    def watched(self: VariableBuilder, value: object) -> Any:
        watch(value)
        return build(self, value)

    VariableBuilder.__call__ = watched  # type: ignore[method-assign]


def wrap_frame_callbacks(wrap: Callable[[Any, Any], Any]) -> None:
    """At each call of a compiled function, `wrap(owner, callback)` gives what is to compile its frames.

    `owner` stands for that one use of `torch.compile`. With None, the call runs as if it were not compiled.
    """
    from torch._dynamo import eval_frame

    choose = eval_frame._callback_from_stance

    def wrapped(owner: Any) -> Any:
        if not callable(callback := choose(owner)):
            return callback
        found = wrap(owner, callback)
        if found is None:
            _count_frame()
        elif found is not callback:
            found._torchdynamo_orig_backend = callback  # by which Dynamo finds its cached code
        return found

    vars(eval_frame)["_callback_from_stance"] = wrapped


def _count_frame() -> None:
    """From torch 2.13, `fullgraph=True` raises unless a frame was compiled. A count of -1 means no check."""
    swap = getattr(_C._dynamo.eval_frame, "set_fullgraph_compiled_frame_count", None)
    if swap and swap(-1) >= 0:
        swap(1)


def skipped_frame() -> object:
    """What a callback returns to run a frame, and all beneath it, uncompiled this once."""
    from torch._dynamo.types import ConvertFrameReturn

    _count_frame()
    names = _C._dynamo.eval_frame
    skip = names._FrameAction.SKIP
    return ConvertFrameReturn(names._FrameExecStrategy(skip, skip), apply_to_code=False)
