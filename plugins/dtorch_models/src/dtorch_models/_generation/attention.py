"""Attention over a KV cache of fixed size, whose filled part is told by a mask or by a table of pages."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import ClassVar

import torch

import dtorch_core as dt
from dtorch_models._generation import native

_BATCH, _HEADS = 0, 1
_NATIVE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_Attend = Callable[..., torch.Tensor]

PAGE = 16
"""The tokens in a page."""


@dataclass(frozen=True)
class CacheAttentionParam(dt.OpParam):
    scale: float


def _varies(visible: torch.Tensor | dt.Operand, dim: int) -> bool:
    """Whether a mask, a page table or positions differ along the batch, or along the heads."""
    return visible.shape[dim] > 1 and (dim == _BATCH or visible.ndim == 4)


def _aligned(x: torch.Tensor) -> torch.Tensor:
    """CUDA's efficient kernel refuses an odd stride even on a dim of length 1."""
    if not x.is_cuda:
        return x
    outer = [x.shape[-1] if n == 1 else step for n, step in zip(x.shape[:-1], x.stride(), strict=False)]
    return x.as_strided(x.shape, (*outer, x.stride(-1)))


class CacheAttention(dt.Operator):
    """Attention of one step over a fixed cache.

    The inputs are q, k, v and a mask, all of 4 dims. Each KV head serves a run of query heads.

    The keys and values that the mask hides must be finite, so a kernel need not read them.
    """

    op_type = "models::cache_attention"
    param_type: ClassVar[type[dt.OpParam]] = CacheAttentionParam
    traceable = True

    @staticmethod
    def fits(*inputs: torch.Tensor | dt.Operand | None) -> bool:
        given = [x for x in inputs if x is not None and x.ndim == 4 and all(x.shape)]
        if not len(given) == len(inputs) == 4:
            return False
        q, k, v, mask = given
        scores = (*q.shape[:-1], k.shape[-2])
        return (
            q.dtype.is_floating_point
            and q.dtype == k.dtype == v.dtype
            and mask.dtype in (torch.bool, q.dtype)
            and (q.shape[_BATCH], q.shape[-1], k.shape[:-1]) == (k.shape[_BATCH], k.shape[-1], v.shape[:-1])
            and not q.shape[_HEADS] % k.shape[_HEADS]
            and all(n in (1, length) for n, length in zip(mask.shape, scores, strict=True))
        )

    def check_input(self) -> None:
        if not self.fits(*self.inputs):
            raise dt.InputError(f"the inputs of {self.op_type} do not fit each other: {self.inputs}")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        q, _, v, *_ = self.inputs
        return [dt.TensorMeta.contiguous((*q.shape[:-1], v.shape[-1]), q.dtype)]

    def placement_signature(self) -> dt.PlacementSignature:
        (q, k, _, *visible), rules = self.inputs, dt.PlacementSignature.builder()
        ways: list[tuple[dt.Shard, dt.Placement]] = [
            (dt.Shard(_BATCH, block=q.shape[_BATCH] // k.shape[_BATCH]), dt.Shard(_BATCH)),
            (dt.Shard(_HEADS, block=q.shape[_HEADS] // k.shape[_HEADS]), dt.Shard(_HEADS)),
        ]
        if k.shape[_HEADS] < q.shape[_HEADS]:
            ways.append((dt.Shard(_HEADS), dt.Replicate()))
        for queries, keys in ways:
            masked = [queries if _varies(x, queries.dim) else dt.Replicate() for x in visible]
            rules.add([queries, keys, keys, *masked], [queries], any_split=True)
        return rules.finish()

    def compute(self, inputs: Sequence[torch.Tensor], shard: dt.ShardInfo) -> list[torch.Tensor]:
        return [self.by_kv_head(self._attend, shard)(*inputs)]

    def _attend(self, *inputs: torch.Tensor) -> torch.Tensor:
        """The heads of a group become more queries of their KV head, so the cache is not repeated."""
        q, k, v, mask = inputs
        grouped = (*k.shape[:2], -1)
        if mask.shape[1:3] != (1, 1):
            mask = mask.expand(*q.shape[:-1], -1).reshape(*grouped, mask.shape[-1])
        queries, k, v = map(_aligned, (q.reshape(*grouped, q.shape[-1]), k, v))
        output = torch.nn.functional.scaled_dot_product_attention(queries, k, v, mask, scale=self.param.scale)
        return output.reshape(*q.shape[:-1], v.shape[-1]).contiguous()

    def attend_natively(self, *inputs: torch.Tensor) -> torch.Tensor:
        """The native pack's attention, told to skip the keys that the mask hides."""
        attention = torch.ops.dtorch_native.attention.default
        output: torch.Tensor = attention(*inputs, False, self.param.scale, True, [0, 1, 2, 3])
        return output

    def by_kv_head(self, attend: _Attend, shard: dt.ShardInfo) -> _Attend:
        """`attend`, or for a device that holds only parts of groups, one call of it for each part."""
        group = self.inputs[0].shape[_HEADS] // self.inputs[1].shape[_HEADS]
        queries, keys = (
            [n for span in held[_HEADS] for n in range(*span)] for held in shard.input_ranges[:2]
        )
        if not queries:
            return lambda q, *_: q.new_empty(shard.output_shapes[0])
        if len(keys) == 1 or len(queries) == len(keys) * group:
            return attend
        runs = Counter(keys.index(head // group) for head in queries)
        parts = list(zip(runs.items(), accumulate(runs.values(), initial=0), strict=False))

        def in_parts(
            q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *visible: torch.Tensor
        ) -> torch.Tensor:
            outputs = [
                attend(
                    q.narrow(_HEADS, start, count),
                    k.narrow(_HEADS, head, 1),
                    v.narrow(_HEADS, head, 1),
                    *[x.narrow(_HEADS, start, count) if _varies(x, _HEADS) else x for x in visible],
                )
                for (head, count), start in parts
            ]
            return torch.cat(outputs, _HEADS) if len(outputs) > 1 else outputs[0]

        return in_parts

    def cost(self) -> dt.Cost:
        """The cost over a full cache."""
        q, k, v, *_ = self.inputs
        flops = 2 * math.prod(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])
        return super().cost()._replace(flops=flops)

    @classmethod
    def examples(cls) -> Iterator[tuple[dt.OpParam, list[torch.Tensor]]]:
        def qkv(heads: int, kv_heads: int, queries: int) -> list[torch.Tensor]:
            return [torch.randn(2, heads, queries, 8), *torch.randn(2, 2, kv_heads, 7, 8)]

        yield (
            CacheAttentionParam(0.3),
            [*qkv(9, 3, 1), torch.arange(7) < torch.tensor([3, 5]).view(2, 1, 1, 1)],
        )
        yield CacheAttentionParam(1.0), [*qkv(4, 4, 1), torch.randn(1, 4, 1, 7)]
        yield CacheAttentionParam(0.3), [*qkv(4, 1, 2), torch.rand(2, 1, 2, 7) > 0.3]

    @classmethod
    def check_hints(cls, param: dt.OpParam) -> dt.CheckHints:
        return dt.CheckHints(finite=True)


@dataclass(frozen=True)
class PagedAttentionParam(dt.OpParam):
    scale: float
    window: int | None = None


class PagedAttention(CacheAttention):
    """CacheAttention for texts whose keys and values lie in pages of a pool.

    The inputs are q [B, H, L, D], k and v [pools, G, slots, D], a table [B, pages] and positions [B, L] or
    [B, 1]. Each pool serves a run of rows. A query sees its row's keys up to its own position, or the last
    `window` of them. Other slots may hold anything.
    """

    op_type = "models::paged_attention"
    param_type = PagedAttentionParam

    @staticmethod
    def fits(*inputs: torch.Tensor | dt.Operand | None) -> bool:
        given = [x for x in inputs if x is not None and all(x.shape)]
        if len(inputs) != 5 or [x.ndim for x in given] != [4, 4, 4, 2, 2]:
            return False
        q, k, v, table, positions = given
        return (
            q.dtype.is_floating_point
            and q.dtype == k.dtype == v.dtype
            and table.dtype == positions.dtype == torch.int64
            and (q.shape[-1], k.shape[:-1]) == (k.shape[-1], v.shape[:-1])
            and not any(q.shape[dim] % k.shape[dim] for dim in (_BATCH, _HEADS))
            and not k.shape[2] % PAGE
            and q.shape[_BATCH] == table.shape[_BATCH] == positions.shape[_BATCH]
            and positions.shape[1] in (1, q.shape[2])
        )

    def check_input(self) -> None:
        super().check_input()
        if self.param.window is not None and self.param.window < 1:
            raise dt.InputError(f"the window of {self.op_type} must be positive, not {self.param.window}")

    def _attend(self, *inputs: torch.Tensor) -> torch.Tensor:
        """Gather each row's keys. Its last one stands in for those past it, since a slot may hold a NaN."""
        q, k, v, table, positions = inputs
        keys = torch.arange(table.shape[1] * PAGE, device=q.device)
        slots = slots_of(table, keys.minimum(positions.amax(1, keepdim=True)))
        pools = torch.arange(len(q), device=q.device)[:, None] // (len(q) // len(k))
        age = positions[:, None, :, None] - keys
        mask = age >= 0 if self.param.window is None else (age >= 0) & (age < self.param.window)
        return super()._attend(q, *[x[pools, :, slots].transpose(1, 2) for x in (k, v)], mask)

    def attend_natively(self, *inputs: torch.Tensor) -> torch.Tensor:
        attention = torch.ops.dtorch_native.paged_attention.default
        output: torch.Tensor = attention(*inputs, PAGE, self.param.scale, self.param.window)
        return output

    @classmethod
    def examples(cls) -> Iterator[tuple[dt.OpParam, list[torch.Tensor]]]:
        table, positions = (
            torch.tensor([[2, 0], [1, 2], [0, 1], [2, 2]]),
            torch.tensor([[20], [3], [16], [0]]),
        )
        pools = torch.randn(2, 2, 3, 3 * PAGE, 8)
        yield PagedAttentionParam(0.3), [torch.randn(4, 9, 1, 8), *pools, table, positions]
        yield (
            PagedAttentionParam(1.0, 5),
            [torch.randn(4, 3, 3, 8), *pools, table, positions + torch.arange(3)],
        )

    @classmethod
    def check_hints(cls, param: dt.OpParam) -> dt.CheckHints:
        return dt.CheckHints(finite=True, keep_values=(3, 4))


def slots_of(table: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Where in its pool each row's tokens at these positions lie."""
    return table.gather(1, positions // PAGE) * PAGE + positions % PAGE


@dataclass(frozen=True)
class PagedWriteParam(dt.OpParam):
    pass


class PagedWrite(dt.Operator):
    """Writes states [B, G, L, D] to the slots [B, L] of a cache [pools, G, slots, D], and returns the cache.

    A slot that is named twice gets either value.
    """

    op_type = "models::paged_write"
    param_type = PagedWriteParam
    traceable = True
    mutates = (0,)

    @property
    def aliases(self) -> dict[int, int]:
        return {0: 0}

    def check_input(self) -> None:
        given = [x for x in self.inputs if x is not None and all(x.shape)]
        if len(self.inputs) == 3 and [x.ndim for x in given] == [4, 4, 2]:
            cache, states, slots = given
            if (
                (cache.dtype, slots.dtype) == (states.dtype, torch.int64)
                and (cache.shape[1::2], tuple(slots.shape)) == (states.shape[1::2], tuple(states.shape[::2]))
                and not states.shape[_BATCH] % cache.shape[_BATCH]
            ):
                return
        raise dt.InputError(f"the inputs of {self.op_type} do not fit each other: {self.inputs}")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        return [self.inputs[0].meta]

    def placement_signature(self) -> dt.PlacementSignature:
        (cache, states, _), rules = self.inputs, dt.PlacementSignature.builder()
        rows, heads = dt.Shard(_BATCH, block=states.shape[_BATCH] // cache.shape[_BATCH]), dt.Shard(_HEADS)
        rules.add([dt.Shard(_BATCH), rows, rows], [dt.Shard(_BATCH)], any_split=True)
        return rules.add([heads, heads, dt.Replicate()], [heads], any_split=True).finish()

    def compute(self, inputs: Sequence[torch.Tensor], shard: dt.ShardInfo) -> list[torch.Tensor]:
        cache, states, slots = inputs
        if cache.numel():
            for pool, rows, where in zip(
                cache, states.chunk(len(cache)), slots.chunk(len(cache)), strict=True
            ):
                pool.index_copy_(1, where.flatten(), rows.transpose(0, 1).flatten(1, 2))
        return [cache]

    @classmethod
    def examples(cls) -> Iterator[tuple[dt.OpParam, list[torch.Tensor]]]:
        slots = torch.tensor([[4, 0], [1, 6], [0, 3], [5, 2]])
        yield PagedWriteParam(), [torch.randn(2, 3, 7, 4), torch.randn(4, 3, 2, 4), slots]

    @classmethod
    def check_hints(cls, param: dt.OpParam) -> dt.CheckHints:
        return dt.CheckHints(keep_values=(2,))


def has_native_kernel(device_type: str, dtype: torch.dtype) -> bool:
    return device_type == "cpu" and dtype in _NATIVE_DTYPES and native.available()


def native_kernel(operator: CacheAttention, shard: dt.ShardInfo) -> Callable[..., torch.Tensor] | None:
    if not has_native_kernel(shard.device.type, operator.inputs[0].dtype):
        return None
    return operator.by_kv_head(operator.attend_natively, shard)
