"""From the routes of a collective to the pieces that one device sends and receives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch

import dtorch_core as dt
from dtorch_cluster._protocol.error_reports import peer_error, report_of
from dtorch_cluster._transport.base import Exchange, Pieces, Transport
from dtorch_core import extend

_Region = tuple[dt.Ranges, ...]
_Outcome = Sequence[torch.Tensor] | dt.WorkerError


class RemoteCollective:
    """One device's part in a collective, in the form that `extend.Communicator.prepare_collective` returns.

    Senders cut the pieces out of their shards, so only those travel.
    """

    def __init__(self, inferred: extend.InferredOp, device: dt.Device, transport: Transport) -> None:
        transfer = inferred.transfer
        assert transfer is not None
        source, sources = transfer.source, transfer.source.mesh.devices
        order = source.meta.dim_order

        def meta(region: _Region) -> dt.TensorMeta:
            return dt.TensorMeta.dense([ranges.size for ranges in region], source.meta.dtype, order)

        sends: dict[_Region, list[dt.Device]] = {}
        receives: list[tuple[dt.TensorMeta, dt.Device]] = []
        kept: list[_Region] = []
        is_local = True
        for index, target in enumerate(transfer.target.mesh.devices):
            for route in transfer.routes(index):
                for sender in (sources[position] for position in route.senders):
                    is_local &= sender == target
                    if sender == target == device:
                        kept.append(route.source)
                    elif sender == device:
                        sends.setdefault(route.source, []).append(target)
                    elif target == device:
                        receives.append((meta(route.source), sender))
        whole = source.local_shape(sources.index(device)) if device in sources else None
        self._regions = [None if meta(region).shape == whole else region for region in [*sends, *kept]]
        self._sent = len(sends)
        self._keeps_piece = bool(kept)
        self._is_target = device in transfer.target.mesh.devices
        self._senders = [sender for _, sender in receives] + [device] * len(kept)
        outgoing = [(meta(region), receivers) for region, receivers in sends.items()]
        exchange = Exchange(inferred.stream_kind, sorted(inferred.devices), outgoing, receives)
        self._send_receive = None if is_local else transport.prepare(exchange)

    def __call__(
        self,
        cut: Callable[[Sequence[_Region | None]], _Outcome],
        build: Callable[[Mapping[dt.Device, torch.Tensor]], _Outcome],
    ) -> _Outcome:
        pieces = cut(self._regions)
        error, own = (pieces, ()) if isinstance(pieces, dt.WorkerError) else (None, pieces)

        def use(received: Pieces) -> _Outcome:
            if not self._is_target:
                return []
            if error and self._keeps_piece:
                return error
            if isinstance(received, bytes):
                return peer_error(received)
            return build(dict(zip(self._senders, [*received, *own[self._sent :]], strict=True)))

        if self._send_receive is None:
            return use([])
        return self._send_receive(report_of(error) if error else own[: self._sent], use)
