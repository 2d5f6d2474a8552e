"""One device's part in a collective: packing its pieces, the NCCL call, and making the new shard.

Buffers are filled and read on the compute stream, and NCCL sees only them. So a shard may be written or freed
as soon as the call is launched.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate

import torch

import dtorch_core as dt
from dtorch_core import extend
from dtorch_cuda import _compat
from dtorch_cuda._nccl import Nccl
from dtorch_cuda._plan import Region, cut_dim, plan_for, shape_of, size_of

_SUMS = ("all_reduce", "reduce_scatter")
_Build = Callable[[Mapping[dt.Device, torch.Tensor]], torch.Tensor]


def is_local(inferred: extend.InferredOp) -> bool:
    """Whether each device of a transfer needs only its own shard."""
    return inferred.transfer is not None and not inferred.transfer.bytes


def is_served(inferred: extend.InferredOp, communicator: extend.Communicator) -> bool:
    """Whether this pack runs a transfer. The answer is the same on all its devices."""
    if any(device.type != "cuda" for device in inferred.devices):
        return False
    return is_local(inferred) or (_compat.has_nccl() and all(map(communicator.owns_gpu, inferred.devices)))


class _Buffer:
    """The layout of pieces that lie one after another, each dense, with its dims in `order`."""

    def __init__(self, regions: Sequence[Region | None], dtype: torch.dtype, order: Sequence[int]) -> None:
        self.metas = [None if r is None else dt.TensorMeta.dense(shape_of(r), dtype, order) for r in regions]
        self.starts = list(accumulate(map(size_of, regions), initial=0))
        self.nbytes = [size_of(region) * dtype.itemsize for region in regions]

    def piece(self, buffer: torch.Tensor, rank: int) -> torch.Tensor:
        meta = self.metas[rank]
        assert meta is not None
        return buffer.as_strided(meta.shape, meta.stride, self.starts[rank])

    def blocks(self, buffer: torch.Tensor, dim: int) -> torch.Tensor:
        """All of equal pieces, shaped as a shard whose `dim` is unflattened into blocks."""
        meta = self.metas[0]
        assert meta is not None
        stacked = buffer.as_strided((len(self.metas), *meta.shape), (meta.numel, *meta.stride))
        return stacked.movedim(0, dim)


class Collective:
    """The function that the hook `dtorch_collective` returns."""

    @classmethod
    def of(cls, inferred: extend.InferredOp, device: extend.DeviceContext) -> Collective | None:
        if inferred.transfer is None or not is_served(inferred, device.communicator):
            return None
        return cls(inferred.transfer, device)

    @staticmethod
    def fail(node: extend.Node, device: extend.DeviceContext, error: dt.WorkerError) -> None:
        """Object to a collective, in place of taking part in it."""
        assert node.inferred.transfer is not None
        if len(members := plan_for(node.inferred.transfer, device.device).members) > 1:
            Nccl.of(device).share_error(members, node, error)

    def __init__(self, transfer: extend.Transfer, device: extend.DeviceContext) -> None:
        self._device = device
        self._plan = plan = plan_for(transfer, device.device)
        source, target = transfer.source, transfer.target
        self._dtype, order = source.meta.dtype, source.meta.dim_order
        one_out, one_in = plan.kind in ("all_reduce", "all_gather"), plan.kind in _SUMS
        self._sends = plan.sends[:1] if one_out else plan.sends
        self._outbox = _Buffer(self._sends, self._dtype, order)
        self._inbox = _Buffer(plan.receives[:1] if one_in else plan.receives, self._dtype, order)
        self._source_dim = self._target_dim = self._meta = None
        if device.device in source.mesh.devices and len(self._sends) > 1:
            self._source_dim = cut_dim(
                self._sends, source.local_shape(source.mesh.devices.index(device.device))
            )
        if device.device in target.mesh.devices:
            self._meta = target.local_meta(target.mesh.devices.index(device.device))
            self._target_dim = cut_dim(plan.places, self._meta.shape)

    def __call__(
        self, node: extend.Node, shard: torch.Tensor | dt.WorkerError | None, build: _Build
    ) -> Sequence[object]:
        device, plan = self._device, self._plan
        if plan.kind == "copy":
            return [] if self._meta is None else [self._copy(node, shard, build)]
        failed = isinstance(shard, dt.WorkerError)
        buffers = shard if failed else device.observed(node)(partial(self._pack, shard))
        nccl = Nccl.of(device)
        error = nccl.share_error(plan.members, node, buffers if isinstance(buffers, dt.WorkerError) else None)
        if error is not None:  # all members know, and none launches
            return [] if self._meta is None else [error]
        assert isinstance(buffers, tuple)
        wait = nccl.launch(plan.members, node, partial(self._call, *buffers), buffers)
        if self._meta is None:
            return []
        inbox = buffers[0]

        def unpack() -> torch.Tensor:
            if wait is not None:
                wait()
            return self._unpack(inbox, build)

        # The wait raises in a spoilt capture. Its reader may be a collective, which must still get to vote.
        finish = partial(device.guard(node), unpack)
        return [finish() if wait is None else extend.Pending(finish)]

    def _copy(self, node: extend.Node, shard: torch.Tensor | dt.WorkerError | None, build: _Build) -> object:
        (region,), device = self._plan.receives, self._device
        if region is not None and isinstance(shard, dt.WorkerError):
            return shard

        def copy() -> torch.Tensor:
            if region is None or not isinstance(shard, torch.Tensor):
                return build({})
            return build({device.device: extend.take(shard, region)})

        return device.observed(node, device.spans)(copy)

    def _new(self, layout: _Buffer) -> torch.Tensor:
        return torch.empty(layout.starts[-1], dtype=self._dtype, device=self._device.torch_device)

    def _pack(self, shard: torch.Tensor | dt.WorkerError | None) -> tuple[torch.Tensor, torch.Tensor]:
        """The buffer to receive into, and the one to send."""
        outbox = self._new(self._outbox)
        inbox = outbox if self._plan.kind == "all_reduce" else self._new(self._inbox)
        if isinstance(shard, torch.Tensor) and (dim := self._source_dim) is not None:
            self._outbox.blocks(outbox, dim).copy_(shard.unflatten(dim, (len(self._sends), -1)))
        elif isinstance(shard, torch.Tensor):
            for rank, region in enumerate(self._sends):
                if region is not None:
                    self._outbox.piece(outbox, rank).copy_(extend.take(shard, region))
        return inbox, outbox

    def _call(self, inbox: torch.Tensor, outbox: torch.Tensor, group: _compat.NcclGroup) -> None:
        plan = self._plan
        if plan.kind == "all_reduce":
            group.all_reduce(inbox)
        elif plan.kind == "reduce_scatter":
            group.reduce_scatter(inbox, outbox)
        elif plan.kind == "all_gather":  # as bytes, since NCCL lacks some dtypes
            group.all_gather(inbox.view(torch.uint8), outbox.view(torch.uint8))
        else:
            counts = ([], []) if plan.even else (self._inbox.nbytes, self._outbox.nbytes)
            group.all_to_all(inbox.view(torch.uint8), outbox.view(torch.uint8), *counts)

    def _unpack(self, inbox: torch.Tensor, build: _Build) -> torch.Tensor:
        plan, meta, dim = self._plan, self._meta, self._target_dim
        assert meta is not None
        if plan.kind in _SUMS:
            return _as_shard(inbox, self._inbox.piece(inbox, 0), meta, lambda x: x)
        if dim is not None:
            blocks = self._inbox.blocks(inbox, dim)
            return _as_shard(inbox, blocks, meta, lambda x: x.unflatten(dim, (len(plan.members), -1)))
        senders = [(rank, sender) for rank, sender in enumerate(plan.members) if self._inbox.metas[rank]]
        return build({sender: self._inbox.piece(inbox, rank) for rank, sender in senders})


def _as_shard(
    inbox: torch.Tensor,
    values: torch.Tensor,
    meta: dt.TensorMeta,
    reshape: Callable[[torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """The shard whose `reshape` has `values`, a view of all of `inbox`. It is copied only if need be."""
    shard = inbox.as_strided(meta.shape, meta.stride)
    strides = zip(values.shape, values.stride(), reshape(shard).stride(), strict=True)
    if any(length > 1 and ours != theirs for length, ours, theirs in strides):
        shard = torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device=inbox.device)
        reshape(shard).copy_(values)
    return shard
