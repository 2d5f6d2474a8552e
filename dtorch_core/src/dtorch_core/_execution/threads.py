"""The default executor: a worker thread for each stream of each device."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._errors import WorkerError, worker_error
from dtorch_core._execution.communicator import Communicator
from dtorch_core._execution.device_worker import DeviceWorker, StreamThread
from dtorch_core._execution.executor import Batch
from dtorch_core._execution.future import Future, report
from dtorch_core._execution.in_process import InProcessExecutor
from dtorch_core._execution.invocation import invocations
from dtorch_core._graph.graph import Node
from dtorch_core._interrupts import Monitor
from dtorch_core._layout.mesh import Device, DeviceMesh

_MAX_QUEUED_BATCHES = 8
_CLOSE_SECONDS = 10.0


class _ThreadWorker(DeviceWorker):
    """A DeviceWorker with a thread of its own for the compute stream."""

    def __init__(
        self,
        device: Device,
        torch_device: torch.device,
        communicator: Communicator,
        on_death: Callable[[BaseException], None],
    ) -> None:
        super().__init__(device, torch_device, communicator, on_death)
        self.compute = StreamThread(f"dtorch-{device}-compute", torch_device, on_death)

    def join(self, deadline: float) -> None:
        self.compute.thread.join(max(0.0, deadline - time.monotonic()))
        if self.communicate is not None:
            self.communicate.queue.put(None)
            self.communicate.thread.join(max(0.0, deadline - time.monotonic()))
        if not self.compute.thread.is_alive():
            self.context.clear()


class ThreadsExecutor(InProcessExecutor):
    """Gives each batch, as Programs, to the compute worker of each device that has a part in it."""

    # On CPU devices the client and the workers compete for cores, caches and the GIL. Taking long turns is
    # faster than overlapping, so a batch can hold a small model's whole step.
    batch_weight = 8192
    needs_pauses = True

    def __init__(self, *, fold: bool | None = None) -> None:
        super().__init__(fold=fold)
        self._workers: dict[Device, _ThreadWorker] = {}
        self._monitor = Monitor()
        # Not a WeakSet, whose callback is Python code and would swallow a Ctrl-C that lands in it.
        self._futures: list[weakref.ref[Future[Any]]] = []

    def _break_down(self, cause: BaseException) -> None:
        """Fail for good because a worker has died, and end every wait of its peers and the client."""
        name = threading.current_thread().name
        message = (
            f"the worker {name} died: {type(cause).__name__}: {cause}. Call dt.shutdown() to start anew."
        )
        with self._monitor.lock:
            self.failure = self.failure or worker_error(message, cause)
            self._communicator.abandon(self.failure)
            for future in self._open_futures():
                future.abort(self.failure)
            self._monitor.notify()

    def _open_futures(self) -> list[Future[Any]]:
        return [future for ref in self._futures if (future := ref()) and not future.done()]

    def check_mesh(self, mesh: DeviceMesh) -> None:
        super().check_mesh(mesh)
        if mesh.device_type == "cuda":  # a GPU does work while the client records, so feed it early
            self.batch_weight = InProcessExecutor.batch_weight

    @contextmanager
    def pause(self) -> Iterator[None]:
        self._communicator.paused_clients.append(None)
        try:
            yield
        finally:
            self._communicator.paused_clients.pop()

    def _has_room(self) -> bool:
        return all(
            worker.compute.queue.qsize() < _MAX_QUEUED_BATCHES for worker in list(self._workers.values())
        )

    def wait_for_room(self) -> None:
        self._monitor.wait_for(lambda: self.failure or self._has_room())

    def submit(self, batch: Batch) -> None:
        nodes = [entry for entry in batch.entries if type(entry) is Node]
        with self._monitor.lock:
            futures = [node.payload for node in nodes if type(node.payload) is Future]
            if futures:
                self._futures = list(map(weakref.ref, self._open_futures() + futures))
            if self.failure:
                for future in futures:
                    future.abort(self.failure)
                return
        devices = tuple(sorted(batch.devices))
        for device in devices:
            if device not in self._workers:
                self._workers[device] = _ThreadWorker(
                    device, self._torch_device(device), self._communicator, self._break_down
                )
        members = [self._workers[device] for device in devices]
        # Only nodes decide the shares. Which frees a batch holds can depend on timing, and results must not.
        # Nor may an NVTX mark or a query on an otherwise idle device take cores from the others.
        computing = {
            inferred.devices
            for inferred in {node[0] for node in nodes}
            if inferred.outputs or inferred.inputs
        }
        busy = sorted(set[Device]().union(*computing))
        arguments = next(self._numbers), list(invocations(batch.entries)), batch.spans
        flush = _compat.flushes_denormals()  # the one switch that torch keeps for each thread
        for worker in members:
            device = worker.context.device
            share = (busy.index(device), len(busy)) if device in busy else None
            work = partial(worker.context.run_batch, *arguments)
            worker.compute.queue.put(partial(self._work, worker, work, share, flush))

    def _work(
        self,
        worker: _ThreadWorker,
        work: Callable[[], None],
        share: tuple[int, int] | None = None,
        flush: bool = False,
    ) -> None:
        self._monitor.notify()  # its queue has room again
        if share is not None:
            worker.share_cores(*share)
        _compat.flush_denormals(flush)
        work()

    def _drain(self, worker: _ThreadWorker, drained: list[WorkerError | None]) -> None:
        drained.append(worker.drain())
        self._monitor.notify()

    def synchronize(self) -> None:
        members, drained = list(self._workers.values()), list[WorkerError | None]()
        for worker in members:
            drain = partial(self._drain, worker, drained)
            worker.compute.queue.put(partial(self._work, worker, drain))
        self._monitor.wait_for(lambda: self.failure or len(drained) == len(members))
        if self.failure:
            raise report(self.failure)
        self._communicator.raise_unseen()
        if fault := next(filter(None, drained), None):
            raise fault

    def close(self) -> None:
        self._communicator.stopped[0] = True
        closing, self._workers = self._workers.values(), {}
        for worker in closing:
            worker.compute.queue.put(None)
        deadline = time.monotonic() + (0 if self.failure else _CLOSE_SECONDS)
        for worker in closing:
            worker.join(deadline)
