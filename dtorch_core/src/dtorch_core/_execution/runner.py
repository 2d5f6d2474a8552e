"""The shards of one device, and the running of instructions on them.

Every device takes instructions in program order, and waits only for parts of the same or an earlier
instruction. So no wait can be circular. A failed operand is simply missing from `values`, as is one that the
communicate stream is still making: the common path pays for neither.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch

from dtorch_core._errors import WorkerError
from dtorch_core._execution import streams
from dtorch_core._execution.collective import Collective
from dtorch_core._execution.executor import Batch, Instruction
from dtorch_core._execution.kernel import Kernel
from dtorch_core._execution.network import Handover, Network
from dtorch_core._graph.operand import ABSENT
from dtorch_core._layout.mesh import Device
from dtorch_core._operators.operator import Stream
from dtorch_core._operators.plan import Plan

_MAX_SIDE_JOBS = 32
_Outcome = Sequence[torch.Tensor] | WorkerError


class SideStream(Protocol):
    """The communicate stream of a device."""

    def __call__(self, job: Callable[[], None]) -> None: ...


class DeviceRunner:
    def __init__(
        self, device: Device, torch_device: torch.device, network: Network, side: SideStream | None
    ) -> None:
        self.device = device
        self.torch_device = torch_device
        self._network = network
        self._side = side
        self._values: dict[int, Any] = {ABSENT: None}
        self._failed: dict[int, WorkerError] = {}
        self._pending: dict[int, tuple[Handover, int]] = {}
        self._side_jobs: deque[Handover] = deque()
        self._loans: deque[tuple[int, Handover]] = (
            deque()
        )  # storages that another stream may still be reading
        self.baton: threading.Lock | None = None  # held by the thread that runs this, except while it waits

    def run(self, batch: Batch) -> None:
        values, device, network = self._values, self.device, self._network
        self.free(batch.frees)
        for instruction in batch.instructions:
            _, plan, inputs, outputs, _, _, frees = instruction
            run, task = plan.kernels.get(device) or self._prepare(plan)
            if run is None or network.stopped:
                self.send(instruction, task)
                self.finish(instruction, task)
            else:
                try:
                    arguments = [values[operand] for operand in inputs]
                except KeyError:
                    self.finish(instruction, task)
                else:
                    try:
                        values.update(zip(outputs, run(arguments)))  # noqa: B905 (the keyword is slow)
                    except Exception as error:
                        self._store(outputs, network.fail(instruction, device, error))
                    del arguments
            for operand in frees:
                if values.pop(operand, None) is None:
                    self.free((operand,))

    def task(self, plan: Plan) -> Any:
        return (plan.kernels.get(self.device) or self._prepare(plan))[1]

    def _prepare(self, plan: Plan) -> tuple[Any, Any]:
        """This device's part of a plan, after a function that runs it if it needs no special care."""
        run: Any = None
        task: Any = None
        if plan.transfer and self.device in plan.devices:
            task = Collective(plan.transfer, self.device, self.torch_device)
        elif self.device in plan.devices:
            task = Kernel(plan, plan.mesh.devices.index(self.device), self.torch_device)
            special = plan.written or plan.stream_kind != "compute" or self._network.observed
            if plan.inputs and plan.operator.outputs and not special:
                run = partial(self._without_baton, task.run) if self._network.is_heavy(plan) else task.run
        plan.kernels[self.device] = run, task
        return run, task

    def _without_baton(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.baton is None:
            return function(*arguments)
        self.baton.release()
        try:
            return function(*arguments)
        finally:
            self.baton.acquire()

    def _await(self, handover: Handover) -> Any:
        if not handover.done:
            self._without_baton(handover.wait)
        streams.wait(handover.event, self.torch_device)
        return handover.value

    def free(self, operands: Sequence[int]) -> None:
        for operand in operands:
            self._values.pop(operand, None)
            self._failed.pop(operand, None)
            self._pending.pop(operand, None)

    def _fetch(self, instruction: Instruction) -> list[Any] | WorkerError:
        """The inputs, or the error that one of them carries."""
        if self._network.stopped:
            return self._network.abandoned
        for operand in instruction.inputs:
            if operand in self._pending:
                job, position = self._pending.pop(operand)
                outcome = self._await(job)
                self._store(
                    [operand],
                    outcome if isinstance(outcome, WorkerError) else [streams.unpack(outcome[position])],
                )
            if operand not in self._values:
                return self._failed.get(operand) or self._network.lost
        return [self._values[operand] for operand in instruction.inputs]

    def _store(self, outputs: Sequence[int], outcome: _Outcome) -> None:
        if isinstance(outcome, WorkerError):
            self._failed.update(dict.fromkeys(outputs, outcome))
        else:
            self._values.update(zip(outputs, outcome, strict=True))

    def _lend(self, tensor: torch.Tensor, loan: Handover) -> None:
        while self._loans and self._loans[0][1].done and streams.has_fired(self._loans[0][1].event):
            self._loans.popleft()
        self._loans.append((tensor.untyped_storage().data_ptr(), loan))

    def _reclaim(self, tensor: torch.Tensor) -> None:
        """Wait for the earlier readers, on every stream, of a storage that is about to be written."""
        address = tensor.untyped_storage().data_ptr()
        for lent, loan in self._loans:
            if lent == address:
                self._await(loan)

    def send(self, instruction: Instruction, task: Any) -> None:
        """The first half of a collective: offer this device's shard, or its error, to those that need it."""
        if not isinstance(task, Collective) or not task.receivers:
            return
        inputs = self._fetch(instruction)
        parcel = (
            inputs if isinstance(inputs, WorkerError) else self._guard(instruction, streams.pack, inputs[0])
        )
        for receiver in task.receivers:
            loan = Handover()
            if not isinstance(parcel, WorkerError):
                self._lend(parcel.tensor, loan)
            self._network.channel(self.device, receiver, instruction.plan.stream_kind).put((parcel, loan))

    def finish(self, instruction: Instruction, task: Any) -> None:
        """Run an instruction with every precaution."""
        if isinstance(task, Collective):
            if task.is_target:
                self._on_stream(instruction, partial(self._receive, instruction, task))
        elif task is not None:
            self._compute(instruction, task)

    def _compute(self, instruction: Instruction, kernel: Kernel) -> None:
        plan = instruction.plan
        inputs = self._fetch(instruction)
        if isinstance(inputs, WorkerError):
            self._store(instruction.outputs, inputs)
            if not plan.operator.outputs:
                instruction.payload.deliver(kernel.index, error=inputs)
            return
        for source in plan.written:
            self._reclaim(inputs[source])
        parcels: list[Any] = []
        loan = Handover()
        if plan.stream_kind != "compute":
            parcels = [x if x is None else streams.pack(x) for x in inputs]
            for parcel in filter(None, parcels):
                self._lend(parcel.tensor, loan)
        if instruction.payload is not None and plan.operator.outputs:
            parcels = [instruction.payload[kernel.index]]

        def work(on_side: bool) -> _Outcome:
            arguments = [parcel and streams.unpack(parcel) for parcel in parcels] or inputs
            try:
                if plan.operator.outputs:
                    outcome: _Outcome = self._observed(instruction, kernel.run, arguments, on_side)
                    return outcome
                return self._answer(instruction, kernel, arguments, on_side)
            finally:
                loan.give(None, self.torch_device)

        self._on_stream(instruction, work)
        if plan.written:  # so that views of the storage see the write
            self._fetch(instruction._replace(inputs=instruction.outputs))

    def _answer(self, instruction: Instruction, kernel: Kernel, inputs: list[Any], on_side: bool) -> _Outcome:
        def answer(arguments: list[Any]) -> Any:
            result = kernel.answer(arguments)
            streams.drain(self.torch_device)
            return result

        outcome: Any = self._observed(instruction, answer, inputs, on_side)
        if isinstance(outcome, WorkerError):
            instruction.payload.deliver(kernel.index, error=outcome)
            return outcome
        instruction.payload.deliver(kernel.index, outcome[0])
        return list(outcome[1])

    def _receive(self, instruction: Instruction, collective: Collective, on_side: bool) -> _Outcome:
        """The second half. It takes all its parcels and returns their loans, even after an error."""
        arrived = {}
        for sender in collective.senders:
            channel = self._network.channel(sender, self.device, instruction.plan.stream_kind)
            arrived[sender] = (
                channel.get() if on_side or not channel.empty() else self._without_baton(channel.get)
            )

        def assemble(_: Any) -> list[torch.Tensor]:
            return [
                collective.assemble(
                    {sender: streams.unpack(parcel) for sender, (parcel, _) in arrived.items()}
                )
            ]

        errors = [parcel for parcel, _ in arrived.values() if isinstance(parcel, WorkerError)]
        outcome = errors[0] if errors else self._observed(instruction, assemble, None, on_side)
        for _, loan in arrived.values():
            loan.give(None, self.torch_device)
        return outcome

    def _on_stream(self, instruction: Instruction, work: Callable[[bool], _Outcome]) -> None:
        if self._side is None or instruction.plan.stream_kind == "compute":
            self._store(instruction.outputs, work(False))
            return
        job, ended = Handover(), Handover()

        def run() -> None:
            outcome: Any = work(True)
            if not isinstance(outcome, WorkerError):
                outcome = self._guard(instruction, lambda: [streams.pack(tensor) for tensor in outcome])
            job.give(outcome, self.torch_device)
            ended.give(None, self.torch_device)

        self._pending.update(
            {operand: (job, position) for position, operand in enumerate(instruction.outputs)}
        )
        self._side_jobs.append(ended)
        self._side(run)
        if len(self._side_jobs) > _MAX_SIDE_JOBS:
            self._await(self._side_jobs.popleft())

    def _observed(
        self, instruction: Instruction, function: Callable[[Any], Any], inputs: Any, on_side: bool
    ) -> Any:
        plan, network = instruction.plan, self._network
        if network.observed:
            function = partial(
                network.observe, plan.operator, Stream(self.device, plan.stream_kind), function
            )
        if network.is_heavy(plan) and not on_side:
            function = partial(self._without_baton, function)
        return self._guard(instruction, function, inputs)

    def _guard(self, instruction: Instruction, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            return self._network.fail(instruction, self.device, error)

    def drain(self) -> None:
        """Wait until both streams are idle."""
        while self._side_jobs:
            self._await(self._side_jobs.popleft())
        streams.drain(self.torch_device)

    def forget_loans(self) -> None:
        self._loans.clear()

    def clear(self) -> None:
        self.free([*self._values.keys() - {ABSENT}, *self._failed, *self._pending])
