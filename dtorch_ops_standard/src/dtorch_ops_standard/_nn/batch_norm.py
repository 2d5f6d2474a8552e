"""Batch norm. In training, devices that share a channel exchange its sums, so all see the whole batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, Results, Shards, TorchCall, aten, named, overloads
from dtorch_ops_standard._common.layers import Gradients, Layer, is_split, resized, widened
from dtorch_ops_standard._common.shapes import formatted_meta, is_half, reduced
from dtorch_ops_standard._compat import OpOverload
from dtorch_ops_standard._nn.group_norm import per_channel

_VECTORS = "weight bias running_mean running_var"


def _others(x: dt.Operand | torch.Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _check_channels(layer: Layer, training: bool) -> None:
    (x,) = layer.given("input")
    if x.ndim < 2:
        raise dt.InputError(f"batch norm needs a batch dim and a channel dim, not {list(x.shape)}")
    layer.expect(_VECTORS, x.shape[1:2])
    missing = layer.given("running_mean running_var").count(None)
    if missing == 1 or (missing and not training):
        raise dt.InputError("batch norm needs both running_mean and running_var, or in training neither")


class BatchNorm(Layer):
    """Batch norm's forward. It also gives the mean and reciprocal deviation that the backward needs."""

    op_type = "standard::batch_norm"
    torch_ops = overloads("""
        native_batch_norm _native_batch_norm_legit _native_batch_norm_legit.no_stats
        _native_batch_norm_legit_no_training
    """)

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        """Running statistics that every device shares may be plain, so `_train` updates them by itself."""
        x, mean = arguments["input"], arguments.get("running_mean")
        if not arguments.get("training") or not isinstance(mean, dt.Operand) or not x.meta.numel:
            return True
        return is_split(mean, [0]) or not is_split(x, range(x.ndim))

    @cached_property
    def _training(self) -> bool:
        return bool(self.options.get("training"))

    @cached_property
    def mutates(self) -> Sequence[int]:
        """The running statistics in training, though the schema of `native_batch_norm` does not say so."""
        return [index for name, index in self.slots.items() if self._training and name.startswith("running")]

    def infer_output_size(self) -> int:
        return 3

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        _check_channels(self, self._training)
        x = self.inputs[0]
        # Only the CPU refuses to train on no elements.
        filled = {"input": [min(n, 2) or int(dim != 1) for dim, n in enumerate(x.shape)]}
        y, mean, _ = self.dry_run(filled if self.on_cuda else None)
        self._saves = self._training or self.on_cuda
        dtype = torch.float32 if self.on_cuda and is_half(x.dtype) else mean.dtype
        y = formatted_meta(x, y.dtype, None) if self.on_cuda else resized(y, x.shape)
        return [y, *[dt.TensorMeta.contiguous([x.shape[1] * self._saves], dtype)] * 2]

    def placement_signature(self) -> dt.PlacementSignature:
        rules, whole = dt.PlacementSignature.builder(), dt.Replicate()
        saved = dt.Shard(0) if self._saves else whole
        inputs = self.placed({"input": dt.Shard(1), _VECTORS: dt.Shard(0)})
        rules.add(inputs, [dt.Shard(1), saved, saved], any_split=True)
        for dim in () if self._training else _others(self.inputs[0]):
            rules.add(self.placed({"input": dt.Shard(dim)}), [dt.Shard(dim), whole, whole], any_split=True)
        return rules.finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        x = inputs[0]
        if self.has_empty_shard(inputs) and self._saves and x.shape[1]:  # the statistics are due all the same
            return [x.new_empty(x.shape), *self.rerun([x.new_zeros(1, x.shape[1]), *inputs[1:]])[1:]]
        return super().compute(inputs, shard)

    def decompose(self, inputs: Sequence[torch.Tensor]) -> Results:
        x = inputs[0]
        if not self._training or not x.numel() or not is_split(x, _others(x)):
            return None
        return _normalise(self.arguments(inputs), self.output_metas)

    @classmethod
    def check_hints(cls, param: TorchCall) -> dt.CheckHints:
        """Torch folds the weight into a scale and shift on some layouts only, so its own NaNs vary."""
        return dt.CheckHints(finite=True, trusts_arguments=True)

    @classmethod
    def examples(cls) -> Iterator[Example]:
        def vectors() -> list[torch.Tensor]:
            return [torch.randn(6), torch.randn(6), torch.randn(6), torch.rand(6) + 0.5]

        op = aten.native_batch_norm.default
        for training in (True, False):
            yield cls.example(op, torch.randn(3, 6, 4, 5), *vectors(), training, 0.1, 0.01)
        yield cls.example(op, torch.randn(8, 6), None, None, None, None, True, 0.1, 0.01)
        yield cls.example(
            aten._native_batch_norm_legit.default, torch.randn(8, 6), *vectors(), True, 0.5, 0.01
        )
        yield cls.example(
            aten._native_batch_norm_legit.no_stats, torch.randn(8, 6), *vectors()[:2], True, 0.5, 0.01
        )
        yield cls.example(
            aten._native_batch_norm_legit_no_training.default, torch.randn(8, 6), *vectors(), 0.5, 0.01
        )


