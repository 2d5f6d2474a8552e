"""What the graph hands to an executor, and what an executor must do with it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from dtorch_core._errors import WorkerError
from dtorch_core._graph.graph import Handle, Node
from dtorch_core._layout.mesh import Device, DeviceMesh
from dtorch_core._operators.inferred import InferredOp
from dtorch_core._tracing.spans import Span

MAX_HOST_DEVICES = 256
"""The most devices that a mesh may have on one host, except under the `meta` executor."""


class Batch(NamedTuple):
    """Nodes to run and handles to free, in order. Only `devices` have anything to do.

    If `spans` is a list, the executor appends a Span for each kernel and collective on each device. They are
    all there once `synchronize` has returned.
    """

    entries: Sequence[Node | Handle]
    devices: set[Device]
    spans: list[Span] | None = None

    @property
    def nodes(self) -> list[Node]:
        """The entries without the frees."""
        return [entry for entry in self.entries if isinstance(entry, Node)]


class Executor(ABC):
    """Runs batches on devices. Offer one through the hook `dtorch_executors`.

    Calls of `submit` never overlap, but may come from any thread.
    """

    batch_weight = 256
    """A batch is submitted when the weights of its InferredOps add up to this."""

    holds_values = True
    """If false, plain tensors are not copied for upload."""

    needs_pauses = False
    """Whether CUDA devices run in the program's own process, where they may capture graphs only in `pause`.

    The client then waits there for a few of the replays of each capture.
    """

    failure: WorkerError | None = None
    """The error that broke it for good, if any. Once that is `reported`, `dt.shutdown()` does not raise it.
    """

    def check_mesh(self, mesh: DeviceMesh) -> None:  # noqa: B027
        """Raise `dt.DeviceError` if a device of the mesh is absent."""

    def controller_device(self, mesh: DeviceMesh) -> torch.device:
        """What `tensor.device` reports on this mesh: a device that this process can allocate on."""
        return torch.device("cpu")

    def owns_gpus(self, mesh: DeviceMesh) -> bool:
        """Whether each device of a CUDA mesh has a process and a GPU to itself, as NCCL needs."""
        return False

    def adopt(self, inferred: InferredOp) -> None:  # noqa: B027
        """Hear of the InferredOp of a torch call, a `dt.call` or a capture before it is first recorded."""

    def pause(self) -> AbstractContextManager[None]:
        """A block in which this thread makes no CUDA calls of its own. See `needs_pauses`."""
        return nullcontext()

    def wait_for_room(self) -> None:  # noqa: B027
        """Block while the queue is full. `submit` should not block, since Ctrl-C waits for it."""

    @abstractmethod
    def submit(self, batch: Batch) -> None:
        """Start a batch. A kernel's error goes to whatever depends on it, and is not raised here."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all batches, and raise the first worker's error that the user has not seen."""

    def close(self) -> None:  # noqa: B027
        """Abandon what has not run, fail its futures, and release the devices."""
