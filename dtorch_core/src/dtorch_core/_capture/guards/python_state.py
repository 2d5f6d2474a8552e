"""Running a program's own code in a dry run, without a lasting effect on the program's Python state."""

from __future__ import annotations

import gc
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, partial
from operator import setitem
from types import BuiltinFunctionType, CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch

from dtorch_core import _compat
from dtorch_core._capture.guards.builtin_calls import objection_to
from dtorch_core._capture.guards.code_observer import CodeObserver, collector_paused
from dtorch_core._capture.guards.guard import Codes, Enter, Guard, or_absent
from dtorch_core._capture.guards.snapshot import ABSENT, Table, same
from dtorch_core._errors import CaptureError
from dtorch_core._tensor.tensor import Tensor

_Result = TypeVar("_Result")
_LARGEST = 1 << 16  # elements: a larger tensor or array is data, not a tally
_CELL = vars(CellType)["cell_contents"]
_CACHED: Any = type(cache(id))


class _Irreversible(BaseException):
    """Stops a dry run before an effect that cannot be undone. `except Exception` does not catch it."""


class _OutsideDTorch(Guard):
    """A Guard that skips DTorch's own hooks, which change their state at each call and only move data."""

    def _ways_into(self, kind: type) -> list[Enter]:
        if str(kind.__module__).startswith(("dtorch_", "logging")) and not issubclass(kind, Tensor):
            return []
        return super()._ways_into(kind)


class _Restorable(_OutsideDTorch):
    """A snapshot that can be put back. It follows all of the user's functions, and no library's globals."""

    def __init__(self, roots: Collection[object], codes: Codes, is_users: Callable[[object], bool]) -> None:
        self._is_users = is_users
        self.undos: list[Callable[[], object]] = []
        self.irreversible: str | None = None
        super().__init__(roots, codes)

    def _has_run(self, value: object) -> bool:
        return type(value) is FunctionType and self._is_users(value.__globals__.get("__name__"))

    def functions(self) -> list[FunctionType]:
        return list(filter(self._has_run, self.objects.values()))

    def _ways_into(self, kind: type) -> list[Enter]:
        if kind is _CACHED:
            return [self._enter_cached]
        if issubclass(kind, threading.local):
            self.irreversible = "it reaches thread-local state"
        elif issubclass(_compat.builtin_base(kind), Iterator) and not hasattr(kind, "write"):
            self.irreversible = "it reaches an iterator, which it may advance"
        return [self._keep, *ways] if (ways := super()._ways_into(kind)) else []

    def _enter_cached(self, function: Any) -> Iterable[object]:
        if not function.cache_info().currsize:
            self.undos.append(function.cache_clear)
        return [function.__wrapped__]

    def _enter_function(self, function: FunctionType) -> Iterable[object]:
        return [*super()._enter_function(function), *self._enter_attributes(function)]

    def _enter_module(self, module: ModuleType) -> list[object]:
        return super()._enter_module(module) if self._is_users(vars(module).get("__name__")) else []

    def _enter_class(self, kind: type) -> Iterable[object]:
        if not self._is_users(kind.__module__) or _compat.is_immutable(kind):
            return ()
        self.undos.append(partial(_reset_class, kind, dict(vars(kind))))
        members = [x for name, x in vars(kind).items() if callable(x) or not name.startswith(("__", "_abc"))]
        return [*super()._enter_class(kind), *members]

    def _enter_array(self, array: Any) -> Iterable[object]:
        if not array.flags.writeable:
            return ()
        if array.size > _LARGEST:
            self.irreversible = "it reaches a large numpy array, which it may change. Make that read-only"
            return ()
        self.undos.append(partial(np.copyto, array, array.copy()))
        return super()._enter_array(array)

    def _read_field(self, read: Callable[[Any], object], name: str, holder: object) -> list[object]:
        if hasattr(slot := getattr(read, "__self__", None), "__set__"):
            self.undos.append(partial(_reset_slot, slot, holder, or_absent(read, holder)))
        return super()._read_field(read, name, holder)

    def _keep(self, value: Any) -> Iterable[object]:
        """Note how to restore what no dict or list holds."""
        kind, undo = type(value), self.undos.append
        if kind is CellType:
            undo(partial(_reset_slot, _CELL, value, or_absent(_CELL.__get__, value)))
        elif kind is bytearray:
            undo(partial(setitem, value, slice(None), value.copy()))
        elif kind is random.Random:
            undo(partial(value.setstate, value.getstate()))
        elif issubclass(kind, torch.Generator | np.random.RandomState):
            undo(partial(value.set_state, value.get_state()))
        elif issubclass(kind, np.random.BitGenerator):
            undo(partial(setattr, value, "state", value.state))
        elif kind is torch.Tensor and value.is_cpu and value.layout == torch.strided and not value.is_nested:
            with _compat.plain_torch():
                if value.numel() <= _LARGEST:
                    undo(partial(_reset_tensor, value, value.detach().clone()))
        return ()

    def copy_containers(self) -> None:
        """Copy the contents of the containers that the walk found."""
        classes = {id(_compat.attributes_of(x)) for x in self.objects.values() if issubclass(type(x), type)}
        for table in self._tables:
            if id(table.items) not in classes and not self._is_a_librarys(table):
                self.undos.append(partial(_reset_table, table, table.read()))
        for items in self.objects.values():
            if issubclass(type(items), list | set | deque):
                self.undos.append(partial(_refill, items, list(items)))

    def _is_a_librarys(self, table: Table) -> bool:
        return table.items is sys.modules or table.owner == "builtins"


