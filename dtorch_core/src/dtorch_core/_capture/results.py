"""Building a captured function's result again, around new tensors."""

from __future__ import annotations

import copy
import gc
from collections.abc import AsyncIterator, Callable, Container, Coroutine, Hashable, Iterator, Sequence
from enum import Enum
from functools import partial
from operator import itemgetter
from types import FunctionType, ModuleType
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._capture.guards.guard import has_own_state
from dtorch_core._capture.guards.snapshot import ATOMS
from dtorch_core._errors import CaptureError

Build = Callable[[Sequence[Any]], Any]
_PER_CALL = (torch.Tensor, Iterator, AsyncIterator, Coroutine)


class Template:
    """The structure of a result, from which `build` makes another around new tensors.

    `tensors` are the distinct ones in the result. Objects that `existed` outside the call are reused.
    """

    def __init__(self, result: Any, existed: Container[int]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.scalars: list[object] = []
        self.opaque: str | None = None  # the type of a part that would be wrong to return twice
        self._existed = existed
        self._positions: dict[int, int] = {}
        self._open: set[int] = set()
        self.build = self._part(result)

    def _part(self, value: Any) -> Build:
        if isinstance(value, torch.Tensor):
            if id(value) not in self._positions:
                self._positions[id(value)] = len(self.tensors)
                self.tensors.append(value)
            return itemgetter(self._positions[id(value)])
        if type(value) in ATOMS:
            self.scalars.append(value)
            return lambda tensors: value
        opened = None if id(value) in self._existed or id(value) in self._open else _open(value)
        if opened is None:
            if id(value) not in self._existed and self._is_bound_to_call(value):
                self.opaque = type(value).__name__
            return lambda tensors: value
        self._open.add(id(value))
        join, parts = opened[0], [self._part(item) for item in opened[1]]
        self._open.remove(id(value))
        return lambda tensors: join([part(tensors) for part in parts])

    def _is_bound_to_call(self, value: Any) -> bool:
        """Whether it holds something of this call that the next should get anew: a tensor, or a set, say."""
        return any(
            isinstance(x, _PER_CALL) or not isinstance(x, Hashable) for x in _contents(value, self._existed)
        )


def _contents(value: Any, existed: Container[int]) -> Iterator[Any]:
    """The objects that the call made and that `value` holds, itself included."""
    found, seen = [value], set()
    for item in found:
        if (
            id(item) not in existed
            and id(item) not in seen
            and not isinstance(item, type | ModuleType | Enum)
        ):
            seen.add(id(item))
            yield item
            if isinstance(item, FunctionType):
                found += item.__closure__, item.__defaults__, item.__kwdefaults__
            elif type(item).__module__.partition(".")[0] != "dtorch_core":
                found += gc.get_referents(item)


def _open(value: Any) -> tuple[Callable[[list[Any]], Any], Sequence[Any]] | None:
    """A function that makes such a value from its items, and the items."""
    if type(value) in (tuple, list):
        return type(value), value
    items, shape = _compat.flatten(value, lambda item: item is not value)
    if not shape.is_leaf():
        return shape.unflatten, items
    if has_own_state(value) and not isinstance(value, dict | list):
        empty = copy.copy(value)
        if empty is not value:
            vars(empty).clear()
            return partial(_with_attributes, empty, list(vars(value))), list(vars(value).values())
    return None


def _with_attributes(empty: Any, names: list[str], items: list[Any]) -> Any:
    made = copy.copy(empty)
    vars(made).update(zip(names, items, strict=True))
    return made


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, name: str, tensors: list[torch.Tensor]) -> Any:
        ctx.captured = name
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise CaptureError(f"cannot differentiate through the captured {ctx.captured}: call it uncaptured")


def forbid_backward(name: str, tensors: list[torch.Tensor], chosen: Sequence[int]) -> None:
    """Make a backward pass through the `chosen` tensors raise, so that no gradient is missed silently."""
    if not chosen:
        return
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    with torch.enable_grad():
        results = _NoBackward.apply(anchor, name, [tensors[k] for k in chosen])  # type: ignore[no-untyped-call]
    for k, tensor in zip(chosen, results, strict=True):
        tensors[k] = tensor
