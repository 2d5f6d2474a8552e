"""The fused calls that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` make in evaluation mode.

A sharded batch runs on the fused kernel. Sharded weights take the call apart, so that they stay in place.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.nn import functional

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, Results, Shards, TorchCall, aten, overloads
from dtorch_ops_standard._common.layers import Layer, is_split
from dtorch_ops_standard._common.shapes import reduced
from dtorch_ops_standard._compat import OpOverload

_SHARED, _PADDING = 0, 1  # masks of [query, key] and of [batch, key]; any other is [batch, head, query, key]


class _FusedAttention(Layer):
    """Shared by the two fused calls, whose sequences are [batch, length, width]."""

    sequences: str

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        x, mask = arguments[cls.sequences.split()[0]], arguments["mask"]
        dtypes = {y.dtype for name, y in arguments.items() if hasattr(y, "dtype") and name != "mask"}
        if len(dtypes) > 1 or not x.dtype.is_floating_point:
            return False
        return x.ndim == 3 and 0 not in x.shape and (mask is None or arguments["mask_type"] is not None)

    def check_input(self) -> None:
        (batch, length, _), width = self.inputs[0].shape, self.options["embed_dim"]
        self._heads = heads = self.options["num_heads" if "num_heads" in self.options else "num_head"]
        if heads < 1 or width % heads:
            raise dt.InputError(f"a width of {width} cannot be divided among {heads} heads")
        self.expect(self.sequences, (batch, length, width))
        self.expect("qkv_weight", (3 * width, width))
        self.expect("qkv_bias", [3 * width])
        self.expect("proj_weight", (width, width))
        self.expect("proj_bias norm_weight_1 norm_bias_1 norm_weight_2 norm_bias_2 ffn_bias_2", [width])
        masks: dict[int, Sequence[int]] = {_SHARED: (length, length), _PADDING: (batch, length)}
        self.expect("mask", masks.get(self.options["mask_type"], (batch, heads, length, length)))

    def placement_signature(self) -> dt.PlacementSignature:
        batched = self.sequences if self.options["mask_type"] == _SHARED else f"{self.sequences} mask"
        inputs, outputs = self.placed({batched: dt.Shard(0)}), [dt.Shard(0)] * self.infer_output_size()
        return dt.PlacementSignature.builder().add(inputs, outputs, any_split=True).finish()

    def has_sharded_weights(self, inputs: Sequence[torch.Tensor]) -> bool:
        return any(is_split(inputs[index], (0, 1)) for name, index in self.slots.items() if "weight" in name)

    def attend(
        self, sequences: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The result, and each head's attention weights."""
        weight, bias, mask = self.given("qkv_weight qkv_bias mask", inputs)
        q, k, v = (
            functional.linear(*parts).unflatten(2, (self._heads, -1)).transpose(1, 2)
            for parts in zip(sequences, weight.chunk(3), bias.chunk(3), strict=True)
        )
        scores = (q / math.sqrt(q.shape[-1])) @ k.mT
        if mask is not None:  # the fused kernel reads even a float mask as a boolean one
            mask = mask[:, None, None] if self.options["mask_type"] == _PADDING else mask
            scores = scores.masked_fill(mask.bool(), -math.inf)
        weights = scores.softmax(-1)
        merged = (weights @ v).transpose(1, 2).flatten(2)
        return reduced(functional.linear(merged, *self.given("proj_weight proj_bias", inputs))), weights

    def cost(self) -> dt.Cost:
        batch, length, width = self.inputs[0].shape
        products = sum(
            x.meta.numel
            for name, k in self.slots.items()
            if "weight" in name and (x := self.inputs[k]).ndim == 2
        )
        return super().cost()._replace(flops=2 * batch * length * (products + 2 * length * width))

    @staticmethod
    def weights(*shapes: Sequence[int]) -> list[torch.Tensor]:
        return [x for shape in shapes for x in (torch.randn(shape) / 3, torch.randn(shape[0]))]

    @classmethod
    def check_hints(cls, param: TorchCall) -> dt.CheckHints:
        return dt.CheckHints(keep_values=range(3, 14), keep_layouts=range(14), trusts_arguments=True)


