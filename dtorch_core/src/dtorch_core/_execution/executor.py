"""What the graph hands to an executor, and what an executor must do with it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from dtorch_core._graph.site import Site
from dtorch_core._layout.mesh import Device, DeviceMesh
from dtorch_core._operators.plan import Plan


class Instruction(NamedTuple):
    """One node, with operands replaced by their ids. An absent input has id 0.

    `payload` is a Future to deliver to if the operator has no output tensor, a Parcel for each device if
    the node uploads a plain tensor, and otherwise None. `frees` are never used after this instruction.
    """

    id: int
    plan: Plan
    inputs: list[int]
    outputs: list[int]
    site: Site
    payload: Any
    frees: list[int]


class Batch(NamedTuple):
    """Operands to free, then instructions to run in order. Only `devices` have anything to do."""

    frees: list[int]
    instructions: Sequence[Instruction]
    devices: set[Device]


class Executor(ABC):
    """Runs batches on devices. Offer one through the hook `dtorch_executors`.

    Calls of `submit` never overlap, but may come from any thread.
    """

    batch_weight = 256
    """A batch is submitted when the weights of its plans add up to this."""

    holds_values = True
    """If false, plain tensors are not copied for upload."""

    def check_mesh(self, mesh: DeviceMesh) -> None:  # noqa: B027
        """Raise `dt.DeviceError` if a device of the mesh is absent."""

    def controller_device(self, mesh: DeviceMesh) -> torch.device:
        """What `tensor.device` reports on this mesh: a device that this process can allocate on."""
        return torch.device("cpu")

    def wait_for_room(self) -> None:  # noqa: B027
        """Block while the queue is full. Ctrl-C is harmless here, so `submit` should not block."""

    @abstractmethod
    def submit(self, batch: Batch) -> None:
        """Start a batch. A kernel's error goes to whatever depends on it, and is not raised here."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all batches, and raise the first worker's error that the user has not seen."""

    def close(self) -> None:  # noqa: B027
        """Abandon what has not run, fail its futures, and release the devices."""
