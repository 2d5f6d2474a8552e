"""The operators that ulysses and ring attention are made of. A PartialAttention passes as three tensors."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch

import dtorch_core as dt
from dtorch_models._context_parallel.kernels import (
    PartialAttention,
    accumulation_dtype,
    attend,
    is_far,
    spread_by_later_values,
)

_Example = tuple[dt.OpParam, list[torch.Tensor | None]]


def _part_metas(shape: Sequence[int], dtype: torch.dtype, order: Sequence[int]) -> list[dt.TensorMeta]:
    sums = dt.TensorMeta.contiguous((*shape[:-1], 1), dtype)
    return [dt.TensorMeta.dense(shape, dtype, order), sums, sums]


def _conformed(x: torch.Tensor, meta: dt.TensorMeta) -> torch.Tensor:
    """A shard with the dtype and order of `meta`, copied only if it has others."""
    order = meta.dim_order
    if x.dtype == meta.dtype and x.permute(order).is_contiguous():
        return x
    return torch.empty_permuted(x.shape, order, dtype=meta.dtype, device=x.device).copy_(x)


class _Tile(NamedTuple):
    """Queries and keys that one kernel call takes, by their global indices."""

    queries: dt.Ranges
    keys: dt.Ranges
    diagonal: bool = False


def _causal_tiles(queries: dt.Ranges, keys: dt.Ranges) -> Iterator[_Tile]:
    """Cover just the keys at or before each query, with full tiles and with squares on the diagonal."""
    span = dt.Ranges.span
    for start, stop in queries:
        yield _Tile(span(start, stop), keys & span(0, start))
        for first, last in keys & span(start, stop):
            yield _Tile(span(first, last), span(first, last), diagonal=True)
            yield _Tile(span(last, stop), span(first, last))


def _take(x: torch.Tensor, dim: int, held: dt.Ranges, wanted: dt.Ranges) -> torch.Tensor:
    parts = [x.narrow(dim, start, stop - start) for start, stop in held.locate(wanted)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


@dataclass(frozen=True)
class BlockAttentionParam(dt.OpParam):
    """Each of `blocks` is the indices of some queries, and of the keys that they attend to."""

    blocks: tuple[tuple[dt.Ranges, dt.Ranges], ...]
    causal: bool
    scale: float


class BlockAttention(dt.Operator):
    """One step of ring attention, on q, k, v, a mask or None, and optionally a PartialAttention to add to.

    The blocks are in the param, so that the result does not depend on which device holds which keys.
    """

    op_type = "models::block_attention"
    param_type = BlockAttentionParam

    @property
    def mutates(self) -> Sequence[int]:
        return range(4, len(self.inputs))

    @property
    def aliases(self) -> Mapping[int, int]:
        return dict(enumerate(self.mutates))

    def check_input(self) -> None:
        if len(self.inputs) not in (4, 7) or None in (*self.inputs[:3], *self.inputs[4:]):
            raise dt.InputError(f"{self.op_type} takes q, k, v, a mask or None, and optionally three sums")
        q, k, v, mask, *sums = self.inputs
        if (
            not (q.ndim == k.ndim >= 3 and all(x.meta.numel for x in (q, k, v)))
            or (q.shape[:-3], q.shape[-1], k.shape[:-1]) != (k.shape[:-3], k.shape[-1], v.shape[:-1])
            or q.shape[-3] % k.shape[-3]
            or not (q.dtype == k.dtype == v.dtype and q.dtype.is_floating_point)
        ):
            raise dt.InputError(f"{self.op_type} cannot attend with {q}, {k} and {v}")
        scores = (*q.shape[:-1], k.shape[-2])
        if mask is not None and not (
            2 <= mask.ndim <= q.ndim
            and all(n in (1, length) for n, length in zip(mask.shape, scores[-mask.ndim :], strict=True))
            and mask.dtype in (torch.bool, torch.float32, q.dtype)
        ):
            raise dt.InputError(f"the mask {mask} does not fit attention scores of {q.dtype} {scores}")
        for queries, keys in self.param.blocks:
            if any(ranges and ranges[-1][1] > x.shape[-2] for ranges, x in ((queries, q), (keys, k))):
                raise dt.InputError(f"queries {queries} and keys {keys} lie outside scores of {scores}")
        if any((x.shape, x.dtype) != (y.shape, y.dtype) for x, y in zip(sums, self._metas(), strict=False)):
            raise dt.InputError(f"{sums} are not the sums of an earlier {self.op_type} with {q}")

    def _metas(self) -> list[dt.TensorMeta]:
        """The outputs' metas. The first has the queries' order of dims, as with torch's kernels."""
        q, _, v, *_ = self.inputs
        order = [dim for dim in q.meta.compact().dim_order if dim != q.ndim - 1]
        return _part_metas((*q.shape[:-1], v.shape[-1]), accumulation_dtype(q.dtype), [*order, q.ndim - 1])

    def infer_output_size(self) -> int:
        return 3

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        return [x.meta for x in self.inputs[4:]] or self._metas()

    def placement_signature(self) -> dt.PlacementSignature:
        (q, k, _, mask, *sums), rules = self.inputs, dt.PlacementSignature.builder()

        def add(
            queries: dt.Shard, keys: dt.Placement, derive: Callable[..., list[dt.Ranges] | None] | None = None
        ) -> None:
            varies = mask is not None and mask.ndim >= -queries.dim and mask.shape[queries.dim] > 1
            inputs = [queries, keys, keys, queries if varies else dt.Replicate(), *[queries] * len(sums)]
            rules.add(inputs, [queries] * 3, any_split=True, derive=derive)

        # Searched, since a pass over all blocks for each device and step would take the cube of the ring.
        runs = sorted([(*run, wanted) for asking, wanted in self.param.blocks for run in asking])
        reach = list(accumulate([end for _, end, _ in runs], max))

        def beside_their_keys(
            queries: dt.Ranges, keys: dt.Ranges, values: dt.Ranges, *rest: dt.Ranges
        ) -> list[dt.Ranges] | None:
            needed = [
                wanted
                for start, stop in queries
                for _, end, wanted in runs[bisect_right(reach, start) : bisect_left(runs, (stop,))]
                if end > start
            ]
            alike = keys == values and all(held == queries for held in rest)
            return [queries] * 3 if alike and all(wanted & keys == wanted for wanted in needed) else None

        for dim in range(-q.ndim, -3):
            add(dt.Shard(dim), dt.Shard(dim))
        add(dt.Shard(-3, block=q.shape[-3] // k.shape[-3]), dt.Shard(-3))
        add(dt.Shard(-2), dt.Replicate())
        add(dt.Shard(-2), dt.Shard(-2), beside_their_keys)
        return rules.finish()

    def _tiles(self, held: dt.Ranges) -> list[_Tile]:
        """The tiles of the queries in `held`. Each one's queries are neighbours in the shard."""
        tiles: list[_Tile] = []
        for queries, keys in self.param.blocks:
            if self.param.causal:
                tiles += _causal_tiles(queries & held, keys)
            else:
                tiles += [_Tile(held.pick(dt.Ranges([run])), keys) for run in held.locate(queries & held)]
        return [tile for tile in tiles if tile.queries and tile.keys]

    def compute(self, inputs: Sequence[Any], shard: dt.ShardInfo) -> list[torch.Tensor]:
        q, k, v, mask, *sums = inputs
        if not q.numel():
            return sums or [
                q.new_empty(shape, dtype=accumulation_dtype(q.dtype)) for shape in shard.output_shapes
            ]
        held, held_keys = shard.input_ranges[0][-2], shard.input_ranges[1][-2]
        result, tiles = PartialAttention(*sums) if sums else None, self._tiles(held)
        far = bool(tiles) and is_far(mask)
        for queries, keys, diagonal in tiles:
            window = mask
            if mask is not None and self.inputs[3].shape[-2] > 1:
                window = _take(window, -2, held, queries)
            if mask is not None and mask.shape[-1] > 1:
                window = _take(window, -1, shard.input_ranges[3][-1], keys)
            block = _take(q, -2, held, queries), _take(k, -2, held_keys, keys), _take(v, -2, held_keys, keys)
            exact = far or (self.param.causal and is_far(window))  # the mask's other keys may not count
            part = attend(*block, window, diagonal, self.param.scale, exact)
            if result is None and queries == held:
                result = PartialAttention(*map(_conformed, part, self.output_metas))
            else:
                result = result or self._empty_result(shard)
                result.rows(held.locate(queries).start, queries.size).merge(part)
        result = result or self._empty_result(shard)
        if self.param.causal and v.is_cpu and v.numel() and not v.sum().isfinite():
            self._spread_later_values(result.output, v, held, held_keys)
        return list(result)

    def _spread_later_values(
        self, output: torch.Tensor, v: torch.Tensor, held: dt.Ranges, held_keys: dt.Ranges
    ) -> None:
        for asking, keys in self.param.blocks:
            if (queries := asking & held) and keys:
                values, rows = _take(v, -2, held_keys, keys), held.locate(queries).indices(v.device)
                nans = spread_by_later_values(values, queries.indices(v.device), keys.indices(v.device))
                nans = nans.repeat_interleave(output.shape[-3] // v.shape[-3], -3)
                output[..., rows, :] = output[..., rows, :].masked_fill(nans, math.nan)

    def _empty_result(self, shard: dt.ShardInfo) -> PartialAttention:
        def allocate(shape: Sequence[int], meta: dt.TensorMeta) -> torch.Tensor:
            return torch.empty_permuted(shape, meta.dim_order, dtype=meta.dtype, device=shard.device)

        return PartialAttention(*map(allocate, shard.output_shapes, self.output_metas)).clear()

    def cost(self) -> dt.Cost:
        q, _, v, *_ = self.inputs
        tiles = self._tiles(dt.Ranges.span(0, q.shape[-2]))
        pairs = sum(tile.queries.size * tile.keys.size for tile in tiles)
        flops = 2 * math.prod(q.shape[:-2]) * pairs * (q.shape[-1] + v.shape[-1])
        return super().cost()._replace(flops=flops)

    @classmethod
    def examples(cls) -> Iterator[_Example]:
        first, second = dt.Ranges.span(0, 3), dt.Ranges.span(3, 6)
        own, whole = ((first, first), (second, second)), ((first | second,) * 2,)

        def qkv(heads: int, width: int = 8) -> list[torch.Tensor]:
            return [torch.randn(2, 4, 6, 8), torch.randn(2, heads, 6, 8), torch.randn(2, heads, 6, width)]

        sums = [torch.randn(2, 4, 6, 8), torch.randn(2, 4, 6, 1), torch.rand(2, 4, 6, 1) + 1]
        yield BlockAttentionParam(own, False, 0.5), [*qkv(2), torch.rand(2, 1, 6, 6) > 0.5]
        yield BlockAttentionParam(whole, True, 0.5), [*qkv(4, width=3), None]
        yield BlockAttentionParam(own, True, 0.5), [*qkv(2), torch.randn(2, 4, 1, 6), *sums]

    @classmethod
    def check_hints(cls, param: dt.OpParam) -> dt.CheckHints:
        return dt.CheckHints(finite=True, keep_values=(5, 6))


@dataclass(frozen=True)
class MergeAttentionParam(dt.OpParam):
    count: int


class MergeAttention(dt.Operator):
    """Merges `count` partial attentions of the same queries, concatenated along the queries' dim."""

    op_type = "models::merge_attention"
    param_type = MergeAttentionParam

    def check_input(self) -> None:
        output, *sums = self.inputs
        if (
            output.ndim < 2
            or self.param.count < 1
            or output.shape[-2] % self.param.count
            or output.dtype not in (torch.float32, torch.float64)
            or [(x.shape, x.dtype) for x in sums] != [((*output.shape[:-1], 1), output.dtype)] * 2
        ):
            raise dt.InputError(f"{self.inputs} are not {self.param.count} parts of an attention")

    def infer_output_size(self) -> int:
        return 3

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        output = self.inputs[0]
        *leading, length, width = output.shape
        return _part_metas((*leading, length // self.param.count, width), output.dtype, range(output.ndim))

    def placement_signature(self) -> dt.PlacementSignature:
        rules = dt.PlacementSignature.builder()
        for dim in range(self.inputs[0].ndim - 2):
            rules.add([dt.Shard(dim)] * 3, [dt.Shard(dim)] * 3, any_split=True)
        return rules.finish()

    def compute(self, inputs: Sequence[Any], shard: dt.ShardInfo) -> list[torch.Tensor]:
        parts, length = PartialAttention(*inputs), shard.output_shapes[0][-2]
        result = PartialAttention(
            *[x.clone(memory_format=torch.contiguous_format) for x in parts.rows(0, length)]
        )
        for index in range(1, self.param.count):
            result.merge(parts.rows(index * length, length))
        return list(result)

    @classmethod
    def examples(cls) -> Iterator[_Example]:
        yield (
            MergeAttentionParam(3),
            [torch.randn(2, 4, 6, 8), torch.randn(2, 4, 6, 1), torch.rand(2, 4, 6, 1) + 1],
        )

    @classmethod
    def check_hints(cls, param: dt.OpParam) -> dt.CheckHints:
        return dt.CheckHints(keep_values=(1, 2))


@dataclass(frozen=True)
class RepeatHeadsParam(dt.OpParam):
    repeats: int


class RepeatHeads(dt.Operator):
    """`repeat_interleave` of dim -3. Torch's is made of views, which confuse sharded dims of length 1."""

    op_type = "models::repeat_heads"
    param_type = RepeatHeadsParam

    def check_input(self) -> None:
        if self.inputs[0].ndim < 3 or self.param.repeats < 1:
            raise dt.InputError(f"cannot repeat the heads of {self.inputs[0]} {self.param.repeats} times")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        *batch, heads, length, width = self.inputs[0].shape
        shape = (*batch, heads * self.param.repeats, length, width)
        return [dt.TensorMeta.contiguous(shape, self.inputs[0].dtype)]

    def placement_signature(self) -> dt.PlacementSignature:
        rules = dt.PlacementSignature.builder()
        for dim in range(-self.inputs[0].ndim, 0):
            block = self.param.repeats if dim == -3 else 1
            rules.add([dt.Shard(dim)], [dt.Shard(dim, block=block)], any_split=True)
        return rules.finish()

    def compute(self, inputs: Sequence[Any], shard: dt.ShardInfo) -> list[torch.Tensor]:
        return [inputs[0].repeat_interleave(self.param.repeats, -3).contiguous()]

    @classmethod
    def examples(cls) -> Iterator[_Example]:
        yield RepeatHeadsParam(2), [torch.randn(2, 3, 5, 4)]
