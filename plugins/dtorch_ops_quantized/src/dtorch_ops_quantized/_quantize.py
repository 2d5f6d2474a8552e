"""The operators with which each device quantizes its own shard of a weight."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

import dtorch_core as dt
from dtorch_ops_quantized._formats import GROUP, encode, row_blocks

_BLOCK_ELEMENTS = {"cpu": 1 << 16, "cuda": 1 << 24}  # a CPU's passes over a block stay in its cache
_NARROW_ELEMENTS = 1 << 11  # the scales of a smaller weight stay in the cache anyway


@dataclass(frozen=True)
class QuantizeParam(dt.OpParam):
    bits: Literal[4, 8]


class Quantize(dt.Operator):
    """Gives a matrix's codes and scales. The scales have its dtype, and values that fit in 16 bits."""

    op_type = "quantized::quantize"
    param_type = QuantizeParam
    narrow_inputs = (0,)

    def check_input(self) -> None:
        (weight,) = self.inputs
        if weight.ndim != 2 or not weight.dtype.is_floating_point or weight.shape[1] % GROUP:
            raise dt.InputError(
                f"quantize needs a matrix of floats whose width {GROUP} divides, "
                f"not {weight.dtype} {weight.shape}"
            )
        if self.param.bits not in (4, 8):
            raise dt.InputError(f"quantize takes 4 or 8 bits, not {self.param.bits!r}")

    def infer_output_size(self) -> int:
        return 2

    def infer_output_meta(self) -> list[dt.TensorMeta]:
        (rows, width), bits = self.inputs[0].shape, self.param.bits
        return [
            dt.TensorMeta.contiguous((rows, width * bits // 8), torch.int8 if bits == 8 else torch.uint8),
            dt.TensorMeta.contiguous((rows, width // GROUP), self.inputs[0].dtype),
        ]

    def placement_signature(self) -> dt.PlacementSignature:
        return dt.PlacementSignature.builder().einsum("n (g w) -> n (g b), n g", any_split=True).finish()

    def compute(self, inputs: Sequence[torch.Tensor], shard: dt.ShardInfo) -> list[torch.Tensor]:
        (weight,), outputs = inputs, zip(shard.output_shapes, self.output_metas, strict=True)
        codes, scales = [weight.new_empty(shape, dtype=meta.dtype) for shape, meta in outputs]
        stored = torch.float16 if scales.dtype == torch.float16 else torch.bfloat16
        for rows in row_blocks(weight, _BLOCK_ELEMENTS[weight.device.type]):
            codes[rows], scales[rows] = encode(weight[rows], self.param.bits, stored)
        return [codes, scales]

    @classmethod
    def examples(cls) -> Iterator[tuple[QuantizeParam, list[torch.Tensor]]]:
        yield QuantizeParam(8), [torch.randn(5, 3 * GROUP)]
        yield QuantizeParam(4), [torch.randn(5, 3 * GROUP)]


@dataclass(frozen=True)
class HoldNarrowParam(dt.OpParam):
    pass


class HoldNarrow(dt.Operator):
    """Has a CPU device hold float32 scales in bfloat16, as it does a narrow weight, if no value changes."""

    op_type = "quantized::hold_narrow"
    param_type = HoldNarrowParam
    mutates = (0,)
    answers = False

    def infer_output_size(self) -> int:
        return 0

    def infer_output_meta(self) -> list[dt.TensorMeta]:
        return []

    def placement_signature(self) -> dt.PlacementSignature:
        return dt.PlacementSignature.builder().einsum("... ->", any_split=True).finish()

    def compute(self, inputs: Sequence[torch.Tensor], shard: dt.ShardInfo) -> None:
        (scales,), large = inputs, self.inputs[0].meta.numel >= _NARROW_ELEMENTS
        if large and scales.is_cpu and scales.dtype == torch.float32:
            narrow = scales.bfloat16()
            if torch.equal(narrow.float(), scales):
                scales.data = narrow

    @classmethod
    def examples(cls) -> Iterator[tuple[HoldNarrowParam, list[torch.Tensor]]]:
        yield HoldNarrowParam(), [torch.randn(5, 3)]

    @classmethod
    def check_hints(cls, param: dt.OpParam) -> dt.CheckHints:
        return dt.CheckHints(keep_values=[0])  # the kit cannot put a shard that is held narrow back together


def quantize(weight: torch.Tensor, bits: Literal[4, 8]) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize a matrix in groups of `GROUP`. The result does not depend on how it is distributed.

    Args:
        weight: A plain or distributed matrix `[N, K]`. Nothing moves if it is cut between groups.
        bits: The size of a code.

    Returns:
        The codes, and the scales in the weight's dtype. Both lie as the weight does.
    """
    codes, scales = dt.call(QuantizeParam(bits), weight.detach())
    if isinstance(scales, dt.Tensor):
        dt.call(HoldNarrowParam(), scales)
    return codes, scales
