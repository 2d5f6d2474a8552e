"""How the core's DeviceWorker reaches peers and the controller from a process of its own."""

from __future__ import annotations

from collections.abc import Callable

import dtorch_core as dt
from dtorch_cluster._protocol.error_reports import attach_report, peer_error, report_of
from dtorch_cluster._transport.base import Transport
from dtorch_cluster._transport.collective import RemoteCollective
from dtorch_core import extend


class ProcessCommunicator(extend.Communicator):
    """Runs collectives over `transport`, and passes the report of each kernel's error to `send_report`."""

    def __init__(self, transport: Transport, send_report: Callable[[bytes], None]) -> None:
        super().__init__()
        self._transport = transport
        self._send_report = send_report

    def prepare_collective(self, inferred: extend.InferredOp, device: dt.Device) -> RemoteCollective | None:
        return RemoteCollective(inferred, device, self._transport) if len(inferred.devices) > 1 else None

    def mailbox(self, sender: dt.Device, receiver: dt.Device) -> memoryview | None:
        return self._transport.mailbox(sender, receiver)

    def pack_error(self, error: dt.WorkerError) -> bytes:
        return report_of(error)

    def unpack_error(self, message: bytes) -> dt.WorkerError:
        return peer_error(message)

    def keep(self, key: object, error: dt.WorkerError) -> dt.WorkerError:
        self._send_report(attach_report(str(key), error))
        return error

    def fail(
        self, node: extend.Node, device: dt.Device, cause: BaseException, scope: tuple[int, int]
    ) -> dt.WorkerError:
        if isinstance(cause, KeyboardInterrupt):  # a kernel raised it, since Ctrl-C goes to the controller
            cause = RuntimeError(repr(cause)).with_traceback(cause.__traceback__)
        return super().fail(node, device, cause, scope)
