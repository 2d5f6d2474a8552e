"""The general path of a call: from a recipe and tensors to graph nodes and new tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from dtorch_core._call_site import Site
from dtorch_core._dispatch import decomposition
from dtorch_core._errors import InputError
from dtorch_core._execution.future import Future
from dtorch_core._operators.inferred import InferredOp
from dtorch_core._runtime import moves
from dtorch_core._runtime.recipes import Recipe, recipe_for
from dtorch_core._runtime.runtime import Runtime
from dtorch_core._tensor import overlap, refs
from dtorch_core._tensor.refs import Ref
from dtorch_core._tensor.tensor import Tensor, wrap, wrap_view


def apply(rt: Runtime, recipe: Recipe, tensors: Sequence[Any], site: Site) -> list[Any] | Future[Any]:
    """Record a call. `tensors` are distributed, plain or None, and have the recipe's specs."""
    inferred = recipe.inferred
    assert inferred is not None  # the others run on the controller
    if inferred.views and not any(isinstance(x, Tensor) for x in tensors):
        raise InputError(
            f"{recipe.operator.describe()} returns a view, and a plain tensor has no distributed views"
        )
    operands: list[Any] = [refs.current(rt, x._ref, site) if isinstance(x, Tensor) else None for x in tensors]
    if recipe.partial and not inferred.views:
        recipe = _use_reduced(rt, recipe, operands)

    if recipe.decompositions and inferred.shared:
        # Views and writes must stay tied to their bases, which a recorded program would not know.
        if (result := decomposition.try_decompositions(recipe, tensors)) is not None:
            return result
    elif recipe.decompositions and inferred.outputs:
        decomposition.record(rt, recipe)
    if recipe.decomposition is not None:
        _upload_plain(rt, recipe.given, tensors, operands, site)
        return [wrap(rt, Ref(operand)) for operand in recipe.decomposition.replay(rt, operands, site)]

    recipe.enforce(rt)
    for index in inferred.written:
        refs.check_writable(tensors[index]._ref, recipe.operator.describe())
    aside = overlap.check(recipe, tensors) if inferred.written and len(tensors) > 1 else ()
    for index in inferred.written:
        if index in recipe.moves and refs.settle(rt, tensors[index]._ref, site, recipe.cause):
            specs = [
                refs.current(rt, x._ref, site).spec if isinstance(x, Tensor) else given
                for x, given in zip(tensors, recipe.given, strict=True)
            ]
            return apply(rt, _again(rt, recipe, specs), tensors, site)
    if aside:
        overlap.set_aside(rt, operands, aside, site)
    return _record(rt, recipe, tensors, operands, site)


def _again(rt: Runtime, recipe: Recipe, specs: Sequence[Any]) -> Recipe:
    operator = recipe.operator
    return recipe_for(rt, type(operator), operator.param, specs, operator.device_mesh)


def _use_reduced(rt: Runtime, recipe: Recipe, operands: list[Any]) -> Recipe:
    """Read the reduced copy of each Partial that has one, so that no result has to be reduced again."""
    if not any(x and x.reduced for x in operands):
        return recipe
    mutated = recipe.operator.mutates
    operands[:] = [x.reduced if x and x.reduced and k not in mutated else x for k, x in enumerate(operands)]
    return _again(
        rt, recipe, [x.spec if x else given for x, given in zip(operands, recipe.given, strict=True)]
    )


def _upload_plain(
    rt: Runtime, specs: Sequence[Any], tensors: Sequence[Any], operands: list[Any], site: Site
) -> None:
    for index, spec in enumerate(specs):
        if spec is not None and operands[index] is None:
            operands[index] = moves.upload(rt, tensors[index], spec, site)


def _detach_writes(
    rt: Runtime, inferred: InferredOp, tensors: Sequence[Any], outputs: Sequence[Any], site: Site
) -> dict[int, Any]:
    """Copy the results that are views of one storage: carrying one back to the base could undo another."""
    roots = {position: refs.root_of(tensors[index]._ref) for index, position in inferred.written.items()}
    counts = Counter(roots.values())
    shared = [position for position, root in roots.items() if counts[root] > 1]
    return {k: moves.copy_to(rt, outputs[k], outputs[k].spec, site) for k in shared}


def _record(
    rt: Runtime, recipe: Recipe, tensors: Sequence[Any], operands: list[Any], site: Site
) -> list[Any] | Future[Any]:
    inferred = recipe.inferred
    assert inferred is not None
    name = recipe.operator.describe()
    _upload_plain(rt, inferred.inputs, tensors, operands, site)
    for index, spec in recipe.moves.items():
        # A copy that is about to be written must not be remembered, or shared with another input.
        move = moves.copy_to if index in inferred.written else moves.convert
        operands[index] = move(rt, operands[index], spec, site, recipe.cause)
    future = None
    if recipe.operator.outputs or not recipe.operator.answers:
        outputs = rt.emit(inferred, operands, site)
    else:
        future, outputs = moves.ask(rt, inferred, operands, site, list)

    results: list[Any] = [None] * len(outputs)
    detached = _detach_writes(rt, inferred, tensors, outputs, site) if len(inferred.written) > 1 else {}
    for index, position in inferred.written.items():
        ref, written = tensors[index]._ref, detached.get(position) or outputs[position]
        if index in recipe.moves or position in detached:
            written = refs.assign(rt, refs.current(rt, ref, site), written, site, name)
        refs.commit(rt, ref, written, site, name)
        results[position] = tensors[index]
    for position, index in inferred.views.items():
        ref = refs.view_ref(tensors[index]._ref, recipe, position, outputs[position])
        ref.copy = operands[index] if index in recipe.moves else None
        results[position] = wrap_view(rt, ref, tensors[index])
    count = len(recipe.operator.outputs)
    return future or [
        wrap(rt, Ref(y)) if result is None else result
        for result, y in zip(results[:count], outputs, strict=False)
    ]
