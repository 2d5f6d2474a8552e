"""Collectives between hosts, on torch.distributed's gloo.

Pieces are only moved here. Their receivers reduce them, in the order of every other executor.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from functools import partial

import torch

import dtorch_core as dt
from dtorch_cluster import _compat, _tensors
from dtorch_cluster._compat import dist
from dtorch_cluster._transport.base import Exchange, Pieces, SendReceive, T, Transport
from dtorch_core import extend

# A peer may be busy for any time. It is the controller that notices a dead one.
NO_TIMEOUT = timedelta(days=20)
_HEADER_BYTES = 16  # the widest dtype's alignment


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
