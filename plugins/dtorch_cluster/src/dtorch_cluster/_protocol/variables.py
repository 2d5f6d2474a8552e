"""Finding the variables that a user's kernel reads, noticing when they change, and copying them to workers.

They are the globals that the code names, the attributes of those modules and classes, closures, the
environment variables that it names, and so on through the functions among them.
"""

from __future__ import annotations

import argparse
import dataclasses
import enum
import importlib
import marshal
import os
import pickle
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from numbers import Number
from operator import is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from dtorch_cluster import _compat
from dtorch_cluster._protocol.pickling import Reduction, dumps, is_importable

_LIBRARIES = frozenset({*sys.stdlib_module_names, "torch", "numpy", "triton"})
_SCALARS = (Number, str, bytes, type(None), enum.Enum, torch.dtype, torch.device)
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_ABSENT = object()


def is_library(module: object) -> bool:
    """Whether a worker's own copy of the module of this name is taken to hold the same state."""
    top = str(module).partition(".")[0]
    return top in _LIBRARIES or top.startswith("dtorch_")


def _is_in_its_module(cls: type) -> bool:
    """Whether a class can be found by its name. One that `type()` made may claim any module."""
    found = sys.modules.get(cls.__module__)
    for part in cls.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is cls  # type: ignore[comparison-overlap]


def is_library_code(code: object) -> bool:
    """Whether a class or function comes from a library, so that a worker has the same."""
    module = str(code.__module__)
    return is_library(module) and not (
        isinstance(code, type) and module == "abc" and not _is_in_its_module(code)
    )


class Assignment(NamedTuple):
    """A variable's pickled value. `owner` is a module, a class, or None for the environment.

    A `value` that cannot be pickled is None, and the worker's own must then be of the class `kind`.
    """

    owner: Any
    name: str
    value: bytes | None
    kind: str


class Variables:
    """A snapshot of the variables that some classes and functions can reach.

    `assignments` has those of importable modules, since other code is pickled with its variables. `refusal`
    says why the code cannot run on a worker, if it cannot. `opaque` remembers, from one snapshot to the next,
    the values that cannot be pickled.
    """

    def __init__(
        self,
        roots: Iterable[object],
        opaque: dict[tuple[object, str], object],
    ) -> None:
        self.assignments: list[Assignment] = []
        self.refusal: str | None = None
        self._opaque = opaque
        self._bindings: dict[tuple[int, str], tuple[Mapping[str, object], str, object]] = {}
        self._checks: list[Callable[[], bool]] = []
        self._seen: dict[int, object] = {}
        self._pending = list(roots)
        while self._pending:
            if id(value := self._pending.pop()) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value)

    def are_unchanged(self) -> bool:
        """Whether no variable has been assigned, and no container or tensor changed, since the snapshot."""
        for namespace, name, value in self._bindings.values():
            if namespace.get(name, _ABSENT) is not value:
                return False
        return all(check() for check in self._checks)

    def _visit(self, value: Any) -> None:
        if isinstance(value, _SCALARS):
            return
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            for cls in [cls for cls in value.__mro__ if not is_library_code(cls)]:
                namespace = vars(cls)
                self._checks.append(partial(_returns, namespace.__len__, len(namespace)))
                for name in [name for name in namespace if name[:2] != "__" or callable(namespace[name])]:
                    self._watch_name(cls, namespace, name)
        elif isinstance(value, dict):
            self._watch_items(value.values)
        elif isinstance(value, _COLLECTIONS):
            self._watch_items(partial(iter, value))
        elif isinstance(value, torch.Tensor):
            self._watch_result(partial(_compat.write_count, value))
        elif hasattr(value, "__array_interface__"):
            self._watch_result(lambda: zlib.crc32(value.tobytes()))
        elif isinstance(value, partial):
            self._pending += value.func, value.args, value.keywords
        elif isinstance(value, staticmethod | classmethod | MethodType):
            self._pending += value.__func__, getattr(value, "__self__", None)
        elif isinstance(value, property):
            self._pending.append(value.fget)
        elif _is_record(value):
            self._pending += type(value), vars(value)
        elif not isinstance(value, ModuleType):
            self._pending += _compat.wrapped_code(value)

    def _watch_items(self, get: Callable[[], Iterable[object]]) -> None:
        items = [*get(), _ABSENT]
        self._checks.append(lambda: all(map(is_, items, (*get(), _ABSENT))))
        self._pending += items[:-1]

    def _watch_result(self, get: Callable[[], object]) -> None:
        self._checks.append(partial(_returns, get, get()))

    def _visit_function(self, function: FunctionType) -> None:
        namespace = function.__globals__
        if is_library(namespace.get("__name__")):
            return self._pending.extend(_compat.wrapped_code(function))
        codes = [function.__code__]
        for code in codes:
            codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        texts = {
            each for code in codes for each in code.co_consts if type(each) is str and each.isidentifier()
        }
        names = {name for code in codes for name in code.co_names}
        values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the cell is empty
                values.append(cell.cell_contents)
                self._watch_items(partial(_cell_contents, cell))
        self._pending += values
        if not names.isdisjoint(("getattr", "globals", "vars")):
            names |= texts
        own = sys.modules.get(namespace.get("__name__", ""))
        values += [self._watch_name(own, namespace, name) for name in sorted(names) if name in namespace]
        values += [sys.modules[name] for name in names if name in sys.modules]  # an import inside it
        modules = list({id(x): x for x in values if type(x) is ModuleType}.values())
        for module in modules:
            for name in sorted(names & vars(module).keys()):
                inner = self._watch_name(module, vars(module), name)
                modules += [inner] if type(inner) is ModuleType and inner not in modules else []
        for name in sorted(texts) if not names.isdisjoint(("environ", "getenv")) else ():
            self._watch_result(partial(os.environ.get, name))
            self.assignments.append(Assignment(None, name, pickle.dumps(os.environ.get(name)), ""))

    def _watch_name(self, owner: Any, namespace: Mapping[str, object], name: str) -> object:
        value = namespace.get(name, _ABSENT)
        home = owner.__module__ if isinstance(owner, type) else getattr(owner, "__name__", "__main__")
        if (
            isinstance(owner, ModuleType)
            and is_library(home)
            and not (callable(value) or isinstance(value, Number))
        ):
            return value  # such as sys.stderr, which is each process's own
        if (id(owner), name) not in self._bindings:
            self._bindings[id(owner), name] = namespace, name, value
            self._pending.append(value)
            by_name = is_importable(home) and (not isinstance(owner, type) or _is_in_its_module(owner))
            if by_name and value is not _ABSENT:
                self._add_assignment(owner, name, value)
        return value

    def _add_assignment(self, owner: Any, name: str, value: object) -> None:
        data, cause = None, "only a process of its own can hold it"
        if _is_portable(value):
            try:
                data = dumps(self._as_code(value))
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
        if (
            self._opaque.setdefault((owner, name), value if data is None else _ABSENT) is not value
            and not data
        ):
            self.refusal = f"{owner.__name__}.{name} was assigned a {type(value).__name__}: {cause}"
        elif data is None and isinstance(value, (dict, torch.Tensor, *_COLLECTIONS)) and not _is_empty(value):
            self.refusal = f"it reads {owner.__name__}.{name}: {cause}"
        self.assignments.append(Assignment(owner, name, data, type(value).__name__))

    def _as_code(self, value: object, outer: tuple[object, ...] = ()) -> object:
        """Make a function pickle by its code. By name, a worker would miss a patch or a reload."""
        if isinstance(value, staticmethod | classmethod):
            return _Reduced(type(value), self._as_code(value.__func__))
        if not isinstance(value, FunctionType) or value in outer:
            return value
        home = str(value.__globals__.get("__name__"))
        if is_library(home):
            return value
        if not is_importable(home):  # `functools.wraps` may have given it the name of what it replaces
            bare = FunctionType(
                value.__code__, value.__globals__, None, value.__defaults__, value.__closure__
            )
            bare.__kwdefaults__ = value.__kwdefaults__
            return bare
        held = [self._as_code(cell.cell_contents, (*outer, value)) for cell in value.__closure__ or ()]
        code = marshal.dumps(value.__code__)
        return _Reduced(_load_function, code, home, value.__defaults__, value.__kwdefaults__, held)


