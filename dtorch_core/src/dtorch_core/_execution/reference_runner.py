"""The core's runner: a plain loop in Python. It is the reference, and what runs when no pack offers one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from dtorch_core._graph.graph import Node
from dtorch_core._graph.program import Program


class StepRunner(Protocol):
    """The two halves of a step on one device, as `DeviceContext` has them."""

    def send(self, node: Node, inputs: list[Any]) -> None: ...

    def finish(self, node: Node, inputs: list[Any]) -> Sequence[Any]: ...


def run_program(
    program: Program, devices: Sequence[StepRunner], inputs: Sequence[list[Any]]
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
