"""Calls that have been recorded but not yet handed to the workers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from dtorch_core._graph.operand import Operand, next_id
from dtorch_core._graph.site import Site

if TYPE_CHECKING:
    from dtorch_core._operators.operator import Operator
    from dtorch_core._operators.plan import Plan


class Node:
    """One call of an operator. Calls that infer alike share one `plan`, so a node is only links."""

    __slots__ = ("id", "inputs", "outputs", "payload", "plan", "site")

    def __init__(
        self,
        plan: Plan,
        inputs: Sequence[Operand | None],
        outputs: Sequence[Operand],
        site: Site,
        payload: Any,
    ) -> None:
        self.id = next_id()
        self.plan = plan
        self.inputs = inputs
        self.outputs = outputs
        self.site = site
        self.payload = payload

    @property
    def operator(self) -> Operator:
        return self.plan.operator

    def unlink(self) -> None:
        """Let go of the operands, so that one with no other holder is freed."""
        for operand in self.inputs:
            if operand is not None:
                operand._consumers = None
        for operand in self.outputs:
            operand.producer = None
        self.inputs = self.outputs = ()

    def __repr__(self) -> str:
        inputs = ", ".join("None" if x is None else f"%{x.id}" for x in self.inputs)
        return f"{', '.join(f'%{y.id}' for y in self.outputs) or '()'} = {self.operator.op_type}({inputs})"


class LogicalGraph:
    """Nodes in program order. That order is always a valid schedule."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def add(self, plan: Plan, inputs: Sequence[Operand | None], site: Site, payload: Any = None) -> Node:
        """Link one more call into the graph, creating its outputs."""
        outputs: list[Operand] = []
        node = Node(plan, inputs, outputs, site, payload)
        for spec in plan.outputs:
            output = Operand(spec)
            output.producer = node
            outputs.append(output)
        for operand in inputs:
            if operand is None:
                continue
            if operand._consumers is None:
                operand._consumers = [node]
            else:
                operand._consumers.append(node)
        for position, source, writes in plan.shared:
            base: Any = inputs[source]
            outputs[position]._storage = base._storage or base.id
            outputs[position].version = base.version + writes
        self.nodes.append(node)
        return node

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.nodes))
