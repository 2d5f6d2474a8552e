"""Collectives on torch.distributed: gloo between hosts, and NCCL between GPUs.

Pieces are only moved here. Their receivers reduce them, in the order of every other executor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from itertools import accumulate

import torch

import dtorch_core as dt
from dtorch_cluster import _compat, _tensors
from dtorch_cluster._compat import dist
from dtorch_cluster._transport.base import Exchange, Pieces, SendReceive, T, Transport
from dtorch_core import extend

# A peer may be busy for any time. It is the controller that notices a dead one.
NO_TIMEOUT = timedelta(days=20)
_HEADER_BYTES = 16  # the widest dtype's alignment
_TOKEN = dt.TensorMeta.contiguous((1,), torch.uint8)


class ProcessGroups:
    """A process group for each stream and set of members, made when they first meet.

    `store` connects to c10d's store, and `backend(store, rank, size)` makes a group.
    """

    def __init__(
        self,
        device: dt.Device,
        store: Callable[[], _compat.Store],
        backend: Callable[[_compat.Store, int, int], _compat.ProcessGroup],
    ) -> None:
        self._device = device
        self._store = store
        self._backend = backend
        self._stores: dict[str, _compat.Store] = {}  # one for each stream, or its waits would block the other
        self._groups: dict[tuple[str | dt.Device, ...], _compat.ProcessGroup] = {}

    def get(self, exchange: Exchange) -> _compat.ProcessGroup:
        """The group for an exchange. Making it waits for all its members."""
        stream, members = exchange.stream, exchange.members
        key: tuple[str | dt.Device, ...] = (stream, *members)
        if key not in self._groups:
            if stream not in self._stores:
                self._stores[stream] = self._store()
            store = dist.PrefixStore(" ".join(map(str, key)), self._stores[stream])
            self._groups[key] = self._backend(store, members.index(self._device), len(members))
        return self._groups[key]


def _bytes(count: int) -> torch.Tensor:
    return torch.empty(count, dtype=torch.uint8, device="cpu")


def _report_length(message: torch.Tensor) -> memoryview:
    return _tensors.memory(message)[:8].cast("q")


class GlooTransport(Transport):
    """Sends each piece point to point, after a header with the length of an error report.

    If that length is not 0, the piece is only padding, and the report follows in a second message.
    """

    def __init__(self, groups: ProcessGroups) -> None:
        self._groups = groups

    def prepare(self, exchange: Exchange) -> SendReceive:
        return partial(self._send_receive, exchange)

    def _send_receive(self, exchange: Exchange, pieces: Pieces, use: Callable[[Pieces], T]) -> T:
        group, rank = self._groups.get(exchange), exchange.members.index
        inbox = [
            (_bytes(_HEADER_BYTES + meta.nbytes), meta, rank(sender)) for meta, sender in exchange.receives
        ]
        receiving, sending = [group.recv([message], sender, 0) for message, _, sender in inbox], []
        for index, (meta, receivers) in enumerate(exchange.sends):
            messages = [_bytes(_HEADER_BYTES + meta.nbytes)]
            _report_length(messages[0])[0] = len(pieces) if isinstance(pieces, bytes) else 0
            if isinstance(pieces, bytes):
                messages[0][_HEADER_BYTES:].zero_()
                messages.append(torch.frombuffer(bytearray(pieces), dtype=torch.uint8))
            else:
                _tensors.view(messages[0], _HEADER_BYTES, meta).copy_(pieces[index])
            sending += [
                group.send([each], rank(to), tag) for to in receivers for tag, each in enumerate(messages)
            ]
        reports = []
        for work, (message, _, sender) in zip(receiving, inbox, strict=True):
            work.wait()
            if length := _report_length(message)[0]:
                if not 0 < length <= extend.Communicator.error_bytes:
                    raise dt.WorkerError(f"{exchange.members[sender]} sent a malformed message")
                group.recv([report := _bytes(length)], sender, 1).wait()
                reports.append(bytes(_tensors.memory(report)))
        for work in sending:
            work.wait()
        return use(
            reports[0] if reports else [_tensors.view(each, _HEADER_BYTES, meta) for each, meta, _ in inbox]
        )


class NcclTransport(Transport):
    """Runs an exchange as one all-to-all on the caller's stream, if each member has a GPU of its own.

    `host` carries the other exchanges. It also carries error reports, so that no worker need synchronize its
    GPU to learn of one.
    """

    def __init__(
        self,
        host: Transport,
        groups: ProcessGroups,
        device: torch.device,
        owns_gpu: Callable[[dt.Device], bool],
    ) -> None:
        self._host = host
        self._groups = groups
        self._device = device
        self._owns_gpu = owns_gpu

    def prepare(self, exchange: Exchange) -> SendReceive:
        if not all(map(self._owns_gpu, exchange.members)):
            return self._host.prepare(exchange)
        tokens = [torch.zeros(1, dtype=torch.uint8, device="cpu")] * len(exchange.sends)
        share_errors = self._host.prepare(
            exchange._replace(
                sends=[(_TOKEN, receivers) for _, receivers in exchange.sends],
                receives=[(_TOKEN, sender) for _, sender in exchange.receives],
            )
        )
        outgoing = {to: meta for meta, receivers in exchange.sends for to in receivers}
        send_sizes, send_offsets = _splits(exchange.members, outgoing)
        receive_sizes, receive_offsets = _splits(
            exchange.members, {sender: meta for meta, sender in exchange.receives}
        )

        def send_receive(pieces: Pieces, use: Callable[[Pieces], T]) -> T:
            report = share_errors(pieces if isinstance(pieces, bytes) else tokens, _only_report)
            outbox, inbox = (
                torch.empty(sum(n), dtype=torch.uint8, device=self._device)
                for n in (send_sizes, receive_sizes)
            )
            if not isinstance(pieces, bytes):
                for piece, (meta, receivers) in zip(pieces, exchange.sends, strict=True):
                    for to in receivers:
                        _tensors.view(outbox, send_offsets[to], meta).copy_(piece)
            self._groups.get(exchange).alltoall_base(inbox, outbox, receive_sizes, send_sizes).wait()
            return use(
                report or [_tensors.view(inbox, receive_offsets[by], meta) for meta, by in exchange.receives]
            )

        return send_receive


def _only_report(received: Pieces) -> bytes | None:
    return received if isinstance(received, bytes) else None


def _splits(
    members: Sequence[dt.Device], metas: dict[dt.Device, dt.TensorMeta]
) -> tuple[list[int], dict[dt.Device, int]]:
    """The bytes of each member's part of a buffer, and where that starts."""
    sizes = [metas[member].nbytes if member in metas else 0 for member in members]
    return sizes, dict(zip(members, accumulate(sizes, initial=0), strict=False))
