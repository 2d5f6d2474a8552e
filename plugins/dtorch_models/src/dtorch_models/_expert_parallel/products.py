"""The operators that multiply tokens by the experts that they were routed to.

Experts belong to owners, in order. Tokens have shape `[groups, owners, rows, features]`, where a group is
a part of the batch that stays within one set of owners. An owner's rows are sorted by expert, and
`counts[group, owner]` has the number for each of its experts. Rows beyond those are padding.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F

import dtorch_core as dt
from dtorch_models._patches.experts import has_grouped_mm

_ALIGNMENT = 16  # bytes, of every row that torch's grouped product reads or writes
_GROUPED_TYPES = (torch.float32, torch.bfloat16, torch.float16)

_Example = tuple[dt.OpParam, list[torch.Tensor | None]]


@dataclass(frozen=True)
class _ExpertsParam(dt.OpParam):
    experts: tuple[int, ...]  # how many each owner has
    routed: int  # the rows in all that are not padding. Only the cost depends on it


@dataclass(frozen=True)
class ExpertLinearParam(_ExpertsParam):
    pass


@dataclass(frozen=True)
class ExpertOuterParam(_ExpertsParam):
    pass


def _spans(ends: torch.Tensor) -> Iterator[slice]:
    return (slice(start, stop) for start, stop in pairwise([0, *ends.tolist()]))


class _ExpertProduct(dt.Operator):
    """Its inputs start with tokens, a second factor and the counts."""

    def check_input(self) -> None:
        (x, _, counts), experts = self.inputs[:3], self.param.experts
        floats = {each.dtype for k, each in enumerate(self.inputs) if each is not None and k != 2}
        if len(floats) != 1 or not x.dtype.is_floating_point or counts.dtype != torch.int64:
            raise dt.InputError(f"{self.op_type} needs one float type and int64 counts, not {self.inputs}")
        if min(experts, default=0) < 1 or self.param.routed < 0:
            raise dt.InputError(f"{self.op_type} needs an expert for each owner, not {self.param}")
        if x.ndim != 4 or counts.shape != (*x.shape[:2], max(experts)) or x.shape[1] != len(experts):
            raise dt.InputError(f"tokens {x.shape} and counts {counts.shape} do not fit {self.param}")

    @cached_property
    def _firsts(self) -> list[int]:
        return [0, *accumulate(self.param.experts)]

    def _experts_of(self, owners: dt.Ranges) -> dt.Ranges:
        return dt.Ranges((self._firsts[start], self._firsts[stop]) for start, stop in owners)

    @cached_property
    def traceable(self) -> bool:
        """Whether torch's grouped product takes every shard. A loop in its place has to read the counts."""
        (x, other), mesh = self.inputs[:2], self.device_mesh
        if x.dtype not in _GROUPED_TYPES or (mesh.device_type == "cuda" and not has_grouped_mm()):
            return False
        features = [(x, -1), (other, -1), *([(other, -2)] if other.ndim == 3 else [])]
        sizes = {each.ranges(device)[dim].size for each, dim in features for device in range(mesh.size())}
        return bool(x.shape[2]) and all(size and not size * x.dtype.itemsize % _ALIGNMENT for size in sizes)

    def _blocks(
        self, counts: torch.Tensor, shard: dt.ShardInfo
    ) -> Iterator[tuple[tuple[int, int], slice, torch.Tensor]]:
        """For each group and owner in a shard: its index, its experts there, and the ends of their rows."""
        ends = counts.clamp(min=0).cumsum(-1).clamp(max=self.inputs[0].shape[2]).int()
        sizes = [size for start, stop in shard.input_ranges[0][1] for size in self.param.experts[start:stop]]
        for group in range(len(counts)):
            for owner, (first, last) in enumerate(pairwise([0, *accumulate(sizes)])):
                yield (group, owner), slice(first, last), ends[group, owner, : last - first].contiguous()

    @classmethod
    def check_hints(cls, param: Any) -> dt.CheckHints:
        return dt.CheckHints(params={"experts": []})


