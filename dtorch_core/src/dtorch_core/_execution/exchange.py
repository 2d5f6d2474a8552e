"""Collectives between processes: what a transport must do, and the device that uses one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from dtorch_core._errors import WorkerError
from dtorch_core._execution import streams
from dtorch_core._execution.collective import Collective
from dtorch_core._execution.communicator import MAILBOX_BYTES, Signal, Communicator
from dtorch_core._execution.device import DeviceContext
from dtorch_core._execution.reports import REPORT_BYTES, arrived_error, report_of
from dtorch_core._graph.graph import Node
from dtorch_core._layout.mesh import Device
from dtorch_core._layout.ranges import Region, region_shape, take
from dtorch_core._layout.tensor_meta import TensorMeta, dim_order
from dtorch_core._operators.inferred import InferredOp
from dtorch_core._operators.kernel import Kernel, Lowering


class Exchange(NamedTuple):
    """One device's part in a collective. Every member takes part, even with nothing to send or receive.

    Devices make the exchanges of one `lane` in the same order, and each lane has a thread of its own.
    `sends` are pieces with their receivers, and `receives` pieces with their sender. All are dense.
    """

    lane: str
    members: Sequence[Device]
    sends: Sequence[tuple[TensorMeta, Sequence[Device]]]
    receives: Sequence[tuple[TensorMeta, Device]]


class Transport(ABC):
    """Carries pieces of shards from one `extend.Worker` to others."""

    report_bytes = REPORT_BYTES
    """The length of the longest report."""

    mailbox_bytes = MAILBOX_BYTES

    def mailbox(self, sender: Device, receiver: Device) -> memoryview | None:
        """`mailbox_bytes` that both CPU devices see, at first all zero. None if any two share no memory."""
        return None

    @abstractmethod
    def prepare(self, exchange: Exchange) -> Callable[[Any, Callable[[Any], Any]], Any]:
        """Return `swap(pieces, use)`, which is called each time that the collective runs.

        `pieces` is a tensor of any strides for each of `sends`, or else bytes that report a failure and go
        to every receiver instead. `swap` copies them before it returns, and returns `use(arrived)`.
        `arrived` is a tensor for each of `receives`, which need last only for that call, or else the first
        report. An exception from `swap` ends the worker.
        """


class Crossing(Collective):
    """A Collective whose peers are elsewhere. Senders cut the pieces, so only those travel."""

    def __init__(
        self, inferred: InferredOp, device: Device, torch_device: torch.device, transport: Transport
    ) -> None:
        transfer = inferred.transfer
        assert transfer is not None
        super().__init__(transfer, device, torch_device)
        source = transfer.source
        order = dim_order(source.meta.stride)

        def piece(region: Region) -> TensorMeta:
            return TensorMeta.dense(region_shape(region), source.meta.dtype, order)

        sends: dict[Region, list[Device]] = {}
        receives: list[tuple[TensorMeta, Device]] = []
        kept: list[Region] = []
        crosses = False
        for index, target in enumerate(transfer.target.mesh.devices):
            for route in transfer.routes(index):
                for sender in (source.mesh.devices[position] for position in route.senders):
                    crosses |= sender != target
                    if sender == target == device:
                        kept.append(route.source)
                    elif sender == device:
                        sends.setdefault(route.source, []).append(target)
                    elif target == device:
                        receives.append((piece(route.source), sender))
        whole = source.local_shape(source.mesh.devices.index(device)) if self.is_source else None
        self._regions = [None if region_shape(region) == whole else region for region in [*sends, *kept]]
        self._keeps = bool(kept)
        self._holders = [sender for _, sender in receives] + [device] * self._keeps
        if self.is_target:
            self._routes = [(senders, None, target) for senders, _, target in self._routes]
        outgoing = [(piece(region), receivers) for region, receivers in sends.items()]
        exchange = Exchange(inferred.stream_kind, sorted(inferred.devices), outgoing, receives)
        self.swap = transport.prepare(exchange) if crosses else lambda pieces, use: use([])

    def cut(self, shard: Any) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The pieces to send, and the one to keep if there is one."""
        shard = shard.to(self.dtype)
        pieces = [shard if region is None else take(shard, region) for region in self._regions]
        return pieces, [pieces.pop()] if self._keeps else []

    def join(self, pieces: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [self.build(dict(zip(self._holders, pieces, strict=False)))]


class RemoteContext(DeviceContext):
    """Runs both halves of a collective in `finish`, since some transports cannot send before they receive."""

    def __init__(
        self,
        device: Device,
        torch_device: torch.device,
        communicator: Communicator,
        side: Any,
        transport: Transport,
    ) -> None:
        super().__init__(device, torch_device, communicator, side)
        self._transport = transport

    def _new_task(self, inferred: InferredOp) -> Kernel | Collective:
        if inferred.transfer and len(inferred.devices) > 1:
            return Crossing(inferred, self.device, self.torch_device, self._transport)
        return super()._new_task(inferred)

    def finish(self, node: Node, inputs: list[Any], lowering: Lowering | None = None) -> Sequence[Any]:
        task = self._task(node.inferred)
        if type(task) is not Crossing:
            return super().finish(node, inputs, lowering)
        given: Any = self._fetch(inputs) if task.is_source else [None]
        message, read, guard, observed = None, Signal(), self._guard(node), self._observed(node)
        failed = given if isinstance(given, WorkerError) else None
        if task.is_source and not failed:
            message = streams.pack(given[0])
            if node.inferred.stream_kind != "compute":
                self._add_reader(message.tensor, read)

        def work() -> Any:
            failure = failed
            cut: Any = [], []
            if message is not None:
                cut = guard(lambda: task.cut(streams.unpack(message)))
                failure = cut if isinstance(cut, WorkerError) else None

            def use(arrived: Any) -> Any:
                if not task.is_target:
                    return []
                if failure and self.device in task.senders:
                    return failure
                if isinstance(arrived, bytes):
                    return arrived_error(arrived)
                return observed(partial(task.join, arrived + ([] if failure else cut[1])))

            try:
                return task.swap(report_of(failure) if failure else cut[0], use)
            finally:
                read.set(None, self.torch_device)

        return self._on_stream(node if task.is_target else node._replace(outputs=()), work)
