"""The vector kernels that stand in for ATen calls, whichever pack's operator serves them.

A call that is not sharded must match plain torch bit for bit. So a kernel that rounds in another way runs
only for a sharded call, or for a weight that is held in 16 bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import dtorch_core as dt
from dtorch_native import _compat, _loader
from dtorch_native._instruction_sets import cpu_features

Kernel = Callable[..., torch.Tensor]

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_GEMV_ROWS = 16
# With one of these, torch multiplies many rows without widening them, which is at least twice as fast.
_HALF_FEATURES = {torch.bfloat16: {"avx512_bf16", "amx_bf16", "bf16"}, torch.float16: {"amx_fp16"}}

_aten, _ops = torch.ops.aten, torch.ops.dtorch_native


class _Call(NamedTuple):
    """An operator on one device, with its ATen call's arguments by name. Tensors are its operands."""

    operator: dt.Operator
    shard: dt.ShardInfo
    arguments: dict[str, Any]

    @property
    def is_sharded(self) -> bool:
        shapes = zip(self.operator.inputs, self.shard.input_shapes, strict=True)
        return any(x is not None and x.shape != own for x, own in shapes)

    @property
    def dtype(self) -> torch.dtype:
        return self.operator.outputs[0].dtype

    @property
    def order(self) -> list[int]:
        """The output's dims from outermost to innermost."""
        return self.operator.outputs[0].meta.dim_order

    @property
    def row_order(self) -> list[int] | None:
        """`order` with the last dim innermost, or None if the output's strides do not allow that."""
        last = self.operator.outputs[0].ndim - 1
        order = [*(dim for dim in self.order if dim != last), last]
        return order if self.operator.outputs[0].meta.has_order(order) else None

    def positions(self, *names: str) -> list[int]:
        """The index among the operator's inputs of each of these tensor arguments."""
        return [self.operator.inputs.index(self.arguments[name]) for name in names]

    def optional_position(self, name: str | None) -> int | None:
        """The index among the operator's inputs of an optional tensor argument, or None if it is absent."""
        return None if name is None or self.arguments[name] is None else self.positions(name)[0]

    def has_one_dtype(self, *names: str) -> bool:
        return all(self.arguments[name] is None or self.arguments[name].dtype == self.dtype for name in names)


def _with_narrow_weight(call: _Call, kernel: Kernel, weight: int) -> Kernel:
    if call.dtype == torch.float32:
        vars(kernel)["narrow_inputs"] = (weight,)
    return kernel


def _matrix_product(call: _Call, left: str, right: str, addend: str | None, op: str) -> Kernel | None:
    names = [left, right, *([addend] if addend else [])]
    if call.arguments[right].ndim != 2 or not call.has_one_dtype(*names):
        return None
    x, weight = call.positions(left, right)
    bias = call.optional_position(addend)
    if bias is not None and call.shard.input_shapes[bias] != call.shard.output_shapes[0][-1:]:
        return None
    many_rows = math.prod(call.shard.input_shapes[x][:-1]) > _GEMV_ROWS
    if many_rows and cpu_features() & _HALF_FEATURES.get(call.dtype, set()):
        return None
    sharded = call.is_sharded
    if not sharded and call.dtype != torch.float32:
        return None
    # Of the devices that share a sum, only the one with its first term adds the bias.
    summed = call.shard.input_ranges[x][-1]
    adds_bias = summed[0][0] == 0 if summed else not call.arguments[left].shape[-1]

    def kernel(*inputs: torch.Tensor) -> Any:
        if not sharded and inputs[weight].dtype == torch.float32:
            return call.operator.compute(inputs, call.shard)[0]
        added = inputs[bias] if bias is not None and adds_bias else None
        if op == "linear":
            return _ops.linear.default(inputs[x], inputs[weight], added)
        return _ops.addmm.default(added, inputs[x], inputs[weight])

    return _with_narrow_weight(call, kernel, weight)


def _linear(call: _Call) -> Kernel | None:
    return _matrix_product(call, "input", "weight", "bias", "linear")


def _addmm(call: _Call) -> Kernel | None:
    plain = call.arguments["alpha"] == call.arguments["beta"] == 1
    return _matrix_product(call, "mat1", "mat2", "self", "addmm") if plain else None