def _reset_class(kind: type, before: dict[str, object]) -> None:
    for name in vars(kind).keys() - before.keys():
        delattr(kind, name)
    for name, value in before.items():
        if vars(kind).get(name, ABSENT) is not value:
            setattr(kind, name, value)


def _reset_slot(slot: Any, holder: object, value: object) -> None:
    if or_absent(slot.__get__, holder) is not value:
        slot.__delete__(holder) if value is ABSENT else slot.__set__(holder, value)


def _reset_tensor(tensor: torch.Tensor, value: torch.Tensor) -> None:
    with _compat.plain_torch():
        if tensor.shape == value.shape and not torch.equal(tensor, value):
            tensor.data.copy_(value)


def _reset_table(table: Table, before: list[object]) -> None:
    if same(tuple(table.read()), tuple(before)):
        return
    if table.keys is None:
        table.items.clear()
    for key, value in table.pairs(before):
        if value is ABSENT:
            table.items.pop(key, None)
        else:
            table.items[key] = value


def _refill(container: Any, items: list[object]) -> None:
    if not same(tuple(container), tuple(items)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _codes_of(function: FunctionType) -> Codes:
    """Its code, and that of the functions which it defines."""
    codes = [function.__code__]
    for code in codes:  # it grows
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    return {(id(code), id(function.__globals__)): (code, function.__globals__) for code in codes}


class PythonState:
    """The Python state that the user's code among `roots` can reach, as it is now.

    With it a parallelism can run a model's `forward` to learn its structure, and leave no trace. The standard
    library, and the packages named in `libraries`, are trusted to keep no state of their own.
    """

    def __init__(self, roots: Iterable[object], libraries: Collection[str]) -> None:
        self._libraries = {*libraries, *sys.stdlib_module_names}
        self._snapshots: list[_Restorable] = []
        self._covered: set[tuple[int, int]] = set()
        self._codes: dict[tuple[int, int], tuple[CodeType, dict[str, Any]]] = {}
        self._getters: list[Callable[[], object]] = []
        # Libraries draw from the global streams too, as LayerDrop does.
        self._add([*roots, random.random, np.random.random])

    def _is_users(self, module: object) -> bool:
        package = str(module).partition(".")[0]
        return package not in self._libraries and not package.startswith(("dtorch_", "namedtuple_"))

    def _add(self, roots: Collection[object]) -> None:
        """Snapshot what `roots` reach. Each walk may find functions that name more, so it is repeated."""
        codes: dict[tuple[int, int], tuple[CodeType, dict[str, Any]]] = {}
        while True:
            snapshot, known = _Restorable(roots, dict(codes), self._is_users), len(codes)
            for function in snapshot.functions():
                codes.update(_codes_of(function))
            if len(codes) == known:
                break
        snapshot.copy_containers()
        self._snapshots.append(snapshot)
        self._covered.update(codes)

    def undo(self) -> str | None:
        """Put the state back. Return the name of something that had changed, or None."""
        change = next(filter(None, [snapshot.change() for snapshot in self._snapshots]), None)
        for snapshot in reversed(self._snapshots):
            for undo in snapshot.undos:
                undo()
        return change

    def run(self, function: Callable[[], _Result], hidden: Collection[CodeType] = ()) -> _Result:
        """Call `function`, and note which code runs, except beneath the `hidden` code.

        Raises:
            CaptureError: The user's code is about to do something that `undo` could not take back.
        """
        observer = CodeObserver((), hidden, self._check)
        try:
            self._check_reversible()
            with collector_paused():
                result: _Result = observer.run(function, (), {})
        except _Irreversible as error:
            raise CaptureError(str(error)) from None
        finally:
            self._codes.update(observer.codes)
            self._getters += observer.conclude()[1]
        if observer.interrupted:  # as when a bare `except` has caught the refusal
            raise CaptureError("its code could not be observed to the end")
        return result

    def _check_reversible(self) -> None:
        for snapshot in self._snapshots:
            if reason := snapshot.refusal or snapshot.irreversible:
                raise _Irreversible(reason)

    def _check(self, frame: FrameType, called: BuiltinFunctionType | None) -> None:
        if not self._is_users(frame.f_globals.get("__name__")):
            return
        if called is not None:
            if objection_to(called):
                raise _Irreversible(f"it calls {called.__qualname__}, which may have an effect")
        elif (key := (id(frame.f_code), id(frame.f_globals))) not in self._covered:
            # A library has called it, as after a patch, or its module is being imported.
            functions = [x for x in gc.get_referrers(frame.f_code) if type(x) is FunctionType]
            self._covered.add(key)
            if frame.f_code.co_name != "<module>":
                self._add(functions)
                self._check_reversible()

    @property
    def ran_users_code(self) -> bool:
        """Whether any `run` ran code that is not a library's."""
        return any(self._is_users(table.get("__name__")) for _, table in self._codes.values())

    def guard(self, roots: Collection[object]) -> Callable[[], str | None]:
        """A function that names a change to anything that a `run` could have read, or else returns None."""
        guard = _OutsideDTorch(roots, self._codes, self._getters)
        return (lambda: guard.refusal) if guard.refusal else guard.change
