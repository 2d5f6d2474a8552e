"""What a call does with a `Shard(stored=True)`: work on its shards, or gather it for this one use.

Autograd saves the tensor as it is stored, so a backward pass gathers it again, and no copy outlives its call.
"""

from __future__ import annotations

from collections.abc import Sequence

from dtorch_core._layout.mesh import DeviceMesh
from dtorch_core._layout.spec import Spec
from dtorch_core._operators.factory import create
from dtorch_core._operators.operator import Operator, OpParam


def staging(
    cls: type[Operator], param: OpParam, specs: Sequence[Spec | None], mesh: DeviceMesh
) -> dict[int, Spec]:
    """The inputs to move before a call, with their new specs. None of these moves is implicit."""
    stored = {k: spec for k, spec in enumerate(specs) if spec and spec.layout.stored}
    others = {k: spec for k, spec in enumerate(specs) if spec and spec.meta.ndim and k not in stored}
    if not (stored and others):
        return {}
    operator = create(cls, param, specs, mesh)
    if operator.random or operator.data_dependent or stored.keys() <= set(operator.ignores):
        return {}
    found, first = operator.infer(), next(iter(stored.values()))

    def joins(k: int) -> bool:
        """Whether an input is of the weight's shape, as a gradient is, and need only be cut or summed."""
        spec, to = specs[k], found.inputs[k]
        assert spec and to
        uncut = all(not isinstance(spec.layout.kinds[dim], int) for dim in first.layout.stored)
        alike = spec.meta.shape == first.meta.shape and to.storing(()) == first.layout.storing(())
        return alike and (to == spec.layout or (uncut and k not in operator.mutates))

    if all(map(joins, (*stored, *others))):
        return {k: spec.moved(first.layout) for k, spec in others.items() if spec.partial}
    if stored.keys() & set(operator.mutates):
        return {}
    return {k: spec.moved(spec.layout.gathered(mesh)) for k, spec in stored.items()}
