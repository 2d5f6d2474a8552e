"""The general path of a call: from a strategy and tensors to graph nodes and new tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from dtorch_core._call_site import Site
from dtorch_core._dispatch import decomposition
from dtorch_core._errors import InputError
from dtorch_core._execution.future import Future
from dtorch_core._layout.spec import Spec
from dtorch_core._operators.inferred import InferredOp
from dtorch_core._operators.operand import Operand
from dtorch_core._runtime import data_movement
from dtorch_core._runtime.runtime import Runtime
from dtorch_core._runtime.strategy import CallStrategy, strategy_for
from dtorch_core._tensor import aliasing, overlap
from dtorch_core._tensor.aliasing import Ref
from dtorch_core._tensor.tensor import Tensor, wrap, wrap_view


def apply(rt: Runtime, strategy: CallStrategy, tensors: Sequence[Any], site: Site) -> list[Any] | Future[Any]:
    """Record a call. `tensors` are distributed, plain or None, and have the strategy's specs."""
    inferred = strategy.inferred
    assert inferred is not None  # the others run on the controller
    if inferred.views and not any(isinstance(x, Tensor) for x in tensors):
        raise InputError(
            f"{strategy.operator.describe()} returns a view, and a plain tensor has no distributed views"
        )
    operands: list[Any] = [
        aliasing.current(rt, x._ref, site) if isinstance(x, Tensor) else None for x in tensors
    ]
    for index, spec in strategy.staged.items():
        operands[index] = data_movement.copy_to(rt, operands[index], spec, site)
    if strategy.partial and not inferred.views:
        strategy = _use_reduced(rt, strategy, operands)

    if strategy.decompositions and inferred.shared:
        # Views and writes must stay tied to their bases, which a recorded program would not know.
        if (result := decomposition.try_decompositions(strategy, tensors)) is not None:
            return result
    elif strategy.decompositions and inferred.outputs:
        decomposition.record(rt, strategy)
    if strategy.decomposition is not None:
        _upload_plain(rt, strategy.given, tensors, operands, site)
        return [wrap(rt, Ref(operand)) for operand in strategy.decomposition.replay(rt, operands, site)]

    strategy.enforce(rt)
    for index in inferred.written:
        aliasing.check_writable(tensors[index]._ref, strategy.operator.describe())
    aside = overlap.check(strategy, tensors) if inferred.written and len(tensors) > 1 else ()
    for index in inferred.written:
        if index in strategy.redistributions and aliasing.settle(
            rt, tensors[index]._ref, site, strategy.cause
        ):
            specs = [
                aliasing.current(rt, x._ref, site).spec if isinstance(x, Tensor) else given
                for x, given in zip(tensors, strategy.given, strict=True)
            ]
            return apply(rt, _again(rt, strategy, specs), tensors, site)
    if aside:
        overlap.set_aside(rt, operands, aside, site)
    return _record(rt, strategy, tensors, operands, site)


def _again(rt: Runtime, strategy: CallStrategy, specs: Sequence[Spec | None]) -> CallStrategy:
    """The strategy of the same operator and param for other input specs."""
    operator = strategy.operator
    return strategy_for(rt, type(operator), operator.param, specs, operator.device_mesh)


def _use_reduced(rt: Runtime, strategy: CallStrategy, operands: list[Any]) -> CallStrategy:
    """Read the reduced copy of each Partial that has one, so that no result has to be reduced again."""
    if not any(x and x.reduced for x in operands):
        return strategy
    mutated = strategy.operator.mutates
    operands[:] = [x.reduced if x and x.reduced and k not in mutated else x for k, x in enumerate(operands)]
    return _again(
        rt, strategy, [x.spec if x else given for x, given in zip(operands, strategy.given, strict=True)]
    )


def _upload_plain(
    rt: Runtime, specs: Sequence[Spec | None], tensors: Sequence[Any], operands: list[Any], site: Site
) -> None:
    for index, spec in enumerate(specs):
        if spec is not None and operands[index] is None:
            operands[index] = data_movement.upload(rt, tensors[index], spec, site)


def _detach_writes(
    rt: Runtime, inferred: InferredOp, tensors: Sequence[Any], outputs: Sequence[Operand], site: Site
) -> dict[int, Operand]:
    """Copy the results that are views of one storage: carrying one back to the base could undo another."""
    roots = {position: aliasing.root_of(tensors[index]._ref) for index, position in inferred.written.items()}
    counts = Counter(roots.values())
    shared = [position for position, root in roots.items() if counts[root] > 1]
    return {k: data_movement.copy_to(rt, outputs[k], outputs[k].spec, site) for k in shared}


def _record(
    rt: Runtime, strategy: CallStrategy, tensors: Sequence[Any], operands: list[Any], site: Site
) -> list[Any] | Future[Any]:
    inferred = strategy.inferred
    assert inferred is not None
    name = strategy.operator.describe()
    _upload_plain(rt, inferred.inputs, tensors, operands, site)
    for index, spec in strategy.redistributions.items():
        # A copy that is about to be written must not be remembered, or shared with another input.
        move = data_movement.copy_to if index in inferred.written else data_movement.convert
        operands[index] = move(rt, operands[index], spec, site, strategy.cause)
    future = None
    if strategy.operator.outputs or not strategy.operator.answers:
        outputs = rt.emit(inferred, operands, site)
    else:
        future, outputs = data_movement.query(rt, inferred, operands, site, list)

    results: list[Any] = [None] * len(outputs)
    detached = _detach_writes(rt, inferred, tensors, outputs, site) if len(inferred.written) > 1 else {}
    for index, position in inferred.written.items():
        ref, written = tensors[index]._ref, detached.get(position) or outputs[position]
        if index in strategy.redistributions or position in detached:
            written = aliasing.assign(rt, aliasing.current(rt, ref, site), written, site, name)
        aliasing.commit(rt, ref, written, site, name)
        results[position] = tensors[index]
    for position, index in inferred.views.items():
        ref = aliasing.view_ref(tensors[index]._ref, strategy, position, outputs[position])
        ref.copy = operands[index] if index in strategy.redistributions else None
        results[position] = wrap_view(rt, ref, tensors[index])
    count = len(strategy.operator.outputs)
    return future or [
        wrap(rt, Ref(y)) if result is None else result
        for result, y in zip(results[:count], outputs, strict=False)
    ]
