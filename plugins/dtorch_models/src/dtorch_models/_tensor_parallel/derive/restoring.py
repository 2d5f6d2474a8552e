"""Undoing what a dry run's `forward` changes outside the model: classes, variables and random streams."""

from __future__ import annotations

import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn

_LIBRARIES = ("torch", "transformers", "diffusers", "peft", "dtorch_core", "dtorch_models")
_LARGEST = 1 << 16  # elements: a larger container or tensor is data, not a tally or a cache
_CACHED: Any = type(cache(id))
_ABSENT: Any = object()


def _is_users(value: type | FunctionType) -> bool:
    package = str(value.__module__).partition(".")[0]
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


def names_in(code: CodeType) -> list[str]:
    """The globals and attributes that it names, in the functions inside it too."""
    codes = [code]
    for each in codes:  # it grows
        codes += [inner for inner in each.co_consts if isinstance(inner, CodeType)]
    return list(dict.fromkeys(name for each in codes for name in each.co_names))


def _same(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(x is y for x, y in zip(a, b, strict=True))


def _items(container: Any) -> list[Any]:
    return [x for item in container.items() for x in item] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[Any]) -> None:
    if not _same(_items(container), items):
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(items[::2], items[1::2], strict=True):
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(items)


def _reset_class(kind: type, before: dict[str, Any]) -> None:
    for name in vars(kind).keys() - before.keys():
        delattr(kind, name)
    for name, value in before.items():
        if vars(kind).get(name, _ABSENT) is not value:
            setattr(kind, name, value)


def _reset_global(table: MutableMapping[str, Any], name: str, value: Any) -> None:
    if value is _ABSENT:
        table.pop(name, None)
    else:
        table[name] = value


def _reset_tensor(tensor: torch.Tensor, value: torch.Tensor) -> None:
    if tensor.shape == value.shape and not torch.equal(tensor, value):
        tensor.data.copy_(value)


class _Snapshot:
    """It follows the user's classes and functions, and only the globals that those name."""

    def __init__(self, undo: Callable[..., Any]) -> None:
        self._undo = undo
        self._seen: dict[int, object] = {}

    def take(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, type) and _is_users(value):
            self._undo(_reset_class, value, dict(vars(value)))
            for member in (*value.__bases__, *vars(value).values()):
                self.take(member)
        elif isinstance(value, staticmethod | classmethod):
            self.take(value.__func__)
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, dict | list | set | deque) and len(value) <= _LARGEST:
            self._undo(_refill, value, _items(value))
        elif isinstance(value, torch.Generator):
            self._undo(value.set_state, value.get_state())
        elif type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided:
            with suppress(RuntimeError):  # a nested tensor has no shape
                if value.shape.numel() <= _LARGEST:
                    self._undo(_reset_tensor, value, value.detach().clone())
        elif isinstance(value, _CACHED) and not value.cache_info().currsize:
            self._undo(value.cache_clear)

    def _function(self, function: FunctionType) -> None:
        self.take(getattr(function, "__wrapped__", None))
        if not _is_users(function) or function.__globals__.get("__name__") != function.__module__:
            return
        for name in names_in(function.__code__):
            self._undo(_reset_global, function.__globals__, name, function.__globals__.get(name, _ABSENT))
            self.take(function.__globals__.get(name))
        for cell in function.__closure__ or ():
            self._cell(cell)

    def _cell(self, cell: CellType) -> None:
        with suppress(ValueError):  # it is empty
            self._undo(setattr, cell, "cell_contents", cell.cell_contents)
            self.take(cell.cell_contents)


class RandomStreams:
    """Those of Python and numpy, as they are now."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()

    def undo(self) -> bool:
        """Rewind them, and tell whether any number was drawn."""
        pairs = zip(self._numpy, np.random.get_state(), strict=True)
        drew = random.getstate() != self._python or not all(np.array_equal(a, b) for a, b in pairs)
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        return drew


@contextmanager
def restoring(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        snapshot = _Snapshot(stack.callback)
        for kind in dict.fromkeys(map(type, model.modules())):
            snapshot.take(kind)
        yield
