"""The core's runner: a plain loop in Python. It is the reference, and what runs when no pack offers one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from dtorch_core._graph.program import Program

if TYPE_CHECKING:
    from dtorch_core._execution.device import DeviceContext


def run_program(
    program: Program, devices: Sequence[DeviceContext], inputs: Sequence[list[Any]]
) -> list[list[Any]]:
    """Take one or several devices through a Program in step, emptying the lists of their inputs."""
    frames = [program.frame(given) for given in inputs]
    for given in inputs:
        given.clear()
    for turn in zip(*map(program.run, frames), strict=True):
        for device, (node, values) in zip(devices, turn, strict=True):
            device.send(node, values)
        for device, slots, (node, values) in zip(devices, frames, turn, strict=True):
            slots.update(zip(node.outputs, device.finish(node, values), strict=False))
            values.clear()  # or the loop would keep them alive past their frees
    return [list(map(slots.get, program.results)) for slots in frames]