class ExpertLinear(_ExpertProduct):
    """Each token times its expert's matrix, of `[experts, outputs, inputs]`, plus its expert's bias."""

    op_type = "models::expert_linear"
    param_type = ExpertLinearParam

    def infer_output_meta(self) -> list[dt.TensorMeta]:
        x, weight, _, bias = self.inputs
        if weight.ndim != 3 or weight.shape[::2] != (sum(self.param.experts), x.shape[-1]):
            raise dt.InputError(f"weights {weight.shape} do not fit tokens {x.shape} and {self.param}")
        if bias is not None and bias.shape != weight.shape[:2]:
            raise dt.InputError(f"biases {bias.shape} do not fit weights {weight.shape}")
        return [dt.TensorMeta.contiguous((*x.shape[:3], weight.shape[1]), x.dtype)]

    def placement_signature(self) -> dt.PlacementSignature:
        def by_owner(owners: dt.Ranges, experts: dt.Ranges, counted: dt.Ranges, *bias: dt.Ranges) -> Any:
            fits = counted == owners and {experts, *bias} == {self._experts_of(owners)}
            return [owners] if fits else None

        rules, whole, S = dt.PlacementSignature.builder(), dt.Replicate(), dt.Shard
        rules.add([S(0), whole, S(0), whole], [S(0)], any_split=True)
        rules.add([S(1), S(0), S(1), S(0)], [S(1)], derive=by_owner)
        rules.add([whole, S(1), whole, S(1)], [S(3)], any_split=True)
        return rules.add([S(3), S(2), whole, dt.Partial()], [dt.Partial()], any_split=True).finish()

    def compute(self, inputs: Sequence[Any], shard: dt.ShardInfo) -> list[torch.Tensor]:
        x, weight, counts, bias = inputs
        if self.traceable and not weight.mT.is_contiguous():
            weight = weight.contiguous()
        results, rows = [], torch.arange(x.shape[2], dtype=torch.int32, device=x.device)
        for at, experts, ends in self._blocks(counts, shard):
            if self.traceable:
                y = F.grouped_mm(x[at].contiguous(), weight[experts].mT, offs=ends)
            else:
                y = x.new_empty(x.shape[2], weight.shape[1])
                for span, matrix in zip(_spans(ends), weight[experts], strict=True):
                    y[span] = x[at][span] @ matrix.T
            if bias is not None:
                y += bias[experts].index_select(0, torch.searchsorted(ends[:-1], rows, right=True))
            results.append(y.masked_fill_((rows >= ends[-1])[:, None], 0))
        return [(results[0] if len(results) == 1 else torch.stack(results)).view(shard.output_shapes[0])]

    def backward(self, grads: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        (grad,), (x, weight, counts, bias) = grads, inputs
        outer = ExpertOuterParam(self.param.experts, self.param.routed)
        found: list[Any] = [None] * 4
        if x.requires_grad:
            found[0] = dt.call(self.param, grad, weight.mT, counts, None)
        if weight.requires_grad and weight.stride(1) == 1:  # a gradient in the weight's order needs no copy
            found[1] = dt.call(outer, x, grad, counts).mT
        elif weight.requires_grad:
            found[1] = dt.call(outer, grad, x, counts)
        if bias is not None and bias.requires_grad:
            ones = torch.ones_like(counts[..., :1, None], dtype=x.dtype)
            aligned = ones.expand(*x.shape[:3], _ALIGNMENT // x.element_size())
            found[3] = dt.call(outer, grad, aligned, counts)[..., 0]
        return found

    def cost(self) -> dt.Cost:
        _, outputs, inputs = self.inputs[1].shape
        return super().cost()._replace(flops=2 * self.param.routed * outputs * inputs)

    @classmethod
    def examples(cls) -> Iterator[_Example]:
        x, counts = torch.randn(2, 2, 5, 8), torch.tensor([[[2, 3], [0, 4]], [[1, 0], [2, 1]]])
        yield ExpertLinearParam((2, 2), 13), [x, torch.randn(4, 16, 8), counts, torch.randn(4, 16)]
        yield ExpertLinearParam((2, 1), 8), [x, torch.randn(3, 8, 6).mT, counts, None]


class ExpertOuter(_ExpertProduct):
    """For each expert, the sum over its tokens of the outer product of two vectors: a weight's gradient."""

    op_type = "models::expert_outer"
    param_type = ExpertOuterParam

    def infer_output_meta(self) -> list[dt.TensorMeta]:
        a, b, _ = self.inputs
        if b.ndim != 4 or a.shape[:3] != b.shape[:3]:
            raise dt.InputError(f"{self.op_type} needs the same tokens twice, not {a.shape} and {b.shape}")
        return [dt.TensorMeta.contiguous((sum(self.param.experts), a.shape[3], b.shape[3]), a.dtype)]

    def placement_signature(self) -> dt.PlacementSignature:
        def by_owner(*owners: dt.Ranges) -> list[dt.Ranges] | None:
            return [self._experts_of(owners[0])] if len(set(owners)) == 1 else None

        rules, whole, S = dt.PlacementSignature.builder(), dt.Replicate(), dt.Shard
        rules.add([S(0)] * 3, [dt.Partial()], any_split=True)
        rules.add([S(1)] * 3, [S(0)], derive=by_owner)
        rules.add([S(3), whole, whole], [S(1)], any_split=True)
        return rules.add([whole, S(3), whole], [S(2)], any_split=True).finish()

    def compute(self, inputs: Sequence[Any], shard: dt.ShardInfo) -> list[torch.Tensor]:
        a, b, counts = inputs
        sums: dict[int, torch.Tensor] = {}
        for at, _, ends in self._blocks(counts, shard):
            if self.traceable:
                y = F.grouped_mm(a[at].contiguous().T, b[at].contiguous(), offs=ends)
            else:
                y = torch.stack([a[at][span].T @ b[at][span] for span in _spans(ends)])
            sums[at[1]] = sums[at[1]].add_(y) if at[1] in sums else y
        if not sums:
            return [a.new_zeros(shard.output_shapes[0])]
        return [sums[0] if len(sums) == 1 else torch.cat(list(sums.values()))]

    def backward(self, grads: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        (grad,), (a, b, counts) = grads, inputs
        linear = ExpertLinearParam(self.param.experts, self.param.routed)
        return [dt.call(linear, b, grad, counts, None), dt.call(linear, a, grad.mT, counts, None), None]

    def cost(self) -> dt.Cost:
        a, b, _ = self.inputs
        return super().cost()._replace(flops=2 * self.param.routed * a.shape[3] * b.shape[3])

    @classmethod
    def examples(cls) -> Iterator[_Example]:
        a, counts = torch.randn(2, 2, 5, 8), torch.tensor([[[2, 3], [0, 4]], [[1, 0], [2, 1]]])
        yield ExpertOuterParam((2, 2), 13), [a, torch.randn(2, 2, 5, 16), counts]
        yield ExpertOuterParam((2, 1), 8), [a, torch.randn(2, 2, 5, 6), counts]
