"""How one layer is split over the `tp` dim."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from torch import nn

import dtorch_core as dt


@dataclass(frozen=True)
class Style:
    """Which of a layer's features are split.

    `column` splits its outputs, `row` its inputs, and `vocabulary` an embedding's rows. The features are
    `groups` equal segments, each of `units` pieces that stay whole, such as attention heads.
    """

    kind: Literal["column", "row", "vocabulary"]
    units: int | None = None
    groups: int = 1
    gather: bool = False

    @property
    def replicates_output(self) -> bool:
        return self.gather or self.kind != "column"

    def placement(self, module: nn.Module, name: str, shape: tuple[int, ...], devices: int) -> dt.Placement:
        if name == "bias" and self.kind == "column":
            dim = 0
        elif name == "weight":
            # transformers' Conv1D is a linear layer with a transposed weight.
            dim = int((self.kind == "row") != (type(module).__name__ == "Conv1D"))
        else:
            return dt.Replicate()
        length = shape[dim] // self.groups
        units = self.units if self.units and length % self.units == 0 else length
        # Unlike torch.chunk, this leaves no device empty while another holds two units more.
        sizes = [
            (units // devices + (k < units % devices)) * (length // max(units, 1)) for k in range(devices)
        ]
        return dt.Shard(dim, sizes=sizes, groups=self.groups)
