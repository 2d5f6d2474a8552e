"""Recording an operator's decomposition once, and replaying it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._call_site import Site
from dtorch_core._errors import PluginError
from dtorch_core._graph.graph import LogicalGraph, Node
from dtorch_core._graph.program import Program
from dtorch_core._layout.spec import Spec
from dtorch_core._layout.tensor_meta import TensorMeta
from dtorch_core._operators.inferred import InferredOp
from dtorch_core._operators.operand import Operand
from dtorch_core._runtime.data_movement import copy_to
from dtorch_core._runtime.runtime import Runtime
from dtorch_core._runtime.strategy import CallStrategy
from dtorch_core._tensor.aliasing import Ref, current
from dtorch_core._tensor.tensor import Tensor, wrap


class Decomposition:
    """Records the calls that a decomposition makes, and makes them again on other operands."""

    def __init__(self, name: str, inputs: Sequence[Operand | None]) -> None:
        self.implicit: list[CallStrategy] = []
        self._name = name
        self._causes: list[str | None] = []
        self._graph = LogicalGraph()
        self._nodes: list[Node] = []  # wired by their operands
        self._known = {None, *inputs}

    def emit(
        self, inferred: InferredOp, inputs: Sequence[Operand | None], payload: object, cause: str | None
    ) -> Sequence[Operand]:
        if payload is not None or not self._known.issuperset(inputs):
            raise PluginError(
                f"the decomposition of {self._name} is recorded once, so it cannot read values, draw random "
                "numbers, or use tensors other than its inputs and what it computes from them"
            )
        node, outputs = self._graph.add(inferred, inputs, None)
        links: Any = tuple(inputs), outputs
        self._nodes.append(node._replace(inputs=links[0], outputs=links[1]))
        self._causes.append(cause)
        self._known.update(outputs)
        return outputs

    def seal(self, inputs: Sequence[Operand | None], outputs: Sequence[Operand]) -> None:
        """End the recording. The Program returns the outputs, then the reduced copies of Partial inputs."""
        reduced = {position: x.reduced for position, x in enumerate(inputs) if x and x.reduced}
        self._reduced, self._count = list(reduced), len(outputs)
        self._program = Program.of(self._nodes, inputs, [*outputs, *reduced.values()])
        del self._graph, self._nodes, self._known

    def replay(self, rt: Runtime, inputs: Sequence[Any], site: Site) -> list[Operand]:
        for strategy in self.implicit:
            strategy.enforce(rt)
        slots, causes = self._program.frame(inputs), iter(self._causes)
        for call, operands in self._program.run(slots):
            outputs = rt.emit(call.inferred, operands, site, cause=next(causes))
            slots.update(zip(call.outputs, outputs, strict=True))
            del operands, outputs  # so that the frees come where they would if the decomposition ran
        results = [slots[slot] for slot in self._program.results]
        for position, copy in zip(self._reduced, results[self._count :], strict=True):
            inputs[position].reduced = copy
        return results[: self._count]


def try_decompositions(strategy: CallStrategy, inputs: Sequence[Any]) -> list[Any] | None:
    """The outputs of the first decomposition that takes these inputs."""
    operator = strategy.as_given()
    # Emptied meanwhile, so that a decomposition which calls its own operator unchanged still ends.
    candidates, strategy.decompositions = strategy.decompositions, []
    try:
        results = (function(operator, inputs) for function in candidates)
        with _compat.no_autocast():  # it must give what `compute` gives, and is replayed outside this context
            result = next((result for result in results if result is not None), None)
    finally:
        strategy.decompositions = candidates
    if result is None:
        return None
    outputs = [result] if isinstance(result, torch.Tensor) else list(result)
    got = [
        (tuple(y.shape), y.dtype) if isinstance(y, Tensor) and y.device_mesh == operator.device_mesh else y
        for y in outputs
    ]
    wanted = [(meta.shape, meta.dtype) for meta in operator.output_metas]
    if not all(isinstance(item, tuple) for item in got) or got != wanted:
        raise PluginError(
            f"the decomposition of {operator.op_type} must return dt.Tensors of {wanted} on its mesh"
        )
    return outputs


def record(rt: Runtime, strategy: CallStrategy) -> None:
    """Record the first decomposition that takes the strategy's placements, if any does. It is tried once."""
    inputs = [Operand(spec) if spec else None for spec in strategy.given]
    tape, outer = Decomposition(strategy.operator.op_type, inputs), rt.tape
    rt.tape = tape
    try:
        with torch.no_grad():
            refs = [Ref(x) if x else None for x in inputs]
            results = try_decompositions(strategy, [ref and wrap(rt, ref) for ref in refs])
        if any(ref.writes for ref in refs if ref):
            raise PluginError(f"the decomposition of {strategy.operator.op_type} writes to an input")
        if results is not None:
            taken = {each.storage for x in inputs if x for each in (x, x.reduced) if each}
            outputs = []
            for result, meta in zip(results, strategy.operator.output_metas, strict=True):
                outputs.append(_as_declared(rt, current(rt, result._ref, None), meta, taken))
                taken.add(outputs[-1].storage)
            tape.seal(inputs, outputs)
            strategy.decomposition = tape
    finally:
        rt.tape = outer
    strategy.decompositions = []


def _as_declared(rt: Runtime, operand: Operand, meta: TensorMeta, taken: set[object]) -> Operand:
    """Give an output the inferred strides, and memory that nothing else holds."""
    steps = zip(meta.shape, meta.stride, operand.stride, strict=True)
    if operand.storage in taken or any(length > 1 and wanted != own for length, wanted, own in steps):
        return copy_to(rt, operand, Spec.of(meta, operand.spec.mesh, operand.spec.layout), None)
    return operand
