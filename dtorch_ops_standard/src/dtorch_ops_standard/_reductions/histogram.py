"""Counting values in bins, as a mixture of experts does with its router's choices."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, as_input_errors, aten
from dtorch_ops_standard._common.layers import Layer
from dtorch_ops_standard._compat import OpOverload


class Histogram(Layer):
    """`histc` between given bounds, where the counts of shards add up."""

    op_type = "standard::histogram"
    torch_ops = (aten.histc.default,)

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        """With equal bounds, torch takes them from the whole tensor. Half types round as they count."""
        return bool(arguments["min"] < arguments["max"] and arguments["self"].dtype.itemsize > 2)

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        (x,) = self.inputs
        # Only CUDA counts integers.
        dtype = (
            torch.float32
            if self.on_cuda and not (x.dtype.is_floating_point or x.dtype.is_complex)
            else x.dtype
        )
        with as_input_errors():
            counts = self.rerun([torch.zeros(min(x.meta.numel, 1), dtype=dtype, device="cpu")])
        return [dt.TensorMeta.contiguous(counts.shape, x.dtype)]

    def placement_signature(self) -> dt.PlacementSignature:
        rules = dt.PlacementSignature.builder()
        for dim in range(self.inputs[0].ndim):
            rules.add([dt.Shard(dim)], [dt.Partial()], any_split=True)
        return rules.finish()

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.histc.default, torch.randint(0, 5, (4, 6)).float(), 4, 0, 4)
