"""From the graph to the executor: batching, rewrites, and finding each operand's last use."""

from __future__ import annotations

import threading
import time
import weakref
from collections import deque
from queue import SimpleQueue
from typing import Any

from dtorch_core._execution.executor import Batch, Executor, Instruction
from dtorch_core._graph.graph import LogicalGraph, Node
from dtorch_core._graph.operand import ABSENT
from dtorch_core._layout.mesh import Device
from dtorch_core._plugins import plugins

_IDLE_SECONDS = 0.05
_new_instruction: Any = tuple.__new__  # skips the NamedTuple's constructor, which is Python code


class EagerGraphExecutor:
    """Takes batches off a LogicalGraph and feeds them to an Executor.

    Where a batch ends depends only on the program, never on timing. Hold `lock` to touch the graph.
    """

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.graph = LogicalGraph()
        self.lock = threading.RLock()
        self.room = executor.batch_weight  # the weight that may still be recorded before a flush
        self._rewrites = [each for _, found in plugins().collect("dtorch_rewrites", list) for each in found]
        self._observer = plugins().observer("dtorch_batch_submitted")
        # The callbacks of these weak references are C functions: a __del__ would swallow Ctrl-C.
        self._live: dict[weakref.ref[Any], tuple[int, frozenset[Device], Any]] = {}
        self._dead: deque[weakref.ref[Any]] = deque()
        self._doorbell: SimpleQueue[weakref.ref[Any] | None] = SimpleQueue()
        self._closed = False
        threading.Thread(target=self._free_when_idle, name="dtorch-free", daemon=True).start()

    @property
    def has_operands(self) -> bool:
        """Whether any submitted operand is still held."""
        return len(self._live) > len(self._dead)

    def flush(self) -> None:
        """Submit all that has been recorded."""
        with self.lock:
            self.executor.wait_for_room()
            for rewrite in self._rewrites:
                rewrite(self.graph)
            nodes = self.graph.nodes
            devices = set[Device]().union(*{node.plan.devices for node in nodes})
            batch = Batch([], [_lower(node) for node in nodes], devices)
            self.graph.nodes, self.room = [], self.executor.batch_weight
            try:
                self._collect(batch.frees, devices)
                self._release(nodes, batch)
            finally:  # Ctrl-C must not lose a batch that has left the graph
                self._submit(batch)

    def _release(self, nodes: list[Node], batch: Batch) -> None:
        """Unlink the nodes in order. An operand that dies on the way has just had its last use."""
        live, dead, bury, ref = self._live, self._dead, self._dead.append, weakref.ref
        for node, instruction in zip(nodes, batch.instructions, strict=True):
            plan = node.plan
            for operand in node.outputs:
                bell = ref(operand, self._doorbell.put) if operand.spec.large else None
                live[ref(operand, bury)] = operand.id, plan.devices, bell
                del operand
            node.unlink()
            if dead:
                self._collect(instruction.frees, batch.devices)

    def _collect(self, frees: list[int], devices: set[Device]) -> None:
        while self._dead:
            operand, holders, _ = self._live.pop(self._dead.popleft())
            frees.append(operand)
            devices |= holders

    def _submit(self, batch: Batch) -> None:
        if batch.devices and not self._closed:
            self.executor.submit(batch)
            if self._observer:
                self._observer(batch=batch)

    def _free_when_idle(self) -> None:
        """Without this, `del big` would free nothing until the program made more calls."""
        while not self._closed:
            self._doorbell.get()
            time.sleep(_IDLE_SECONDS)  # a busy program frees with its next batch, at no cost
            with self.lock:
                while not self._doorbell.empty():
                    self._doorbell.get()
                batch = Batch([], (), set())
                self._collect(batch.frees, batch.devices)
                self._submit(batch)

    def synchronize(self) -> None:
        self.flush()
        self.executor.synchronize()

    def close(self) -> None:
        self._closed = True
        self._doorbell.put(None)
        self.executor.close()


def _lower(node: Node) -> Any:
    inputs = [ABSENT if x is None else x.id for x in node.inputs]
    outputs = [y.id for y in node.outputs]
    return _new_instruction(Instruction, (node.id, node.plan, inputs, outputs, node.site, node.payload, []))
