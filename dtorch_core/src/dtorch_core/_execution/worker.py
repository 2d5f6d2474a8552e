"""One device in a process of its own, for executors that run elsewhere than in the controller."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from dtorch_core._errors import WorkerError, worker_error
from dtorch_core._execution import streams
from dtorch_core._execution.communicator import Communicator
from dtorch_core._execution.cores import Cores
from dtorch_core._execution.exchange import RemoteContext, Transport
from dtorch_core._execution.invocation import invocations
from dtorch_core._execution.reports import arrived_error, report_of, write_report
from dtorch_core._execution.threads import _Worker
from dtorch_core._graph.graph import Node
from dtorch_core._layout.mesh import Device
from dtorch_core._plugins import plugins
from dtorch_core._tracing.spans import Span


class _Announcer(Communicator):
    """Keeps no errors, and tells the controller of each."""

    def __init__(self, announce: Callable[[bytes], None], transport: Transport) -> None:
        super().__init__()
        self.announce = announce
        self._transport = transport

    def mailbox(self, sender: Device, receiver: Device) -> memoryview | None:
        return self._transport.mailbox(sender, receiver)

    def pack_error(self, error: WorkerError) -> bytes:
        return report_of(error)

    def unpack_error(self, message: bytes) -> WorkerError:
        return arrived_error(message)

    def keep(self, key: object, error: WorkerError) -> WorkerError:
        report = vars(error)["report"] = write_report(str(key), error)
        self.announce(report)
        return error

    def fail(self, node: Node, device: Device, cause: BaseException, scope: tuple[int, int]) -> WorkerError:
        if isinstance(cause, KeyboardInterrupt):  # a kernel raised it: Ctrl-C is the controller's
            cause = RuntimeError(repr(cause)).with_traceback(cause.__traceback__)
        return super().fail(node, device, cause, scope)


class Worker:
    """Runs batches on one device just as `threads` does, with collectives through `transport`.

    Make it on the thread that will use it. `on_error` gets the report of each kernel that fails, for the
    controller's `ErrorLog`. `on_death` is called if the communicate stream's thread ends by an exception.
    It lasts as long as its process.
    """

    def __init__(
        self,
        device: Device,
        torch_device: torch.device,
        transport: Transport,
        on_error: Callable[[bytes], None],
        on_death: Callable[[BaseException], None],
    ) -> None:
        streams.own_streams(torch_device)
        self._communicator = _Announcer(on_error, transport)
        self._context = RemoteContext(device, torch_device, self._communicator, self._on_side, transport)
        self._number = 0
        self._on_death = on_death
        self._cores = Cores()
        self._side: _Worker | None = None

    @staticmethod
    def packs() -> dict[str, str]:
        """The version of each distribution whose plugin is loaded here. Workers need the controller's."""
        return {each.distribution: each.version for each in plugins().found if each.status == "loaded"}

    def share_cores(self, position: int, count: int) -> None:
        """Keep to this part of the cores and intra-op threads that the process had at first."""
        self._context.cores_shared = self._cores.use_share(position, count)

    def run(self, number: int, entries: Sequence[Any], spans: list[Span] | None = None) -> None:
        """Run the batch that all workers know by `number`. It raises only if the worker is broken.

        Entries are Nodes whose handles are integers, and integers to free. An upload's payload is what
        `upload` gives, and one that stands for a future is what `reply` gives.
        """
        self._number = number
        with torch.inference_mode():
            self._context.run_batch(number, invocations(entries), spans)

    @staticmethod
    def pieces(payload: Any) -> list[torch.Tensor]:
        """On the controller: the piece for each device of the mesh, from the payload of an upload."""
        return [streams.unpack(message) for message in payload]

    @staticmethod
    def upload(index: int, tensor: torch.Tensor) -> Any:
        """The payload of an upload, from the piece of the mesh's device number `index`."""
        return {index: streams.pack(tensor)}

    @staticmethod
    def reply(deliver: Callable[[int, Any, bytes | None], None]) -> Any:
        """A payload that calls `deliver(index, value, report)`, on any thread, with a value or a report."""
        return _Reply(deliver)

    def drain(self) -> None:
        """Wait until both streams are idle. All spans are then in their lists."""
        try:
            self._context.drain()
        except RuntimeError as cause:  # CUDA reports a kernel's fault only now
            error = worker_error(f"a kernel failed on {self._context.device}: {cause}", cause)
            self._communicator.announce(write_report(f"{self._number} {error}", error))

    def _on_side(self, job: Callable[[], None]) -> None:
        if self._side is None:
            name = f"dtorch-{self._context.device}-communicate"
            self._side = _Worker(name, self._context.torch_device, self._on_death)
            self._side.queue.put(partial(self._cores.use_share, 0, 1))
            self._side.queue.put(partial(self._cores.use_threads, 1))
        self._side.queue.put(job)


class _Reply:
    def __init__(self, deliver: Callable[[int, Any, bytes | None], None]) -> None:
        self._deliver = deliver

    def deliver(self, index: int, value: Any = None, error: WorkerError | None = None) -> None:
        self._deliver(index, value, None if error is None else report_of(error))
