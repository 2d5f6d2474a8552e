"""One device: its shards, and the running of single steps on them.

Every device takes steps in program order, and waits only for parts of the same or an earlier one. So no wait
can be circular. A slot holds a shard, the WorkerError that took its place, or a Pending.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._errors import WorkerError, worker_error
from dtorch_core._execution import streams
from dtorch_core._execution.collective import Collective, Exchange, Launch, Outcome
from dtorch_core._execution.communicator import Communicator, Signal
from dtorch_core._execution.invocation import Invocation
from dtorch_core._execution.memory import CpuMemory, CudaMemory
from dtorch_core._execution.reference_runner import run_program
from dtorch_core._graph.graph import Node
from dtorch_core._layout.mesh import Device
from dtorch_core._operators.inferred import InferredOp
from dtorch_core._operators.kernel import Kernel, Lowering
from dtorch_core._operators.operator import Stream
from dtorch_core._plugins import plugins
from dtorch_core._tracing.spans import Span, Stopwatch

_MAX_SIDE_JOBS = 32
_MAX_SHIFTS = 2  # or a device far ahead of its neighbour would keep every block of a ring alive


class Pending:
    """An output that the communicate stream is still making.

    `wait` orders the compute stream after it, and returns the shard or its error. It is called at most once.
    """

    value: torch.Tensor | WorkerError | None = None

    def __init__(self, wait: Callable[[], torch.Tensor | WorkerError]) -> None:
        self._wait: Callable[[], torch.Tensor | WorkerError] | None = wait

    def get(self) -> torch.Tensor | WorkerError | None:
        """The shard or its error."""
        if self._wait is not None:
            self.value, self._wait = self._wait(), None
        return self.value


class DeviceContext:
    """One device's shards and streams. A runner hands it every step that it cannot run itself.

    Use it only from the device's compute thread.

    Attributes:
        device: The device of the mesh.
        torch_device: Where its shards are allocated.
        communicator: What it shares with its peers.
        spans: The list to add Spans to while the current batch is traced. Otherwise None.
        readers: The storages that another stream may be reading in place. While there are any, call
            `wait_for_readers` before a write.
        counter: The memory counter of a CPU device. Otherwise None.
        cores_shared: Whether the current batch has more CPU devices than there are cores.
        other_streams: The CUDA streams on which packs launch work for this device. `drain` waits for them.
        extras: What packs keep for as long as the device lives, under keys of their own.
        capturing: Whether `capture` is under way.
    """

    def __init__(
        self,
        device: Device,
        torch_device: torch.device,
        communicator: Communicator,
        side: Callable[[Callable[[], None]], None] | None = None,
    ) -> None:
        """`side` runs a job on the device's communicate stream. Without it, the caller runs everything."""
        self.device = device
        self.torch_device = torch_device
        self.communicator = communicator
        self.spans: list[Span] | None = None
        self.readers: deque[tuple[int, Signal]] = deque()
        self.counter = CpuMemory(self._shards) if torch_device.type == "cpu" else None
        self.cores_shared = False
        self.other_streams: list[torch.cuda.Stream] = []
        self.extras: dict[object, Any] = {}
        self.capturing = False
        self._side = side
        self._values: dict[Hashable, Any] = {}
        self._pending: list[Hashable] = []  # handles whose values may be Pending
        self._side_jobs: deque[Signal] = deque()
        self._shifted: deque[Signal] = deque()  # set once a neighbour has read one of the latest shifts
        self._memory = self.counter or CudaMemory(torch_device)
        self._stopwatch = Stopwatch(device, torch_device)
        self._scope = 0, 0  # the batch and the Program in it, the same on all devices

    # For executors.

    def run_batch(self, number: int, batch: Iterable[Invocation], spans: list[Span] | None) -> None:
        """Run the Programs of batch `number` in turn, each with a pack's runner or else the core's loop."""
        for position, invocation in enumerate(batch):
            program, inputs = invocation.program, self.begin(number, position, invocation, spans)
            if self.device not in program.devices:
                continue
            runner = self._runner(invocation)
            self.end(invocation, runner(inputs) if runner else run_program(program, [self], [inputs])[0])

    def _runner(self, invocation: Invocation) -> Callable[[list[Any]], Sequence[Any]] | None:
        """The runner that a pack offers, or None. Observers need the core's loop, which shows each step."""
        runners, key = invocation.runners, (self, "runner")
        if runners is None or self.communicator.observed:
            return None
        if key not in runners:
            runners[key] = plugins().manager.hook.dtorch_runner(program=invocation.program, device=self)
        runner: Callable[[list[Any]], Sequence[Any]] | None = runners[key]
        return runner

    def begin(
        self, number: int, position: int, invocation: Invocation, spans: list[Span] | None
    ) -> list[Any]:
        """Start a Program, and return its inputs. For those that it frees, the list is the last holder."""
        self._scope, self.spans, values = (number, position), spans, self._values
        inputs = list(map(values.get, invocation.inputs, repeat(self.communicator.lost)))
        for handle in invocation.released:
            values.pop(handle, None)
        return inputs

    def end(self, invocation: Invocation, results: Sequence[Any]) -> None:
        """Store the results of a Program under their handles."""
        for handle, value in zip(invocation.results, results, strict=True):
            if value is not None:
                self._values[handle] = value
                if type(value) is Pending:
                    self._pending.append(handle)
                elif self.counter and type(value) is torch.Tensor:
                    self.counter.note(value)
        if self._pending:
            self._settle()

    def _settle(self) -> None:
        """Replace each stored Pending that has been waited for by its value."""
        waiting = []
        for handle in self._pending:
            if (pending := self._values.get(handle)) is not None:
                if pending.value is None:
                    waiting.append(handle)
                else:
                    self._values[handle] = pending.value
        self._pending = waiting

    def drain(self) -> None:
        """Wait until both streams are idle."""
        self._await_side_jobs()
        streams.drain(self.torch_device)
        self._stopwatch.collect()

    def forget_readers(self) -> None:
        """Stop tracking readers, after an interrupted collective whose readers will never finish."""
        self.readers.clear()
        self._shifted.clear()

    def clear(self) -> None:
        """Drop all shards."""
        self._values.clear()
        self.extras.clear()

    # For runners.

    def run_step(self, node: Node, inputs: list[Any], lowering: Lowering | None = None) -> Sequence[Any]:
        """Run a call or a collective in Python, and return its outputs. A kernel's error is not raised."""
        self.send(node, inputs)
        return self.finish(node, inputs, lowering)

    def resolve(self, value: Any) -> Any:
        """The shard or the WorkerError in a slot. It waits for one that is still being made."""
        if self.communicator.stopped[0]:
            return self.communicator.abandoned
        return value.get() if type(value) is Pending else value

    def wait_for_readers(self, tensor: torch.Tensor) -> None:
        """Wait for the earlier readers, on every stream, of a storage that is about to be written."""
        address = tensor.untyped_storage().data_ptr()
        for shared, read in self.readers:
            if shared == address:
                self._await(read)
        self._prune_readers()

    def fail(self, node: Node, cause: BaseException) -> WorkerError:
        """Record a kernel's exception, and return the error that takes the place of its outputs."""
        return self.communicator.fail(node, self.device, cause, self._scope)

    @contextmanager
    def capture(self) -> Iterator[None]:
        """Take steps for a CUDA graph to record. They are not timed, and their errors do not reach the user.

        Readers are put aside, so call `wait_for_readers` before each launch of the graph.
        """
        before = self.spans, self.readers
        self.capturing, self.spans, self.readers = True, None, deque()
        try:
            yield
        finally:
            self.capturing, (self.spans, self.readers) = False, before

    def timed(self, work: Node | str, function: Callable[[], Any]) -> Any:
        """Call `function`. In a traced batch, time it on the current stream, as a node or under a name."""
        return function() if self.spans is None else self._stopwatch.time(self.spans, work, function)

    # The two halves of a step. A thread that runs several devices does all the first halves first.

    def send(self, node: Node, inputs: list[Any]) -> None:
        """The first half of a step. A collective offers this device's shard, or its error, to its peers."""
        task = self._task(node.inferred) if node.inferred.transfer else None
        if type(task) is not Collective or task.exchange or task.launch or not task.receivers:
            return
        shards = self._fetch(inputs)
        message: Any = shards if isinstance(shards, WorkerError) else self.guard(node)(task.pack, shards[0])
        shared = task.zero_copy and not isinstance(message, WorkerError)
        for receiver in task.receivers:
            read = self._add_reader(message.tensor, Signal()) if shared else None
            if read and task.shifts:
                self._shifted.append(read)
                if len(self._shifted) > _MAX_SHIFTS:
                    self._await(self._shifted.popleft())
            self.communicator.channel(self.device, receiver, node.inferred.stream_kind).put((message, read))

    def finish(self, node: Node, inputs: list[Any], lowering: Lowering | None = None) -> Sequence[Any]:
        """The second half of a step. Returns its outputs, or nothing if this device gets none."""
        task = self._task(node.inferred)
        if type(task) is Kernel:
            return self._compute(node, task, inputs, lowering)
        if type(task) is Collective and task.launch:
            shards = self._fetch(inputs) if task.is_source else [None]
            return task.launch(node, shards if isinstance(shards, WorkerError) else shards[0], task.build)
        if type(task) is Collective and task.exchange:
            return self._exchange(node, task, task.exchange, inputs)
        if type(task) is Collective and task.is_target:
            return self._on_stream(node, partial(self._receive, node, task, self.observed(node)))
        return ()

    def _task(self, inferred: InferredOp) -> Kernel | Collective | None:
        """This device's part of an InferredOp."""
        task: Kernel | Collective | None = inferred.kernels.get(self)
        if task is None and self.device in inferred.devices:
            task = inferred.kernels[self] = self._new_task(inferred)
        return task

    def _new_task(self, inferred: InferredOp) -> Kernel | Collective:
        if inferred.transfer:
            launch: Launch | None = plugins().manager.hook.dtorch_collective(inferred=inferred, device=self)
            exchange = None if launch else self.communicator.prepare_collective(inferred, self.device)
            return Collective(inferred.transfer, self.device, self.torch_device, exchange, launch)
        return Kernel(inferred, inferred.mesh.devices.index(self.device), self.torch_device, self._memory)

    def _shards(self) -> list[torch.Tensor]:
        return [shard for shard in self._values.values() if isinstance(shard, torch.Tensor)]

    def _counted(self, outcome: Outcome) -> Outcome:
        if self.counter and not isinstance(outcome, WorkerError):
            for tensor in outcome:
                self.counter.note(tensor)
        return outcome

    def _await(self, signal: Signal) -> Any:
        value = self.communicator.wait(signal)
        streams.wait(signal.event, self.torch_device)
        return value

    def _await_side_jobs(self) -> None:
        while self._side_jobs:
            self._await(self._side_jobs.popleft())
        for stream in self.other_streams:
            streams.wait(stream.record_event(), self.torch_device)

    def _side_output(self, job: Signal, position: int) -> torch.Tensor | WorkerError:
        outcome = self._await(job)
        return outcome if isinstance(outcome, WorkerError) else streams.unpack(outcome[position])

    def _fetch(self, inputs: list[Any]) -> list[Any] | WorkerError:
        """The shards in these slots, or the error that one of them carries."""
        if self.communicator.stopped[0]:
            return self.communicator.abandoned
        for at, value in enumerate(inputs):
            if type(value) is not torch.Tensor:
                value = inputs[at] = self.resolve(value)
                if isinstance(value, WorkerError):
                    return value
        return inputs

    def _prune_readers(self) -> None:
        while self.readers and self.readers[0][1].done and streams.has_fired(self.readers[0][1].event):
            self.readers.popleft()

    def _add_reader(self, tensor: torch.Tensor, read: Signal) -> Signal:
        """Note that another stream reads `tensor` in place, until it sets `read`."""
        self._prune_readers()
        self.readers.append((tensor.untyped_storage().data_ptr(), read))
        return read

    def _compute(
        self, node: Node, kernel: Kernel, given: list[Any], lowering: Lowering | None
    ) -> Sequence[Any]:
        inferred, returns = node.inferred, bool(node.inferred.operator.outputs)
        answers = not returns and node.payload is not None
        if answers and not node.inputs:  # it reports on the whole device, so both streams must have got here
            for handle in self._pending:
                self.resolve(self._values.get(handle))
            self._settle()
            self._await_side_jobs()
        inputs = self._fetch(given)
        if isinstance(inputs, WorkerError):
            if answers:
                node.payload.deliver(kernel.index, error=inputs)
            return [inputs] * len(node.outputs)
        for source in inferred.written:
            self.wait_for_readers(inputs[source])
        messages: list[Any] = [node.payload[kernel.index]] if returns and node.payload is not None else []
        read, observed = None, self.observed(node, self.spans)
        if inferred.stream_kind != "compute":
            messages, read, lowering = [x if x is None else streams.pack(x) for x in inputs], Signal(), None
            for message in filter(None, messages):
                self._add_reader(message.tensor, read)

        def run() -> Any:
            arguments = [message and streams.unpack(message) for message in messages] or inputs
            if not answers:
                return kernel.run(arguments, lowering)
            answer = kernel.answer(arguments)
            streams.drain(self.torch_device)  # the caller's thread may use the value at once
            return answer

        def work() -> Any:
            outcome = observed(run)
            if read is not None:
                read.set(None, self.torch_device)
            if not answers:
                return outcome
            value, rest = (None, outcome) if isinstance(outcome, WorkerError) else outcome
            node.payload.deliver(kernel.index, value, outcome if rest is outcome else None)
            return rest

        outputs = self._on_stream(node, work)
        # Views of the storage must see a write on the other stream.
        return list(map(self.resolve, outputs)) if inferred.written else outputs

    def _receive(self, node: Node, collective: Collective, observed: Callable[..., Any]) -> Any:
        """Take every sender's message and tell each that it has been read, even after an error."""
        messages, reads, outcome = {}, [], None
        for sender in collective.senders:
            message, read = self.communicator.receive(sender, self.device, node.inferred.stream_kind)
            messages[sender] = message
            if read is not None:
                reads.append(read)
            if outcome is None and isinstance(message, WorkerError):
                outcome = message
        outcome = outcome or observed(partial(collective.assemble, messages))
        self._counted(outcome)  # now, while the shard that it was made from is still alive
        for read in reads:
            read.set(None, self.torch_device)
        return outcome

    def _exchange(self, node: Node, task: Collective, exchange: Exchange, inputs: list[Any]) -> Sequence[Any]:
        """Both halves of a collective between processes, where a send may have to wait for a receive."""
        shards = self._fetch(inputs) if task.is_source else []
        message = streams.pack(shards[0]) if shards and not isinstance(shards, WorkerError) else None
        read, guard, observed = Signal(), self.guard(node), self.observed(node)
        if message and node.inferred.stream_kind != "compute":
            self._add_reader(message.tensor, read)

        def work() -> Outcome:
            try:
                return exchange(
                    lambda regions: guard(task.cut, message, regions) if message else shards,
                    lambda pieces: observed(lambda: [task.build(pieces)]),
                )
            finally:
                read.set(None, self.torch_device)

        return self._on_stream(node if task.is_target else node._replace(outputs=()), work)

    def _on_stream(self, node: Node, work: Callable[[], Outcome]) -> Sequence[Any]:
        """Do `work` now, or queue it on the communicate stream and return Pendings for its outputs."""
        # A collective's time includes waiting for peers.
        if self.spans is not None and node.inferred.transfer:
            work = partial(self._stopwatch.time, self.spans, node, work)
        if self._side is None or node.inferred.stream_kind == "compute":
            outcome = self._counted(work())
            return [outcome] * len(node.outputs) if isinstance(outcome, WorkerError) else outcome
        job, ended, guard = Signal(), Signal(), self.guard(node)
        flush = _compat.flushes_denormals()

        def run() -> None:
            _compat.flush_denormals(flush)
            outcome: Any = self._counted(work())
            if not isinstance(outcome, WorkerError):
                outcome = guard(lambda: [streams.pack(tensor) for tensor in outcome])
            job.set(outcome, self.torch_device)
            ended.set(None, self.torch_device)

        self._side_jobs.append(ended)
        self._side(run)
        if len(self._side_jobs) > _MAX_SIDE_JOBS:
            self._await(self._side_jobs.popleft())
        return [Pending(partial(self._side_output, job, position)) for position in range(len(node.outputs))]

    def observed(self, node: Node, spans: list[Span] | None = None) -> Callable[[Callable[[], Any]], Any]:
        """Like `guard`, and shows the call to the observers and to `spans`."""
        inferred, communicator, guard = node.inferred, self.communicator, self.guard(node)
        if spans is None and not communicator.observed:
            return guard

        def call(function: Callable[[], Any]) -> Any:
            if spans is not None:
                function = partial(self._stopwatch.time, spans, node, function)
            return guard(
                communicator.observe, inferred.operator, Stream(self.device, inferred.stream_kind), function
            )

        return call

    def guard(self, node: Node) -> Callable[..., Any]:
        """A wrapper that turns a call's exception into a WorkerError. It may be used on the other stream."""
        scope, capturing = self._scope, self.capturing

        def call(function: Callable[..., Any], *arguments: Any) -> Any:
            try:
                return function(*arguments)
            except BaseException as error:
                if capturing:
                    return worker_error(f"{node.operator.describe()} raised {error!r}", None)
                return self.communicator.fail(node, self.device, error, scope)

        return call
