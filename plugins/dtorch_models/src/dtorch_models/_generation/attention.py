"""Attention over a KV cache of which a mask hides the unfilled part."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

import dtorch_core as dt
from dtorch_models._generation import native

_BATCH, _HEADS = 0, 1
_NATIVE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class CacheAttentionParam(dt.OpParam):
    scale: float


class CacheAttention(dt.Operator):
    """Attention of one step over a fixed cache.

    The inputs are q, k, v and a mask, all of 4 dims. Each KV head serves a run of query heads.

    The keys and values that the mask hides must be finite, so a kernel need not read them.
    """

    op_type = "models::cache_attention"
    param_type = CacheAttentionParam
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
            raise dt.InputError(
                f"{self.op_type} takes q, k, v and a mask of 4 dims that fit each other, not {self.inputs}"
            )

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        q, _, v, _ = self.inputs
        return [dt.TensorMeta.contiguous((*q.shape[:-1], v.shape[-1]), q.dtype)]

    def placement_signature(self) -> dt.PlacementSignature:
        (q, k, _, mask), rules = self.inputs, dt.PlacementSignature.builder()
        ways: list[tuple[dt.Shard, dt.Placement]] = [
            (dt.Shard(_BATCH), dt.Shard(_BATCH)),
            (dt.Shard(_HEADS, block=q.shape[_HEADS] // k.shape[_HEADS]), dt.Shard(_HEADS)),
        ]
        if k.shape[_HEADS] < q.shape[_HEADS]:
            ways.append((dt.Shard(_HEADS), dt.Replicate()))
        for queries, keys in ways:
            masked = queries if mask.shape[queries.dim] > 1 else dt.Replicate()
            rules.add([queries, keys, keys, masked], [queries], any_split=True)
        return rules.finish()

    def compute(self, inputs: Sequence[torch.Tensor], shard: dt.ShardInfo) -> list[torch.Tensor]:
        return [self.by_kv_head(self._attend, shard)(*inputs)]

    def _attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """The heads of a group become more queries of their KV head, so the cache is not repeated."""
        grouped = (*k.shape[:2], -1)
        if mask.shape[1:3] != (1, 1):
            mask = mask.expand(*q.shape[:-1], -1).reshape(*grouped, mask.shape[-1])
        output = torch.nn.functional.scaled_dot_product_attention(
            q.reshape(*grouped, q.shape[-1]), k, v, mask, scale=self.param.scale
        )
        return output.reshape(*q.shape[:-1], v.shape[-1]).contiguous()

    def by_kv_head(self, attend: _Attend, shard: dt.ShardInfo) -> _Attend:
        """`attend`, or for a device that holds only parts of groups, one call of it for each part."""
        group = self.inputs[0].shape[_HEADS] // self.inputs[1].shape[_HEADS]
        queries, keys = (
            [n for span in held[_HEADS] for n in range(*span)] for held in shard.input_ranges[:2]
        )
        if not queries:
            return lambda q, k, v, mask: q.new_empty(shard.output_shapes[0])
        if len(keys) == 1 or len(queries) == len(keys) * group:
            return attend
        runs = Counter(keys.index(head // group) for head in queries)
        parts = list(zip(runs.items(), accumulate(runs.values(), initial=0), strict=False))

        def in_parts(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            outputs = [
                attend(
                    q.narrow(_HEADS, start, count),
                    k.narrow(_HEADS, head, 1),
                    v.narrow(_HEADS, head, 1),
                    mask.narrow(_HEADS, start, count) if mask.shape[_HEADS] > 1 else mask,
                )
                for (head, count), start in parts
            ]
            return torch.cat(outputs, _HEADS) if len(outputs) > 1 else outputs[0]

        return in_parts

    def cost(self) -> dt.Cost:
        """The cost over a full cache."""
        q, k, v, _ = self.inputs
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


def native_kernel(operator: CacheAttention, shard: dt.ShardInfo) -> Callable[..., torch.Tensor] | None:
    """The native pack's attention, told to skip the keys that the mask hides."""
    if shard.device.type != "cpu" or operator.inputs[0].dtype not in _NATIVE_DTYPES or not native.available():
        return None
    attention, scale = torch.ops.dtorch_native.attention.default, operator.param.scale

    def kernel(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = attention(q, k, v, mask, False, scale, True, [0, 1, 2, 3])
        return output

    return operator.by_kv_head(kernel, shard)
