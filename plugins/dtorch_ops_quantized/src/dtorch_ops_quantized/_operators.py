"""The `torch.library` operators that read a quantized weight, with rules that cut it between groups."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_quantized._formats import GROUP, codes_per_byte, decode, row_blocks

_BLOCK_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 26}  # of a weight, which a product dequantizes at a time

_Example = tuple[dt.OpParam, Sequence[Any]]


def _width(codes: torch.Tensor, scales: torch.Tensor) -> int:
    """The length of a row of the weight. Raises ValueError if the two do not make one."""
    if codes.ndim == scales.ndim == 2 and len(codes) == len(scales) and scales.is_floating_point():
        stored, groups = codes.shape[1], scales.shape[1]
        if codes.dtype in (torch.int8, torch.uint8) and (stored % groups if groups else stored) == 0:
            return stored * codes_per_byte(codes.dtype)
    raise ValueError(
        "expected int8 or uint8 codes [N, B] and float scales [N, G], where G divides B, not "
        f"{codes.dtype} {list(codes.shape)} and {scales.dtype} {list(scales.shape)}"
    )


def _product(
    x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    parts = [
        torch.nn.functional.linear(
            x, decode(codes[rows], scales[rows], x.dtype), None if bias is None else bias[rows].to(x.dtype)
        )
        for rows in row_blocks(codes, _BLOCK_ELEMENTS[x.device.type])
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _lookup(ids: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return decode(torch.embedding(codes, ids), torch.embedding(scales, ids), dtype)


@torch.library.custom_op("dtorch_quantized::linear", mutates_args=())
def linear(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None = None,
    exact: bool = False,
) -> torch.Tensor:
    """`x @ weight.T + bias`, in the dtype of `x`. Unless `exact`, `x` may be rounded to 16 bits."""
    _linear_shape(x, codes, scales, bias)
    return _product(x, codes, scales, bias)


@torch.library.custom_op("dtorch_quantized::embedding", mutates_args=())
def embedding(ids: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """These rows of the weight, in the dtype of the scales."""
    _embedding_shape(ids, codes, scales)
    return _lookup(ids, codes, scales, scales.dtype)


@torch.library.custom_op("dtorch_quantized::dequantize", mutates_args=())
def dequantize(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The whole weight, in the dtype of the scales."""
    _width(codes, scales)
    return decode(codes, scales, scales.dtype)


def _linear_shape(
    x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None = None
) -> tuple[int, ...]:
    width = _width(codes, scales)
    if x.shape[-1:] != (width,) or not x.is_floating_point():
        raise ValueError(f"the input must be floats [..., {width}], not {x.dtype} {list(x.shape)}")
    if bias is not None and (bias.shape != (len(codes),) or not bias.is_floating_point()):
        raise ValueError(f"the bias must be floats [{len(codes)}], not {bias.dtype} {list(bias.shape)}")
    return (*x.shape[:-1], len(codes))


def _embedding_shape(ids: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> tuple[int, ...]:
    width = _width(codes, scales)
    if ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"the indices must be int32 or int64, not {ids.dtype}")
    if ids.numel() and not len(codes):
        raise ValueError("a table with no rows has nothing to look up")
    return (*ids.shape, width)


linear.register_fake(lambda x, *rest: x.new_empty(_linear_shape(x, *rest[:3])))
embedding.register_fake(lambda ids, codes, scales: scales.new_empty(_embedding_shape(ids, codes, scales)))
dequantize.register_fake(lambda codes, scales: scales.new_empty(len(codes), _width(codes, scales)))


