"""Several calls run as one operator: what a fusion rewrite leaves in the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from dtorch_core._errors import PluginError
from dtorch_core._graph.graph import Handle, LogicalGraph, Node
from dtorch_core._graph.program import Program, storages
from dtorch_core._layout.spec import ShardInfo
from dtorch_core._operators.kernel import Kernel
from dtorch_core._operators.movement_ops import PresetOperator
from dtorch_core._operators.operator import Cost, Operator, OpParam


@dataclass(frozen=True)
class FuseParam(OpParam):
    name: str
    dominant: str
    program: Program
    options: Any


class FuseOp(PresetOperator):
    """A subgraph run as one kernel, which gives the output of its last call. Make one with `of`.

    By itself it runs the composite: each call's own kernel, in turn. A subclass that has something faster
    overrides `compute` or `specialize`, and `uses_kernel`.
    """

    op_type = "dtorch::fuse"
    param_type = FuseParam
    param: FuseParam

    @classmethod
    def of(
        cls,
        name: str,
        nodes: Sequence[Node],
        inputs: Sequence[Handle],
        dominant: str | None = None,
        options: Any = None,
    ) -> Self:
        """Fuse `nodes`, which are in program order and read only `inputs` and each other's outputs.

        `dominant` is the `op_type` that the whole stands for, by default that of the costliest call.
        `options` is for a subclass, and must pickle. One `InferredOp(fuse_op)` then serves all like
        subgraphs.
        """
        known: set[Handle | None] = {None, *inputs}
        specs: dict[Handle | None, Any] = {}
        for inferred, reads, made, _, payload in nodes:
            if (
                inferred.written
                or inferred.transfer
                or inferred.operator.side_effects
                or payload is not None
                or not made
            ):
                raise PluginError(
                    f"{name} cannot fuse {inferred.operator.describe()}, which does more than compute"
                )
            if inferred.mesh != nodes[0].inferred.mesh or not known.issuperset(reads):
                raise PluginError(f"{name} needs calls on one mesh that read only its inputs and each other")
            specs.update(zip(reads, inferred.inputs, strict=True))
            known.update(made)
        if not nodes or len(nodes[-1].outputs) != 1 or any(x not in specs for x in inputs):
            raise PluginError(f"{name} must read all its inputs, and end in a call with one output")
        program = Program.of([node._replace(site=None) for node in nodes], inputs, nodes[-1].outputs)
        if storages(program.calls).get(program.results[0]) in program.inputs:
            raise PluginError(f"{name} cannot return a view of one of its inputs")
        last = nodes[-1].inferred
        dominant = dominant or max([node.operator for node in nodes], key=lambda each: each.cost()).op_type
        param = FuseParam(name, dominant, program, options)
        return cls._preset(param, [specs[x] for x in inputs], last.outputs, last.mesh)

    @property
    def dominant(self) -> str:
        """The `op_type` that the whole stands for."""
        return self.param.dominant

    @property
    def operators(self) -> list[Operator]:
        """The calls that it stands for, in order."""
        return [call.operator for call in self.param.program.calls]

    @property
    def subgraph(self) -> LogicalGraph:
        """Those calls as a graph of their own, whose inputs have no producer."""
        return LogicalGraph([*self.param.program.graph()[0]])

    @property
    def uses_kernel(self) -> bool:
        return False

    @property
    def traceable(self) -> bool:
        return not self.uses_kernel and all(operator.traceable for operator in self.operators)

    def compute(self, inputs: Sequence[torch.Tensor], shard: ShardInfo) -> Sequence[torch.Tensor]:
        return [self.composite(shard)(*inputs)]

    def specialize(self, shard: ShardInfo) -> Callable[..., torch.Tensor] | None:
        return self.composite(shard) if type(self).compute is FuseOp.compute else None

    def composite(self, shard: ShardInfo) -> Callable[..., torch.Tensor]:
        """A function of the input shards that gives the very bits of the unfused calls."""
        index, program = self.device_mesh.coordinates.index(shard.coordinate), self.param.program
        kernels = {inferred: Kernel(inferred, index, shard.device) for inferred in program.inferred_ops}

        def run(*inputs: torch.Tensor) -> torch.Tensor:
            slots = program.frame(inputs)
            for call, shards in program.run(slots):
                slots.update(zip(call.outputs, kernels[call.inferred].run(shards), strict=True))
                shards.clear()
            result: torch.Tensor = slots[program.results[0]]
            return result

        return run

    def cost(self) -> Cost:
        return super().cost()._replace(flops=sum(operator.cost().flops for operator in self.operators))

    def describe(self) -> str:
        return self.param.name
