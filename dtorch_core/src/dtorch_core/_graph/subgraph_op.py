"""A recorded Program as one operator: what `dt.capture` replays."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn, Self

from dtorch_core._errors import PluginError
from dtorch_core._graph.graph import Handle, LogicalGraph, Node
from dtorch_core._graph.program import Program
from dtorch_core._layout.mesh import DeviceMesh
from dtorch_core._layout.spec import ShardInfo, Spec
from dtorch_core._operators.movement_ops import PresetOperator
from dtorch_core._operators.operator import Cost, OpParam


@dataclass(frozen=True)
class SubGraphParam(OpParam):
    """The Program of a SubGraphOp, whose results are the outputs, then each `written` input's last version.

    Without `compile`, no pack's runner is offered the Program.
    """

    name: str
    program: Program
    written: tuple[int, ...]
    compile: bool


class SubGraphOp(PresetOperator):
    """A captured Program as one operator, collectives included. Devices run the Program in its place."""

    op_type = "dtorch::subgraph"
    param_type = SubGraphParam
    param: SubGraphParam
    answers = False

    @classmethod
    def of(cls, param: SubGraphParam, inputs: Sequence[Spec]) -> Self:
        """The operator for `param.program` on inputs of these specs."""
        calls, results = param.program.calls, param.program.results
        made = {
            k: spec for call in calls for k, spec in zip(call.outputs, call.inferred.outputs, strict=True)
        }
        meshes = [spec.mesh for spec in inputs] + [call.inferred.mesh for call in calls]
        outputs = [made[k] for k in results[: len(results) - len(param.written)]]
        return cls._preset(param, inputs, outputs, _union(meshes))

    @property
    def program(self) -> Program:
        """The Program that it holds."""
        return self.param.program

    @property
    def steps(self) -> Sequence[Node]:
        """The calls inside, in order. They name their operands by integers, the inputs first."""
        return self.program.calls

    @property
    def mutates(self) -> Sequence[int]:
        return self.param.written

    @cached_property
    def side_effects(self) -> bool:
        return any(inferred.operator.side_effects for inferred in self.program.inferred_ops)

    @property
    def subgraph(self) -> LogicalGraph:
        """The calls inside as a graph of their own, whose inputs have no producer."""
        return self.program.graph()[0]

    def expand(self, node: Node) -> list[Node | Handle]:
        """The entries that do the work of `node`, a call of this operator."""
        slots = self.program.inputs + self.program.results
        return self.program.graph(dict(zip(slots, (*node.inputs, *node.outputs), strict=True)))[0].entries

    def compute(self, inputs: Sequence[object], shard: ShardInfo) -> NoReturn:
        raise PluginError("an executor must run a SubGraphOp from its program, or from operator.expand(node)")

    def cost(self) -> Cost:
        counts = Counter([call.inferred for call in self.steps if not call.inferred.views])
        costs = [(count, inferred.operator.cost()) for inferred, count in counts.items()]
        return Cost(sum(n * cost.flops for n, cost in costs), sum(n * cost.bytes for n, cost in costs))

    def describe(self) -> str:
        return f"captured {self.param.name}"


def _union(meshes: Iterable[DeviceMesh]) -> DeviceMesh:
    first, *others = dict.fromkeys(meshes)
    if not others:
        return first
    return DeviceMesh(first.device_type, sorted({each.id for m in (first, *others) for each in m.devices}))