class MultiheadAttention(_FusedAttention):
    """The fused call of `nn.MultiheadAttention`."""

    op_type = "standard::multihead_attention"
    torch_ops = overloads("_native_multi_head_attention")
    sequences = "query key value"

    def infer_output_size(self) -> int:
        return 2 if self.options["need_weights"] else 1

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        x, heads = self.inputs[0], [] if self.options["average_attn_weights"] else [self._heads]
        shapes = [x.shape, (x.shape[0], *heads, x.shape[1], x.shape[1])]
        return [dt.TensorMeta.contiguous(shape, x.dtype) for shape in shapes[: self.infer_output_size()]]

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        results: Shards = self.call(inputs)
        return results[: self.infer_output_size()]

    def decompose(self, inputs: Sequence[torch.Tensor]) -> Results:
        if not self.has_sharded_weights(inputs):
            return None
        result, weights = self.attend(inputs[:3], inputs)
        if not self.options["need_weights"]:
            return result
        return result, weights.mean(1) if self.options["average_attn_weights"] else weights

    def to_results(self, outputs: Sequence[Any]) -> Sequence[Any]:
        return [*outputs, None][:2]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for rest in ((), (None, False), (torch.eye(5) > 0, True, False, _SHARED)):
            sequences, weights = [torch.randn(3, 5, 8) for _ in range(3)], cls.weights((24, 8), (8, 8))
            yield cls.example(aten._native_multi_head_attention.default, *sequences, 8, 2, *weights, *rest)


class EncoderLayer(_FusedAttention):
    """The fused call of `nn.TransformerEncoderLayer`."""

    op_type = "standard::encoder_layer"
    torch_ops = overloads("_transformer_encoder_layer_fwd")
    sequences = "src"

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        x, bias = self.given("src ffn_bias_1")
        self.expect("ffn_bias_1", [bias.meta.numel])
        self.expect("ffn_weight_1", (bias.meta.numel, x.shape[2]))
        self.expect("ffn_weight_2", (x.shape[2], bias.meta.numel))
        return [dt.TensorMeta.contiguous(x.shape, x.dtype)]

    def decompose(self, inputs: Sequence[torch.Tensor]) -> Results:
        if not self.has_sharded_weights(inputs):
            return None

        def feed_forward(x: torch.Tensor) -> torch.Tensor:
            hidden = functional.linear(x, *self.given("ffn_weight_1 ffn_bias_1", inputs))
            hidden = functional.gelu(hidden) if self.options["use_gelu"] else hidden.relu()
            return reduced(functional.linear(hidden, *self.given("ffn_weight_2 ffn_bias_2", inputs)))

        def norm(x: torch.Tensor, number: int) -> torch.Tensor:
            weight, bias = self.given(f"norm_weight_{number} norm_bias_{number}", inputs)
            return functional.layer_norm(x, x.shape[-1:], weight, bias, self.options["eps"])

        x = inputs[0]
        for number, block in enumerate((lambda x: self.attend([x] * 3, inputs)[0], feed_forward), 1):
            x = x + block(norm(x, number)) if self.options["norm_first"] else norm(x + block(x), number)
        return x

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for first, mask in ((True, ()), (False, (torch.eye(3, 5) > 0, _PADDING))):
            attention, rest = cls.weights((24, 8), (8, 8)), cls.weights((8,), (8,), (7, 8), (8, 7))
            yield cls.example(
                cls.torch_ops[0], torch.randn(3, 5, 8), 8, 2, *attention, first, first, 1e-5, *rest, *mask
            )


def refuse_nesting(*args: Any, **kwargs: Any) -> NoReturn:
    """Raise a clear error in place of the call that would make a nested tensor."""
    raise dt.InputError(
        "a distributed tensor cannot become a nested one: distribute nn.TransformerEncoder with "
        "dtorch_models.parallelize, or build it with enable_nested_tensor=False"
    )
