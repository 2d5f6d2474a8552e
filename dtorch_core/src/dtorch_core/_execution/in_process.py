"""The executors that need no worker threads, and what all in-process executors share."""

from __future__ import annotations

import dataclasses
from itertools import count

import torch

from dtorch_core import _compat
from dtorch_core._environment import switch
from dtorch_core._errors import DeviceError, DTorchError
from dtorch_core._execution.communicator import Communicator
from dtorch_core._execution.device import DeviceContext
from dtorch_core._execution.executor import MAX_HOST_DEVICES, Batch, Executor
from dtorch_core._execution.invocation import invocations
from dtorch_core._execution.meta_memory import MemorySimulator, SimulatedMemory
from dtorch_core._execution.reference_runner import run_program
from dtorch_core._graph.graph import Node
from dtorch_core._graph.subgraph_op import SubGraphOp
from dtorch_core._layout.mesh import Device, DeviceMesh


class InProcessExecutor(Executor):
    """Runs on this process's devices. With `fold`, CUDA device n is GPU n modulo the number present."""

    def __init__(self, *, fold: bool | None = None) -> None:
        self._fold = switch("DTORCH_FOLD", False) if fold is None else fold
        self._communicator = Communicator()
        self._numbers = count()  # of the batches

    def check_mesh(self, mesh: DeviceMesh) -> None:
        if mesh.size() > MAX_HOST_DEVICES:
            raise DeviceError(
                f"the mesh has {mesh.size():,} devices, and the most on one host is {MAX_HOST_DEVICES}. "
                "To infer on more without running, call dt.init(executor='meta')."
            )
        if mesh.device_type != "cuda":
            return
        present, highest = torch.cuda.device_count(), max(mesh.devices)
        if not present:
            raise DeviceError(
                f"the mesh asks for {highest}, but torch sees no GPU. "
                "Use a 'cpu' mesh, or dt.init(executor='meta') to infer without running."
            )
        if highest.id >= present and not self._fold:
            raise DeviceError(
                f"the mesh asks for {highest}, but torch sees {present} GPU(s). "
                "To put several devices on one GPU, call dt.init(fold=True) or set DTORCH_FOLD=1."
            )

    def controller_device(self, mesh: DeviceMesh) -> torch.device:
        return self._torch_device(mesh.devices[0])

    def _torch_device(self, device: Device) -> torch.device:
        if device.type == "cpu":
            return torch.device("cpu")
        return torch.device("cuda", device.id % torch.cuda.device_count())


class InlineExecutor(InProcessExecutor):
    """Runs each call at once on the caller's thread, one device after another. For debugging."""

    batch_weight = 1

    def __init__(self, *, fold: bool | None = None) -> None:
        super().__init__(fold=fold)
        self._contexts: dict[Device, DeviceContext] = {}

    def submit(self, batch: Batch) -> None:
        for device in batch.devices - self._contexts.keys():
            self._contexts[device] = DeviceContext(device, self._torch_device(device), self._communicator)
        contexts, number = [self._contexts[device] for device in sorted(batch.devices)], next(self._numbers)
        try:
            with _compat.plain_torch(), torch.inference_mode():
                for position, invocation in enumerate(invocations(batch.entries)):
                    inputs = [each.begin(number, position, invocation, batch.spans) for each in contexts]
                    results = run_program(invocation.program, contexts, inputs)
                    for each in reversed(contexts):
                        each.end(invocation, results.pop())
        except BaseException:  # a repeated Ctrl-C: the halves of a collective must not meet those of the next
            self._communicator.reset_channels()
            for each in contexts:
                each.forget_readers()
            raise

    def synchronize(self) -> None:
        for context in list(self._contexts.values()):
            context.drain()
        self._communicator.raise_unseen()

    def close(self) -> None:
        for context in self._contexts.values():
            context.clear()


class MetaExecutor(Executor):
    """Infers and runs nothing, so any devices will do."""

    holds_values = False

    def __init__(self) -> None:
        self._simulator = MemorySimulator()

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
        """An operator with no tensors at all can run here, and is told of the memory that would be held."""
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
