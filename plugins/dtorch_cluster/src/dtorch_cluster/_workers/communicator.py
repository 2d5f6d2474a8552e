"""How the core's DeviceWorker reaches peers and the controller from a process of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

import dtorch_core as dt
from dtorch_cluster import _compat
from dtorch_cluster._protocol.error_reports import attach_report, peer_error, report_of
from dtorch_cluster._transport.base import Exchange, Transport
from dtorch_cluster._transport.collective import RemoteCollective
from dtorch_core import extend

_TOKEN = dt.TensorMeta.contiguous((1,), torch.uint8)


class ProcessCommunicator(extend.Communicator):
    """Runs collectives over `transport`, and passes the report of each kernel's error to `send_report`."""

    exclusive = True

    def __init__(
        self,
        device: dt.Device,
        transport: Transport,
        store: Callable[[], _compat.Store],
        owns_gpu: Callable[[dt.Device], bool],
        send_report: Callable[[bytes], None],
        die: Callable[[BaseException], None],
    ) -> None:
        super().__init__()
        self._device = device
        self._transport = transport
        self._store = store
        self._owns_gpu = owns_gpu
        self._send_report = send_report
        self._die = die

    def owns_gpu(self, device: dt.Device) -> bool:
        return self._owns_gpu(device)

    def connect_store(self) -> _compat.Store:
        return self._store()

    def prepare_vote(self, members: Sequence[dt.Device]) -> Callable[[bytes | None], bytes | None]:
        peers = [member for member in members if member != self._device]
        exchange = Exchange("compute", members, [(_TOKEN, peers)], [(_TOKEN, peer) for peer in peers])
        send_receive = self._transport.prepare(exchange)
        assent = [torch.zeros(1, dtype=torch.uint8, device="cpu")]

        def vote(objection: bytes | None) -> bytes | None:
            heard = send_receive(objection or assent, lambda got: got if isinstance(got, bytes) else None)
            return objection or heard

        return vote

    def abandon(self, error: dt.WorkerError) -> None:
        self._die(error)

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
