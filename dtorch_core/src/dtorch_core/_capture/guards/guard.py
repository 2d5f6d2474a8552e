"""Finding the Python state that a recorded call could have read or changed."""

from __future__ import annotations

import builtins
import gc
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import Field
from functools import partial
from itertools import chain
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np
import torch

from dtorch_core import _compat
from dtorch_core._capture.guards.builtin_calls import PURE_MODULES, objection_to, package_of
from dtorch_core._capture.guards.bytecode import is_users, names_in
from dtorch_core._capture.guards.snapshot import ABSENT, ATOMS, Reader, Snapshot, Table

_MOST_OBJECTS = 500_000
_DESCRIPTORS = {GetSetDescriptorType, MemberDescriptorType, MethodDescriptorType, WrapperDescriptorType}
_ENDS = ATOMS | _DESCRIPTORS | {CodeType, Field, FrameType, object}
_WITHOUT_FIELDS = PURE_MODULES | {"pybind11_builtins"}  # whose C structs hold nothing that code could read

Codes = Mapping[tuple[int, int], tuple[CodeType, dict[str, Any]]]
Enter = Callable[[Any], Iterable[Any]]


class Transparent:
    """Marks a core class whose `__wrapped__` a Guard follows. It looks into no other core object."""

    __wrapped__: Any


def has_own_state(value: Any) -> bool:
    """Whether it is an instance whose attributes are the user's concern."""
    package = type(value).__module__.partition(".")[0]
    if package == "dtorch_core" or (
        package in sys.stdlib_module_names and type(value) is not SimpleNamespace
    ):
        return False
    return type(getattr(value, "__dict__", None)) is dict and not isinstance(value, type | ModuleType)


def or_absent(read: Callable[[Any], object], holder: object) -> object:
    try:
        return read(holder)
    except Exception:  # an empty slot or cell, a closed buffer, or whatever an extension's getter raises
        return ABSENT


def _array_state(array: Any) -> object:
    return array.shape, array.strides, array.dtype.str, array.tobytes()


def _buffer_state(buffer: Any) -> object:
    with memoryview(buffer) as view:
        return view.tobytes()


def _local_state(local: threading.local) -> object:
    return tuple(vars(local).items())


def _referents(value: object) -> object:
    return tuple(gc.get_referents(value))


