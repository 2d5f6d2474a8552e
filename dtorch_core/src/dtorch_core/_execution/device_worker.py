"""The threads and cores of one device, for `threads` and for executors whose devices are other processes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue

import torch

from dtorch_core._errors import WorkerError, worker_error
from dtorch_core._execution import streams
from dtorch_core._execution.communicator import Communicator
from dtorch_core._execution.device_context import DeviceContext
from dtorch_core._execution.invocation import invocations
from dtorch_core._graph.graph import Node
from dtorch_core._layout.mesh import Device
from dtorch_core._tracing.spans import Span


class StreamThread:
    """A thread with a CUDA stream of its own. It runs the jobs in `queue`, until it gets None."""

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


class DeviceWorker:
    """Runs batches on one device as the executor `threads` does.

    Call all its methods from one thread, which becomes the device's compute stream. It starts a second thread
    for the communicate stream once that is needed, and calls `on_death` if that one ends by an exception.
    """

    def __init__(
        self,
        device: Device,
        torch_device: torch.device,
        communicator: Communicator,
        on_death: Callable[[BaseException], None],
    ) -> None:
        self.context = DeviceContext(device, torch_device, communicator, self._communicate)
        self.communicate: StreamThread | None = None
        self._on_death = on_death
        self._cores = communicator.cores
        self._share: tuple[int, int] | None = None

    def run(self, number: int, entries: Sequence[Node | int], spans: list[Span] | None = None) -> None:
        """Run the batch that all devices know by `number`. A kernel's error goes to the communicator.

        In `entries`, integers stand for handles. An upload's payload is what `upload` gives, and a
        future's needs only the method `deliver`. With `spans`, the batch is timed into that list.
        """
        if not streams.on_worker():
            streams.own_streams(self.context.torch_device)
        with torch.inference_mode():
            self.context.run_batch(number, invocations(entries), spans)

    @staticmethod
    def pieces(payload: Sequence[streams.Message]) -> list[torch.Tensor]:
        """On the controller: the tensor for each device of the mesh, from the payload of an upload."""
        return [streams.unpack(message) for message in payload]

    @staticmethod
    def upload(index: int, tensor: torch.Tensor) -> object:
        """On a worker: the payload of an upload, from the tensor for the mesh's device number `index`."""
        return {index: streams.pack(tensor)}

    def share_cores(self, position: int, count: int) -> None:
        """Keep a CPU device to part `position` of `count` parts of the process's cores and threads."""
        if (position, count) != self._share and self.context.device.type == "cpu":
            self._share = position, count
            self.context.cores_shared = self._cores.use_share(position, count)

    def drain(self) -> WorkerError | None:
        """Wait until both streams are idle and all spans are in. Returns a fault that CUDA tells only now."""
        try:
            self.context.drain()
        except RuntimeError as error:
            return worker_error(f"a kernel failed on {self.context.device}: {error}", error)
        return None

    def _communicate(self, job: Callable[[], None]) -> None:
        if self.communicate is None:
            name = f"dtorch-{self.context.device}-communicate"
            self.communicate = StreamThread(name, self.context.torch_device, self._on_death)
            self.communicate.queue.put(partial(self._cores.use_share, 0, 1))
            self.communicate.queue.put(partial(self._cores.use_threads, 1))
        self.communicate.queue.put(job)
