"""The arguments of one call: their signature, and the copies that the function gets while it is recorded."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from operator import call, is_
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._capture.plain_calls import plain_key
from dtorch_core._runtime.strategy import freeze
from dtorch_core._tensor.tensor import Tensor, rebind
from dtorch_core._tracing.trace import strictness

_SCALARS = frozenset({type(None), bool, int, float, str})
_TENSORS = frozenset({Tensor, torch.Tensor, torch.nn.Parameter})
_LEAVES = _SCALARS | _TENSORS
_DEPTH = 6  # of values within values, below which they count by identity
_OWN_ATTRIBUTES = ("_ref", _compat.PARAMETER_FLAG)


def settings(modes: bool = True) -> tuple[object, ...]:
    """Torch's switches and DTorch's, as far as they decide a call. `modes` are grad mode and autocast."""
    return (
        modes and torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        modes and _compat.autocast_state(),
        _compat.default_devices() if _compat.function_modes() else (),
        strictness.get(),
        *map(call, _compat.BACKEND_SWITCHES),
    )


class Call:
    """The signature of one call, its distinct tensors, and the other objects that count by identity.

    An `obstacle` says why these arguments cannot be captured. With `as_weights`, the leaves that require a
    gradient count by identity too, as a module's do.
    """

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], by_offset: bool, as_weights: bool
    ) -> None:
        self._as_weights = as_weights
        self.obstacle: str | None = None
        self.args, self.kwargs = args, kwargs
        self.values, self.shape = [*args, *kwargs.values()], None
        if any(map(_compat.is_container, set(map(type, self.values)) - _LEAVES)):
            self.values, self.shape = _compat.flatten((args, kwargs))
        self.tensors: list[Any] = []
        self.objects: list[Any] = []
        self.positions: dict[int, int] = {}
        self.key = (
            self.shape or tuple(kwargs),
            settings(),
            *map(self._key, self.values),
            by_offset and tuple([x.storage_offset() for x in self.tensors if x.layout == torch.strided]),
        )

    def _key(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if self._as_weights and value.requires_grad and value.is_leaf:
                self.objects.append(value)
                return torch.nn.Parameter
            position = self.positions.setdefault(id(value), len(self.tensors))
            if position < len(self.tensors):
                return torch.Tensor, position
            self.tensors.append(value)
            for name in vars(value):
                if name not in _OWN_ATTRIBUTES:  # its stand-in would lack them
                    self.obstacle = "a tensor among its arguments has attributes of its own"
            if value.requires_grad and value.layout != torch.strided:
                self.obstacle = "a sparse tensor among its arguments requires a gradient"
            if type(value) not in _TENSORS:
                self.obstacle = "it is called with a subclass of Tensor, or a conjugate or negative view"
            return value._spec if isinstance(value, Tensor) else plain_key(value), value.requires_grad
        return self._value_key(value, _DEPTH)

    def _value_key(self, value: Any, depth: int) -> object:
        """A hashable value counts by its contents, since its own `==` may join 2 and 2.0, or skip a field."""
        kind: Any = type(value)
        if kind in _SCALARS:
            return kind, freeze(value)
        if kind.__module__ == "numpy" and hasattr(kind, "tobytes"):  # numpy's arrays change with no trace
            return kind, value.shape, value.dtype, value.tobytes()
        if not depth or kind.__eq__ is object.__eq__ or torch.is_tensor(value) or not _is_hashable(value):
            self.objects.append(value)
            return kind
        if kind.__module__.startswith("dtorch_core."):
            return kind, freeze(value)
        state = object.__getstate__(value)  # its attributes, or those and its slots
        tables: Any = state if isinstance(state, tuple) else [state]
        parts = [x for table in tables if table for item in table.items() for x in item]
        if isinstance(value, tuple | frozenset):
            parts += value
        elif _compat.builtin_base(kind) is not object:
            return kind, freeze(value), *[self._value_key(x, depth - 1) for x in parts]
        return kind, *[self._value_key(x, depth - 1) for x in parts]

    def with_tensors(self, tensors: list[Any]) -> tuple[Any, Any]:
        values = [tensors[self.positions[id(x)]] if id(x) in self.positions else x for x in self.values]
        if self.shape is not None:
            return self.shape.unflatten(values)  # type: ignore[no-any-return]
        return values[: len(self.args)], dict(zip(self.kwargs, values[len(self.args) :], strict=True))


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _twins(original: Any, copy: Any) -> Iterator[tuple[Any, Any]]:
    if copy is not original and isinstance(copy, tuple | list | deque | dict):
        yield original, copy
        for pair in zip(_items(original), _items(copy), strict=False):
            yield from _twins(*pair)


def _place(tensor: torch.Tensor) -> Any:
    if isinstance(tensor, Tensor):
        return tensor._ref
    return plain_key(tensor), tensor.layout == torch.strided and tensor.data_ptr()


class Copies:
    """A call's arguments with stand-ins for the tensors, and so with copies of the containers."""

    def __init__(self, call: Call, stand_ins: list[Any]) -> None:
        self.args, self.kwargs = call.with_tensors(stand_ins)
        self._tensors = [(x, y, _place(y)) for x, y in zip(call.tensors, stand_ins, strict=True)]
        given = [*call.args, *call.kwargs.values()], [*self.args, *self.kwargs.values()]
        self._containers = [(x, y, _items(y)) for x, y in _twins(*given)]

    def carry_back(self) -> bool:
        """Do to the real arguments what the function has done to these. Return whether there was anything."""
        real = {id(y): x for x, y, _ in self._tensors + self._containers}
        changed = False
        for tensor, stand_in, place in self._tensors:
            if stand_in.requires_grad != tensor.requires_grad and stand_in.is_leaf:
                changed = True
                tensor.requires_grad_(stand_in.requires_grad)
                if stand_in.grad is not None:
                    tensor.grad = stand_in.grad
            if _place(stand_in) != place:
                changed = True
                if isinstance(tensor, Tensor):
                    rebind(tensor, stand_in)
                else:
                    tensor.data = stand_in
        for container, copy, items in self._containers:
            if len(_items(copy)) != len(items) or not all(map(is_, _items(copy), items)):
                changed = True
                container.clear()
                if isinstance(copy, dict):
                    container.update({key: real.get(id(x), x) for key, x in copy.items()})
                else:
                    container.extend([real.get(id(x), x) for x in copy])
        return changed
