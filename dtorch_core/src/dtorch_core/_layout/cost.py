"""The cost model: how long a device takes to compute, and to communicate."""

from __future__ import annotations

from typing import NamedTuple


class CostModel(NamedTuple):
    """Estimates times from the rates of one device.

    It chooses between redistributions, balances pipeline stages and gives `dtorch plan` its times. The first
    two only compare alternatives, and use the defaults: a nominal accelerator on which starting a collective
    takes as long as receiving 256 KiB. The defaults are powers of two, so equal costs compare equal.

    Attributes:
        flop_rate: Floating-point operations a second.
        memory_bandwidth: Bytes a second that a kernel reads and writes.
        link_bandwidth: Bytes a second that the device receives from others.
        latency: Seconds that a collective takes before its first byte.
    """

    flop_rate: float = 2.0**44
    memory_bandwidth: float = 2.0**39
    link_bandwidth: float = 2.0**35
    latency: float = 2.0**-17

    def compute_seconds(self, flops: float, touched_bytes: float) -> float:
        """The time of a kernel by the roofline: that of its arithmetic or its memory traffic, if longer."""
        return max(flops / self.flop_rate, touched_bytes / self.memory_bandwidth)

    def collective_seconds(self, received_bytes: float) -> float:
        """The time of a collective in which each device receives this many bytes."""
        return self.latency + received_bytes / self.link_bandwidth
