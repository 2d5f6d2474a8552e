"""Convolution: by batch, by channel, by group, and along a spatial dim if no window crosses a cut."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, Shards, TorchCall, named, overload, overloads
from dtorch_ops_standard._common.layers import Gradients, Layer, is_split, resized
from dtorch_ops_standard._common.shapes import looks_channels_last
from dtorch_ops_standard._common.sliding import Sliding, for_each_dim
from dtorch_ops_standard._compat import OpOverload

# Torch picks a backend, and with it the result's memory format, by these sizes.
_LARGE_BATCH, _LARGE_INPUT = 16, 20480


class _Axis(NamedTuple):
    length: int
    extent: int
    stride: int
    padding: int
    output_padding: int


def _axes(arguments: Mapping[str, Any]) -> list[_Axis]:
    x, weight, groups = arguments["input"], arguments["weight"], arguments["groups"]
    if x.ndim != weight.ndim or not 3 <= x.ndim <= 5:
        raise dt.InputError(
            f"convolution needs an input and a weight of 3 to 5 dims, not {x.shape} and {weight.shape}"
        )
    names = ("stride", "padding", "dilation", "output_padding")
    stride, padding, dilation, extra = (for_each_dim(arguments[name], x.ndim - 2) for name in names)
    if groups < 1 or min(stride) < 1:
        raise dt.InputError(f"groups and strides must be positive, not {groups} and {stride}")
    extents = [step * (size - 1) + 1 for step, size in zip(dilation, weight.shape[2:], strict=True)]
    return [_Axis(*each) for each in zip(x.shape[2:], extents, stride, padding, extra, strict=True)]


def _result_shape(arguments: Mapping[str, Any], shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of the convolution's result for an input of this shape."""
    weight, pairs = arguments["weight"], zip(shape[2:], _axes(arguments), strict=False)
    if arguments["transposed"]:
        spatial = [(n - 1) * a.stride - 2 * a.padding + a.extent + a.output_padding for n, a in pairs]
        return shape[0], weight.shape[1] * arguments["groups"], *spatial
    return shape[0], weight.shape[0], *[(n + 2 * a.padding - a.extent) // a.stride + 1 for n, a in pairs]


class _ConvolutionBase(Layer):
    """For both passes. Weights are [out, in / groups, ...], or [in, out / groups, ...] if transposed."""

    def check_input(self) -> None:
        arguments = self.arguments(self.inputs)
        self._groups, self._transposed = arguments["groups"], arguments["transposed"]
        self._axes = _axes(arguments)
        self.shape = _result_shape(arguments, arguments["input"].shape)

    def dry_run_metas(self) -> list[Any]:
        """The metas from a dry run with all the channels, but only a few samples and positions."""
        x, weight, bias = self.given("input weight bias")
        batch = 2 if x.shape[0] == 1 and x.meta.numel > _LARGE_INPUT else min(x.shape[0], _LARGE_BATCH)
        lengths = [
            min(a.length, 2 + 2 * a.padding if self._transposed else a.extent + a.stride) for a in self._axes
        ]
        small = (batch, x.shape[1], *lengths)
        shapes = {"input": small, "weight": weight.shape, "bias": bias and bias.shape}
        changes = {}
        if self._transposed:  # its result grows with the strides, so take the least that are as valid
            changes["stride"] = [
                min(a.stride, 2 + max(2 * a.padding, a.output_padding, 0)) for a in self._axes
            ]
        result = _result_shape(self.arguments(self.inputs) | changes, small)
        metas = self.dry_run(shapes | {"grad_output": result}, **changes)
        if not self.on_cuda:
            return metas
        self.expect_cuda_dtypes("input weight bias")
        # On CUDA only cuDNN keeps a channels-last layout.
        last = torch.backends.cudnn.enabled and x.dtype != torch.float64
        last = last and (looks_channels_last(x) or looks_channels_last(weight))
        order = [0, *range(2, x.ndim), 1] if last else range(x.ndim)
        return [
            y if y is None or y.ndim == 1 else dt.TensorMeta.dense(y.shape, y.dtype, order) for y in metas
        ]

    def channel_splits(self) -> Iterator[tuple[dt.Placement, dt.Placement, dt.Placement, dt.Placement]]:
        """The placements of the input, weight, bias and result when channels are split."""
        (x, weight), whole, groups = self.given("input weight"), dt.Replicate(), self._groups
        if not (x.meta.numel and weight.meta.numel):
            return
        if groups == 1:
            yield whole, dt.Shard(int(self._transposed)), dt.Shard(0), dt.Shard(1)
            yield dt.Shard(1), dt.Shard(int(not self._transposed)), whole, dt.Partial()
        else:
            ins, rows, outs = (count // groups for count in (x.shape[1], weight.shape[0], self.shape[1]))
            yield (
                dt.Shard(1, block=ins),
                dt.Shard(0, block=rows),
                dt.Shard(0, block=outs),
                dt.Shard(1, block=outs),
            )

    def local_groups(self, inputs: Shards) -> int:
        at, groups = self.slots["input"], self._groups
        local: int = groups * inputs[at].shape[1] // max(self.inputs[at].shape[1], 1)
        return max(local, 1)

    def tiled_dims(self) -> Iterator[tuple[int, dt.Shard, dt.Shard]]:
        """Each dim that the windows tile exactly, with how the input and the result are sharded on it."""
        for dim, axis in enumerate(self._axes, 2):
            if axis.extent == axis.stride and not axis.padding and not axis.output_padding:
                coarse, fine = dt.Shard(dim), dt.Shard(dim, block=axis.stride)
                yield (dim, coarse, fine) if self._transposed else (dim, fine, coarse)

    def flops(self) -> int:
        x, weight = self.given("input weight")
        count: int = (
            2 * (x.meta.numel if self._transposed else math.prod(self.shape)) * math.prod(weight.shape[1:])
        )
        return count

    @classmethod
    def check_hints(cls, param: TorchCall) -> dt.CheckHints:
        """Torch picks a backend by the sizes of a shard, and only some multiply the zeros of padding."""
        given = named(overload(param.op), param.args, dict(param.kwargs))
        return dt.CheckHints(finite="backward" in param.op or given["transposed"] or any(given["padding"]))

    @staticmethod
    def cases() -> Iterator[tuple[Any, ...]]:
        def case(
            x: Sequence[int],
            weight: Sequence[int],
            outs: int,
            stride: int,
            padding: int,
            transposed: bool,
            groups: int,
        ) -> Any:
            bias, dims = torch.randn(outs) if outs else None, len(x) - 2
            options = [stride] * dims, [padding] * dims, [1] * dims, transposed, [0] * dims, groups
            return torch.randn(x), torch.randn(weight), bias, *options

        yield case((2, 4, 7, 8), (5, 4, 3, 3), 5, 1, 1, False, 1)
        yield case((3, 5, 4, 8), (6, 5, 2, 2), 6, 2, 0, False, 1)
        yield case((2, 6, 7), (9, 2, 3), 9, 2, 1, False, 3)
        yield case((2, 3, 4, 5, 6), (7, 3, 1, 1, 1), 0, 1, 0, False, 1)
        yield case((3, 4, 5, 6), (4, 7, 2, 2), 7, 2, 0, True, 1)
        yield case((2, 6, 7), (6, 4, 3), 12, 2, 1, True, 3)


class Convolution(_ConvolutionBase):
    """`convolution` in any number of dims, transposed or not."""

    op_type = "standard::convolution"
    torch_ops = overloads("convolution")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        (meta,) = self.dry_run_metas()
        # Torch gives no channels for no input channels.
        return [resized(meta, (self.shape[0], meta.shape[1], *self.shape[2:]))]

    @cached_property
    def _sliding(self) -> dict[int, Sliding]:
        axes = () if self._transposed else enumerate(self._axes, 2)
        return {dim: Sliding(a.extent, a.stride, self.shape[dim]) for dim, a in axes if not a.padding}

    def placement_signature(self) -> dt.PlacementSignature:
        rules, whole, total = dt.PlacementSignature.builder(), dt.Replicate(), dt.Partial()
        rules.add([dt.Shard(0), whole, whole], [dt.Shard(0)], any_split=True)
        for *inputs, result in self.channel_splits():
            rules.add(inputs, [result], any_split=True)
        for dim, sliding in self._sliding.items():
            rules.add([dt.Shard(dim), whole, whole], [dt.Shard(dim)], derive=sliding.within)
        for _, source, result in self.tiled_dims() if self._transposed else ():
            rules.add([source, whole, whole], [result], any_split=True)
        return rules.add([total, whole, total], [total]).add([whole, total, total], [total]).finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        if self.has_empty_shard(inputs):
            return self.zeros(shard)
        x, held, changes = inputs[0], shard.input_ranges[0], {"groups": self.local_groups(inputs)}
        for dim, sliding in self._sliding.items():
            if x.shape[dim] != self.inputs[0].shape[dim]:
                x = x.narrow(dim, *sliding.span(held[dim], shard.output_ranges[0][dim]))
        # Of the devices that share a sum, only the one with its first term adds the bias.
        unbiased = {"bias": None} if self._groups == 1 and held[1].start else {}
        return [self.rerun([x, *inputs[1:]], **changes, **unbiased)]

    def cost(self) -> dt.Cost:
        return super().cost()._replace(flops=self.flops())

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for args in cls.cases():
            yield cls.example(cls.torch_ops[0], *args)
        yield cls.example(
            cls.torch_ops[0], torch.randn(3, 4, 12), torch.randn(5, 4, 2), None, [4], [0], [2], False, [0], 1
        )


class ConvolutionBackward(_ConvolutionBase, Gradients):
    """The gradients of a convolution's input, weight and bias."""

    op_type = "standard::convolution_backward"
    torch_ops = overloads("convolution_backward")

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        shape = arguments["input"].shape
        fits = arguments["grad_output"].shape == _result_shape(arguments, shape)
        # Whether torch refuses mixed dtypes depends on its backend, and so on the shapes of the shards.
        alike = arguments["grad_output"].dtype == arguments["input"].dtype == arguments["weight"].dtype
        return super().takes(op, arguments) and fits and alike and 0 not in shape

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        _, x, weight = self.inputs
        return self.full_size_metas(self.dry_run_metas(), [x.shape, weight.shape, self.shape[1:2]])

    def placement_signature(self) -> dt.PlacementSignature:
        rules, whole, total = dt.PlacementSignature.builder(), dt.Replicate(), dt.Partial()
        for _, source, result in [(0, dt.Shard(0), dt.Shard(0)), *self.tiled_dims()]:
            rules.add([result, source, whole], self.wanted([source, total, total]), any_split=True)
        for x, weight, bias, y in self.channel_splits():
            # What was Partial is needed whole, and what was needed whole gets a Partial gradient.
            outputs = self.wanted([x if x.is_shard() else total, weight, bias])
            rules.add([y if y.is_shard() else whole, x, weight], outputs, any_split=True)
        return rules.add([total, whole, whole], self.wanted([total] * 3)).finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        grad, x, weight = inputs
        if self.has_empty_shard(inputs):
            return self.wanted([torch.zeros_like(x), torch.zeros_like(weight), self._bias_gradient(grad)])
        sizes = self.options["bias_sizes"] and [grad.shape[1]]
        results = list(self.rerun(inputs, groups=self.local_groups(inputs), bias_sizes=sizes))
        if self.options["output_mask"][2] and self._groups == 1 and is_split(self.inputs[1], [1]):
            results[2] = self._bias_gradient(grad)  # replicas must agree, whatever their backends
        return self.wanted(results)

    @staticmethod
    def _bias_gradient(grad: torch.Tensor) -> torch.Tensor:
        return grad.sum([0, *range(2, grad.ndim)])

    def cost(self) -> dt.Cost:
        return super().cost()._replace(flops=self.flops() * sum(self.options["output_mask"][:2]))

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for x, weight, bias, *options in cls.cases():
            grad = torch.randn_like(torch.convolution(x, weight, bias, *options))
            mask = [True, True, bias is not None]
            yield cls.example(cls.torch_ops[0], grad, x, weight, [grad.shape[1]], *options, mask)