def _returns(get: Callable[[], object], value: object) -> bool:
    return get() == value


def _cell_contents(cell: CellType) -> list[object]:
    return [cell.cell_contents]


def _is_empty(value: object) -> bool:
    return not isinstance(value, torch.Tensor) and not value


def _is_record(value: object) -> bool:
    """Whether all of an object's state lies in its attributes."""
    plain = isinstance(value, SimpleNamespace | argparse.Namespace | torch.nn.Module)
    own = dataclasses.is_dataclass(value) or not is_library(type(value).__module__)
    return (plain or own) and hasattr(value, "__dict__") and not isinstance(value, ModuleType)


def _is_portable(value: object) -> bool:
    """Whether a copy can stand in for a value. One of a lock, a logger or a sentinel could not."""
    kinds = (dict, torch.Tensor, type, FunctionType, ModuleType, partial, staticmethod, classmethod, range)
    return (
        isinstance(
            value, (*_SCALARS, *_COLLECTIONS, *kinds, MethodType, type(len), os.PathLike, _compat.OpOverload)
        )
        or hasattr(value, "__array_interface__")
        or _is_record(value)
    )


class _Reduced:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> Reduction:
        return self._call


def _load_function(
    code: bytes,
    module: str,
    defaults: tuple[object, ...] | None,
    keywords: dict[str, object] | None,
    held: list[object],
) -> FunctionType:
    namespace, cells = vars(importlib.import_module(module)), tuple(map(CellType, held))
    function = FunctionType(marshal.loads(code), namespace, None, defaults, cells)
    function.__kwdefaults__ = keywords
    return function


class VariableMirror:
    """Applies the controller's assignments on a worker, and undoes those of an epoch when the next begins."""

    def __init__(self) -> None:
        self._epoch = 0
        self._originals: dict[tuple[Any, str], object] = {}

    def apply(self, epoch: int, assignments: Iterable[Assignment]) -> None:
        if epoch != self._epoch:
            for (owner, name), value in self._originals.items():
                _set(owner, name, value)
            self._epoch, self._originals = epoch, {}
        values = {}
        for owner, name, data, kind in assignments:
            own = os.environ.get(name) if owner is None else vars(owner).get(name, _ABSENT)
            if data is None and type(own).__name__ != kind:
                raise TypeError(f"the program's {owner.__name__}.{name} is a {kind}, which cannot be sent")
            if data is not None and (owner, name) not in self._originals:
                values[owner, name] = own, pickle.loads(data)
        for (owner, name), (own, value) in values.items():
            self._originals[owner, name] = own
            if value is not own and not _is_same_function(value, own):
                _set(owner, name, value)


def _is_same_function(a: object, b: object) -> bool:
    """Whether two functions do the same. The worker then keeps its own, whose defaults may be sentinels."""
    both = isinstance(a, FunctionType) and isinstance(b, FunctionType)
    return both and a.__code__ == b.__code__ and a.__globals__ is b.__globals__ and not a.__closure__  # type: ignore[attr-defined]


def _set(owner: Any, name: str, value: Any) -> None:
    if owner is None and value is None:
        os.environ.pop(name, None)
    elif owner is None:
        os.environ[name] = value
    elif value is not _ABSENT:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)
