"""Collectives on torch.distributed: gloo between hosts, and NCCL between GPUs.

Pieces are only moved here. Their receivers reduce them, in the order of every other executor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from itertools import accumulate
from typing import Any

import torch

import dtorch_core as dt
from dtorch_cluster import _tensors
from dtorch_cluster._compat import dist
from dtorch_cluster._transport.base import Exchange, Transport
from dtorch_core import extend

# A peer may be busy for any time. It is the controller that notices a dead one.
FOREVER = timedelta(days=20)
_HEAD_BYTES = 16  # the widest dtype's alignment
_TOKEN = dt.TensorMeta.contiguous((1,), torch.uint8)

Use = Callable[[Any], Any]


class Groups:
    """A process group for each lane and set of members, made when they first meet.

    `store` connects to c10d's store, and `backend(store, rank, size)` makes a group.
    """

    def __init__(self, device: dt.Device, store: Callable[[], Any], backend: Callable[..., Any]) -> None:
        self._device = device
        self._store = store
        self._backend = backend
        self._stores: dict[str, Any] = {}  # a lane that waits on its connection would hold up the other
        self._groups: dict[tuple[Any, ...], Any] = {}

    def get(self, exchange: Exchange) -> Any:
        lane, members = exchange.stream, exchange.members
        if (key := (lane, *members)) not in self._groups:
            if lane not in self._stores:
                self._stores[lane] = self._store()
            store = dist.PrefixStore(" ".join(map(str, key)), self._stores[lane])
            self._groups[key] = self._backend(store, members.index(self._device), len(members))
        return self._groups[key]


def _bytes(count: int) -> torch.Tensor:
    return torch.empty(count, dtype=torch.uint8, device="cpu")


def _report_length(message: torch.Tensor) -> memoryview:
    return _tensors.memory(message)[:8].cast("q")


class GlooTransport(Transport):
    """A message is the length of a report, then a piece. If that length is not 0, the report follows."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups

    def prepare(self, exchange: Exchange) -> Callable[[Any, Use], Any]:
        return partial(self._swap, exchange)

    def _swap(self, exchange: Exchange, pieces: Any, use: Use) -> Any:
        group, rank = self._groups.get(exchange), exchange.members.index
        inbox = [
            (_bytes(_HEAD_BYTES + meta.nbytes), meta, rank(sender)) for meta, sender in exchange.receives
        ]
        receiving, sending = [group.recv([message], sender, 0) for message, _, sender in inbox], []
        for index, (meta, receivers) in enumerate(exchange.sends):
            messages = [_bytes(_HEAD_BYTES + meta.nbytes)]
            _report_length(messages[0])[0] = len(pieces) if type(pieces) is bytes else 0
            if type(pieces) is bytes:
                messages[0][_HEAD_BYTES:].zero_()
                messages.append(torch.frombuffer(bytearray(pieces), dtype=torch.uint8))
            else:
                _tensors.view(messages[0], _HEAD_BYTES, meta).copy_(pieces[index])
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
            reports[0] if reports else [_tensors.view(each, _HEAD_BYTES, meta) for each, meta, _ in inbox]
        )


class GpuTransport(Transport):
    """One all-to-all on the caller's stream, for the exchanges whose members are all `direct`.

    `host` carries the others. It also tells of failures, so that no worker need wait for its GPU to look.
    """

    def __init__(
        self,
        host: Transport,
        groups: Groups,
        device: torch.device,
        direct: Callable[[dt.Device], bool],
    ) -> None:
        self._host = host
        self._groups = groups
        self._device = device
        self._direct = direct

    def prepare(self, exchange: Exchange) -> Callable[[Any, Use], Any]:
        if not all(map(self._direct, exchange.members)):
            return self._host.prepare(exchange)
        tokens = [torch.zeros(1, dtype=torch.uint8, device="cpu")] * len(exchange.sends)
        tell = self._host.prepare(
            exchange._replace(
                sends=[(_TOKEN, receivers) for _, receivers in exchange.sends],
                receives=[(_TOKEN, sender) for _, sender in exchange.receives],
            )
        )
        given = {to: meta for meta, receivers in exchange.sends for to in receivers}
        sent, sent_at = _splits(exchange.members, given)
        taken, taken_at = _splits(exchange.members, {sender: meta for meta, sender in exchange.receives})

        def swap(pieces: Any, use: Use) -> Any:
            failed = type(pieces) is bytes
            report = tell(pieces if failed else tokens, lambda arrived: type(arrived) is bytes and arrived)
            outbox, inbox = (
                torch.empty(sum(n), dtype=torch.uint8, device=self._device) for n in (sent, taken)
            )
            for index, (meta, receivers) in enumerate(() if failed else exchange.sends):
                for to in receivers:
                    _tensors.view(outbox, sent_at[to], meta).copy_(pieces[index])
            self._groups.get(exchange).alltoall_base(inbox, outbox, taken, sent).wait()
            return use(report or [_tensors.view(inbox, taken_at[by], meta) for meta, by in exchange.receives])

        return swap


def _splits(
    members: Sequence[dt.Device], metas: dict[dt.Device, dt.TensorMeta]
) -> tuple[list[int], dict[dt.Device, int]]:
    """The bytes of each member's part of a buffer, and where that starts."""
    sizes = [metas[member].nbytes if member in metas else 0 for member in members]
    return sizes, dict(zip(members, accumulate(sizes, initial=0), strict=False))
