"""Wrapping the functions of torch and of other libraries, where they offer no hook."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from torch import nn

import dtorch_core as dt
from dtorch_models import _compat

Function = Callable[..., Any]


def is_distributed(model: object) -> bool:
    """Whether a module holds a distributed tensor. A wrapper passes on the calls for any other."""
    # A module may use the names of torch's methods, such as `buffers`, for its own attributes.
    modules = nn.Module.modules(model) if isinstance(model, nn.Module) else ()
    return any(isinstance(x, dt.Tensor) for module in modules for x in _compat.own_tensors(module).values())


def wrap(owner: object, name: str, wrapper: Function) -> None:
    """Replace a function of a class or a module. `wrapper` gets the original, and then the arguments."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


@contextmanager
def overriding(target: object, **attributes: object) -> Iterator[None]:
    """Give one object these attributes for the length of the block."""
    held = vars(target)
    before = {name: held[name] for name in attributes if name in held}
    held.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del held[name]
        held.update(before)


class _ImportWatcher:
    def __init__(self, patches: Mapping[str, Callable[[Any], None]]) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self._patches else None
        if spec is not None:
            wrap(spec.loader, "exec_module", self._run)
        return spec

    def _run(self, exec_module: Function, module: ModuleType) -> None:
        exec_module(module)
        if patch := self._patches.get(module.__name__):
            patch(module)


def after_import(patches: Mapping[str, Callable[[Any], None]]) -> None:
    """Call each function with the module of that name: now if it is imported, or else once it is."""
    sys.meta_path.insert(0, _ImportWatcher(patches))
    for name, patch in patches.items():
        if (module := sys.modules.get(name)) is not None:
            patch(module)
