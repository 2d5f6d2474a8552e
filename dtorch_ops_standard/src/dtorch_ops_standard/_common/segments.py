"""Operators on segments, the runs of a dim that lie on one device, so that only summaries are exchanged."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, cast

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, Shards, as_input_errors
from dtorch_ops_standard._common.shapes import count_before, wrap_dim


def bounds_of(x: dt.Operand, dim: int) -> tuple[int, ...]:
    """The indices of a dim at which it passes from one device to another, with both its ends."""
    held = (x.ranges(device)[dim] for device in range(x.device_mesh.size()))
    return tuple(sorted({0, *(index for ranges in held for pair in ranges for index in pair)}))


def gathered(tensor: torch.Tensor, dims: Iterable[int]) -> torch.Tensor:
    """Make some dims whole. In a decomposition this is explicit, so `strict` allows it."""
    wanted, x = set(dims), cast(dt.Tensor, tensor)
    placements = [dt.Replicate() if any(map(p.is_shard, wanted)) else p for p in x.placements]
    return x.redistribute(placements=placements)


@dataclass(frozen=True)
class SegmentsParam(dt.OpParam):
    """The segments lie between neighbouring `bounds` of `dim`."""

    dim: int
    bounds: tuple[int, ...]


class BySegment(dt.Operator):
    """Maps each segment of the first input to `width` indices of each output. Other inputs are summaries."""

    def width(self, length: int) -> int:
        """How many indices of each output a segment of this length gives."""
        raise NotImplementedError

    def segment(self, part: torch.Tensor, number: int, *summaries: torch.Tensor) -> Sequence[torch.Tensor]:
        """The outputs for segment `number`, whose values are `part`."""
        raise NotImplementedError

    def check_input(self) -> None:
        x, bounds = self.inputs[0], self.param.bounds
        if not x.ndim or wrap_dim(self.param.dim, x.ndim) != self.param.dim:
            raise dt.InputError(f"{self.op_type} needs a dim of its input, counted from 0")
        self.spans = list(pairwise(bounds))
        if (
            not self.spans
            or any(a >= b for a, b in self.spans)
            or bounds[0]
            or bounds[-1] != x.shape[self.param.dim]
        ):
            raise dt.InputError(f"{bounds} do not cut dim {self.param.dim} of shape {list(x.shape)}")
        self._places = list(pairwise(accumulate((self.width(b - a) for a, b in self.spans), initial=0)))

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        shape = list(self.inputs[0].shape)
        shape[self.param.dim] = self._places[-1][1]
        with as_input_errors():
            results = self.segment(*self._tiny())
        return [dt.TensorMeta.contiguous(shape, y.dtype) for y in results]

    def _tiny(self) -> list[Any]:
        first, *others = (torch.ones([1] * x.ndim, dtype=x.dtype, device="cpu") for x in self.inputs)
        return [first, 0, *others]

    def _numbers(self, held: dt.Ranges) -> list[int]:
        return [k for k, (a, b) in enumerate(self.spans) if any(c <= a and b <= d for c, d in held)]

    def placement_signature(self) -> dt.PlacementSignature:
        rules, others, count = dt.PlacementSignature.builder(), len(self.inputs) - 1, self.infer_output_size()

        def derive(held: dt.Ranges) -> list[dt.Ranges] | None:
            numbers = self._numbers(held)
            whole = dt.Ranges(self.spans[k] for k in numbers) == held
            return [dt.Ranges(self._places[k] for k in numbers)] * count if whole else None

        for dim in range(self.inputs[0].ndim):
            own = dt.Shard(dim)
            if dim == self.param.dim:
                rules.add([own, *[dt.Replicate()] * others], [own] * count, any_split=True, derive=derive)
            else:
                rules.add([own] * (1 + others), [own] * count, any_split=True)
        return rules.finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        (x, *summaries), dim = inputs, self.param.dim
        held, results = shard.input_ranges[0][dim], []
        for number in self._numbers(held):
            start, stop = self.spans[number]
            results.append(
                self.segment(x.narrow(dim, count_before(held, start), stop - start), number, *summaries)
            )
        return [
            parts[0] if len(parts) == 1 else torch.cat(parts, dim) for parts in zip(*results, strict=True)
        ]


@dataclass(frozen=True)
class SegmentTotalsParam(SegmentsParam):
    """`function` is "sum", "prod", "logsumexp", or "norm" with its `order`."""

    function: str
    order: float = 2


def total(x: torch.Tensor, function: str, dims: Sequence[int], order: float = 2) -> torch.Tensor:
    """Reduce over some dims, and keep them. Each function may be applied again to its own results."""
    if function == "norm":
        return cast(torch.Tensor, torch.linalg.vector_norm(x, order, dims, keepdim=True))
    if function != "prod":
        return cast(torch.Tensor, getattr(torch, function)(x, dims, keepdim=True))
    for dim in dims:
        x = x.prod(dim, keepdim=True)
    return x


class SegmentTotals(BySegment):
    """Reduces each segment to one value."""

    op_type = "standard::segment_totals"
    param_type = SegmentTotalsParam
    traceable = True

    def width(self, length: int) -> int:
        return 1

    def segment(self, part: torch.Tensor, number: int, *summaries: torch.Tensor) -> Sequence[torch.Tensor]:
        return [total(part, self.param.function, [self.param.dim], self.param.order)]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for function in ("sum", "prod", "logsumexp", "norm"):
            yield SegmentTotalsParam(1, (0, 2, 3, 4, 6), function), [torch.randn(4, 6)]
