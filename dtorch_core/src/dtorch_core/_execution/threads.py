"""The default executor: a worker thread for each stream of each device."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import repeat
from queue import SimpleQueue
from typing import Any

import torch

from dtorch_core._errors import worker_error
from dtorch_core._execution import streams
from dtorch_core._execution.executor import Batch
from dtorch_core._execution.local import LocalExecutor
from dtorch_core._execution.network import Handover
from dtorch_core._execution.runner import DeviceRunner
from dtorch_core._graph.graph import Node
from dtorch_core._layout.mesh import Device, DeviceMesh

_MAX_QUEUED_BATCHES = 16
_CLOSE_SECONDS = 10.0


class _Worker:
    """A thread with a CUDA stream of its own. It passes what it is given to `handle`, until None."""

    def __init__(self, name: str, device: torch.device, handle: Callable[[Any], None]) -> None:
        self.queue: SimpleQueue[Any] = SimpleQueue()
        self.thread = threading.Thread(target=self._loop, args=(device, handle), name=name, daemon=True)
        self.thread.start()

    def _loop(self, device: torch.device, handle: Callable[[Any], None]) -> None:
        streams.own_streams(device)
        with torch.inference_mode():  # gradients are the client's business, and kernels dispatch faster here
            while (item := self.queue.get()) is not None:
                handle(item)
                del item


class _DeviceWorkers:
    """The compute worker of a device, and its communicate worker once one is needed."""

    def __init__(self, executor: ThreadsExecutor, device: Device) -> None:
        self._executor = executor
        self._runner = DeviceRunner(
            device, executor._torch_device(device), executor._network, self._on_side, executor._baton
        )
        self._side: _Worker | None = None
        self._threads = 0
        self.compute = _Worker(f"dtorch-{device}-compute", self._runner.torch_device, self._handle)

    def _on_side(self, job: Callable[[], None]) -> None:
        if self._side is None:
            name = f"dtorch-{self._runner.device}-communicate"
            self._side = _Worker(name, self._runner.torch_device, lambda job: job())
            self._side.queue.put(lambda: self._executor._use_threads(1))
        self._side.queue.put(job)

    def _handle(self, item: Batch | Handover) -> None:
        executor = self._executor
        if executor._full:
            with executor._room:
                executor._room.notify_all()
        with executor._baton:
            if isinstance(item, Handover):
                self._drain(item)
                return
            widest = max((len(e.plan.devices) for e in item.entries if type(e) is Node), default=0)
            if widest and (share := max(1, executor._cores // widest)) != self._threads:
                self._threads = executor._use_threads(share)
            self._runner.run(item.entries)

    def _drain(self, drained: Handover) -> None:
        try:
            self._runner.drain()
        except RuntimeError as error:  # CUDA reports a kernel's fault only now
            drained.give(worker_error(f"a kernel failed on {self._runner.device}: {error}", error))
        else:
            drained.give(None)

    def join(self, deadline: float) -> None:
        self.compute.thread.join(max(0.0, deadline - time.monotonic()))
        if self._side is not None:
            self._side.queue.put(None)
            self._side.thread.join(max(0.0, deadline - time.monotonic()))
        if not self.compute.thread.is_alive():
            self._runner.clear()


class ThreadsExecutor(LocalExecutor):
    """Compute workers pass a baton: one runs small kernels at a time, and lets go for a large one or a wait.

    torch drops the GIL in every kernel. Without the baton, workers would trade it at each tiny call, and each
    trade costs more than the call.
    """

    # On CPU devices the client and the workers compete for cores, caches and the GIL. Taking long turns is
    # faster than overlapping, so a batch can hold a small model's whole step.
    batch_weight = 8192

    def __init__(self, *, fold: bool | None = None) -> None:
        super().__init__(fold=fold)
        self._workers: dict[Device, _DeviceWorkers] = {}
        self._baton = threading.Lock()
        self._room = threading.Condition()
        self._full = False
        self._cores = torch.get_num_threads()

    def check_mesh(self, mesh: DeviceMesh) -> None:
        super().check_mesh(mesh)
        if mesh.device_type == "cuda":  # a GPU does work while the client records, so feed it early
            self.batch_weight = LocalExecutor.batch_weight

    def _use_threads(self, count: int) -> int:
        """Set the calling worker's intra-op threads."""
        torch.get_num_threads()  # or torch's lazy set-up of this thread would undo the next line
        torch.set_num_threads(count)
        # That also set the default for the user's future threads, which only another thread can put back.
        restore = threading.Thread(target=torch.set_num_threads, args=(self._cores,))
        restore.start()
        restore.join()
        return count

    def _has_room(self) -> bool:
        return all(workers.compute.queue.qsize() < _MAX_QUEUED_BATCHES for workers in self._workers.values())

    def wait_for_room(self) -> None:
        if not self._has_room():
            with self._room:
                self._full = True
                self._room.wait_for(self._has_room)
                self._full = False

    def submit(self, batch: Batch) -> None:
        for device in sorted(batch.devices - self._workers.keys()):
            self._workers[device] = _DeviceWorkers(self, device)
        queues = [self._workers[device].compute.queue for device in batch.devices]
        # One loop in C, which Ctrl-C cannot cut: a batch that reached only some devices would hang them.
        deque(map(SimpleQueue.put, queues, repeat(batch)), maxlen=0)

    def synchronize(self) -> None:
        markers = [(workers, Handover()) for workers in list(self._workers.values())]
        for workers, marker in markers:
            workers.compute.queue.put(marker)
        for _, marker in markers:
            marker.wait()
        self._network.raise_unseen()
        for _, marker in markers:
            if marker.value is not None:
                raise marker.value

    def close(self) -> None:
        self._network.stopped = True
        closing, self._workers = self._workers.values(), {}
        for workers in closing:
            workers.compute.queue.put(None)
        deadline = time.monotonic() + _CLOSE_SECONDS
        for workers in closing:
            workers.join(deadline)
