"""Running an operator once, on whole tensors, in the caller's thread."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._client import moves, refs
from dtorch_core._client.recipes import Recipe
from dtorch_core._client.runtime import Runtime
from dtorch_core._client.tensor import Tensor, wrap
from dtorch_core._client.trace import note_fallback, strictness
from dtorch_core._errors import PlacementError
from dtorch_core._graph.site import Site
from dtorch_core._layout.meta import TensorMeta
from dtorch_core._layout.ranges import Ranges
from dtorch_core._layout.spec import ShardInfo, Spec
from dtorch_core._operators.operator import Operator


def compute_whole(operator: Operator, inputs: Sequence[Any], device: torch.device) -> Any:
    def region(shape: Sequence[int]) -> Any:
        return tuple([Ranges.span(0, length) for length in shape])

    held = tuple([None if x is None else region(x.shape) for x in inputs])
    made = tuple([region(meta.shape) for meta in operator.output_metas])
    with _compat.plain_torch():
        return operator.compute(inputs, ShardInfo(device, (0,) * operator.device_mesh.ndim, held, made))


def gather(rt: Runtime, values: Sequence[Any], site: Site, name: str) -> list[Any]:
    """`values` with each distributed tensor replaced by its global value."""
    tensors = {id(x): x for x in values if isinstance(x, Tensor)}
    futures = {key: moves.read(rt, refs.current(rt, x._ref, site), site, name) for key, x in tensors.items()}
    return [futures[id(x)].result() if isinstance(x, Tensor) else x for x in values]


def check_plain_write(name: str, site: Site) -> None:
    if strictness.get():
        raise PlacementError(
            f"{name} writes a distributed value into a plain tensor, which has to gather and wait, and "
            "dt.strict() forbids that. Distribute the target, or write value.full_tensor() into it."
        )
    note_fallback(name, "it writes into a plain tensor, so it ran on the controller", site)


def run_on_controller(rt: Runtime, recipe: Recipe, tensors: Sequence[Any], site: Site) -> list[Any]:
    """For an operator that is random, has data-dependent shapes, or writes to a plain tensor."""
    operator, mesh = recipe.operator, recipe.operator.device_mesh
    name = operator.describe()
    if recipe.plan is not None:
        check_plain_write(name, site)
    else:
        recipe.enforce(rt)
        reason = "draws random numbers" if operator.random else "gives results that cannot be inferred"
        note_fallback(name, f"it {reason}, so it ran on the controller", site)
    written = [index for index in operator.mutates if isinstance(tensors[index], Tensor)]
    for index in written:
        refs.current(rt, tensors[index]._ref, site)
        refs.check_writable(tensors[index]._ref, name)
    inputs = gather(rt, tensors, site, name)
    results = compute_whole(operator, inputs, rt.executor.controller_device(mesh))

    def scatter(value: torch.Tensor, like: Spec | None) -> Any:
        layout = like.layout.reduced() if like and like.meta.shape == value.shape else None
        spec = Spec.of(TensorMeta.of(value).compact(), mesh, layout)
        moves.note_shards("scatter", spec, name, site)
        return moves.upload(rt, value, spec, site)

    for index in written:
        ref = tensors[index]._ref
        target = refs.current(rt, ref, site)
        refs.commit(
            rt, ref, refs.assign(rt, target, scatter(inputs[index], target.spec), site, name), site, name
        )
    first = next(filter(None, recipe.given), None)
    return [
        tensors[operator.aliases[k]]
        if k in operator.aliases
        else value
        if value is None
        else wrap(rt, refs.Ref(scatter(value, first)))
        for k, value in enumerate(results)
    ]
