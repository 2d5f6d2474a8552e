"""Describing a collective for the native runner: which blocks go through which mailboxes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial

import torch

import dtorch_core as dt
from dtorch_core import extend

_MAX_DEVICES = 32  # each pair has a mailbox, so their memory grows with the square
_REDUCTIONS = ("sum", "max", "min")
_REDUCIBLE_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int32, torch.int64)

_Block = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]  # dims, starts and sizes


def is_native(inferred: extend.InferredOp) -> bool:
    """Whether the runner does this collective itself. The answer is the same on all its devices.

    A send between meshes is left to the core, which lets the sender go on however far behind the receiver is.
    """
    transfer, mesh = inferred.transfer, inferred.mesh
    if transfer is None or not transfer.same_mesh or mesh.device_type != "cpu" or mesh.size() > _MAX_DEVICES:
        return False
    if is_native not in inferred.memo:
        routes = [route for phase in transfer.phases for k in range(mesh.size()) for route in phase.routes(k)]
        contiguous = all(len(ranges) == 1 for route in routes for ranges in (*route.source, *route.target))
        inferred.memo[is_native] = contiguous and (
            not transfer.reduced or transfer.source.meta.dtype in _REDUCIBLE_DTYPES
        )
    return bool(inferred.memo[is_native])


class Mailboxes:
    """The shared-memory buffers between one device and its peers."""

    def __init__(self, context: extend.DeviceContext) -> None:
        self._own = own = context.device
        self._sending = cache(partial(context.communicator.mailbox, own))
        self._receiving = cache(partial(context.communicator.mailbox, receiver=own))

    def exist_for(self, inferred: extend.InferredOp) -> bool:
        """Whether this device shares memory with all the other devices of a collective."""
        return all(self._sending(peer) is not None for peer in inferred.devices - {self._own})

    def mark_absent(self, inferred: extend.InferredOp) -> None:
        """Set `Mailbox::absent` for each peer of a collective, so that it does not wait for this device."""
        for peer in inferred.devices - {self._own}:
            for mailbox in filter(None, (self._sending(peer), self._receiving(peer))):
                mailbox[0] = 1

    def phases(self, inferred: extend.InferredOp) -> Sequence[tuple[object, ...]]:
        """The fields of a Phase in collectives.h, for each phase of the InferredOp's transfer."""
        assert inferred.transfer is not None
        devices, phases = inferred.mesh.devices, []
        own = devices.index(self._own)
        for transfer in inferred.transfer.phases:
            meta = transfer.target.local_meta(own)
            block = partial(_block, tuple(transfer.target.meta.dim_order))
            outgoing: dict[_Block, list[memoryview | None]] = {}
            for index, receiver in enumerate(devices):
                for route in transfer.routes(index) if index != own else ():
                    if own in route.senders:
                        outgoing.setdefault(block(route.source), []).append(self._sending(receiver))
            routes = [
                (
                    block(source),
                    block(target),
                    [None if k == own else self._receiving(devices[k]) for k in senders],
                )
                for senders, source, target in transfer.routes(own)
            ]
            reduction = _REDUCTIONS.index(transfer.source.layout.reduce_op or "sum")
            result = bool(transfer.spread), meta.shape, meta.stride
            sample = torch.empty(0, dtype=meta.dtype, device="cpu")
            phases.append((sample, reduction, *result, list(outgoing.items()), routes))
        return phases


def _block(order: tuple[int, ...], region: Sequence[dt.Ranges]) -> _Block:
    return order, tuple([region[dim].start for dim in order]), tuple([region[dim].size for dim in order])
