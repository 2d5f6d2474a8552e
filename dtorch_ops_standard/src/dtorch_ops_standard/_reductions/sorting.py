"""Sorting, the largest values, and searches in sorted values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, TorchOperator, aten, overloads
from dtorch_ops_standard._common.shapes import formatted_meta
from dtorch_ops_standard._reductions.scans import AlongDim


class Sort(AlongDim):
    """`sort`, which needs its dim whole."""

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
    """`topk`. It needs its dim whole, since which of equal values torch picks depends on all the others."""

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

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.topk.default, torch.randn(3, 4, 9), 2)
        yield cls.example(aten.topk.default, torch.randint(0, 3, (7, 5)), 4, 0, False)
        yield cls.example(aten.topk.default, torch.randint(0, 3, (4, 6)), 1, 1, True, False)


class Search(TorchOperator):
    """`searchsorted` and `bucketize`. The values may be sharded in any way, and a batch of sequences too."""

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
