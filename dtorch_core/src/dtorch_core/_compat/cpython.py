"""Details of CPython: the memory of objects, which captures watch, and the exit of threads."""

from __future__ import annotations

import ctypes
import gc
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any, cast

import numpy as np

_WORD = ctypes.sizeof(ctypes.c_void_p)
_HEADER = object.__basicsize__  # which ends with the object's type
_IMMUTABLE_TYPE = 1 << 8
_object_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)
_generic_dict = _object_function(("PyObject_GenericGetDict", ctypes.pythonapi))
_dict_address = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object)(
    ("_PyObject_GetDictPtr", ctypes.pythonapi)
)
definition_of = attrgetter("__code__", "__defaults__", "__kwdefaults__")
_DEFINITION = slice(5, 8)  # where a function's struct has those three, counted from its type


def attributes_of(value: object) -> dict[str, Any]:
    """The real dict behind `vars(value)`, even of a class. It runs no `__getattribute__`."""
    if issubclass(type(value), type):
        return cast("dict[str, Any]", gc.get_referents(vars(type)["__dict__"].__get__(value))[0])
    return cast("dict[str, Any]", _generic_dict(ctypes.py_object(value), None))


def is_immutable(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE)


def builtin_base(kind: type) -> type:
    """The nearest of its classes that is written in C."""
    for base in kind.__mro__:
        new = vars(base).get("__new__")
        if is_immutable(base) or (type(new) is BuiltinFunctionType and new.__self__ is base):
            return base
    return object


def fields_of(base: type, value: object) -> bytes:
    """The C struct of an instance of `base`: where an iterator keeps its position, for example."""
    return ctypes.string_at(id(value) + _HEADER, base.__basicsize__ - _HEADER)


class Stamps:
    """Tells which of many dicts may have changed, and whether any of some other objects may have.

    Up to Python 3.12 each change gives a dict a new version number. One gather reads those of thousands,
    straight from memory, in microseconds. With them it reads the class and the `__dict__` pointer of each of
    the `instances`, and all fields of the `structs`. The objects are held, so the addresses stay valid.
    """

    available = sys.version_info < (3, 13) and _WORD == 8

    def __init__(
        self, tables: Sequence[dict[Any, Any]], instances: Sequence[object], structs: Sequence[object]
    ) -> None:
        self._held, self._tables = (tables, instances, structs), len(tables)
        addresses = [id(table) + _HEADER + _WORD for table in tables]  # after the count of items
        addresses += [id(x) + _HEADER - _WORD for x in instances]
        addresses += [_dict_address(ctypes.py_object(x)) for x in instances]
        for x in structs:
            fields = range(id(x) + _HEADER - _WORD, id(x) + type(x).__basicsize__, _WORD)
            addresses += fields[_DEFINITION] if type(x) is FunctionType else fields
        self._order = np.argsort(addresses)  # to read memory in order, as the caches are cold after a step
        start, end = min(addresses), max(addresses) + _WORD
        span = {"data": (start, True), "shape": ((end - start) // _WORD,), "typestr": "=u8", "version": 3}
        self._gather = np.asarray(SimpleNamespace(__array_interface__=span)).take  # most of it is unmapped
        self._places = (np.array(addresses)[self._order] - start) // _WORD
        self._stamps = self._gather(self._places).tobytes()

    def stale(self) -> tuple[bytes, list[int], bool] | None:
        """None if all is as before. Else the stamps, the dicts that differ, and whether more does."""
        now, old = self._gather(self._places), self._stamps
        if (stamps := now.tobytes()) == old:
            return None
        places = self._order[now != np.frombuffer(old, now.dtype)].tolist()
        return stamps, [k for k in places if k < self._tables], max(places) >= self._tables

    def accept(self, stamps: bytes) -> None:
        self._stamps = stamps


def at_threads_exit(function: Callable[[], None]) -> None:
    """Call it when the main thread ends. Unlike in `atexit`, threads can then still be started."""
    with suppress(RuntimeError):  # that moment has passed
        threading._register_atexit(function)  # type: ignore[attr-defined]
