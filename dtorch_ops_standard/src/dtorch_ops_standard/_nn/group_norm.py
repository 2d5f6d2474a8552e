"""Group norm. Where shards cut through groups, only each sample's sums for each channel move."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, Results, Shards, TorchCall, overloads
from dtorch_ops_standard._common.layers import (
    Gradients,
    Layer,
    cast_to_declared,
    is_split,
    resized,
    shrunk,
    widened,
)


class _GroupNormBase(Layer):
    """Shared by both passes, whose overloads repeat the input's sizes as N, C and HxW."""

    def check_input(self) -> None:
        (x,), groups = self.given("input"), self.options["group"]
        if x.ndim < 2 or any(self.options[name] != size for name, size in _sizes(x.shape).items()):
            raise dt.InputError(f"{self.op_name}: N, C and HxW do not describe an input of {list(x.shape)}")
        if groups < 1 or x.shape[1] % groups:
            raise dt.InputError(f"{x.shape[1]} channels cannot be divided into {groups} groups")
        self.expect("weight bias", x.shape[1:2])
        self.expect("grad_out", x.shape)
        self.expect("mean rstd", (x.shape[0], groups))
        self._width = x.shape[1] // groups

    def dry_run_metas(self) -> list[Any]:
        shape = shrunk(self.given("input")[0].shape)
        return self.dry_run({"mean rstd": [shape[0], 1]}, group=1, **_sizes(shape))

    def local_changes(self, inputs: Shards) -> dict[str, Any]:
        shape = inputs[self.slots["input"]].shape
        return _sizes(shape) | ({"group": shape[1] // self._width} if self._width else {})

    def cuts_groups(self, x: torch.Tensor) -> bool:
        """Whether the shards of `x` cut through a group, so that no placement row fits."""
        held = [self.given("input")[0].ranges(k)[1] for k in range(self.device_mesh.size())]
        return bool(x.numel()) and (
            is_split(x, range(2, x.ndim)) or any(ranges.blocks(self._width) is None for ranges in held)
        )

    def group_means(self, x: torch.Tensor) -> torch.Tensor:
        """The mean of each group, as [N, groups]."""
        sums = cast(dt.Tensor, _over_space(x))
        sums = sums.redistribute(placements=[p if p.is_shard(0) else dt.Replicate() for p in sums.placements])
        count: int = self._width * self.options["HxW"]
        return sums.reshape(len(x), -1, self._width).sum(2) / count

    def on_channels(self, values: torch.Tensor, ndim: int) -> torch.Tensor:
        """[N, groups] as a tensor that broadcasts to the input."""
        repeated = values.unsqueeze(2).expand(-1, -1, self._width)
        return repeated.reshape(len(values), -1, *[1] * (ndim - 2))


def _sizes(shape: Sequence[int]) -> dict[str, int]:
    return {"N": shape[0], "C": shape[1], "HxW": math.prod(shape[2:])}


def _over_space(x: torch.Tensor) -> torch.Tensor:
    return x.sum(list(range(2, x.ndim))) if x.ndim > 2 else x


def per_channel(vector: torch.Tensor, ndim: int) -> torch.Tensor:
    """Reshape a vector of channels so that it broadcasts to an input of `ndim` dims."""
    return vector.reshape(-1, *[1] * (ndim - 2))


class GroupNorm(_GroupNormBase):
    """Group norm's forward, with the mean and reciprocal deviation of each group."""

    op_type = "standard::group_norm"
    torch_ops = overloads("native_group_norm")

    def infer_output_size(self) -> int:
        return 3

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        x, (y, mean, _) = self.inputs[0], self.dry_run_metas()
        return [
            resized(y, x.shape),
            *[dt.TensorMeta.contiguous((x.shape[0], self.options["group"]), mean.dtype)] * 2,
        ]

    def placement_signature(self) -> dt.PlacementSignature:
        rules = dt.PlacementSignature.builder()
        rules.add(self.placed({"input": dt.Shard(0)}), [dt.Shard(0)] * 3, any_split=True)
        if self._width:
            channels = dt.Shard(1, block=self._width)
            inputs = self.placed({"input": channels, "weight bias": dt.Shard(0, block=self._width)})
            rules.add(inputs, [channels, dt.Shard(1), dt.Shard(1)], any_split=True)
        return rules.finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        return cast(Shards, self.rerun(inputs, **self.local_changes(inputs)))

    def decompose(self, inputs: Sequence[torch.Tensor]) -> Results:
        x, weight, bias = self.given("input weight bias", inputs)
        if not self.cuts_groups(x):
            return None
        x = widened(x)
        mean = self.group_means(x)
        level = self.on_channels(mean, x.ndim)
        scale = (self.group_means((x - level).square()) + self.options["eps"]).rsqrt()
        # As one multiplication and one addition, so that infinities come out as they do from the kernel.
        slope = self.on_channels(scale, x.ndim)
        slope = slope if weight is None else slope * per_channel(weight, x.ndim)
        offset = -slope * level if bias is None else per_channel(bias, x.ndim) - slope * level
        y = x * slope + offset
        return [cast_to_declared(*pair) for pair in zip((y, mean, scale), self.output_metas, strict=True)]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        (op,) = cls.torch_ops
        yield cls.example(op, torch.randn(2, 6, 4, 5), torch.randn(6), torch.randn(6), 2, 6, 20, 3, 1e-5)
        yield cls.example(op, torch.randn(3, 8, 5), None, None, 3, 8, 5, 2, 1e-5)

    @classmethod
    def check_hints(cls, param: TorchCall) -> dt.CheckHints:
        return dt.CheckHints(keep_values=[0], keep_layouts=range(3))


class GroupNormBackward(_GroupNormBase, Gradients):
    """The gradients of group norm's input, weight and bias."""

    op_type = "standard::group_norm_backward"
    torch_ops = overloads("native_group_norm_backward")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        shape = self.inputs[0].shape
        return self.full_size_metas(self.dry_run_metas(), [shape, shape[1:2], shape[1:2]])

    def placement_signature(self) -> dt.PlacementSignature:
        rules, batch, total = dt.PlacementSignature.builder(), dt.Shard(0), dt.Partial()
        inputs = self.placed({"grad_out input mean rstd": batch})
        rules.add(inputs, self.wanted([batch, total, total]), any_split=True)
        if self._width:
            channels, vector = dt.Shard(1, block=self._width), dt.Shard(0, block=self._width)
            inputs = self.placed({"grad_out input": channels, "mean rstd": dt.Shard(1), "weight": vector})
            rules.add(inputs, self.wanted([channels, vector, vector]), any_split=True)
        return rules.finish()

    def decompose(self, inputs: Sequence[torch.Tensor]) -> Results:
        grad, x, mean, scale, weight = self.given("grad_out input mean rstd weight", inputs)
        if not self.cuts_groups(x):
            return None
        ndim, grad, x = x.ndim, widened(grad), widened(x)
        mean, scale = (self.on_channels(widened(y), ndim) for y in (mean, scale))
        inner = grad if weight is None else grad * per_channel(weight, ndim)
        plain, weighted = (self.on_channels(self.group_means(y), ndim) for y in (inner, inner * x))
        slope = (plain * mean - weighted) * scale**3
        grad_x = inner * scale + x * slope - (slope * mean + plain * scale)
        sums, products = _over_space(grad), _over_space(grad * x)
        grad_weight = ((products - sums * mean.flatten(1)) * scale.flatten(1)).sum(0)
        return self.as_declared([grad_x, grad_weight, sums.sum(0)])

    @classmethod
    def examples(cls) -> Iterator[Example]:
        x = torch.randn(2, 6, 4, 5)
        statistics = torch.native_group_norm(x, None, None, 2, 6, 20, 3, 1e-5)[1:]
        for weight, mask in ((torch.randn(6), [True] * 3), (None, [True, False, False])):
            yield cls.example(
                cls.torch_ops[0], torch.randn_like(x), x, *statistics, weight, 2, 6, 20, 3, mask
            )

    @classmethod
    def check_hints(cls, param: TorchCall) -> dt.CheckHints:
        return dt.CheckHints(keep_values=range(1, 4), keep_layouts=range(5))
