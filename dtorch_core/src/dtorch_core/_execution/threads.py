"""The default executor: a worker thread for each stream of each device."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any
from weakref import WeakSet

import torch

from dtorch_core._errors import WorkerError, worker_error
from dtorch_core._execution import streams
from dtorch_core._execution.communicator import Communicator
from dtorch_core._execution.cores import Cores
from dtorch_core._execution.device import DeviceContext
from dtorch_core._execution.executor import Batch
from dtorch_core._execution.future import Future, report
from dtorch_core._execution.in_process import InProcessExecutor
from dtorch_core._execution.invocation import invocations
from dtorch_core._graph.graph import Node
from dtorch_core._interrupts import Monitor
from dtorch_core._layout.mesh import Device, DeviceMesh

_MAX_QUEUED_BATCHES = 8
_CLOSE_SECONDS = 10.0


class _Worker:
    """A thread with a CUDA stream of its own. It calls what it is given, until None."""

    def __init__(self, name: str, device: torch.device, on_death: Callable[[BaseException], None]) -> None:
        self._on_death = on_death
        self.queue: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._loop, args=(device,), name=name, daemon=True)
        self.thread.start()

    def _loop(self, device: torch.device) -> None:
        try:
            streams.own_streams(device)
            with torch.inference_mode():  # gradients are the client's business, and dispatch is faster here
                while (job := self.queue.get()) is not None:
                    job()
                    del job
        except BaseException as error:  # not a kernel's, but such as a broken CUDA context's
            self._on_death(error)


class _DeviceWorkers:
    """The compute worker of a device, and its communicate worker once one is needed."""

    def __init__(
        self,
        device: Device,
        torch_device: torch.device,
        communicator: Communicator,
        cores: Cores,
        on_death: Callable[[BaseException], None],
    ) -> None:
        self._on_death = on_death
        self.context = DeviceContext(device, torch_device, communicator, self._on_side)
        self.compute = _Worker(f"dtorch-{device}-compute", torch_device, on_death)
        self._cores = cores
        self._side: _Worker | None = None
        self._share: tuple[int, int] | None = None

    def _on_side(self, job: Callable[[], None]) -> None:
        if self._side is None:
            self._side = _Worker(
                f"dtorch-{self.context.device}-communicate", self.context.torch_device, self._on_death
            )
            self._side.queue.put(partial(self._cores.use_share, 0, 1))
            self._side.queue.put(partial(self._cores.use_threads, 1))
        self._side.queue.put(job)

    def take_share(self, share: tuple[int, int] | None) -> None:
        if share is not None and share != self._share and self.context.device.type == "cpu":
            self._share = share
            self.context.cores_shared = self._cores.use_share(*share)

    def join(self, deadline: float) -> None:
        self.compute.thread.join(max(0.0, deadline - time.monotonic()))
        if self._side is not None:
            self._side.queue.put(None)
            self._side.thread.join(max(0.0, deadline - time.monotonic()))
        if not self.compute.thread.is_alive():
            self.context.clear()


class ThreadsExecutor(InProcessExecutor):
    """Gives each batch, as Programs, to the compute worker of each device that has a part in it."""

    # On CPU devices the client and the workers compete for cores, caches and the GIL. Taking long turns is
    # faster than overlapping, so a batch can hold a small model's whole step.
    batch_weight = 8192

    def __init__(self, *, fold: bool | None = None) -> None:
        super().__init__(fold=fold)
        self._workers: dict[Device, _DeviceWorkers] = {}
        self._monitor = Monitor()
        self._cores = Cores()
        self._futures: WeakSet[Future[Any]] = WeakSet()

    def _break_down(self, cause: BaseException) -> None:
        """A worker has died. Its peers may wait for it for ever, so end every wait of the client's."""
        name = threading.current_thread().name
        message = (
            f"the worker {name} died: {type(cause).__name__}: {cause}. Call dt.shutdown() to start anew."
        )
        with self._monitor.lock:
            self.failure = self.failure or worker_error(message, cause)
            self._communicator.abandon(self.failure)
            for future in self._futures:
                future.abort(self.failure)
            self._monitor.notify()

    def check_mesh(self, mesh: DeviceMesh) -> None:
        super().check_mesh(mesh)
        if mesh.device_type == "cuda":  # a GPU does work while the client records, so feed it early
            self.batch_weight = InProcessExecutor.batch_weight

    def _has_room(self) -> bool:
        return all(
            workers.compute.queue.qsize() < _MAX_QUEUED_BATCHES for workers in list(self._workers.values())
        )

    def wait_for_room(self) -> None:
        self._monitor.wait_for(lambda: self.failure or self._has_room())

    def submit(self, batch: Batch) -> None:
        nodes = [entry for entry in batch.entries if type(entry) is Node]
        with self._monitor.lock:
            futures = [node.payload for node in nodes if type(node.payload) is Future]
            self._futures.update(futures)
            if self.failure:
                for future in futures:
                    future.abort(self.failure)
                return
        devices = tuple(sorted(batch.devices))
        for device in devices:
            if device not in self._workers:
                self._workers[device] = _DeviceWorkers(
                    device, self._torch_device(device), self._communicator, self._cores, self._break_down
                )
        members = [self._workers[device] for device in devices]
        # Only nodes decide the shares. Which frees a batch holds can depend on timing, and results must not.
        # Nor may a mark or a question on an otherwise idle device take cores from the others.
        computing = {
            inferred.devices
            for inferred in {node[0] for node in nodes}
            if inferred.outputs or inferred.inputs
        }
        busy = sorted(set[Device]().union(*computing))
        arguments = next(self._numbers), list(invocations(batch.entries)), batch.spans
        works = [partial(workers.context.run_batch, *arguments) for workers in members]
        for workers, work in zip(members, works, strict=True):
            device = workers.context.device
            share = (busy.index(device), len(busy)) if device in busy else None
            workers.compute.queue.put(partial(self._work, workers, share, work))

    def _work(self, workers: _DeviceWorkers, share: tuple[int, int] | None, work: Callable[[], None]) -> None:
        self._monitor.notify()  # its queue has room again
        workers.take_share(share)
        work()

    def _drain(self, context: DeviceContext, drained: list[WorkerError | None]) -> None:
        try:
            context.drain()
        except RuntimeError as error:  # CUDA reports a kernel's fault only now
            drained.append(worker_error(f"a kernel failed on {context.device}: {error}", error))
        else:
            drained.append(None)
        self._monitor.notify()

    def synchronize(self) -> None:
        members, drained = list(self._workers.values()), list[WorkerError | None]()
        for workers in members:
            drain = partial(self._drain, workers.context, drained)
            workers.compute.queue.put(partial(self._work, workers, None, drain))
        self._monitor.wait_for(lambda: self.failure or len(drained) == len(members))
        if self.failure:
            raise report(self.failure)
        self._communicator.raise_unseen()
        if fault := next(filter(None, drained), None):
            raise fault

    def close(self) -> None:
        self._communicator.stopped[0] = True
        closing, self._workers = self._workers.values(), {}
        for workers in closing:
            workers.compute.queue.put(None)
        deadline = time.monotonic() + (0 if self.failure else _CLOSE_SECONDS)
        for workers in closing:
            workers.join(deadline)
