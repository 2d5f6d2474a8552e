"""The `meta` executor, which infers shapes, costs and memory, and runs no kernel."""

from __future__ import annotations

import dataclasses

import torch

from dtorch_core._errors import DTorchError
from dtorch_core._execution.executor import Batch, Executor
from dtorch_core._execution.meta_memory import MemorySimulator, SimulatedMemory
from dtorch_core._graph.graph import Node
from dtorch_core._graph.subgraph_op import SubGraphOp
from dtorch_core._layout.mesh import DeviceMesh


class MetaExecutor(Executor):
    """Runs no kernel and holds no values, so a mesh may name any devices."""

    holds_values = False

    def __init__(self) -> None:
        self._simulator = MemorySimulator()

    def owns_gpus(self, mesh: DeviceMesh) -> bool:
        return True  # as under the executor that `auto` picks for several GPUs

    def submit(self, batch: Batch) -> None:
        for entry in batch.entries:
            if not isinstance(entry, Node):
                self._simulator.free(entry)
                continue
            if isinstance(entry.operator, SubGraphOp):
                self.submit(Batch(entry.operator.expand(entry), batch.devices))
                continue
            self._simulator.run(entry)
            if not entry.operator.outputs and entry.payload is not None:
                self._answer(entry)

    def _answer(self, node: Node) -> None:
        """Run an operator that has no tensors at all, and show it the memory that would be held."""
        for index, device in enumerate(node.inferred.mesh.devices):
            try:
                if node.inputs:
                    raise DTorchError(
                        "tensors have no values under the 'meta' executor: use 'threads' to read one"
                    )
                shard = node.inferred.shard_info(index, torch.device("meta"))
                shard = dataclasses.replace(shard, memory=SimulatedMemory(self._simulator, device))
                node.payload.deliver(index, node.operator.compute((), shard))
            except Exception as error:
                node.payload.deliver(index, error=error)

    def synchronize(self) -> None:
        """Nothing is ever in flight."""
