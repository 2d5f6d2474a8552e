"""Reductions. Over a sharded dim, each device reduces its shard and the result is a Partial."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, Results, Shards, TorchOperator, aten, overloads
from dtorch_ops_standard._common.shapes import is_half, is_sharded, reduced, wrap_dim

_COMBINED_BY = {
    "sum": "sum", "mean": "sum", "nansum": "sum", "count_nonzero": "sum",
    "amax": "max", "max": "max", "any": "max",
    "amin": "min", "min": "min", "all": "min",
}  # fmt: skip


class Reduction(TorchOperator):
    """A family that reduces its one input over `dim`, with `keepdim`. Only the other dims may be sharded."""

    @cached_property
    def dims(self) -> list[int]:
        ndim, given = self.inputs[0].ndim, self.options.get("dim")
        if given is None or (given == [] and self.op_name not in ("any", "all")):
            return list(range(ndim))
        return sorted(wrap_dim(dim, ndim) for dim in ([given] if isinstance(given, int) else given) if ndim)

    @cached_property
    def kept(self) -> dict[int, int]:
        """Where each dim that is not reduced lies in the result."""
        others = [dim for dim in range(self.inputs[0].ndim) if dim not in self.dims]
        return {dim: dim if self.options.get("keepdim") else at for at, dim in enumerate(others)}

    @cached_property
    def _dtypes(self) -> list[torch.dtype]:
        result = self.probe()
        return [y.dtype for y in ([result] if isinstance(result, torch.Tensor) else result)]

    def infer_output_size(self) -> int:
        return len(self._dtypes)

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        dtypes, lengths, keepdim = self._dtypes, enumerate(self.inputs[0].shape), self.options.get("keepdim")
        shape = [length if dim in self.kept else 1 for dim, length in lengths if keepdim or dim in self.kept]
        return [dt.TensorMeta.contiguous(shape, dtype) for dtype in dtypes]

    def kept_rows(self) -> Any:
        rules = dt.PlacementSignature.builder()
        for dim, at in self.kept.items():
            rules.add([dt.Shard(dim)], [dt.Shard(at)] * len(self._dtypes), any_split=True)
        return rules

    def placement_signature(self) -> dt.PlacementSignature:
        signature: dt.PlacementSignature = self.kept_rows().finish()
        return signature


def extreme(dtype: torch.dtype, largest: bool) -> float:
    """The value that no other of this dtype exceeds, or falls below."""
    if dtype.is_floating_point:
        return math.inf if largest else -math.inf
    if dtype == torch.bool:
        return largest
    return torch.iinfo(dtype).max if largest else torch.iinfo(dtype).min


class Reduce(Reduction):
    """Sums, means, maxima and the other reductions that a Partial can finish."""

    op_type = "standard::reduce"
    torch_ops = overloads("""
        sum sum.dim_IntList mean mean.dim amax amin max min any any.dim any.dims all all.dim all.dims
        nansum count_nonzero count_nonzero.dim_IntList
    """)

    def placement_signature(self) -> dt.PlacementSignature:
        (x,), dtype, rules = self.inputs, self._dtypes[0], self.kept_rows()
        pending = dt.Partial(_COMBINED_BY[self.op_name])
        self._count = math.prod(x.shape[dim] for dim in self.dims)
        if self._count and not (pending.reduce_op == "sum" and is_half(dtype)):
            for dim in self.dims:
                rules.add([dt.Shard(dim)], [pending], any_split=True)
        tests = self.op_name in ("any", "all") and dtype != torch.bool
        if x.dtype == dtype and not tests and self.op_name not in ("nansum", "count_nonzero"):
            rules.add([pending], [pending])
        signature: dt.PlacementSignature = rules.finish()
        return signature

    def decompose(self, inputs: Sequence[torch.Tensor]) -> Results:
        """Half-precision parts would each be rounded, and could overflow, so they are summed in float32."""
        (x,), dtype = inputs, self._dtypes[0]
        if not (
            is_half(dtype)
            and _COMBINED_BY[self.op_name] == "sum"
            and self._count
            and is_sharded(x, self.dims)
        ):
            return None
        function = getattr(torch, self.op_name)
        source = x if self.op_name == "mean" else x.to(dtype)
        return reduced(
            function(source, self.dims, bool(self.options.get("keepdim")), dtype=torch.float32)
        ).to(dtype)

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        x, dtype = inputs[0], self._dtypes[0]
        count = math.prod([x.shape[dim] for dim in self.dims])
        if count == self._count:
            return [self.call(inputs)]
        if self.op_name == "mean":
            return [x.sum(self.dims, bool(self.options.get("keepdim")), dtype=dtype).div_(self._count)]
        if count or self.op_name not in ("amax", "amin", "max", "min"):
            return [self.call(inputs)]
        neutral = extreme(dtype, largest=_COMBINED_BY[self.op_name] == "min")
        return [x.new_full(shard.output_shapes[0], neutral)]

    def specialize(self, shard: dt.ShardInfo) -> Callable[..., torch.Tensor] | None:
        whole = math.prod([shard.input_shapes[0][dim] for dim in self.dims]) == self._count
        return self.direct if whole else None

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for op in overloads("sum mean max min nansum count_nonzero"):
            yield cls.example(op, torch.randn(4, 6))
        for op in overloads("sum.dim_IntList mean.dim amax amin nansum"):
            yield cls.example(op, torch.randn(3, 4, 6), [0, -1])
            yield cls.example(op, torch.randn(4, 6), [1], True)
        for op in overloads("sum.dim_IntList amax any.dims all.dims count_nonzero.dim_IntList"):
            yield cls.example(op, torch.randint(-2, 3, (4, 6)), [0])
            yield cls.example(op, torch.rand(4, 6) > 0.5, [1])
        for op in overloads("any all"):
            yield cls.example(op, torch.rand(4, 6) > 0.5)
        for op in overloads("any.dim all.dim"):
            yield cls.example(op, torch.rand(4, 6) > 0.5, -1, True)
        yield cls.example(aten.sum.default, torch.randn(4, 6), dtype=torch.float64)


class ArgExtreme(Reduction):
    """`argmax`, `argmin`, and `max` and `min` with their indices."""

    op_type = "standard::arg_extreme"
    torch_ops = overloads("argmax argmin max.dim min.dim")

    def decompose(self, inputs: Sequence[torch.Tensor]) -> Results:
        """Reduce to the extreme value, then to the first position that holds it."""
        (x,) = inputs
        if not is_sharded(x, self.dims) or not x.numel():
            return None
        x, shape = reduced(x), self.output_metas[0].shape
        best = reduced((torch.amax if "max" in self.op_name else torch.amin)(x, self.dims, keepdim=True))
        place = reduced(dt.call(FirstMatchParam(tuple(self.dims)), x, best)).view(shape)
        return place if self.op_name.startswith("arg") else (best.view(shape), place)

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for op in overloads("argmax argmin"):
            yield cls.example(op, torch.randn(4, 6))
        for op in cls.torch_ops:
            yield cls.example(op, torch.randint(0, 3, (3, 4, 6)), 1)
            yield cls.example(op, torch.randn(4, 6), -1, True)


@dataclass(frozen=True)
class FirstMatchParam(dt.OpParam):
    dims: tuple[int, ...]


class FirstMatch(dt.Operator):
    """The first global position, flattened over `dims`, where x equals a value that has length 1 on them.

    NaN matches NaN. Where nothing matches, the result is the largest int64.
    """

    op_type = "standard::first_match"
    param_type = FirstMatchParam

    def check_input(self) -> None:
        (x, value), dims = self.inputs, self.param.dims
        if not dims or len(set(dims) & set(range(x.ndim))) != len(dims):
            raise dt.InputError(f"{dims} are not distinct dims of {x.shape}, counted from 0")
        if value.shape != tuple(
            1 if dim in self.param.dims else length for dim, length in enumerate(x.shape)
        ):
            raise dt.InputError(f"{value.shape} is not {x.shape} reduced over {self.param.dims}")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        return [dt.TensorMeta.contiguous(self.inputs[1].shape, torch.int64)]

    def placement_signature(self) -> dt.PlacementSignature:
        rules = dt.PlacementSignature.builder()
        for dim in range(self.inputs[0].ndim):
            if dim in self.param.dims:
                rules.add([dt.Shard(dim), dt.Replicate()], [dt.Partial("min")], any_split=True)
            else:
                rules.add([dt.Shard(dim)] * 2, [dt.Shard(dim)], any_split=True)
        return rules.finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        (x, value), never = inputs, torch.iinfo(torch.int64).max
        if not x.numel():
            return [torch.full(value.shape, never, device=shard.device)]
        position = torch.zeros((), dtype=torch.int64, device=shard.device)
        for dim in self.param.dims:
            indices = shard.input_ranges[0][dim].indices(shard.device).view(-1, *[1] * (x.ndim - dim - 1))
            position = position * self.inputs[0].shape[dim] + indices
        matches = (x == value) | ((x != x) & (value != value))
        return [torch.where(matches, position, never).amin(self.param.dims, keepdim=True)]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield FirstMatchParam((1,)), [torch.randint(0, 3, (4, 6)), torch.randint(0, 3, (4, 1))]
        yield FirstMatchParam((0, 2)), [torch.randint(0, 3, (3, 4, 6)), torch.randint(0, 3, (1, 4, 1))]
