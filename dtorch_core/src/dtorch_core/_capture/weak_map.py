"""A mapping that does not keep its keys alive, for the length of one recording."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, MutableMapping
from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class WeakMap(MutableMapping[_Key, _Value]):
    """A mapping with weak keys that count by identity. Dead entries stay until the map goes.

    A WeakKeyDictionary removes them in a Python callback, which would swallow a Ctrl-C that lands in it.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[_Key], _Value]] = {}

    def __contains__(self, key: object) -> bool:
        entry = self._entries.get(id(key))
        return entry is not None and entry[0]() is not None

    def __getitem__(self, key: _Key) -> _Value:
        entry = self._entries.get(id(key))
        if entry is None or entry[0]() is None:
            raise KeyError(id(key))
        return entry[1]

    def __setitem__(self, key: _Key, value: _Value) -> None:
        self._entries[id(key)] = weakref.ref(key), value

    def __delitem__(self, key: _Key) -> None:
        del self._entries[id(key)]

    def __iter__(self) -> Iterator[_Key]:
        return iter([key for ref, _ in self._entries.values() if (key := ref()) is not None])

    def __len__(self) -> int:
        return sum(1 for _ in self)
