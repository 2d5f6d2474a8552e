"""Cumulative operators."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, Results, TorchOperator, aten, overloads
from dtorch_ops_standard._common.segments import (
    BySegment,
    SegmentsParam,
    SegmentTotalsParam,
    bounds_of,
    gathered,
)
from dtorch_ops_standard._common.shapes import accumulator, is_sharded, reduced, wrap_dim

_TOTALS = {"cumsum": "sum", "cumprod": "prod", "logcumsumexp": "logsumexp"}


class AlongDim(TorchOperator):
    """A family that maps its one input along `dim`. The other dims may be sharded."""

    @cached_property
    def dim(self) -> int:
        return wrap_dim(self.options["dim"], self.inputs[0].ndim)

    def other_rows(self) -> Any:
        rules = dt.PlacementSignature.builder()
        for dim in range(self.inputs[0].ndim):
            if dim != self.dim:
                rules.add([dt.Shard(dim)], [dt.Shard(dim)] * self.infer_output_size(), any_split=True)
        return rules

    def placement_signature(self) -> dt.PlacementSignature:
        signature: dt.PlacementSignature = self.other_rows().finish()
        return signature


class Scan(AlongDim):
    """`cumsum` and the other cumulative operators."""

    op_type = "standard::scan"
    torch_ops = overloads("cumsum cumprod logcumsumexp cummax cummin")

    def infer_output_size(self) -> int:
        return 1 if self.op_name in _TOTALS else 2

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        results = self.probe(dim=self.dim)
        results = [results] if self.op_name in _TOTALS else results
        return [dt.TensorMeta.contiguous(self.inputs[0].shape, y.dtype) for y in results]

    def placement_signature(self) -> dt.PlacementSignature:
        rules = self.other_rows()
        if self.op_name == "cumsum" and self.inputs[0].dtype == self.output_metas[0].dtype:
            rules.add([dt.Partial()], [dt.Partial()])
        signature: dt.PlacementSignature = rules.finish()
        return signature

    def decompose(self, inputs: Sequence[torch.Tensor]) -> Results:
        """Exchange each shard's total, and start each shard's scan from the totals before it."""
        (x,), dim, dtype = inputs, self.dim, self.output_metas[0].dtype
        if self.op_name not in _TOTALS or not is_sharded(x, [dim]) or not x.numel():
            return None
        x, bounds = (
            reduced(x).to(dtype).to(accumulator(dtype, self.device_mesh)),
            bounds_of(self.inputs[0], dim),
        )
        totals = gathered(dt.call(SegmentTotalsParam(dim, bounds, _TOTALS[self.op_name]), x), [dim])
        scanned: torch.Tensor = dt.call(SegmentScanParam(dim, bounds, self.op_name), x, totals)
        return scanned.to(dtype)

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for op in cls.torch_ops:
            yield cls.example(op, torch.randn(3, 4, 6), 1)
        yield cls.example(aten.cumsum.default, torch.rand(4, 6) > 0.5, -1)
        yield cls.example(aten.cumsum.default, torch.randn(4, 6), 0, dtype=torch.float64)
        yield cls.example(aten.cumprod.default, torch.randint(-3, 4, (4, 6)), 0)
        yield cls.example(aten.cummax.default, torch.randint(-3, 4, (4, 6)), 0)


@dataclass(frozen=True)
class SegmentScanParam(SegmentsParam):
    function: str


class SegmentScan(BySegment):
    """Scans each segment as if the earlier segments' totals, the second input, came before it."""

    op_type = "standard::segment_scan"
    param_type = SegmentScanParam

    def check_input(self) -> None:
        super().check_input()
        (x, totals), dim = self.inputs, self.param.dim
        if totals.shape != (*x.shape[:dim], len(self.spans), *x.shape[dim + 1 :]):
            raise dt.InputError(f"{list(totals.shape)} is not the shape of the totals of {list(x.shape)}")

    def width(self, length: int) -> int:
        return length

    def segment(self, part: torch.Tensor, number: int, *summaries: torch.Tensor) -> Sequence[torch.Tensor]:
        dim = self.param.dim
        scanned = getattr(torch, self.param.function)(
            torch.cat([summaries[0].narrow(dim, 0, number), part], dim), dim
        )
        return [scanned.narrow(dim, number, part.shape[dim])]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for function in _TOTALS:
            yield SegmentScanParam(1, (0, 2, 3, 4, 6), function), [torch.randn(5, 6), torch.randn(5, 4)]
