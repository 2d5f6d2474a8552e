"""One concrete call of an operator: what strategies draw and checks take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

import dtorch_core as dt
from dtorch_testing._shards import distribute

Inputs = Sequence[torch.Tensor | None]
Placements = Sequence[Sequence[dt.Placement] | None]


class Printer(Protocol):
    """What hypothesis passes to `_repr_pretty_`."""

    def text(self, text: str) -> None: ...


@dataclass(frozen=True, eq=False, repr=False)
class Call:
    """A call of `operator` with whole CPU inputs, and where to put them.

    `placements` has a list for each input, or is None if the call is not placed. `seed` fixes the terms of
    Partial inputs and the draws of a random operator. `example` is the index of the example that it varies.
    """

    operator: type[dt.Operator]
    param: dt.OpParam
    inputs: Inputs
    device: str = "cpu"
    mesh_shape: tuple[int, ...] = (1,)
    placements: Placements | None = None
    seed: int = 0
    example: int | None = None

    @property
    def hints(self) -> dt.CheckHints:
        """The operator's `check_hints` for this param."""
        return self.operator.check_hints(self.param)

    @property
    def tensors(self) -> list[torch.Tensor]:
        """The inputs that are not None."""
        return [x for x in self.inputs if x is not None]

    @property
    def mesh(self) -> dt.DeviceMesh:
        """The mesh that `placements` refer to."""
        return dt.init_device_mesh(self.device, self.mesh_shape)

    def distribute(self) -> list[dt.Tensor | None]:
        """Copies of the inputs on `mesh`, with the call's placements."""
        mesh, placements = self.mesh, self.placements or [None] * len(self.inputs)
        return [
            None if x is None else distribute(x, mesh, own, self.seed + index)
            for index, (x, own) in enumerate(zip(self.inputs, placements, strict=True))
        ]

    def __repr__(self) -> str:
        parts = [self.operator.op_type, repr(self.param), f"inputs=[{', '.join(map(_meta, self.inputs))}]"]
        if self.placements is not None:
            parts += [f"mesh_shape={self.mesh_shape}", f"placements={self.placements}"]
        return f"Call({', '.join(parts)}, seed={self.seed})"

    def _repr_pretty_(self, printer: Printer, cycle: bool) -> None:
        printer.text(repr(self))  # hypothesis would print every element of every input


def _meta(x: torch.Tensor | None) -> str:
    if x is None:
        return "None"
    text = f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
    return text if x.is_contiguous() else f"{text} with strides {x.stride()}"
