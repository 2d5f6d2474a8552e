"""Layer norm and RMS norm. Over a sharded dim, only each row's sums move."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, Results, Shards, TorchCall, aten, overloads
from dtorch_ops_standard._common.layers import Gradients, Layer, cast_to_declared, is_split, shrunk, widened
from dtorch_ops_standard._common.shapes import is_half, reduced, suggested_meta


def _leading_dims(layer: Layer) -> int:
    """How many of the input's dims are not normalised."""
    shape, (x,) = tuple(layer.options["normalized_shape"]), layer.given("input")
    if not shape or x.shape[-len(shape) :] != shape:
        raise dt.InputError(f"normalized_shape={list(shape)} does not fit an input of {list(x.shape)}")
    layer.expect("weight bias", shape)
    count: int = x.ndim - len(shape)
    return count


def _mean(x: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
    return reduced(x.mean(list(dims), keepdim=True))


def _over(x: torch.Tensor, leading: int) -> torch.Tensor:
    """The sum over the leading dims. To torch, no dims would mean all."""
    return x.sum(list(range(leading))) if leading else x


class Norm(Layer):
    """The forward of layer norm and of RMS norm."""

    op_type = "standard::norm"
    torch_ops = overloads("layer_norm native_layer_norm rms_norm")

    def infer_output_size(self) -> int:
        return 3 if self.op_name == "native_layer_norm" else 1

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        x, count = self.inputs[0], len(self.options["normalized_shape"])
        self._leading = _leading_dims(self)
        probed = self.probe([[1] * other.ndim for other in self.inputs], normalized_shape=[1] * count)
        if self.op_name == "rms_norm":
            return [suggested_meta(x.shape, probed.dtype, [x])]
        metas = [dt.TensorMeta.contiguous(x.shape, x.dtype)]
        if self.op_name == "native_layer_norm":
            wide = self.on_cuda and is_half(x.dtype)
            shape = x.shape[: self._leading] + (1,) * count
            metas += [dt.TensorMeta.contiguous(shape, torch.float32 if wide else probed[1].dtype)] * 2
        return metas

    def placement_signature(self) -> dt.PlacementSignature:
        rules = dt.PlacementSignature.builder()
        for dim in range(self._leading):
            outputs = [dt.Shard(dim)] * self.infer_output_size()
            rules.add(self.placed({"input": dt.Shard(dim)}), outputs, any_split=True)
        return rules.finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        result = self.call(inputs)
        return [result] if type(result) is torch.Tensor else result

    def decompose(self, inputs: Sequence[torch.Tensor]) -> Results:
        x, weight, bias = self.given("input weight bias", inputs)
        dims = list(range(self._leading, x.ndim))
        if not is_split(x, dims) or not x.numel() or x.is_complex():
            return None
        x, mean, eps = widened(x), None, self.options["eps"]
        if self.op_name != "rms_norm":
            mean = _mean(x, dims)
            x = x - mean
        scale = (_mean(x * x, dims) + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
        y = x * scale if weight is None else x * scale * weight
        results: list[Any] = [y if bias is None else y + bias, mean, scale]
        return [cast_to_declared(y, meta) for y, meta in zip(results, self.output_metas, strict=False)]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        x = torch.randn(3, 4, 6)
        yield cls.example(aten.layer_norm.default, x, [6], torch.randn(6), torch.randn(6))
        yield cls.example(aten.layer_norm.default, x, [4, 6])
        yield cls.example(aten.native_layer_norm.default, x, [6], None, torch.randn(6), 1e-5)
        yield cls.example(aten.rms_norm.default, x, [6], torch.randn(6), 1e-6)
        yield cls.example(aten.rms_norm.default, x, [4, 6])

    @classmethod
    def check_hints(cls, param: TorchCall) -> dt.CheckHints:
        """The saved mean of a row with an infinity depends on torch's vector width. The row is NaN anyway."""
        return dt.CheckHints(finite="native" in param.op)


class LayerNormBackward(Gradients):
    """The gradients of layer norm's input, weight and bias."""

    op_type = "standard::layer_norm_backward"
    torch_ops = overloads("native_layer_norm_backward")
    packed = ("mean", "rstd")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        (x,) = self.given("input")
        self._leading = leading = _leading_dims(self)
        self.expect("grad_out", x.shape)
        self.expect("mean rstd", x.shape[:leading] + (1,) * (x.ndim - leading))
        if x.meta.numel:
            self.expect_cuda_dtypes("input grad_out weight bias", "mean rstd")
        shape = x.shape[leading:]
        metas = self.dry_run(normalized_shape=shrunk(shape))
        return self.full_size_metas(metas, [x.shape, shape, shape])

    def placement_signature(self) -> dt.PlacementSignature:
        rules, total = dt.PlacementSignature.builder(), dt.Partial()
        for rows in map(dt.Shard, range(self._leading)):
            inputs = self.placed({"grad_out input mean rstd": rows})
            rules.add(inputs, self.wanted([rows, total, total]), any_split=True)
        return rules.add(self.placed({"grad_out": total}), self.wanted([total] * 3)).finish()

    def decompose(self, inputs: Sequence[torch.Tensor]) -> Results:
        grad, x, mean, scale, weight = self.given("grad_out input mean rstd weight", inputs)
        dims = list(range(self._leading, x.ndim))
        if not is_split(x, dims) or not x.numel():
            return None
        grad, x, mean, scale = map(widened, (grad, x, mean, scale))
        # Torch's own arrangement of the terms, which decides where infinities cancel to NaN.
        inner, unit = grad if weight is None else grad * weight, x * scale - mean * scale
        plain = _mean(inner, dims)
        slope = (plain * mean - _mean(inner * x, dims)) * scale * scale * scale
        grad_x = inner * scale + x * slope - (slope * mean + plain * scale)
        return self.as_declared([grad_x, _over(grad * unit, self._leading), _over(grad, self._leading)])

    @classmethod
    def examples(cls) -> Iterator[Example]:
        x, weight, (op,) = torch.randn(3, 4, 6), torch.randn(6), cls.torch_ops
        statistics = torch.native_layer_norm(x, [6], None, None, 1e-5)[1:]
        yield cls.example(op, torch.randn_like(x), x, [6], *statistics, weight, torch.randn(6), [True] * 3)
        yield cls.example(op, torch.randn_like(x), x, [6], *statistics, weight, None, [False, True, False])
        statistics = torch.native_layer_norm(x, [4, 6], None, None, 1e-5)[1:]
        yield cls.example(op, torch.randn_like(x), x, [4, 6], *statistics, None, None, [True, False, False])

    @classmethod
    def check_hints(cls, param: TorchCall) -> dt.CheckHints:
        # The kernel takes the statistics to be contiguous, and to have one element for each row.
        return dt.CheckHints(keep_layouts=[2, 3], trusts_arguments=True)


def rms_norm_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    normalized_shape: Sequence[int],
    scale: torch.Tensor,
    weight: torch.Tensor | None,
    output_mask: Sequence[bool],
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """`_fused_rms_norm_backward`, which CUDA's autograd calls, from operators that have rules."""
    leading = x.ndim - len(normalized_shape)
    grad, unit = widened(grad), widened(x) * scale
    grad_x = grad_weight = None
    if output_mask[0]:
        inner = grad if weight is None else grad * weight
        grad_x = ((inner - unit * _mean(inner * unit, range(leading, x.ndim))) * scale).to(x.dtype)
    if output_mask[1] and weight is not None:
        grad_weight = _over(grad * unit, leading).to(weight.dtype)
    return grad_x, grad_weight
