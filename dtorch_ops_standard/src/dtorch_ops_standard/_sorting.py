"""Sorting, the largest values, and searches in sorted values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard._base import Example, TorchOperator, aten, overloads
from dtorch_ops_standard._scans import AlongDim
from dtorch_ops_standard._segments import BySegment, SegmentsParam, bounds_of, gathered
from dtorch_ops_standard._shapes import formatted_meta, is_sharded, reduced


def _distinct(*shape: int) -> torch.Tensor:
    """Values without ties, even in half precision."""
    return torch.randperm(torch.Size(shape).numel()).float().view(shape)


class Sort(AlongDim):
    op_type = "standard::sort"
    torch_ops = overloads("sort sort.stable")

    def infer_output_size(self) -> int:
        return 2

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        return [formatted_meta(self.inputs[0], y.dtype, None) for y in self.probe()]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.sort.default, torch.randn(3, 4, 6))
        yield cls.example(aten.sort.stable, torch.randint(0, 3, (4, 6)), stable=True, dim=0, descending=True)


class TopK(AlongDim):
    op_type = "standard::topk"
    torch_ops = overloads("topk")

    def infer_output_size(self) -> int:
        return 2

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        shape, k = list(self.inputs[0].shape), self.options["k"]
        if not 0 <= k <= (shape[self.dim] if shape else 1):
            raise dt.InputError("selected index k out of range")
        shape[self.dim : self.dim + 1] = [k] if shape else []
        return [dt.TensorMeta.contiguous(shape, y.dtype) for y in self.probe([[1] * len(shape)], k=1)]

    def decompose(self, inputs: Sequence[Any]) -> Any:
        """Exchange each shard's best k. Unsorted results have an order that only the whole dim gives."""
        (x,), dim, k, largest = inputs, self.dim, self.options["k"], self.options["largest"]
        if not is_sharded(x, [dim]) or not self.output_metas[0].numel or not self.options["sorted"]:
            return None
        best = dt.call(SegmentTopKParam(dim, bounds_of(self.inputs[0], dim), k, largest), reduced(x))
        values, indices = (gathered(y, [dim]) for y in best)
        values, places = values.topk(k, dim, largest)
        return values, indices.gather(dim, places)

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.topk.default, _distinct(3, 4, 9), 2)
        yield cls.example(aten.topk.default, _distinct(7, 5), 4, 0, False)
        yield cls.example(aten.topk.default, torch.randint(0, 3, (4, 6)), 1, 1, True, False)

    @classmethod
    def check_hints(cls, param: Any) -> dt.CheckHints:
        """Torch leaves open which of equal values it picks."""
        return dt.CheckHints(keep_values=[] if param.args[4:] == (False,) else [0])


@dataclass(frozen=True)
class SegmentTopKParam(SegmentsParam):
    k: int
    largest: bool


class SegmentTopK(BySegment):
    """The best k values of each segment, or all of a shorter one, and their global indices."""

    op_type = "standard::segment_topk"
    param_type = SegmentTopKParam

    def infer_output_size(self) -> int:
        return 2

    def width(self, length: int) -> int:
        k: int = self.param.k
        return min(k, length)

    def segment(self, part: torch.Tensor, number: int, *summaries: torch.Tensor) -> Sequence[torch.Tensor]:
        dim = self.param.dim
        values, indices = part.topk(self.width(part.shape[dim]), dim, self.param.largest)
        return [values, indices + self.spans[number][0]]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield SegmentTopKParam(1, (0, 3, 4, 6), 2, True), [torch.randn(4, 6)]


class Search(TorchOperator):
    """Looks up each value, so the values may be sharded in any way, and a batch of sequences with them."""

    op_type = "standard::search"
    torch_ops = overloads("searchsorted.Tensor bucketize.Tensor")

    probe_value = 0

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        self._values = self.options["self"].index
        values, sequence, dtype = self.inputs[self._values], self.inputs[1 - self._values], self.probe().dtype
        if sequence.ndim > 1 and sequence.shape[:-1] != values.shape[:-1]:
            raise dt.InputError(
                f"the sequences {list(sequence.shape)} and the values {list(values.shape)} "
                "may differ only in their last dim"
            )
        if any(sorter.shape != sequence.shape for sorter in self.inputs[2:]):
            raise dt.InputError("boundary and sorter must have the same size")
        return [dt.TensorMeta.contiguous(values.shape, dtype)]

    def placement_signature(self) -> dt.PlacementSignature:
        rules = dt.PlacementSignature.builder()
        for dim in range(self.output_metas[0].ndim):
            row = [
                dt.Shard(dim) if k == self._values or dim < x.ndim - 1 else dt.Replicate()
                for k, x in enumerate(self.inputs)
            ]
            rules.add(row, [dt.Shard(dim)], any_split=True)
        return rules.finish()

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.bucketize.Tensor, torch.randn(4, 6), torch.linspace(-1, 1, 5), out_int32=True)
        yield cls.example(
            aten.searchsorted.Tensor, torch.randn(4, 5).sort().values, torch.randn(4, 6), right=True
        )
