"""The Python state that a stack's code can reach: to see a change in it, and to undo one."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from dtorch_models._tensor_parallel.derive.restoring import names_in

_LIBRARIES = ("torch.", "transformers.", "diffusers.", "peft.", "kernels.", "dtorch_", "logging")
_VALUES = frozenset({bool, int, float, str, type(None)})
_TABLES = frozenset({dict, OrderedDict, set})
_DEPTH = 6
_ABSENT = object()


def is_library(code: object) -> bool:
    """Of a class or a function: whether its state lies only in the attributes of its modules."""
    return str(getattr(code, "__module__", "")).startswith(_LIBRARIES)


class State:
    """Attributes of modules and what they hold, and the globals and closures of the user's own code.

    Equal `marks` mean that nothing was assigned meanwhile. They keep no tensor or module alive.
    """

    def __init__(self, modules: Iterable[nn.Module], others: Iterable[object] = ()) -> None:
        self.marks: list[object] = []
        self.has_own_code = False
        self._seen: set[int] = set()
        self._containers: list[tuple[Any, Sequence[Any]]] = []
        self._names: list[tuple[Any, str, object]] = []
        for module in modules:
            self._walk([type(module), vars(module)], _DEPTH)
        self._walk(others, _DEPTH)

    def _walk(self, values: Iterable[Any], depth: int) -> None:
        mark = self.marks.append
        for value in values:
            if type(value) in _VALUES:
                mark(value)
            elif type(value) in _TABLES and not value:  # most are a module's empty tables of hooks
                mark(0)
                self._containers.append((value, ()))
            elif issubclass(type(value), (torch.Tensor, nn.Module)):
                mark(id(value))
            elif depth and id(value) not in self._seen:
                self._seen.add(id(value))
                self._enter(value, depth - 1)

    def _enter(self, value: Any, depth: int) -> None:
        if isinstance(value, dict | list | set | deque | tuple):
            self.marks.append(len(value))
            items = list(value.items() if isinstance(value, dict) else value)
            if not isinstance(value, tuple):
                self._containers.append((value, items))
            if items:
                self._walk([x for _, x in items] if isinstance(value, dict) else items, depth)
        elif isinstance(value, FunctionType):
            self._function(value, depth)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, partial):
            self._walk([value.func, value.args, value.keywords], depth)
        elif isinstance(value, MethodType):
            self._walk([value.__func__, value.__self__], depth)
        elif isinstance(value, staticmethod | classmethod):
            self._walk([value.__func__], depth)
        elif isinstance(value, ModuleType) or type(value).__module__.startswith(("dtorch_", "logging")):
            self.marks.append(type(value))
        else:
            self.marks.append(id(value))
            self._walk([getattr(value, "__dict__", None)], depth)

    def _class(self, cls: type) -> None:
        self._walk([getattr(cls, "forward", None)], _DEPTH)  # a library's may have been patched
        for base in cls.__mro__:
            if not is_library(base) and base.__module__ not in ("builtins", "abc", "typing"):
                self.has_own_code = True
                for name in [name for name in vars(base) if not name.startswith("__")]:
                    self._named(base, name, vars(base)[name], _DEPTH)

    def _function(self, function: FunctionType, depth: int) -> None:
        self.marks.append(function.__code__)
        if str(function.__globals__.get("__name__")).startswith(_LIBRARIES):
            return self._walk([getattr(function, "__wrapped__", None)], depth)
        self.has_own_code = True
        names, space = names_in(function.__code__), function.__globals__
        for name in names:
            self._named(space, name, found := space.get(name, _ABSENT), depth)
            if isinstance(found, ModuleType) and not f"{found.__name__}.".startswith(_LIBRARIES):
                for inner in [each for each in names if each in vars(found)]:
                    self._named(vars(found), inner, vars(found)[inner], depth)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the cell is empty
                self._named(cell, "cell_contents", cell.cell_contents, depth)
        self._walk([function.__defaults__], depth)

    def _named(self, owner: dict[str, Any] | type | CellType, name: str, value: object, depth: int) -> None:
        self._names.append((owner, name, value))
        self._walk([value], depth)

    def undo(self) -> bool:
        """Put back what was assigned since, and tell whether there was any."""
        changed = False
        for container, items in self._containers:
            if isinstance(container, dict):
                same = len(container) == len(items) and all(
                    _is_same(container.get(key, _ABSENT), x) for key, x in items
                )
            else:
                same = len(container) == len(items) and all(map(_is_same, container, items))
            if not same:
                changed = True
                container.clear()
                if isinstance(container, dict | set):
                    container.update(dict(items) if isinstance(container, dict) else items)
                else:
                    container.extend(items)
        for owner, name, value in self._names:
            if isinstance(owner, dict):
                if not _is_same(owner.get(name, _ABSENT), value):
                    changed, owner[name] = True, value
                    if value is _ABSENT:
                        del owner[name]
            elif not _is_same(
                vars(owner).get(name) if isinstance(owner, type) else owner.cell_contents, value
            ):
                changed = True
                setattr(owner, name, value)
        return changed


def _is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in _VALUES and a == b)
