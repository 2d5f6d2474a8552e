"""Attention that saves what its backward needs, and that backward, on every device type.

On the CPU torch's own autograd reaches the two through its flash overloads. On CUDA `autograd.py` calls them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

import dtorch_core as dt
from dtorch_ops_standard import _compat
from dtorch_ops_standard._common.base import Example, Shards, named
from dtorch_ops_standard._common.shapes import formatted_meta, is_half
from dtorch_ops_standard._compat import AttentionKernel, OpOverload
from dtorch_ops_standard._nn.attention import kernels, rules

_BY_POSITION = (0, 2, 1, 3)  # the order in memory of what most kernels return
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class _Options(dt.OpParam):
    """`kernel` is the CUDA kernel to prefer, or None for a call of the CPU's flash overload."""

    is_causal: bool = False
    scale: float | None = None
    dropout_p: float = 0.0
    kernel: AttentionKernel | None = None


@dataclass(frozen=True)
class FusedAttentionParam(_Options):
    pass


@dataclass(frozen=True)
class AttentionBackwardParam(_Options):
    of_mask: bool = False


class _Training(dt.Operator):
    """After the tensors in `names` come the mask, if there is one, and with dropout its seed and offset."""

    param: _Options
    names: ClassVar[Sequence[str]]

    @classmethod
    def from_torch(cls, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        given = named(op, args, kwargs)
        q, k, v, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
        if given["dropout_p"] or q.ndim != 4 or 0 in (*q.shape, *k.shape):
            return None
        strides = [x.stride if isinstance(x, dt.Operand) else x.stride() for x in (q, k, v)]
        misread = q.shape[-1] > 1 and any(stride[-1] != 1 for stride in strides)  # by the flash kernel
        if misread or not rules.is_regular(q, k, v, mask, grouped=True):
            return None
        make: Any = cls.param_type
        inputs = [given[name] for name in cls.names]
        # A controller with no GPU shows a CUDA mesh's tensors to torch as the CPU's.
        mesh = getattr(q, "device_mesh", None)
        kernel = "flash" if mesh and mesh.device_type != mesh.controller_device.type else None
        return make(given["is_causal"], given["scale"], 0.0, kernel), [
            *inputs,
            mask,
        ] if mask is not None else inputs

    @classmethod
    def to_torch(cls, param: _Options, inputs: Sequence[Any]) -> Any:
        if param.kernel or param.dropout_p:
            return None
        count = len(cls.names)
        options = {"attn_mask": inputs[count] if inputs[count:] else None, "scale": param.scale}
        return cls.torch_ops[0], [*inputs[:count], 0.0, param.is_causal], options

    def _split(self, inputs: Sequence[Any]) -> tuple[Any, Any, Any, list[Any], list[Any]]:
        """The query, key and value, then lists of the mask and of dropout's state, which may be empty."""
        first, end = self.names.index("query"), len(inputs) - bool(self.param.dropout_p)
        q, k, v = inputs[first : first + 3]
        return q, k, v, list(inputs[len(self.names) : end]), list(inputs[end:])

    @property
    def traceable(self) -> bool:
        return not self.param.dropout_p

    def check_input(self) -> None:
        extra = len(self.inputs) - len(self.names) - bool(self.param.dropout_p)
        if extra not in (0, 1) or None in self.inputs:
            raise dt.InputError(f"{self.op_type} takes {', '.join(self.names)}, a mask and dropout's state")
        q, k, v, masks, states = self._split(self.inputs)
        if not (0 <= self.param.dropout_p < 1 and (self.param.kernel or not self.param.dropout_p)):
            raise dt.InputError(f"this attention cannot drop with a probability of {self.param.dropout_p}")
        if any(x.shape != (2,) or x.dtype != torch.int64 for x in states):
            raise dt.InputError("dropout's state is a seed and an offset, as int64")
        mask = masks[0] if masks else None
        if q.ndim != 4 or 0 in (*q.shape, *v.shape) or not rules.is_regular(q, k, v, mask, grouped=True):
            raise dt.InputError(f"no fused attention takes shapes {q.shape}, {k.shape} and {v.shape}")
        rules.check_shapes(q, k, masks)
        if not (q.dtype == k.dtype == v.dtype and q.dtype in _FLOATS):
            raise dt.InputError(f"attention takes one float type, not {q.dtype}, {k.dtype} and {v.dtype}")
        if mask and mask.dtype not in (q.dtype, torch.float32, torch.bool):
            raise dt.InputError(f"a mask must be of bool, float32 or {q.dtype}, not {mask.dtype}")
        if self.param.kernel is None:
            self._check_as_torch(q, v)

    def _check_as_torch(self, q: dt.Operand, v: dt.Operand) -> None:
        if self.device_mesh.device_type != "cpu":
            raise dt.InputError(f"{self.torch_ops[0]} has no CUDA kernel")
        if q.shape[-1] != v.shape[-1]:
            raise dt.InputError(f"the CPU's flash kernel takes one head size, not {q.shape} and {v.shape}")
        try:
            self._on_cpu([torch.ones([1] * x.ndim, dtype=x.dtype, device="cpu") for x in self.inputs])
        except RuntimeError as error:
            raise dt.InputError(str(error)) from None

    def _on_cpu(self, inputs: Shards) -> Shards:
        op, args, kwargs = self.to_torch(self.param, inputs)
        results: Shards = _compat.kernel(op)(*args, **kwargs)
        return results

    def _splits(self) -> Iterator[tuple[dt.Placement, dt.Placement, list[dt.Placement]]]:
        """The placements of queries, of keys, and of the inputs after `names`."""
        q, k, _, masks, states = self._split(self.inputs)
        for queries, keys, *masked in rules.splits(q, k, masks, not (self.param.is_causal or states)):
            yield queries, keys, [*masked, *[dt.Replicate()] * len(states)]

    def _call(self, inputs: Shards, shard: dt.ShardInfo) -> kernels.Call:
        (q, _, v, masks, states), param = self._split(inputs), self.param
        wanted = "efficient" if getattr(param, "of_mask", False) else param.kernel or "flash"
        kernel = kernels.usable_kernel(wanted, q, v, bool(masks), param.is_causal)
        scale = 1 / math.sqrt(q.shape[-1]) if param.scale is None else param.scale
        seed, offset = states[0].tolist() if states else (0, 0)
        held = *shard.input_ranges[0][:2], self.inputs[0].shape[1]
        return kernels.Call(kernel, param.is_causal, scale, param.dropout_p, seed, offset, *held)

    def _as_declared(self, results: Shards) -> Shards:
        """The results in the inferred dtypes and orders of dims, in which the kernels differ."""

        def conformed(y: torch.Tensor, meta: dt.TensorMeta) -> torch.Tensor:
            if y.dtype == meta.dtype and dt.TensorMeta.of(y).has_order(meta.dim_order):
                return y
            stride = dt.TensorMeta.dense(y.shape, meta.dtype, meta.dim_order).stride
            return y.new_empty_strided(y.shape, stride, dtype=meta.dtype).copy_(y)

        return [conformed(y, meta) for y, meta in zip(results, self.output_metas, strict=True)]

    @classmethod
    def check_hints(cls, param: _Options) -> dt.CheckHints:
        first = cls.names.index("query")
        state = range(len(cls.names), len(cls.names) + 2) if param.dropout_p else ()
        return dt.CheckHints(
            finite=True, keep_values=state, keep_layouts=range(first, len(cls.names)), trusts_arguments=True
        )


class FusedAttention(_Training):
    """Attention that also returns each query's log-sum-exp, and may drop weights."""

    op_type = "standard::fused_attention"
    param_type = FusedAttentionParam
    torch_ops = (_compat.CPU_ATTENTION,)
    names = ("query", "key", "value")

    def infer_output_size(self) -> int:
        return 2

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        q, _, v, *_ = self.inputs
        shape, output = (*q.shape[:-1], v.shape[-1]), formatted_meta(q, q.dtype, None)
        if self.param.kernel == "efficient" or shape != q.shape:
            output = dt.TensorMeta.dense(shape, q.dtype, _BY_POSITION)
        order = (0, 2, 1) if self.param.kernel is None else (0, 1, 2)
        return [output, dt.TensorMeta.dense(shape[:-1], _sums_dtype(q.dtype), order)]

    def placement_signature(self) -> dt.PlacementSignature:
        builder = dt.PlacementSignature.builder()
        for queries, keys, rest in self._splits():
            builder.add([queries, keys, keys, *rest], [queries, queries], any_split=True)
        return builder.finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        if self.param.kernel is None:
            return self._on_cpu(inputs)
        q, k, v, masks, _ = self._split(inputs)
        return self._as_declared(kernels.forward(self._call(inputs, shard), q, k, v, *masks or [None]))

    def cost(self) -> dt.Cost:
        return super().cost()._replace(flops=rules.flops(*self.inputs[:3]))

    @classmethod
    def examples(cls) -> Iterator[tuple[FusedAttentionParam, list[torch.Tensor]]]:
        def qkv(kv_heads: int, keys: int = 7) -> list[torch.Tensor]:
            return [torch.randn(2, 6, 5, 8), *[torch.randn(2, kv_heads, keys, 8) for _ in range(2)]]

        state = torch.tensor([1234567, 8])
        if not torch.cuda.is_available():  # the CPU's overload has no CUDA kernel
            yield FusedAttentionParam(), [*qkv(3), torch.randn(2, 1, 5, 7)]
            yield FusedAttentionParam(is_causal=True), qkv(3)
            yield FusedAttentionParam(scale=0.5), qkv(1)
        yield FusedAttentionParam(kernel="flash"), qkv(1)
        yield FusedAttentionParam(scale=0.5, kernel="efficient"), [*qkv(3), torch.rand(2, 1, 5, 7) > 0.3]
        yield FusedAttentionParam(True, None, 0.25, "flash"), [*qkv(3, keys=5), state]
        yield FusedAttentionParam(False, None, 0.25, "efficient"), [*qkv(6), torch.randn(6, 1, 7), state]


def _sums_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if is_half(dtype) else dtype


class AttentionBackward(_Training):
    """The gradients of `FusedAttention`. A tensor that several devices read gets a Partial one."""

    op_type = "standard::attention_backward"
    param: AttentionBackwardParam
    param_type = AttentionBackwardParam
    torch_ops = (_compat.CPU_ATTENTION_BACKWARD,)
    names = ("grad_out", "query", "key", "value", "out", "logsumexp")

    def check_input(self) -> None:
        super().check_input()
        (grad, q, _, v, output, sums), masks = self.inputs[:6], self._split(self.inputs)[3]
        wanted = [((*q.shape[:-1], v.shape[-1]), q.dtype)] * 2 + [(q.shape[:-1], _sums_dtype(q.dtype))]
        if (given := [(x.shape, x.dtype) for x in (grad, output, sums)]) != wanted:
            raise dt.InputError(f"expected a gradient, output and log-sum-exp of {wanted}, not {given}")
        if self.param.of_mask and not (self.param.kernel and masks and masks[0].dtype.is_floating_point):
            raise dt.InputError("only a mask of floats has a gradient, and not on the CPU's flash kernel")

    def infer_output_size(self) -> int:
        return 3 + self.param.of_mask

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        q, k, v, masks, _ = self._split(self.inputs)
        like_inputs = self.param.kernel in ("flash", "cudnn")
        return [
            *(
                formatted_meta(x, x.dtype, None)
                if like_inputs
                else dt.TensorMeta.dense(x.shape, x.dtype, _BY_POSITION)
                for x in (q, k, v)
            ),
            *(dt.TensorMeta.contiguous(mask.shape, mask.dtype) for mask in masks if self.param.of_mask),
        ]

    def placement_signature(self) -> dt.PlacementSignature:
        builder = dt.PlacementSignature.builder()
        for queries, keys, rest in self._splits():
            shared = [p if p.is_shard() else dt.Partial() for p in (keys, keys, *rest[: self.param.of_mask])]
            inputs = [queries, queries, keys, keys, queries, queries, *rest]
            builder.add(inputs, [queries, *shared], any_split=True)
        return builder.finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        if not inputs[0].numel():  # it holds no query, but its terms of the sums must be there
            pairs = zip(shard.output_shapes, self.output_metas, strict=True)
            return [torch.zeros(shape, dtype=meta.dtype, device=shard.device) for shape, meta in pairs]
        if self.param.kernel is None:
            return self._on_cpu(inputs)
        mask = next(iter(self._split(inputs)[3]), None)
        return self._as_declared(
            kernels.backward(self._call(inputs, shard), inputs[:6], mask, self.param.of_mask)
        )

    def cost(self) -> dt.Cost:
        """Five products to the forward pass's two, since the scores are computed again."""
        return super().cost()._replace(flops=rules.flops(*self.inputs[1:4]) * 5 // 2)

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for forward, (q, k, v, *rest) in FusedAttention.examples():
            mask = rest[0] if len(rest) > bool(forward.dropout_p) else None
            heads = dt.Ranges.span(0, 2), dt.Ranges.span(0, 6), 6
            call = kernels.Call(None, forward.is_causal, forward.scale or 8**-0.5, 0.0, 0, 0, *heads)
            output, sums = kernels.forward(call, q, k, v, mask)
            of_mask = forward.kernel == "efficient" and mask is not None and mask.is_floating_point()
            param = AttentionBackwardParam(**vars(forward), of_mask=of_mask)
            yield param, [torch.randn_like(q), q, k, v, output, sums, *rest]
