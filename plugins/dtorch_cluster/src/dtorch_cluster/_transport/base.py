"""The interface between a collective and whatever carries its pieces."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import torch

import dtorch_core as dt

T = TypeVar("T")

Pieces = Sequence[torch.Tensor] | bytes
"""Pieces of shards, or the error report that takes their place."""


class Exchange(NamedTuple):
    """One device's part in a collective. Every member takes part, even with nothing to send or receive.

    Devices make the exchanges of one `stream` in the same order, and each stream has a thread of its own.
    `sends` are pieces with their receivers, and `receives` pieces with their sender. All are dense.
    """

    stream: str
    members: Sequence[dt.Device]
    sends: Sequence[tuple[dt.TensorMeta, Sequence[dt.Device]]]
    receives: Sequence[tuple[dt.TensorMeta, dt.Device]]


class SendReceive(Protocol):
    """Runs a prepared Exchange once. An exception from it ends the worker."""

    def __call__(self, pieces: Pieces, use: Callable[[Pieces], T], /) -> T:
        """Send `pieces`, which may be changed once this returns, and return `use(received)`.

        `pieces` has a tensor of any strides for each of `sends`, or is a report for every receiver.
        `received` has a tensor for each of `receives`, valid only during `use`, or is the first report.
        """


class Transport(ABC):
    """Carries pieces of shards from one worker to others."""

    def mailbox(self, sender: dt.Device, receiver: dt.Device) -> memoryview | None:
        """The memory for `extend.Communicator.mailbox`. None if any two devices share no memory."""
        return None

    @abstractmethod
    def prepare(self, exchange: Exchange) -> SendReceive:
        """Set up a collective, once for all the times that it runs."""