def _example_weights() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Weights `[6, 4 * GROUP]`: int8 and int4, in groups and with one scale for a row."""
    for groups in (4, 1):
        yield torch.randint(-128, 128, (6, 4 * GROUP), dtype=torch.int8), torch.randn(6, groups) / 64
        yield torch.randint(0, 256, (6, 2 * GROUP), dtype=torch.uint8), torch.randn(6, groups) / 4


def _weight_terms(scales: dt.Operand, row: str) -> str:
    """The einsum terms of codes and scales. A row with one scale may be cut between any two bytes."""
    return f"{row} g, {row} _" if scales.shape[1] == 1 else f"{row} (g b), {row} g"


class Linear(dt.LibraryOperator):
    op = linear
    op_type = "quantized::linear"
    traceable = True
    narrow_inputs = (2,)

    def placement_signature(self) -> dt.PlacementSignature:
        equation = f"... (g w), {_weight_terms(self.inputs[2], 'n')}, n -> ... n"
        return dt.PlacementSignature.builder().einsum(equation, any_split=True).finish()

    def adds_bias(self, shard: dt.ShardInfo) -> bool:
        """Of the devices that share a sum, only the one with its first term adds the bias."""
        held = shard.input_ranges[0][-1]
        return held.start == 0 if held else not self.inputs[0].shape[-1]

    def compute(self, inputs: Sequence[Any], shard: dt.ShardInfo) -> list[torch.Tensor]:
        x, codes, scales, bias = inputs
        return [_product(x, codes, scales, bias if self.adds_bias(shard) else None)]

    def cost(self) -> dt.Cost:
        return super().cost()._replace(flops=2 * self.output_metas[0].numel * self.inputs[0].shape[-1])

    @classmethod
    def examples(cls) -> Iterator[_Example]:
        for index, weight in enumerate(_example_weights()):
            bias = None if index % 3 else torch.randn(6)
            yield cls.example(torch.randn(2, 3, 4 * GROUP), *weight, bias, exact=index > 1)

    @classmethod
    def check_hints(cls, param: Any) -> dt.CheckHints:
        # The vector kernel gives NaN for an infinity in `x`.
        return dt.CheckHints(tolerance=1 if param["exact"] else 32, finite=True)


class Embedding(dt.LibraryOperator):
    """A device gives zeros for the rows of a sharded table that it lacks."""

    op = embedding
    op_type = "quantized::embedding"
    traceable = True
    narrow_inputs = (2,)

    def placement_signature(self) -> dt.PlacementSignature:
        rules = dt.PlacementSignature.builder()
        rules.einsum(f"..., {_weight_terms(self.inputs[2], '_')} -> ... (g w)", any_split=True)
        return rules.add([dt.Replicate(), dt.Shard(0), dt.Shard(0)], [dt.Partial()]).finish()

    def compute(self, inputs: Sequence[Any], shard: dt.ShardInfo) -> list[torch.Tensor]:
        (ids, codes, scales), dtype = inputs, self.output_metas[0].dtype
        held, total = shard.input_ranges[1][0], self.inputs[1].shape[0]
        if held.size == total:
            return [_lookup(ids, codes, scales, dtype)]
        if not held:
            return [scales.new_zeros(shard.output_shapes[0], dtype=dtype)]
        local = ids - held.start
        nearest = local.clamp(0, held.size - 1)
        # An index outside the whole table stays outside this shard, so the lookup still refuses it.
        rows = _lookup(nearest.where(ids == ids.clamp(0, total - 1), local), codes, scales, dtype)
        return [rows.masked_fill_((nearest != local).unsqueeze(-1), 0)]

    def cost(self) -> dt.Cost:
        return dt.Cost(flops=0, bytes=self.inputs[0].meta.nbytes + 2 * self.output_metas[0].nbytes)

    @classmethod
    def examples(cls) -> Iterator[_Example]:
        return (cls.example(torch.randint(0, 6, (3, 4)), *weight) for weight in _example_weights())


class Dequantize(dt.LibraryOperator):
    op = dequantize
    op_type = "quantized::dequantize"
    traceable = True
    narrow_inputs = (1,)

    def placement_signature(self) -> dt.PlacementSignature:
        equation = f"{_weight_terms(self.inputs[1], 'n')} -> n (g w)"
        return dt.PlacementSignature.builder().einsum(equation, any_split=True).finish()

    def compute(self, inputs: Sequence[Any], shard: dt.ShardInfo) -> list[torch.Tensor]:
        return [decode(inputs[0], inputs[1], self.output_metas[0].dtype)]

    @classmethod
    def examples(cls) -> Iterator[_Example]:
        return (cls.example(*weight) for weight in _example_weights())
