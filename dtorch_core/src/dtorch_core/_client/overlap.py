"""A call that writes to memory which another of its inputs shares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dtorch_core._client import moves
from dtorch_core._client.addresses import Window
from dtorch_core._client.recipes import Recipe
from dtorch_core._client.refs import Ref, is_copied, root_of
from dtorch_core._client.runtime import Runtime
from dtorch_core._client.tensor import Tensor
from dtorch_core._errors import InputError
from dtorch_core._graph.site import Site
from dtorch_core._layout.meta import TensorMeta


def _sharing(recipe: Recipe, tensors: Sequence[Any]) -> list[tuple[int, int]]:
    """The pairs of a written input and another one that have the same storage."""
    by_root: dict[Ref, list[int]] = {}
    for index, x in enumerate(tensors):
        if isinstance(x, Tensor):
            by_root.setdefault(root_of(x._ref), []).append(index)
    written = [k for k in recipe.operator.mutates if isinstance(tensors[k], Tensor)]
    return [(k, other) for k in written for other in by_root[root_of(tensors[k]._ref)] if other != k]


def check(recipe: Recipe, tensors: Sequence[Any]) -> list[int]:
    """Raise for the overlaps that torch refuses, or that would lose a write. List the inputs to set aside.

    Shards overlap otherwise than whole tensors do, so the kernels' own checks cannot be relied on.
    """
    aside = []
    for written, other in _sharing(recipe, tensors):
        a, b = tensors[written]._ref, tensors[other]._ref
        target, source = Window.of(a), Window.of(b)
        if other in recipe.operator.mutates:
            apart = (
                recipe.plan is None or {written, other} & set(recipe.moves) or is_copied(a) or is_copied(b)
            )
            if apart and target.meets(source):
                raise InputError(
                    f"{recipe.operator.describe()} writes to two tensors that share elements, and has to "
                    "work on copies of them, so one write would be lost. Write them in separate calls."
                )
        elif a is not b and target.may_meet(source):
            if target.dense and source.dense and source.meta.ndim and not _same_elements(target, source):
                raise InputError(
                    f"{recipe.operator.describe()}: some elements of the input tensor and the written-to "
                    "tensor refer to a single memory location. Please clone() the tensor first."
                )
            aside.append(other)
    return aside


def _same_elements(a: Window, b: Window) -> bool:
    def steps(meta: TensorMeta) -> list[int]:
        return [step for step, length in zip(meta.stride, meta.shape, strict=True) if length > 1]

    return (a.start, a.stop, steps(a.meta)) == (b.start, b.stop, steps(b.meta))


def set_aside(rt: Runtime, operands: list[Any], indices: Sequence[int], site: Site) -> None:
    """Copy these operands where they lie, so that a write to their storage leaves them as they were."""
    for index in dict.fromkeys(indices):
        operands[index] = moves.copy_to(rt, operands[index], operands[index].spec, site)
