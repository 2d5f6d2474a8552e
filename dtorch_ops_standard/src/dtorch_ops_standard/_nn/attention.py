"""Scaled dot-product attention, sharded by batch, by whole groups of heads, or by query."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, TorchCall, TorchOperator, aten, overloads
from dtorch_ops_standard._common.layers import Layer
from dtorch_ops_standard._common.shapes import along, broadcast_shapes, formatted_meta, is_half
from dtorch_ops_standard._compat import OpOverload

# What torch calls instead on the CPU when a gradient is needed. It also returns each row's log-sum-exp.
_FLASH = "_scaled_dot_product_flash_attention_for_cpu"


def _check_shapes(q: dt.Operand, k: dt.Operand, masks: Sequence[dt.Operand]) -> None:
    if q.shape[-1] != k.shape[-1]:
        raise dt.InputError(f"query and key must have one head size, not {q.shape} and {k.shape}")
    scores = (*q.shape[:-1], k.shape[-2])
    if broadcast_shapes([scores, *(mask.shape for mask in masks)]) != scores:
        raise dt.InputError(f"a mask of {masks[0].shape} does not fit attention scores of {scores}")


def _splits(
    q: dt.Operand, k: dt.Operand, masks: Sequence[dt.Operand], is_causal: bool
) -> Iterator[list[dt.Placement]]:
    """The ways to split attention, each as the placements of the queries, the keys and any mask."""
    heads = q.ndim - 3
    ways: list[tuple[dt.Shard, dt.Placement]] = [(dt.Shard(dim), dt.Shard(dim)) for dim in range(heads)]
    ways.append((dt.Shard(heads, block=q.shape[heads] // k.shape[heads]), dt.Shard(heads)))
    if k.shape[heads] == 1 < q.shape[heads]:
        ways.append((dt.Shard(heads), dt.Replicate()))
    if not is_causal:  # the causal mask counts positions from the start of the shard
        ways.append((dt.Shard(heads + 1), dt.Replicate()))
    for queries, keys in ways:
        dim = queries.dim - q.ndim
        masked = [along(mask, dim, q.shape[dim]) for mask in masks]
        yield [queries, keys, *[dt.Shard(dim, block=queries.block) if p.is_shard() else p for p in masked]]


def _strides(x: dt.Operand | torch.Tensor) -> Sequence[int]:
    strides: Sequence[int] = x.stride if isinstance(x, dt.Operand) else x.stride()
    return strides


def _flops(q: dt.Operand, k: dt.Operand, v: dt.Operand) -> int:
    flops: int = 2 * math.prod(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])
    return flops


class Attention(TorchOperator):
    """`scaled_dot_product_attention`, and the CPU's flash kernel behind it."""

    op_type = "standard::attention"
    torch_ops = overloads(f"scaled_dot_product_attention {_FLASH}")

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        """Whether a call is the regular case. Torch decomposes the rest: dropout, and broadcast inputs."""
        q, k, v, mask = (arguments[name] for name in ("query", "key", "value", "attn_mask"))
        if (
            arguments["dropout_p"]
            or q.ndim < 3
            or not q.ndim == k.ndim == v.ndim
            or (mask is not None and mask.ndim < 2)
        ):
            return False
        if not (q.shape[-3] and k.shape[-3]) or ("enable_gqa" not in arguments and 0 in q.shape + k.shape):
            return False  # torch's kernels divide by these sizes
        if "enable_gqa" not in arguments and any(_strides(x)[-1] != 1 < x.shape[-1] for x in (q, k, v)):
            return False  # the flash kernel would misread them
        grouped = arguments.get("enable_gqa", True) and q.shape[-3] % k.shape[-3] == 0
        same_heads = q.shape[-3] == k.shape[-3]
        return bool(q.shape[:-3] == k.shape[:-3] and k.shape[:-1] == v.shape[:-1] and (grouped or same_heads))

    def check_input(self) -> None:
        q, k, _, *masks = self.inputs
        _check_shapes(q, k, masks)

    def infer_output_size(self) -> int:
        return 2 if self.op_name == _FLASH else 1

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        q, k, v, *masks = self.inputs
        fused = self.op_name == _FLASH or (
            q.ndim == 4
            and q.shape[-1] == v.shape[-1]
            and all(x.stride[-1] == 1 and x.shape[-2] for x in (q, k, v))
            and all(mask.ndim in (2, 4) for mask in masks)
        )
        # The tiny tensors must reach the same kernel, since the others refuse different things.
        self.probe([[1] * x.ndim if fused else [1] * min(x.ndim, 3) for x in self.inputs])
        if not fused:
            return [dt.TensorMeta.contiguous((*q.shape[:-1], v.shape[-1]), q.dtype)]
        sums = dt.TensorMeta.dense(q.shape[:-1], torch.float32 if is_half(q.dtype) else q.dtype, (0, 2, 1))
        return [formatted_meta(q, q.dtype, None), sums][: self.infer_output_size()]

    def placement_signature(self) -> dt.PlacementSignature:
        (q, k, _, *masks), rules = self.inputs, dt.PlacementSignature.builder()
        for queries, keys, *masked in _splits(q, k, masks, self.options["is_causal"]):
            rules.add([queries, keys, keys, *masked], [queries] * self.infer_output_size(), any_split=True)
        return rules.finish()

    def function(self) -> Callable[..., Any]:
        if self.op_name == _FLASH:
            return super().function()
        return torch.nn.functional.scaled_dot_product_attention

    def cost(self) -> dt.Cost:
        return super().cost()._replace(flops=_flops(*self.inputs[:3]))

    @classmethod
    def examples(cls) -> Iterator[Example]:
        def qkv(heads: int, kv_heads: int, width: int = 8) -> list[torch.Tensor]:
            return [
                torch.randn(2, heads, 5, 8),
                torch.randn(2, kv_heads, 7, 8),
                torch.randn(2, kv_heads, 7, width),
            ]

        op = aten.scaled_dot_product_attention.default
        yield cls.example(op, *qkv(4, 4, width=3))
        yield cls.example(op, *qkv(4, 4), None, 0.0, True, scale=0.5)
        yield cls.example(op, *qkv(9, 3), torch.randn(2, 9, 5, 7), enable_gqa=True)
        yield cls.example(op, *qkv(4, 1), torch.rand(2, 1, 5, 7) > 0.3, enable_gqa=True)
        if not torch.cuda.is_available():  # this overload has no CUDA kernel
            yield cls.example(getattr(aten, _FLASH).default, *qkv(6, 3), attn_mask=torch.randn(2, 1, 5, 7))

    @classmethod
    def check_hints(cls, param: TorchCall) -> dt.CheckHints:
        return dt.CheckHints(finite=True)  # a shard's strides may choose another kernel


