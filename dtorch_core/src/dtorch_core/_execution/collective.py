"""One transfer on one device: whom it sends to, and how it builds its new shard from what arrives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch

from dtorch_core._errors import WorkerError
from dtorch_core._execution import streams
from dtorch_core._graph.graph import Node
from dtorch_core._layout.mesh import Device
from dtorch_core._layout.ranges import Region, put, region_shape, take
from dtorch_core._layout.spec import allocate
from dtorch_core._layout.transfer import Transfer

_ZERO_COPY_BYTES = 32 * 1024  # a smaller shard is copied, which costs less than tracking its readers
_COMBINE: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}

Outcome = Sequence[torch.Tensor] | WorkerError
_Cut = Callable[[Sequence[Region | None]], Outcome]
_Build = Callable[[Mapping[Device, torch.Tensor]], Outcome]
Exchange = Callable[[_Cut, _Build], Outcome]  # see `Communicator.prepare_collective`
Launch = Callable[  # see the hook `dtorch_collective`
    [Node, torch.Tensor | WorkerError | None, Callable[[Mapping[Device, torch.Tensor]], torch.Tensor]],
    Sequence[object],
]


class Collective:
    """One device's part in a Transfer. It sends its shard to `receivers`, and reads those of `senders`."""

    def __init__(
        self,
        transfer: Transfer,
        device: Device,
        torch_device: torch.device,
        exchange: Exchange | None,
        launch: Launch | None = None,
    ) -> None:
        self.exchange, self.launch = exchange, launch  # with either, it is the senders that cut the pieces
        sources, targets = transfer.source.mesh.devices, transfer.target.mesh.devices
        self.dtype = transfer.source.meta.dtype  # a weight may be held in a narrower one
        self.shifts = transfer.kind == "shift"
        self.is_source = device in sources
        self.is_target = device in targets
        self.receivers: list[Device] = []
        self.senders: list[Device] = []
        if self.is_source:
            own = sources.index(device)
            self.zero_copy = transfer.source.local_meta(own).nbytes >= _ZERO_COPY_BYTES
            self.receivers = [
                target
                for k, target in enumerate(targets)
                if any(own in route.senders for route in transfer.routes(k))
            ]
        if not self.is_target:
            return
        index = targets.index(device)
        self._device = torch_device
        self._meta = transfer.target.local_meta(index)
        self._zeroed = bool(transfer.spread)
        self._combine = _COMBINE[transfer.source.layout.reduce_op or "sum"]
        dtype = self._meta.dtype
        self._wide = torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else None
        # A region is None where it is the whole shard, which saves the common all-reduce all slicing.
        self._routes = [
            (
                [sources[sender] for sender in senders],
                None if region_shape(source) == transfer.source.local_shape(senders[0]) else source,
                None if region_shape(target) == self._meta.shape else target,
            )
            for senders, source, target in transfer.routes(index)
        ]
        self.senders = list(dict.fromkeys(sender for senders, _, _ in self._routes for sender in senders))
        on_cpu = sources[0].type == targets[0].type == "cpu"
        self._pair = (
            on_cpu
            and not self._wide
            and self._routes == [(self.senders[:2], None, None)]
            and len(self.senders) == 2
        )
        if exchange or launch:
            self._routes = [(senders, None, target) for senders, _, target in self._routes]

    def cut(self, message: streams.Message, regions: Sequence[Region | None]) -> list[torch.Tensor]:
        shard = streams.unpack(message).to(self.dtype)
        return [shard if region is None else take(shard, region) for region in regions]

    def pack(self, shard: torch.Tensor) -> streams.Message:
        """The message for the receivers: a large shard itself, or else a copy."""
        return streams.pack(shard.to(self.dtype, copy=not self.zero_copy))

    def assemble(self, messages: Mapping[Device, streams.Message]) -> list[torch.Tensor]:
        return [self.build({sender: streams.unpack(message) for sender, message in messages.items()})]

    def build(self, shards: Mapping[Device, torch.Tensor]) -> torch.Tensor:
        """The device's new shard, from the shard of each sender."""
        if self._pair:  # the commonest all-reduce is one call
            result = self._combine(shards[self.senders[0]], shards[self.senders[1]])
            if result.stride() == self._meta.stride:
                return result
        result = allocate(self._meta, self._device)
        if self._zeroed:
            result.zero_()
        for senders, source, target in self._routes:
            parts = [shards[sender] if source is None else take(shards[sender], source) for sender in senders]
            if target is not None:
                put(result, target, self._reduce(parts))
            else:
                result.copy_(self._reduce(parts))
        return result

    def _reduce(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """Fold from the left, so that every device, in every run, gets the same bits."""
        if len(parts) == 1:
            return parts[0]
        total: torch.Tensor = parts[0].to(self._device, self._wide, copy=True)
        for part in parts[1:]:
            self._combine(total, part.to(self._device, self._wide), out=total)
        return total.to(self._meta.dtype)
