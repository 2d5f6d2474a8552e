"""Attention with no gradient and no dropout, which each device runs as one call of torch's function."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard import _compat
from dtorch_ops_standard._common.base import (
    Example,
    TorchCall,
    TorchOperator,
    as_input_errors,
    aten,
    overloads,
)
from dtorch_ops_standard._common.shapes import formatted_meta, is_half
from dtorch_ops_standard._compat import OpOverload
from dtorch_ops_standard._nn.attention import rules


def _is_on_gpu(x: rules.Shaped) -> bool:
    """Whether torch chooses among its CUDA kernels for this tensor."""
    return x.is_cuda if isinstance(x, torch.Tensor) else x.device_mesh.controller_device.type == "cuda"


def _attend_to_single_heads(*args: Any, **kwargs: Any) -> torch.Tensor:
    """Where heads lie innermost, a shard of one head looks fit for a fused kernel that refuses its stride."""

    def restrided(x: torch.Tensor) -> torch.Tensor:
        outer = [x.shape[-1] if n == 1 else step for n, step in zip(x.shape[:-1], x.stride(), strict=False)]
        return x.as_strided(x.shape, (*outer, x.stride(-1)))

    q, k, v = map(restrided, args[:3])
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, *args[3:], **kwargs)


def _attend_unfused(q: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Keep such a shard from the CPU's fused kernel too. That gives NaN for a causal scale below 0."""
    spaced = torch.stack([q, q], -1)[..., 0] if q.stride(-1) == 1 else q
    return torch.nn.functional.scaled_dot_product_attention(spaced, *args, **kwargs)


class Attention(TorchOperator):
    """`scaled_dot_product_attention`, sharded by batch, by whole groups of heads, or by query."""

    op_type = "standard::attention"
    torch_ops = overloads("scaled_dot_product_attention")

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        q, k, v, mask = (arguments[name] for name in ("query", "key", "value", "attn_mask"))
        if arguments["dropout_p"] or not rules.is_regular(q, k, v, mask, arguments["enable_gqa"]):
            return False
        if mask is not None and arguments["is_causal"] and 0 in (*q.shape, *k.shape, *v.shape):
            return False  # torch refuses the two masks together only if there are elements
        # CUDA's flash kernel pads other head sizes, and its result then has gaps.
        return not (is_half(q.dtype) and q.shape[-1] % 8 and _is_on_gpu(q))

    def check_input(self) -> None:
        q, k, _, *masks = self.inputs
        rules.check_shapes(q, k, masks)

    def _kernel(self) -> _compat.AttentionKernel | None:
        """The fused kernel that torch would choose on one device, if any."""
        q, k, v, *masks = self.inputs
        if _is_on_gpu(q):
            device, options = self.device_mesh.controller_device, self.options
            shells = [_compat.shell(x.shape, x.stride, x.dtype, device) for x in self.inputs]
            with as_input_errors():
                return _compat.cuda_attention_kernel(
                    *shells, is_causal=options["is_causal"], enable_gqa=options["enable_gqa"]
                )
        fused = (
            q.ndim == 4
            and q.shape[-1] == v.shape[-1]
            and all(x.stride[-1] == 1 and x.shape[-2] for x in (q, k, v))
            and all(mask.ndim in (2, 4) for mask in masks)
        )
        return "flash" if fused else None

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        (q, _, v, *_), kernel = self.inputs, self._kernel()
        # The tiny tensors must reach a kernel of the same kind, since the others refuse different things.
        fused_ndims = [4, 4, 4, 4 if self.inputs[-1].ndim == 3 else self.inputs[-1].ndim]
        ndims = fused_ndims if kernel else [min(x.ndim, 3) for x in self.inputs]
        self.probe([[1] * ndim for ndim in ndims[: len(self.inputs)]])
        shape = (*q.shape[:-1], v.shape[-1])
        if kernel is None or q.ndim != 4:
            return [dt.TensorMeta.contiguous(shape, q.dtype)]
        if kernel == "efficient":
            return [dt.TensorMeta.dense(shape, q.dtype, (0, 2, 1, 3))]
        like = formatted_meta(q, q.dtype, None)
        return [like if shape == q.shape else dt.TensorMeta.dense(shape, q.dtype, like.dim_order)]

    def placement_signature(self) -> dt.PlacementSignature:
        (q, k, _, *masks), builder = self.inputs, dt.PlacementSignature.builder()
        for queries, keys, *masked in rules.splits(q, k, masks, not self.options["is_causal"]):
            builder.add([queries, keys, keys, *masked], [queries], any_split=True)
        return builder.finish()

    def function(self) -> Callable[..., Any]:
        if any(x.stride[-1] != 1 for x in self.inputs[:3]):
            if self.device_mesh.device_type == "cuda":
                return _attend_to_single_heads
            if any(p.is_shard() for p in self.inputs[0].placements):
                return _attend_unfused
        return torch.nn.functional.scaled_dot_product_attention

    def cost(self) -> dt.Cost:
        return super().cost()._replace(flops=rules.flops(*self.inputs[:3]))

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

    @classmethod
    def check_hints(cls, param: TorchCall) -> dt.CheckHints:
        return dt.CheckHints(finite=True)  # a shard's strides may choose another kernel