def _mm(call: _Call) -> Kernel | None:
    return _matrix_product(call, "self", "mat2", None, "addmm")


def _matmul(call: _Call) -> Kernel | None:
    return _matrix_product(call, "self", "other", None, "addmm")


def _attention(call: _Call) -> Kernel | None:
    arguments, order = call.arguments, call.row_order
    if not call.is_sharded or arguments["dropout_p"] or order is None or len(order) != 4:
        return None
    (q, k, v), mask = call.positions("query", "key", "value"), call.optional_position("attn_mask")
    qs, ks, vs = (call.shard.input_shapes[position] for position in (q, k, v))
    if not (len(qs) == len(ks) == len(vs) and qs[0] == ks[0] and ks[:3] == vs[:3] and 0 not in qs + ks):
        return None
    if qs[1] % ks[1] or (mask is not None and arguments["attn_mask"].dtype not in (torch.bool, *_FLOATS)):
        return None
    if arguments["is_causal"] and arguments["scale"] is not None and arguments["scale"] <= 0:
        return None  # torch scales the masked scores too, and gets NaN
    options = arguments["is_causal"], arguments["scale"], False, order

    def kernel(*inputs: torch.Tensor) -> Any:
        masked = None if mask is None else inputs[mask]
        return _ops.attention.default(inputs[q], inputs[k], inputs[v], masked, *options)

    return kernel


def _norm(call: _Call) -> Kernel | None:
    arguments, order = call.arguments, call.row_order
    names = ["input", "weight", *(["bias"] if "bias" in arguments else [])]
    if not call.is_sharded or order is None or len(arguments["normalized_shape"]) != 1:
        return None
    if arguments["eps"] is None or not call.has_one_dtype(*names):
        return None
    positions = [call.optional_position(name) for name in names]
    if call.shard.input_shapes[call.positions("input")[0]][-1] != arguments["input"].shape[-1]:
        return None

    def kernel(*inputs: torch.Tensor) -> Any:
        tensors = [None if position is None else inputs[position] for position in positions]
        if "bias" in arguments:
            return _ops.layer_norm.default(*tensors, None, None, arguments["eps"], None, order)
        return _ops.rms_norm.default(*tensors, arguments["eps"], None, order)

    return kernel


def _gelu(call: _Call) -> Kernel | None:
    if not call.is_sharded or call.arguments["approximate"] != "tanh":
        return None
    order = call.order
    return lambda x: _ops.gelu_tanh.default(x, None, order)


def _embedding(call: _Call) -> Kernel | None:
    """An embedding rounds nothing, so its kernel is offered for unsharded tables too."""
    table, index = call.positions("weight", "indices")
    held, total = call.shard.input_ranges[table][0], call.arguments["weight"].shape[0]
    if len(held) > 1:
        return None
    start, dtype = held[0][0] if held else 0, call.dtype

    def kernel(*inputs: torch.Tensor) -> Any:
        return _ops.embedding.default(inputs[table], inputs[index], start, total, dtype)

    return _with_narrow_weight(call, kernel, table)


_OFFERS: dict[_compat.OpOverload, Callable[[_Call], Kernel | None]] = {
    _aten.linear.default: _linear,
    _aten.addmm.default: _addmm,
    _aten.mm.default: _mm,
    _aten.matmul.default: _matmul,
    _aten.scaled_dot_product_attention.default: _attention,
    _aten.layer_norm.default: _norm,
    _aten.rms_norm.default: _norm,
    _aten.gelu.default: _gelu,
    _aten.embedding.default: _embedding,
}


def offer(operator: dt.Operator, shard: dt.ShardInfo) -> Kernel | None:
    """The kernel for an operator on one device, if there is one that suits it."""
    if shard.device.type != "cpu" or _OFFERS.keys().isdisjoint(operator.torch_ops):
        return None
    # An operator that replaces another, or does more than its torch calls, is there to have its own code run.
    if operator.overrides or operator.side_effects or not operator.traceable:
        return None
    found = operator.to_torch(operator.param, operator.inputs)
    if found is None or found[0] not in _OFFERS or operator.outputs[0].dtype not in _FLOATS:
        return None
    op, args, kwargs = found
    defaults = _compat.defaults(op)
    call = _Call(operator, shard, defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs))
    kernel = _OFFERS[op](call)
    return kernel if kernel and _loader.load() else None