def _normalise(arguments: Mapping[str, Any], metas: Sequence[dt.TensorMeta]) -> tuple[Any, ...]:
    x, dims = widened(arguments["input"]), _others(arguments["input"])
    mean = reduced(x.mean(dims))
    x = x - per_channel(mean, x.ndim)
    variance = reduced((x * x).mean(dims))
    scale = (variance + arguments["eps"]).rsqrt()
    if arguments["eps"] == 0:
        scale = scale.masked_fill(variance == 0, 0)
    weight, bias = arguments["weight"], arguments["bias"]
    y = x * per_channel(scale if weight is None else scale * weight, x.ndim)
    y = y if bias is None else y + per_channel(bias, x.ndim)
    if arguments.get("running_mean") is not None:
        count, momentum = x.numel() // x.shape[1], arguments["momentum"]
        unbiased = variance * (count / (count - 1) if count > 1 else math.nan)
        for running, value in ((arguments["running_mean"], mean), (arguments["running_var"], unbiased)):
            running.copy_(value * momentum + widened(running) * (1 - momentum))
    order = metas[0].dim_order
    if not dt.TensorMeta.of(y).has_order(order):
        y = y.new_empty_strided(y.shape, metas[0].stride).copy_(y)
    return tuple([result.to(meta.dtype) for result, meta in zip((y, mean, scale), metas, strict=True)])


@lru_cache(maxsize=256)
def _inferred(param: dt.OpParam, inputs: tuple[dt.TensorMeta, ...], mesh: dt.DeviceMesh) -> Sequence[Any]:
    return BatchNorm(param, [dt.Operand.of(meta, mesh) for meta in inputs], mesh).infer_output_meta()


