"""`__torch_dispatch__`: where torch's dispatcher hands over each call on a dt.Tensor."""

from __future__ import annotations

from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._call_site import current_site
from dtorch_core._dispatch import (
    backend_switches,
    backward_thread,
    intercepts,
    method_shortcuts,
    torch_compile,
    view_chains,
)
from dtorch_core._dispatch.binding import Binding, bind
from dtorch_core._dispatch.fast_path import add_keys, record
from dtorch_core._dispatch.general_path import apply
from dtorch_core._execution.future import Future
from dtorch_core._interrupts import uninterrupted
from dtorch_core._operators.factory import OperatorFactory
from dtorch_core._runtime import runtime as _runtime
from dtorch_core._tensor.aliasing import Ref, view_ref
from dtorch_core._tensor.tensor import Tensor, wrap, wrap_view

_default_dtype = torch.get_default_dtype


def dispatch(cls: object, op: _compat.OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
    """Look up the call's Binding by its arguments' specs, and record the call."""
    rt = _runtime.active or _runtime.runtime()
    site = current_site(2)
    with rt.mutex:
        tensors: list[Any] = []
        key: list[Any] = [id(op), _default_dtype()]  # an overload's own hash is Python code
        add_keys(rt, args, key, tensors, site)
        if kwargs:
            key += dict, *kwargs
            add_keys(rt, kwargs.values(), key, tensors, site)
        binding: Binding | None = rt.bindings.get(tuple(key))
        if binding is None:
            with rt.lock:
                binding = bind(rt, op, args, kwargs or {}, tensors)
                rt.bindings.remember(tuple(key), binding)

        if binding.fresh:
            return wrap(rt, Ref(record(rt, binding.inferred, tensors, site)))
        if binding.view:
            base = tensors[0]
            operand = record(rt, binding.inferred, tensors, site)
            return wrap_view(rt, view_ref(base._ref, binding.strategy, 0, operand), base)
        if binding.function is None:
            inputs = [None if k is None else tensors[k] for k in binding.positions]
            with rt.lock:
                results = apply(rt, binding.strategy, inputs, site)
            return binding.package([] if isinstance(results, Future) else results)
    if not binding.writes:
        return binding.function(*args, **(kwargs or {}))
    with uninterrupted():  # it may write in several steps
        return binding.function(*args, **(kwargs or {}))


def keep_composites_whole() -> None:
    """Let operators bound to composite overloads, such as `linear`, get them in one piece."""
    intercepts.install(dispatch)  # first, since it registers the composites that are also intercepted
    for op in OperatorFactory.default().torch_ops():
        if _compat.is_composite(op):
            _compat.keep_whole(op, dispatch)


Tensor.__torch_dispatch__ = classmethod(dispatch)  # type: ignore[assignment]
_runtime.start_hooks += [
    backward_thread.install,
    view_chains.install,
    backend_switches.install,
    method_shortcuts.install,
    torch_compile.install,
    keep_composites_whole,
]
