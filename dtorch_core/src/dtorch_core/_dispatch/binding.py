"""Finding what serves a torch call. This runs once for each distinct call, and the answer is cached."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._call_site import current_site
from dtorch_core._compat import OpOverload
from dtorch_core._dispatch import (
    conjugate_views,
    pipeline_stages,
    storage_calls,
    unsharded_call,
    valueless_calls,
)
from dtorch_core._dispatch.arguments import map_tensors, written_tensors
from dtorch_core._errors import PluginError
from dtorch_core._operators.factory import OperatorFactory, common_mesh, spec_of
from dtorch_core._operators.operand import Operand
from dtorch_core._operators.operator import Operator
from dtorch_core._plugins import plugins
from dtorch_core._runtime.runtime import Runtime, runtime
from dtorch_core._runtime.strategy import CallStrategy, strategy_for
from dtorch_core._tensor import overlap
from dtorch_core._tensor.plain_gradients import check_gradient_devices
from dtorch_core._tensor.tensor import Tensor, gather, wrap_view

_aten = torch.ops.aten


def _detach(tensor: Tensor) -> Tensor:
    return wrap_view(runtime(), tensor._ref, tensor)


# These belong to the tensor itself, so they work with no pack installed.
BUILT_IN: dict[OpOverload, Callable[..., Any]] = {
    _aten.detach.default: _detach,
    _aten.alias.default: _detach,
    _compat.LOCAL_SCALAR_DENSE: lambda tensor: tensor._read(on_cpu=True).item(),
    **storage_calls.CALLS,
    **conjugate_views.FLIPS,
}


class Binding:
    """What serves a torch call: either a `function` of the call's own arguments, or a `strategy`.

    `positions` says which of the call's tensors, counted in order, is each input of the strategy. `fresh` and
    `view` mark the two commonest cases, which take the fast path: the tensors are in order, distributed and
    well placed, and give one new tensor or one view.
    """

    function: Callable[..., Any] | None = None
    strategy: CallStrategy
    inferred: Any = None
    positions: list[int | None]
    package: Callable[[list[Any]], Any]
    fresh = view = False

    def __init__(self, op: OpOverload) -> None:
        self.op = op  # keeps its id, which is in the key, from being reused
        self.writes: bool = _compat.schema(op).is_mutable


def bind(
    rt: Runtime,
    op: OpOverload,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    tensors: Sequence[torch.Tensor],
) -> Binding:
    """Try in order: the tensor's own calls, an operator, torch's composite, and the packs' fallback."""
    binding = Binding(op)
    if args and (serve := valueless_calls.server(op, args[0])):
        binding.function = partial(serve, op)
        return binding
    mixed = pipeline_stages.spans_stages(tensors)
    mesh = next(x.device_mesh for x in tensors if isinstance(x, Tensor)) if mixed else common_mesh(tensors)
    assert mesh is not None
    operands = [Operand(spec) for spec in (spec_of(tensor, mesh) for tensor in tensors) if spec]
    binding.function = BUILT_IN.get(op)
    if op is not _compat.CAN_SHARE_DATA and any(
        isinstance(x, conjugate_views.FlaggedTensor) for x in tensors
    ):
        binding.function = partial(conjugate_views.serve, op)
    if binding.function is None and _writes_plain(op, args, kwargs):
        binding.function = partial(_write_plain, op)
    if binding.function is not None:
        return binding
    if op is not _aten.copy_.default:  # whose derivative moves the gradient to the source's device
        check_gradient_devices(str(op), tensors, mesh)

    remaining = iter(operands)
    shown = map_tensors(lambda _: next(remaining), args, kwargs)
    cls: Any = OperatorFactory.default().for_torch(op)
    call = cls and cls.from_torch(op, *shown)
    if call is None and _compat.is_composite(op):
        binding.function = _compat.taking_apart(op)
        return binding
    if call is None:
        cls = _fallback(op)
        if not (isinstance(cls, type) and issubclass(cls, Operator)):
            elementwise_out = "out" in kwargs and torch.Tag.pointwise in op.tags
            binding.function = partial(overlap.checking_out, op, cls) if elementwise_out else cls
            return binding
        call = cls.from_torch(op, *shown)
    if call is None:
        raise PluginError(f"neither an operator nor the fallback takes this call of {op}")
    if mixed:
        binding.function = partial(
            pipeline_stages.run_on_stage, op, pipeline_stages.meeting_stage(op, args, kwargs, tensors)
        )
        return binding

    param, inputs = call
    if any(x is not None and not isinstance(x, Operand) for x in inputs):
        raise PluginError(
            f"{cls.op_type}.from_torch must return the Operands that it was given, not {inputs}"
        )
    binding.strategy = strategy = strategy_for(rt, cls, param, [x and x.spec for x in inputs], mesh)
    binding.positions = [x and operands.index(x) for x in inputs]
    binding.package = package = _packager(op, strategy.inferred is not None)
    if cls.to_results is not Operator.to_results:
        binding.package = lambda outputs: package(list(strategy.operator.to_results(outputs)))
    if unsharded_call.needs_controller(
        strategy, [None if k is None else tensors[k] for k in binding.positions]
    ):
        binding.function = partial(_on_controller, strategy, binding.positions, binding.package)
        return binding
    binding.inferred = inferred = strategy.inferred
    padding = [None] * (len(inputs) - len(tensors))
    in_order = binding.positions == [*range(len(tensors)), *padding]
    moves = strategy.staged or strategy.redistributions or strategy.partial
    placed = not moves and all(isinstance(x, Tensor) for x in tensors)
    if inferred and in_order and placed and binding.package is _single and len(inferred.outputs) == 1:
        simple = not inferred.written and not strategy.operator.fallback
        binding.view, binding.fresh = simple and bool(inferred.views), simple and not inferred.views
    return binding


def _on_controller(
    strategy: CallStrategy,
    positions: list[int | None],
    package: Callable[[list[Any]], Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    tensors: list[Any] = []
    map_tensors(tensors.append, args, kwargs)
    inputs = [None if k is None else tensors[k] for k in positions]
    return package(unsharded_call.run_on_controller(runtime(), strategy, inputs, current_site()))


@cache
def _fallback(op: OpOverload) -> Any:
    found = OperatorFactory.default().fallback(op)
    if found is None:
        broken = [f" The plugin {p} is {p.status}." for p in plugins().found if p.status != "loaded"]
        raise PluginError(
            f"no installed pack serves {op}. Torch calls on distributed tensors need the pack "
            f"dtorch-ops-standard: install it from the same place as dtorch-core.{''.join(broken)}"
        )
    return found


def _single(results: list[Any]) -> Any:
    return results[0]


def _packager(op: OpOverload, inferred: bool) -> Callable[[list[Any]], Any]:
    """How to give a list of outputs the form that the overload's schema returns."""
    lists = [isinstance(result.type, torch.ListType) for result in _compat.schema(op).returns]
    if not lists:
        return lambda results: None
    if len(lists) == 1:
        return list if lists[0] else _single
    if any(lists) and inferred:
        raise PluginError(f"{op} returns a list among several results, which an Operator cannot infer")
    return tuple


def _writes_plain(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    targets = written_tensors(op, args, kwargs)
    return bool(targets) and not any(isinstance(target, Tensor) for target in targets)


def _write_plain(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Serve a call that writes a plain tensor, by gathering its distributed inputs."""
    rt, site = runtime(), current_site()
    unsharded_call.check_plain_write(str(op), site)
    args, kwargs = map_tensors(lambda x: gather(rt, [x], site, str(op))[0], args, kwargs)
    return op(*args, **kwargs)
