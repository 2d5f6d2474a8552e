"""The operator with which each device reads its own part of a weight."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch

import dtorch_core as dt
from dtorch_models._checkpoint.sources import Cast, Computed, Joined, Memo, Source, Viewed, window

_NARROW_ELEMENTS = 1 << 16  # a smaller weight stays in the cache anyway


@dataclass(frozen=True)
class ReadWeightParam(dt.OpParam):
    source: Source


class ReadWeight(dt.Operator):
    """Overwrites its input with the source's values. The future that it gives is done when they are in."""

    op_type = "models::read_weight"
    param_type = ReadWeightParam
    mutates = (0,)
    side_effects = True

    def check_input(self) -> None:
        (target,) = self.inputs
        if tuple(target.shape) != self.param.source.shape:
            raise dt.InputError(
                f"cannot read a weight of shape {self.param.source.shape} into {target.shape}"
            )

    def infer_output_size(self) -> int:
        return 0

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        return []

    def placement_signature(self) -> dt.PlacementSignature:
        rules = dt.PlacementSignature.builder()
        for dim in range(self.inputs[0].ndim):
            rules.add(inputs=[dt.Shard(dim)], outputs=[], any_split=True)
        return rules.finish()

    def compute(self, inputs: Sequence[Any], shard: dt.ShardInfo) -> None:
        region, memo, stored = shard.input_ranges[0], Memo(), self.param.source.stored_dtype
        if self._stays_narrow(inputs[0], stored):  # the wide memory was never touched, so it cost nothing
            inputs[0].data = torch.empty_like(inputs[0], dtype=stored)
        for box in product(*region):
            local = [held.locate(dt.Ranges.span(*span)).start for held, span in zip(region, box, strict=True)]
            out = inputs[0][window(local, [stop - start for start, stop in box])]
            self.param.source.fill(out, [start for start, _ in box], memo)

    def _stays_narrow(self, shard: torch.Tensor, stored: torch.dtype) -> bool:
        """Whether to hold a matrix in its file's 16 bits. A kernel that cannot take that widens it."""
        matrix = shard.is_cpu and shard.ndim == 2 and self.inputs[0].meta.numel >= _NARROW_ELEMENTS
        return matrix and stored != shard.dtype == self.param.source.dtype

    @classmethod
    def examples(cls) -> Iterable[tuple[dt.OpParam, Sequence[torch.Tensor]]]:
        counted = Computed((12,), torch.int64, "aten.arange.default", (12,))
        grid = Computed((3, 4), torch.int64, "aten.view.default", (counted, (3, 4)))
        corner = Viewed((3, 2), torch.int64, grid, (1, 1), (1, 0))
        joined = Joined((3, 6), torch.int64, (grid, corner), 1)
        yield ReadWeightParam(Cast((3, 6), torch.float32, joined)), [torch.zeros(3, 6)]

    @classmethod
    def check_hints(cls, param: dt.OpParam) -> dt.CheckHints:
        return dt.CheckHints(params={"source": ()})  # only the loader builds one, with shapes that fit
