"""The contents of some Python containers and objects at one moment, and a quick test that they still hold."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain, repeat
from operator import call, is_
from types import BuiltinFunctionType, MethodType
from typing import Any, NamedTuple

import torch

from dtorch_core import _compat

_get = object.__getattribute__
ABSENT = object()
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device})


def same(new: Any, old: Any) -> bool:
    """Whether no code could tell them apart, except by `is`."""
    kind = type(new)
    if new is old or kind is not type(old):
        return new is old
    if kind in (tuple, torch.Size):
        return _all_same(new, old)
    if kind in (float, complex):  # to keep 0.0 from -0.0, and to join NaNs
        return repr(new) == repr(old)
    return (kind in ATOMS or kind in (MethodType, BuiltinFunctionType)) and bool(new == old)


def _all_same(new: Sequence[Any], old: Sequence[Any]) -> bool:
    return len(new) == len(old) and (all(map(is_, new, old)) or all(map(same, new, old)))


class Table(NamedTuple):
    """A dict, of which only `keys` count if they are given. `owner` names what it holds the attributes of."""

    items: dict[Any, Any]
    keys: Collection[str] | None
    owner: str | None

    def read(self) -> list[Any]:
        if self.keys is None:
            return [*dict.keys(self.items), *dict.values(self.items)]
        return [*map(self.items.get, self.keys, repeat(ABSENT))]

    def pairs(self, reading: list[Any]) -> Iterable[tuple[Any, Any]]:
        """The keys and values in what `read` gave."""
        keys = reading[: len(reading) // 2] if self.keys is None else self.keys
        return zip(keys, reading[len(reading) - len(keys) :], strict=True)

    def describe_change(self, old: list[Any]) -> str:
        if self.owner is None:
            return "a dict"
        then, now = dict(self.pairs(old)), dict(self.pairs(self.read()))
        changed = [key for key in then | now if not same(now.get(key, ABSENT), then.get(key, ABSENT))]
        return ".".join([self.owner, *map(str, changed[:1])])


class Reader(NamedTuple):
    """Reads one value. Give a `struct` if the value depends only on the pointers in that object."""

    read: Callable[[], object]
    name: str
    struct: object = None


class _Readings:
    def __init__(self, readers: list[Reader]) -> None:
        self._readers, self._reads = readers, [reader.read for reader in readers]
        self._values = [*map(call, self._reads)]

    def change(self) -> str | None:
        values = [*map(call, self._reads)]
        if _all_same(values, self._values):
            self._values = values  # held, so that no other object takes an address that a stamp has
            return None
        pairs = zip(self._readers, values, self._values, strict=True)
        return next(reader.name for reader, new, old in pairs if not same(new, old))


class _Flat:
    """Whether many tables hold the very same objects as before, with no Python call for each."""

    def __init__(self, tables: list[Table]) -> None:
        self._whole = [table.items for table in tables if table.keys is None]
        self._views = [view(x) for x in self._whole if dict.__len__(x) for view in (dict.keys, dict.values)]
        self._dicts = [table.items for table in tables for _ in table.keys or ()]
        self._keys = [key for table in tables for key in table.keys or ()]
        self._lengths, self._items = [*map(dict.__len__, self._whole)], self._read()

    def _read(self) -> list[Any]:
        return [*chain.from_iterable(self._views), *map(dict.get, self._dicts, self._keys, repeat(ABSENT))]

    def holds(self) -> bool:
        return [*map(dict.__len__, self._whole)] == self._lengths and all(map(is_, self._read(), self._items))


def _shows_dict(value: object) -> bool:
    try:
        return _get(value, "__dict__") is _compat.attributes_of(value)
    except AttributeError:
        return False


class Snapshot:
    """The contents of `tables` and `sequences`, what `readers` and `settings` give, and `instances`' classes.

    Most of a model is dicts. Where Python stamps each with a version, only those with a new stamp are read.
    """

    def __init__(
        self,
        tables: list[Table],
        sequences: list[Collection[Any]],
        readers: list[Reader],
        instances: list[object],
        settings: list[Reader],
    ) -> None:
        self._tables, self._sequences, self._instances = tables, sequences, instances
        self._stamps = None
        if _compat.Stamps.available:  # first, so that no change by another thread falls in between
            structs = {id(reader.struct): reader.struct for reader in readers if reader.struct is not None}
            self._stamps = _compat.Stamps([table.items for table in tables], instances, [*structs.values()])
        self._contents = [table.read() for table in tables]
        self._flat = None if self._stamps else _Flat(tables)
        self._lengths, self._items = [*map(len, sequences)], [*chain.from_iterable(sequences)]
        self._stamped = _Readings([reader for reader in readers if reader.struct is not None])
        self._unstamped = _Readings([reader for reader in readers if reader.struct is None])
        self._settings = _Readings(settings)
        self._with_dicts = [x for x in instances if _shows_dict(x)]
        self._identities = self._read_identities()

    def _read_identities(self) -> list[Any]:
        return [*map(type, self._instances), *map(_get, self._with_dicts, repeat("__dict__"))]

    def change(self, settings: bool = True) -> str | None:
        """Name something that differs now, or return None."""
        if [*map(len, self._sequences)] != self._lengths or not _all_same(
            [*chain.from_iterable(self._sequences)], self._items
        ):
            return "a list, set or other container"
        if change := self._unstamped.change() or (settings and self._settings.change()):
            return change
        if self._stamps is None:
            return self._change_in(
                () if self._flat and self._flat.holds() else range(len(self._tables)), True
            )
        if (stale := self._stamps.stale()) is None:
            return None
        stamps, tables, others = stale
        change = self._change_in(tables, others)
        if change is None:
            self._stamps.accept(stamps)
        return change

    def _change_in(self, tables: Iterable[int], others: bool) -> str | None:
        for k in tables:
            if not _all_same(self._tables[k].read(), self._contents[k]):
                return self._tables[k].describe_change(self._contents[k])
        if others and not all(map(is_, self._read_identities(), self._identities)):
            return "an object's class or __dict__"
        return self._stamped.change() if others else None
