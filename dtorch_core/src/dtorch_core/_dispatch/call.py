"""Calling an operator by its param, and adding operators from a script."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from dtorch_core import _compat
from dtorch_core._call_site import current_site
from dtorch_core._dispatch.general_path import apply
from dtorch_core._dispatch.torch_dispatch import keep_composites_whole
from dtorch_core._dispatch.unsharded_call import needs_controller, run_on_controller
from dtorch_core._errors import InputError
from dtorch_core._execution.future import Future
from dtorch_core._layout.mesh import DeviceMesh
from dtorch_core._operators.factory import OperatorFactory, common_mesh, spec_of
from dtorch_core._operators.kernel import compute_unsharded
from dtorch_core._operators.operator import Operator, OpParam
from dtorch_core._runtime import runtime as _runtime
from dtorch_core._runtime.strategy import strategy_for
from dtorch_core._tensor.aliasing import current
from dtorch_core._tensor.plain_gradients import check_gradient_devices, keep_plain
from dtorch_core._tensor.tensor import Tensor

_OperatorType = TypeVar("_OperatorType", bound=type[Operator])


def register(cls: _OperatorType) -> _OperatorType:
    """Add an operator that is not in a pack. Returns the class, so it serves as a decorator."""
    OperatorFactory.default().register(cls)
    keep_composites_whole()
    if (rt := _runtime.active) is not None:
        with rt.lock:
            rt.bindings.clear()
            rt.strategies.clear()
    return cls


def call(param: OpParam, *inputs: torch.Tensor | None, device_mesh: DeviceMesh | None = None) -> Any:
    """Run the operator whose `param_type` is the type of `param`.

    Args:
        param: The arguments that are not tensors.
        *inputs: Distributed or plain tensors, or None for an absent optional one.
        device_mesh: The mesh to run on, if no input is distributed. With neither, the operator runs at once
            and gives plain tensors.

    Returns:
        The output, or a tuple of several. An operator with no output tensor gives a `Future` of each device's
            Python value, or None if it does not answer.
    """
    if any(isinstance(x, torch.Tensor) and _compat.has_tangent(x) for x in inputs):
        raise InputError(f"dt.call has no forward-mode derivative, and {param} got an input with a tangent")
    if torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs):
        if mesh := common_mesh(inputs, device_mesh):
            check_gradient_devices(type(param).__name__, inputs, mesh)
            for x in inputs:
                if x is not None and not isinstance(x, Tensor) and x.requires_grad:
                    keep_plain(x)
        result = _Differentiable.apply(param, device_mesh, *inputs)  # type: ignore[no-untyped-call]
    else:
        result, _ = _call(param, device_mesh, inputs)
    if isinstance(result, Future):
        return result
    return result[0] if len(result) == 1 else tuple(result) or None


def _call(param: OpParam, device_mesh: DeviceMesh | None, inputs: Sequence[Any]) -> tuple[Any, Operator]:
    rt, site = _runtime.runtime(), current_site()
    cls = OperatorFactory.default().for_param(param)
    mesh, given = common_mesh(inputs, device_mesh), inputs
    inputs = [x._resolved() if isinstance(x, Tensor) else x for x in given]
    with rt.lock:
        for x in inputs:
            if isinstance(x, Tensor):
                current(rt, x._ref, site)
        on = mesh or rt.strategies.get("plain") or rt.strategies.remember("plain", DeviceMesh("cpu", [0]))
        strategy = strategy_for(rt, cls, param, [spec_of(x, on) for x in inputs], on)
        operator = strategy.operator
        if any(inputs[k] is not given[k] for k in (*operator.mutates, *operator.aliases.values())):
            raise InputError(
                f"{operator.describe()} cannot write to, or return a view of, a conjugate or negative view"
            )
        if mesh is not None and not needs_controller(strategy, inputs):
            return apply(rt, strategy, inputs, site), operator
    if mesh is not None:
        return run_on_controller(rt, strategy, inputs, site), operator
    result = compute_unsharded(
        operator, inputs, next((x.device for x in inputs if x is not None), torch.device("cpu"))
    )
    if strategy.inferred is not None and not operator.outputs:
        if not operator.answers:
            return [], operator
        future: Future[Any] = Future(1, list)
        future.deliver(0, result)
        return future, operator
    return result, operator


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, param: OpParam, device_mesh: DeviceMesh | None, *inputs: Any) -> Any:
        result, ctx.operator = _call(param, device_mesh, inputs)
        if isinstance(result, Future):
            return result
        ctx.mark_dirty(
            *[inputs[index] for index in ctx.operator.mutates if any(y is inputs[index] for y in result)]
        )
        ctx.count = len(inputs)
        if type(ctx.operator).backward is not Operator.backward:
            ctx.save_for_backward(*inputs, *result)
        return tuple(result)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        saved = ctx.saved_tensors
        return None, None, *ctx.operator.backward(grads, saved[: ctx.count], saved[ctx.count :])
