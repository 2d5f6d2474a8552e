"""The entries of a trace."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass, field

from dtorch_core._operators.operator import Operator


@dataclass(frozen=True)
class OperatorRecord:
    """One call, made by `thread` at `time` (`time.perf_counter_ns`). `location` is the user's line."""

    op_type: str
    name: str
    location: str
    operator: Operator = field(repr=False)
    time: int = field(default_factory=time.perf_counter_ns, repr=False, compare=False)
    thread: str = field(default_factory=lambda: threading.current_thread().name, repr=False, compare=False)

    @property
    def flops(self) -> int:
        """The FLOPs that the operator's `cost` gives, over the whole tensors."""
        return self.operator.cost().flops


@dataclass(frozen=True)
class CollectiveRecord:
    """One exchange of data. `bytes` is summed over all devices.

    `kind` is all_gather, all_reduce, reduce_scatter, all_to_all, shift or send between devices, and scatter
    or gather between the controller and shards. `cause` names the call that made an implicit one, or is None.
    """

    kind: str
    bytes: int
    mesh_dims: tuple[int, ...]
    cause: str | None
    location: str
    operator: Operator | None = field(default=None, repr=False, compare=False)  # None with the controller

    @property
    def implicit(self) -> bool:
        return self.cause is not None


@dataclass(frozen=True)
class FallbackRecord:
    """One call that ran on whole tensors."""

    name: str
    reason: str
    location: str


@dataclass(frozen=True)
class FusionRecord:
    """A call of a fused operator, or calls that a rewrite made one FuseOp, located at the last of them."""

    name: str
    location: str
    operator: Operator = field(repr=False)

    @property
    def ran(self) -> str:
        """Either "kernel" or "composite"."""
        return "kernel" if self.operator.uses_kernel else "composite"
