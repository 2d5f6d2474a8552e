"""Every private name of torch that this package uses."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:  # a build of torch without torch.distributed lacks it
    from torch._C._distributed_c10d import Store as Store

_C: Any = torch._C
_dist: Any = torch.distributed  # type checkers cannot see its classes
_NO_TIMEOUT = timedelta(days=20)  # torch's watchdog sees no graphs and names no rank, so ours is used


def has_nccl() -> bool:
    return bool(_dist.is_available() and _dist.is_nccl_available())


def _on_current_stream(options: Any) -> Any:
    options.asyncOp = False
    return options


class NcclGroup:
    """A communicator, made without `init_process_group`, which allows one world for each process.

    Each call is launched on the current stream, and takes flat tensors. The first waits for all members.
    """

    def __init__(self, store: Store, name: str, rank: int, size: int) -> None:
        options = _dist.ProcessGroupNCCL.Options()
        options._timeout = _NO_TIMEOUT
        self._group = group = _dist.ProcessGroupNCCL(_dist.PrefixStore(name, store), rank, size, options)
        # torch 2.13 began to rename these.
        self._all_gather = getattr(group, "all_gather_single", None) or group._allgather_base
        self._reduce_scatter = getattr(group, "reduce_scatter_single", None) or group._reduce_scatter_base
        self._all_to_all = getattr(group, "all_to_all_single", None) or group.alltoall_base

    def all_reduce(self, buffer: torch.Tensor) -> None:
        self._group.allreduce([buffer], _on_current_stream(_dist.AllreduceOptions()))

    def all_gather(self, inbox: torch.Tensor, outbox: torch.Tensor) -> None:
        self._all_gather(inbox, outbox, _on_current_stream(_C._distributed_c10d.AllgatherOptions()))

    def reduce_scatter(self, inbox: torch.Tensor, outbox: torch.Tensor) -> None:
        self._reduce_scatter(inbox, outbox, _on_current_stream(_dist.ReduceScatterOptions()))

    def all_to_all(
        self, inbox: torch.Tensor, outbox: torch.Tensor, received: Sequence[int], sent: Sequence[int]
    ) -> None:
        """With no counts, all parts are equal."""
        self._all_to_all(inbox, outbox, received, sent, _on_current_stream(_dist.AllToAllOptions()))


def abandon_pool(device: torch.device, pool: tuple[int, int]) -> None:
    """Do for the allocator what `capture_end` leaves undone when CUDA has refused the capture."""
    try:
        _C._cuda_endAllocateToPool(device.index, pool)
    except RuntimeError:  # it had got that far, so the graph gives the pool up itself
        return
    _C._cuda_releasePool(device.index, pool)