class AttentionBackward(Layer):
    """The flash kernel's backward. Keys and values that several devices read get Partial gradients."""

    op_type = "standard::attention_backward"
    torch_ops = overloads(f"{_FLASH}_backward")

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        return arguments["query"].ndim == 4 and Attention.takes(op, arguments)

    def check_input(self) -> None:
        if self.on_cuda:
            raise dt.InputError(f"{self.op_name} has no CUDA kernel")
        q, k = self.given("query key")
        _check_shapes(q, k, self.inputs[6:])
        self.expect("grad_out out", q.shape)
        self.expect("value", k.shape)
        self.expect("logsumexp", q.shape[:-1])
        self.probe([[1] * x.ndim for x in self.inputs])

    def infer_output_size(self) -> int:
        return 3

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        return [dt.TensorMeta.dense(x.shape, x.dtype, (0, 2, 1, 3)) for x in self.given("query key value")]

    def placement_signature(self) -> dt.PlacementSignature:
        (q, k), rules = self.given("query key"), dt.PlacementSignature.builder()
        for queries, keys, *masked in _splits(q, k, self.inputs[6:], self.options["is_causal"]):
            shared = keys if keys.is_shard() else dt.Partial()
            inputs = [queries, queries, keys, keys, queries, queries, *masked]
            rules.add(inputs, [queries, shared, shared], any_split=True)
        return rules.finish()

    def cost(self) -> dt.Cost:
        """Five products to the forward pass's two, since the scores are computed again."""
        return super().cost()._replace(flops=_flops(*self.given("query key value")) * 5 // 2)

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for heads, is_causal, mask in (
            (3, True, None),
            (1, False, torch.randn(2, 1, 5, 7)),
            (6, False, None),
        ):
            qkv = torch.randn(2, 6, 5, 8), torch.randn(2, heads, 7, 8), torch.randn(2, heads, 7, 8)
            saved = getattr(aten, _FLASH)(*qkv, 0.0, is_causal, attn_mask=mask)
            grad = torch.randn_like(qkv[0])
            yield cls.example(cls.torch_ops[0], grad, *qkv, *saved, 0.0, is_causal, attn_mask=mask)

    @classmethod
    def check_hints(cls, param: TorchCall) -> dt.CheckHints:
        return dt.CheckHints(keep_layouts=range(1, 6))  # as the forward pass took and gave them
