"""The hot path: every torch call on a dt.Tensor comes through here. It is flat because calls cost time."""

from __future__ import annotations

from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._client import runtime as _runtime
from dtorch_core._client.apply import apply
from dtorch_core._client.binding import Binding, bind
from dtorch_core._client.recipes import freeze
from dtorch_core._client.refs import Ref, current, view_ref
from dtorch_core._client.tensor import Tensor, wrap, wrap_view
from dtorch_core._execution.future import Future
from dtorch_core._graph.site import Site, current_site
from dtorch_core._operators.factory import OperatorFactory, dense_meta

_default_dtype = torch.get_default_dtype


def _key(rt: _runtime.Runtime, value: Any, tensors: list[Any], site: Site) -> Any:
    """The cache key of an argument. Its tensors are added to `tensors`."""
    if type(value) is list or type(value) is tuple:
        return tuple([item if type(item) is int else _key(rt, item, tensors, site) for item in value])
    if isinstance(value, Tensor):
        tensors.append(value)
        return current(rt, value._ref, site).spec
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return dense_meta(value)
    return freeze(value)


def dispatch(cls: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    rt = _runtime.active or _runtime.runtime()
    site = current_site()
    with rt.lock:
        tensors: list[Any] = []
        key: list[Any] = [id(op), _default_dtype()]  # an overload's own hash is Python code
        for value in args:
            kind = type(value)
            if kind is Tensor:
                ref = value._ref
                if ref.parent is not None and ref.seen != ref.root.writes:
                    current(rt, ref, site)
                tensors.append(value)
                key.append(ref.operand.spec)
            else:
                key.append(value if kind is int else _key(rt, value, tensors, site))
        if kwargs:
            key += [(name, _key(rt, value, tensors, site)) for name, value in kwargs.items()]
        binding: Binding | None = rt.bindings.get(tuple(key))
        if binding is None:
            binding = bind(rt, op, args, kwargs or {}, tensors)
            rt.bindings.remember(tuple(key), binding)
            binding.op = op  # keeps id(op) from being reused

        if binding.fresh:
            operands = [tensor._ref.operand for tensor in tensors]
            if binding.padding:
                operands += binding.padding
            return wrap(rt, Ref(rt.emit(binding.plan, operands, site)[0]))
        if binding.view:
            base = tensors[0]
            (operand,) = rt.emit(binding.plan, (base._ref.operand,), site)
            return wrap_view(rt, view_ref(base._ref, binding.recipe, 0, operand), base)
        if binding.function is None:
            results = apply(
                rt, binding.recipe, [None if k is None else tensors[k] for k in binding.positions], site
            )
            return binding.package([] if isinstance(results, Future) else results)
    return binding.function(*args, **(kwargs or {}))


def keep_composites_whole() -> None:
    """Let operators bound to composite overloads, such as `linear`, get them in one piece."""
    for op in OperatorFactory.default().torch_ops():
        if _compat.is_composite(op):
            _compat.keep_whole(op, dispatch)


Tensor.__torch_dispatch__ = classmethod(dispatch)  # type: ignore[assignment]
_runtime.start_hooks.append(keep_composites_whole)