class Guard:
    """A snapshot of all that `codes` can reach from `roots` and from their globals.

    Containers and instances count whole. Of a module, and of a library's class, it follows only the names
    that the code has. `refusal` says why the snapshot is not enough to guard a replay, if it is not.
    """

    def __init__(self, roots: Collection[Any], codes: Codes, getters: Iterable[Callable[[], object]] = ()):
        self.roots, self.codes, self.getters = roots, codes, set(getters)
        self.objects: dict[int, Any] = {}
        self.tensors: list[torch.Tensor] = []
        self.refusal: str | None = None
        self._tables: list[Table] = []
        self._sequences: list[Collection[Any]] = []
        self._readers: list[Reader] = []
        self._instances: list[object] = []
        self._ran = {code for code, _ in codes}
        self._names = set[str]().union(*(names_in(code).attributes for code, _ in codes.values()))
        others = [code for code, _ in codes.values() if code.co_qualname not in _compat.MODULE_CALL]
        self._idle_fields = _compat.IDLE_MODULE_FIELDS.difference(*(names_in(x).attributes for x in others))
        self._computed: set[int] = set()  # the modules that code may index by a name which it computes
        self._users_compute = False
        self._ways: dict[type, list[Enter]] = {}
        self._walk([*roots, *self._enter_globals()])
        settings = [Reader(getter, "one of torch's settings") for getter in self.getters]
        self.change = Snapshot(self._tables, self._sequences, self._readers, self._instances, settings).change

    def _walk(self, found: list[Any]) -> None:
        objects, ways = self.objects, self._ways
        for value in found:  # it grows
            kind = type(value)
            if kind in _ENDS or id(value) in objects:
                continue
            objects[id(value)] = value
            if kind not in ways:
                ways[kind] = self._ways_into(kind)
                found.append(kind)
            for enter in ways[kind]:
                found += enter(value)
            if len(objects) > _MOST_OBJECTS:
                self.refusal = f"it reaches over {_MOST_OBJECTS:,} Python objects, too many to guard"
                return

    def _ways_into(self, kind: type) -> list[Enter]:
        """Functions that each guard one aspect of an instance, and return the objects that it leads to."""
        package = str(kind.__module__).partition(".")[0]
        if issubclass(kind, Transparent):
            return [lambda value: [value.__wrapped__]]
        if issubclass(kind, torch.Tensor):
            return [self._enter_tensor]
        if package == "dtorch_core":
            return []
        if issubclass(kind, type):
            return [self._enter_class]
        if issubclass(kind, ModuleType):
            return [self._enter_module]
        if issubclass(kind, threading.local):
            return [partial(self._read, _local_state, "a thread-local value")]
        ways = self._ways_into_builtin(_compat.builtin_base(kind))
        by_name = package in sys.stdlib_module_names and not kind.__name__.endswith("Namespace")
        if kind.__dictoffset__ and kind is not OrderedDict:
            ways.append(self._enter_named_attributes if by_name else self._enter_attributes)
        for base in kind.__mro__:
            for key, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if type(slot) is MemberDescriptorType and (key in self._names or not by_name):
                    ways.append(partial(self._read_field, slot.__get__, f"{kind.__name__}.{key}"))
        return ways

    def _ways_into_builtin(self, base: type) -> list[Enter]:
        if base in _ENDS:
            return []
        if issubclass(base, dict):
            return [self._enter_dict]
        if issubclass(base, list | set | deque):
            return [self._enter_sequence]
        if issubclass(base, tuple | frozenset):
            return [base.__iter__]
        special: dict[type, Enter] = {
            FunctionType: self._enter_function,
            BuiltinFunctionType: lambda x: [] if type(x.__self__) is ModuleType else [x.__self__],
            CellType: partial(self._read_field, lambda cell: cell.cell_contents, "a variable of a closure"),
            ContextVar: partial(self._read, lambda variable: variable.get(ABSENT), "a context variable"),
            weakref.ref: lambda reference: [weakref.ref.__call__(reference)],
            torch.ScriptModule: self._enter_script,
            weakref.ProxyType: self._enter_proxy,
            weakref.CallableProxyType: self._enter_proxy,
        }
        if base in special:
            return [special[base]]
        if issubclass(base, np.ndarray | np.generic):
            return [self._enter_array]
        ways: list[Enter] = [self._enter_opaque]
        name = f"the state of a {base.__name__}"
        if base.__module__.startswith("numpy.random"):
            name = "the state of numpy's random numbers"
        if issubclass(base, Iterator):
            name = "the position of an iterator"
            ways.append(partial(self._read, _referents, name))
        elif package_of(base.__module__) in _WITHOUT_FIELDS and "random" not in base.__module__:
            return ways
        else:  # an extension's object, whose fields may only point to its state
            for key in self._names.intersection(dir(base)):
                if (
                    type(field := getattr(base, key, None)) in (property, GetSetDescriptorType)
                    and key[0] != "_"
                ):
                    ways.append(partial(self._read, field.__get__, f"{base.__name__}.{key}"))  # type: ignore[union-attr]
        return [*ways, partial(self._read, partial(_compat.fields_of, base), name)]

    def _read(self, read: Callable[[Any], object], name: str, holder: object) -> list[Any]:
        self._readers.append(Reader(partial(or_absent, read, holder), name))
        return [or_absent(read, holder)]

    def _read_field(self, read: Callable[[Any], object], name: str, holder: object) -> list[Any]:
        self._readers.append(Reader(partial(or_absent, read, holder), name, holder))
        return [or_absent(read, holder)]

    def _guard_keys(self, table: dict[str, Any], keys: Collection[str], owner: str) -> list[Any]:
        self._tables.append(Table(table, keys, owner))
        return [table[key] for key in keys if key in table]

    def _enter_globals(self) -> list[Any]:
        found: list[Any] = []
        used: dict[int, tuple[dict[str, Any], set[str]]] = {}
        for code, table in self.codes.values():
            names = names_in(code)
            variables = [*names.globals, *(table if "globals" in names.globals else ())]
            used.setdefault(id(table), (table, set()))[1].update(variables)
            imported = list(_imported(names.imports, table))
            found += imported
            if "__import__" in names.globals or "import_module" in (*names.globals, *names.attributes):
                found.append(sys.modules)
            if names.computed:
                self._computed.update(map(id, [*imported, *map(table.get, variables)]))
                self._users_compute |= is_users(table)
        for table, keys in used.values():
            found += self._guard_keys(table, keys, str(table.get("__name__")))
        every = set[str]().union(*(keys for _, keys in used.values()))
        return found + self._guard_keys(vars(builtins), every & vars(builtins).keys(), "builtins")

    def _enter_module(self, module: ModuleType) -> list[Any]:
        table = _compat.attributes_of(module)
        name = str(table.get("__name__"))
        if self._users_compute and is_users(table):
            self._tables.append(Table(table, None, name))
            return [value for key, value in table.copy().items() if not key.startswith("__")]
        if id(module) not in self._computed:
            self._readers.append(Reader(table.__len__, f"the module {name}"))  # for a name that it lacks
            return self._guard_keys(table, self._names.intersection(table), name)
        self._tables.append(Table(table, None, name))
        return [x for key, x in table.copy().items() if key in self._names or self._has_run(x)]

    def _has_run(self, value: object) -> bool:
        return type(value) is FunctionType and id(value.__code__) in self._ran

    def _enter_class(self, kind: type) -> Iterable[Any]:
        if _compat.is_immutable(kind):
            return ()
        table = _compat.attributes_of(kind)
        self._tables.append(Table(table, None, kind.__name__))
        module = sys.modules.get(kind.__module__)
        whole = module is None or is_users(getattr(module, "__dict__", {}))
        found = [*kind.__mro__]
        for key, value in table.copy().items():
            if type(value) is FunctionType:
                followed = self._has_run(value) or (whole and key in self._names)
            else:
                followed = key in self._names or (callable(value) if key[:2] == "__" else whole)
            if followed and key != "_abc_impl":  # a cache of isinstance
                found.append(value)
        return found

    def _enter_function(self, function: FunctionType) -> Iterable[Any]:
        if not self._has_run(function):
            return ()
        self._read_field(_compat.definition_of, f"the function {function.__name__}", function)
        return [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]

    def _enter_tensor(self, tensor: torch.Tensor) -> Iterable[Any]:
        """Guard a tensor's attributes. Its values are a replay's inputs, and a Recording guards its shape."""
        self.tensors.append(tensor)
        return self._enter_attributes(tensor)

    def _enter_attributes(self, value: object) -> Iterable[Any]:
        table = _compat.attributes_of(value)
        self._instances.append(value)
        self._tables.append(Table(table, None, type(value).__name__))
        if issubclass(type(value), torch.nn.Module):
            return [item for key, item in table.copy().items() if key not in self._idle_fields]
        return list(table.values())

    def _enter_named_attributes(self, value: Any) -> Iterable[Any]:
        """Follow only the attributes that the code names: a logger, say, leads to all others."""
        table = _compat.attributes_of(value)
        self._tables.append(Table(table, None, getattr(value, "__name__", type(value).__name__)))
        return [table[key] for key in self._names.intersection(table)]

    def _enter_dict(self, table: dict[Any, Any]) -> Iterable[Any]:
        if table is sys.modules:
            own = {
                str(namespace.get("__name__")) for _, namespace in self.codes.values() if is_users(namespace)
            }
            return self._guard_keys(table, (self._names | own).intersection(table), "sys.modules")
        self._tables.append(Table(table, None, None))
        if not dict.__len__(table):
            return ()
        if dict.__len__(table) > 1 and isinstance(
            table, OrderedDict
        ):  # it keeps its order apart from the dict
            self._sequences.append(OrderedDict.keys(table))
        return [*dict.keys(table), *dict.values(table)]

    def _enter_sequence(self, items: Any) -> Iterable[Any]:
        if type(items) in (list, set, deque):
            self._sequences.append(items)
            return list(items)
        iterate = _compat.builtin_base(type(items)).__iter__  # type: ignore[attr-defined]
        return self._read(lambda held: tuple(iterate(held)), f"a {type(items).__name__}", items)

    def _enter_script(self, module: object) -> Iterable[Any]:
        self.refusal = "it reaches a TorchScript module, whose state cannot be guarded"
        return ()

    def _enter_proxy(self, proxy: Any) -> Iterable[Any]:
        return [or_absent(lambda x: x.__repr__.__self__, proxy)]

    def _enter_array(self, array: Any) -> Iterable[Any]:
        self._read(_array_state, "a numpy array", array)
        return list(array.flat) if array.dtype == object else ()

    def _enter_opaque(self, value: Any) -> Iterable[Any]:
        """An object of some other C type: its buffer if it has one, and whatever it refers to."""
        with suppress(TypeError, ValueError, BufferError):
            memoryview(value).release()
            self._read(_buffer_state, f"a {type(value).__name__}", value)
        found = gc.get_referents(value)
        for function in found if isinstance(value, partial | Iterator) else ():  # it is called unobserved
            if type(function) is BuiltinFunctionType:
                self.refusal = self.refusal or objection_to(function)
        own = _compat.attributes_of(value) if type(value).__dictoffset__ else None
        return [x for x in found if x is not own and not _is_globals(x)]


def _is_globals(value: Any) -> bool:
    return type(value) is dict and "__name__" in value and ("__builtins__" in value or "__spec__" in value)


def _imported(names: Iterable[str], table: Mapping[str, Any]) -> Iterator[ModuleType]:
    """The modules that import statements in a function may give it, relative ones included."""
    parts = str(table.get("__package__") or "").split(".")
    packages = [parts[:length] for length in range(len(parts) + 1)]
    for name in names:
        paths = chain([name.partition(".")[0]], (".".join(filter(None, [*p, name])) for p in packages))
        yield from filter(None, map(sys.modules.get, paths))
