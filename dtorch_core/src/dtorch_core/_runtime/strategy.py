"""Cached inference: all that a call does, worked out once for its operator, param and input specs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from numbers import Number
from typing import Any

import torch

from dtorch_core._errors import InputError, PlacementError, PluginError
from dtorch_core._layout.mesh import DeviceMesh
from dtorch_core._layout.placement import Placement, placement_key
from dtorch_core._layout.spec import Spec
from dtorch_core._layout.transfer import transfers
from dtorch_core._operators.factory import Decomposition, OperatorFactory, create
from dtorch_core._operators.inferred import InferredOp
from dtorch_core._operators.matching import Match, match
from dtorch_core._operators.operand import Operand
from dtorch_core._operators.operator import Operator, OpParam
from dtorch_core._runtime.runtime import Runtime
from dtorch_core._runtime.stored_shards import staging
from dtorch_core._tracing.trace import strictness

_OWN_KEYS = frozenset({int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format})


def freeze(value: Any) -> Any:
    """A cache key that keeps apart what `==` joins: 1, 1.0 and True, or 0.0 and -0.0."""
    kind = type(value)
    if kind in _OWN_KEYS:
        return value
    if isinstance(value, float | complex):
        return kind, value if value == value and value and isinstance(value, float) else repr(value)
    if isinstance(value, Number):  # such as numpy's
        return kind, repr(value)
    if isinstance(value, list | tuple):
        return tuple([freeze(item) for item in value])
    if isinstance(value, Placement):
        return kind, placement_key(value)
    if dataclasses.is_dataclass(kind):
        return kind, *[freeze(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, torch.Tensor):
        raise InputError("a param cannot hold a tensor: pass it as an input")
    return kind, value


class CallStrategy:
    """How to serve a call: move each input in `redistributions` to its spec there, then run `inferred`.

    `inferred` is None for an operator that runs on the controller. `decomposition` replaces both once one has
    been recorded. First the inputs in `staged` move as stored shards ask, and are `given` so.
    """

    def __init__(
        self, cls: type[Operator], param: OpParam, specs: Sequence[Spec | None], mesh: DeviceMesh
    ) -> None:
        self.staged = staging(cls, param, specs, mesh)
        self.given = specs = [self.staged.get(index, spec) for index, spec in enumerate(specs)]
        self.operator = operator = create(cls, param, specs, mesh)
        self.inferred: InferredOp | None = None
        self.redistributions: dict[int, Spec] = {}
        self.decomposition: Any = None
        self.decompositions: list[Decomposition] = []
        self.offsets: list[int] | None = None  # of a view operator: see addresses.py
        self.cause: str | None = operator.describe()  # of the redistributions, if they are implicit
        self.partial = any(spec.partial for spec in specs if spec)
        for index in operator.mutates:
            if operator.inputs[index].meta.overlaps:
                raise InputError(
                    f"{operator.describe()} cannot write to a tensor in which more than one element refers "
                    "to a single memory location: clone() it first"
                )
        if operator.random or operator.data_dependent:
            operator.check_input()
            self.communicates = not all(
                spec.whole for index, spec in enumerate(specs) if spec and index not in operator.ignores
            )
            return
        found = operator.infer()
        for index, (spec, layout) in enumerate(zip(specs, found.inputs, strict=True)):
            if spec and layout and layout != spec.layout:
                self.redistributions[index] = spec.moved(layout)
        if any(
            index in self.redistributions and operator.inputs[index].meta.may_overlap
            for index in operator.mutates
        ):
            raise PlacementError(
                f"{operator.describe()} would have to redistribute the tensor that it writes, whose elements "
                "share memory. Write to that tensor's base, or clone() it first."
            )
        self.communicates = self._communicates(found)
        if self.communicates and self.partial and len(operator.rows) < len(operator.declared_rows):
            declared = match(operator.declared_rows, specs, operator.output_metas, mesh, operator.mutates)
            # Reducing a sum ahead of a factor is the operator's own step, which `strict` allows.
            if not self._communicates(declared):
                self.communicates, self.cause = False, None
        # With every input whole, as on one device, the kernel itself gives plain torch's very bits.
        if self.redistributions and not all(spec.whole for spec in specs if spec):
            self.decompositions = OperatorFactory.default().decompositions(cls)
        self._given_operands = operator.inputs
        operator.inputs = [
            Operand(self.redistributions[k]) if k in self.redistributions else x
            for k, x in enumerate(operator.inputs)
        ]
        self.inferred = InferredOp(operator)
        if self.inferred.views and sum(spec is not None for spec in specs) > 1:
            raise PluginError(f"{cls.op_type} returns a view, so it must take exactly one tensor")

    def _communicates(self, found: Match) -> bool:
        """Whether bringing the inputs to these layouts, and the written ones back, moves any bytes."""
        for index, (spec, layout) in enumerate(zip(self.given, found.inputs, strict=True)):
            if spec and layout and layout != spec.layout:
                moved = spec.moved(layout)
                back = transfers(moved, spec) if index in self.operator.mutates else ()
                if any(step.bytes for step in (*transfers(spec, moved), *back)):
                    return True
        return False

    def as_given(self) -> Operator:
        """The operator with the inputs as they came, which is how a decomposition sees it."""
        operator = object.__new__(type(self.operator))
        operator.__dict__.update(self.operator.__dict__, inputs=self._given_operands)
        return operator

    def enforce(self, rt: Runtime) -> None:
        """Raise if `strict` forbids this call. Inside a decomposition the question waits for each replay."""
        falls_back = self.inferred is None or self.operator.fallback
        if rt.tape is not None:
            if self.communicates or falls_back:
                rt.tape.implicit.append(self)
        elif (mode := strictness.get()) and (self.communicates or (falls_back and mode == "fallbacks")):
            raise PlacementError(self._explain())

    def _explain(self) -> str:
        operator = self.operator
        if not self.communicates:
            return f"{operator.describe()} needs the fallback, which dt.strict(fallbacks=False) forbids"
        lines = [f"{operator.describe()} would have to communicate, which dt.strict() forbids.", "Given:"]
        lines += [f"  input {index}: {spec}" for index, spec in enumerate(self.given) if spec]
        lines.append("Legal rows, for each mesh dim:")
        lines += [f"  {row}" for row in operator.rows] or ["  Replicate() for every input"]
        lines.append("To make it explicit:")
        fixes = self.redistributions or {
            k: Spec.of(s.meta, s.mesh) for k, s in enumerate(self.given) if s and not s.whole
        }
        lines += [
            f"  input {index}: .redistribute(placements={list(s.placements)})" for index, s in fixes.items()
        ]
        return "\n".join(lines)


def strategy_for(
    rt: Runtime, cls: type[Operator], param: OpParam, specs: Sequence[Spec | None], mesh: DeviceMesh
) -> CallStrategy:
    """The cached strategy for this operator, param and input specs. A miss runs inference."""
    key = (cls, freeze(param), mesh, torch.get_default_dtype(), *specs)
    try:
        strategy: CallStrategy | None = rt.strategies.get(key)
        if strategy is None:
            hash(param)  # the strategy keeps it, so it must hold nothing that can change, such as a list
    except TypeError as error:
        raise InputError(f"{param} must be hashable: {error}") from None
    if strategy is None:
        for spec in filter(None, specs):
            spec.check_live()
        rt.executor.check_mesh(mesh)
        strategy = CallStrategy(cls, param, specs, mesh)
        if strategy.inferred is not None:
            rt.executor.adopt(strategy.inferred)
        rt.strategies.remember(key, strategy)
    return strategy