def _train(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    param, inputs = BatchNorm.from_torch(op, args, kwargs)
    metas = _inferred(param, tuple(map(dt.TensorMeta.of, inputs)), inputs[0].device_mesh)
    return _normalise(named(op, args, kwargs), metas)


class BatchNormBackward(Gradients):
    """The gradients of batch norm's input, weight and bias."""

    op_type = "standard::batch_norm_backward"
    torch_ops = overloads("native_batch_norm_backward")
    packed = ("weight", "running_mean", "running_var", "save_mean", "save_invstd")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        shape, training = self.inputs[1].shape, self.options["train"]
        _check_channels(self, training)
        self.expect("grad_out", shape)
        if training:
            self.expect("save_mean save_invstd", shape[1:2])
        vectors = "" if is_half(self.inputs[1].dtype) else "weight running_mean running_var"
        self.expect_cuda_dtypes(f"input grad_out {vectors}", "save_mean save_invstd")
        if 0 in shape or (training and None in self.given("save_mean save_invstd")):
            raise dt.InputError(f"{self.op_name} needs elements, and in training the saved statistics")
        return self.full_size_metas(self.dry_run(), [shape, shape[1:2], shape[1:2]])

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        return super().takes(op, arguments) and 0 not in arguments["input"].shape

    def placement_signature(self) -> dt.PlacementSignature:
        rules, x, total = dt.PlacementSignature.builder(), self.inputs[1], dt.Partial()
        vectors = {
            name: dt.Shard(0)
            for name, index in self.slots.items()
            if self.inputs[index].shape == x.shape[1:2]
        }
        inputs = self.placed({**vectors, "grad_out input": dt.Shard(1)})
        rules.add(inputs, self.wanted([dt.Shard(1), dt.Shard(0), dt.Shard(0)]), any_split=True)
        # With no eps, a channel without variance would scale each part of the weight's gradient by infinity.
        for part in () if self.options["train"] or self.options["eps"] <= 0 else map(dt.Shard, _others(x)):
            rules.add(
                self.placed({"grad_out input": part}), self.wanted([part, total, total]), any_split=True
            )
        return rules.finish()

    def decompose(self, inputs: Sequence[torch.Tensor]) -> Results:
        grad, x, weight, mean, scale = self.given("grad_out input weight save_mean save_invstd", inputs)
        if not self.options["train"] or not is_split(x, _others(x)):
            return None
        grad, ndim, count = widened(grad), x.ndim, x.numel() // x.shape[1]
        # As in torch's kernels the sum comes before its scale, which decides where infinities cancel to NaN.
        centred, scale = widened(x) - per_channel(mean, ndim), widened(scale)
        grad_weight = reduced((grad * centred).sum(_others(x))) * scale
        grad_bias, slope = reduced(grad.sum(_others(x))), grad_weight * scale / count
        inner = grad - per_channel(grad_bias / count, ndim) - centred * per_channel(slope, ndim)
        grad_x = inner * per_channel(scale if weight is None else scale * weight, ndim)
        return self.as_declared([grad_x, grad_weight, grad_bias])

    @classmethod
    def examples(cls) -> Iterator[Example]:
        x, weight, running = torch.randn(3, 6, 4, 5), torch.randn(6), (torch.randn(6), torch.rand(6) + 0.5)
        for training, mask in ((True, [True] * 3), (False, [True] * 3), (True, [True, False, False])):
            saved = torch.native_batch_norm(x, weight, None, *running, training, 0.1, 0.01)[1:]
            yield cls.example(
                cls.torch_ops[0], torch.randn_like(x), x, weight, *running, *saved, training, 0.01, mask
            )

    @classmethod
    def check_hints(cls, param: TorchCall) -> dt.CheckHints:
        """A variance is never negative. The kernel misreads strided vectors, and a channels-last operand
        whose strides are ambiguous."""
        return dt.CheckHints(keep_values=[4], keep_layouts=range(7), trusts_arguments=True)


def _cudnn(x: torch.Tensor, *rest: Any) -> tuple[Any, ...]:
    """cuDNN's overloads take the same arguments, and add a workspace whose size only it knows."""
    return *aten.native_batch_norm.default(x, *rest), x.new_empty(0, dtype=torch.uint8)


def _cudnn_backward(x: torch.Tensor, grad: torch.Tensor, *rest: Any) -> Any:
    *vectors, eps, _ = rest
    return aten.native_batch_norm_backward.default(grad, x, *vectors, True, eps, [True] * 3)


BATCH_NORMS: dict[OpOverload, Callable[..., Any]] = {
    aten.native_batch_norm.default: partial(_train, aten.native_batch_norm.default),
    aten._native_batch_norm_legit.default: partial(_train, aten._native_batch_norm_legit.default),
    aten.cudnn_batch_norm.default: _cudnn,
    aten.cudnn_batch_norm_backward.default: _cudnn_backward,
}
