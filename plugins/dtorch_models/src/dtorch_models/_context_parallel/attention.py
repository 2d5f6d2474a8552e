"""Decompositions of attention: over a sequence that `ulysses` and `ring` shard, and inside KV groups.

Each way does its own step and calls the attention again, which is how they compose.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

import dtorch_core as dt
from dtorch_models._common.meshes import CONTEXT_DIMS
from dtorch_models._context_parallel.operators import (
    BlockAttentionParam,
    MergeAttentionParam,
    RepeatHeadsParam,
)
from dtorch_models._context_parallel.sharding import Sharding

_HEADS, _SEQUENCE = -3, -2
_Outputs = Tensor | tuple[Tensor, ...]  # the attention alone, or with its log-sum-exp


def decompose_attention(operator: dt.Operator, inputs: Sequence[dt.Tensor]) -> _Outputs | None:
    """Attention as calls that each device can run on its shards, or None if it needs no help."""
    names = operator.device_mesh.mesh_dim_names or ()
    if not all(x.numel() for x in inputs):
        return None
    if (copies := _copies_needed(*operator.inputs[:2])) > 1:
        q, k, v, *masks = inputs
        k, v = (dt.call(RepeatHeadsParam(copies), x) for x in (k, v))
        return cast(_Outputs, dt.call(operator.param, q, k, v, *masks))
    if set(names).isdisjoint(CONTEXT_DIMS) or vars(operator.param).get("dropout_p"):
        return None
    return _Attention(operator, inputs, names).decompose()


def decompose_attention_backward(operator: dt.Operator, inputs: Sequence[dt.Tensor]) -> _Outputs | None:
    """The backward inside KV groups: a KV head that several devices read gets the sum of their gradients."""
    grad, q, k, v, *rest = inputs
    if not all(x.numel() for x in inputs):
        return None
    if (copies := _copies_needed(*operator.inputs[1:3])) == 1:
        return _backward_by_heads(operator, inputs)
    k, v = (dt.call(RepeatHeadsParam(copies), x) for x in (k, v))
    of_queries, of_keys, of_values, *of_mask = dt.call(operator.param, grad, q, k, v, *rest)

    def summed(x: dt.Tensor) -> Tensor:
        x = x.redistribute(placements=[dt.Replicate() if p.is_shard(1) else p for p in x.placements])
        return torch.unflatten(x.transpose(1, 2), 2, (-1, copies)).sum(3).contiguous().transpose(1, 2)

    return of_queries, summed(of_keys), summed(of_values), *of_mask


def _backward_by_heads(operator: dt.Operator, inputs: Sequence[dt.Tensor]) -> _Outputs | None:
    """The backward over a sharded sequence: shard whole KV groups in its place, and move the results back."""
    (grad, q, k, v, output, sums, *rest), names = inputs, operator.device_mesh.mesh_dim_names or ()
    given = [Sharding.of(x) for x in operator.inputs[1:4]]
    queries, group = given[0], q.shape[_HEADS] // k.shape[_HEADS]
    dims = queries.mesh_dims(_SEQUENCE)
    regular = names and all(names[dim] in CONTEXT_DIMS for dim in dims) and not queries.mesh_dims(-1)
    if not (dims and regular) or any(held.blocks(group) is None for held in queries.cuts.get(_HEADS, ())):
        return None
    for mesh_dim in reversed(dims):
        queries = queries.whole_along(mesh_dim).split_along(mesh_dim, _HEADS, q.shape[_HEADS], group)
    cut: Any = [held.blocks(group) for held in queries.cuts[_HEADS]]
    keys = queries.with_cut(_HEADS, cut, queries.mesh_dims(_HEADS))
    moved = queries.move(grad), queries.move(q), keys.move(k), keys.move(v), queries.move(output)
    found = dt.call(operator.param, *moved, queries.move(sums.unsqueeze(-1)).squeeze(-1), *rest)
    return *(back.move(x) for back, x in zip(given, found, strict=False)), *found[3:]


def _copies_needed(q: dt.Operand, k: dt.Operand) -> int:
    """How often to repeat each replicated KV head, for the queries' shards to hold whole groups."""
    if k.shape[_HEADS] == 1 or any(p.is_shard(k.ndim + _HEADS) for p in k.placements):
        return 1
    group = q.shape[_HEADS] // k.shape[_HEADS]
    bounds = [index for held in Sharding.of(q).cuts.get(_HEADS, ()) for pair in held for index in pair]
    return group // math.gcd(group, *bounds)


def _causal_and_scale(operator: dt.Operator, inputs: Sequence[Tensor]) -> tuple[bool, float | None]:
    if operator.op_type == "standard::fused_attention":
        return operator.param.is_causal, operator.param.scale
    _, args, kwargs = operator.to_torch(operator.param, inputs) or (None, (), {})
    causal = any(value is True for value in (*args, kwargs.get("is_causal")))  # the only flag in args
    return causal, kwargs.get("scale")


class _Attention:
    """One attention call on a mesh with `ulysses` or `ring`."""

    def __init__(self, operator: dt.Operator, inputs: Sequence[dt.Tensor], names: Sequence[str]) -> None:
        self.operator, self.names = operator, names
        self.q, self.k, self.v, *self.masks = inputs
        self.queries, self.keys = map(Sharding.of, operator.inputs[:2])
        self.heads, self.length, width = self.q.shape[_HEADS:]
        self.group = self.heads // self.k.shape[_HEADS]
        self.causal, scale = _causal_and_scale(operator, inputs)
        self.scale = 1 / math.sqrt(width) if scale is None else scale

    def decompose(self) -> _Outputs | None:
        """Choose the next step from how queries and keys are sharded. None leaves it to the core."""
        of_queries, of_keys = self.queries.mesh_dims(_SEQUENCE), self.keys.mesh_dims(_SEQUENCE)
        dims = sorted({*of_queries, *of_keys})
        if not dims or not self._is_regular(dims):
            return None
        if any(held.blocks(self.group) is None for held in self.queries.cuts.get(_HEADS, ())):
            bounds = [index for held in self.queries.cuts[_HEADS] for pair in held for index in pair]
            return self._with_more_kv_heads(self.group // math.gcd(self.group, *bounds))
        if not of_keys:
            return self._ring()
        if not (of_queries or self.causal) and self.q.numel() <= self.k.numel():
            return self._split_kv(of_keys)
        if of_queries != of_keys:
            queries, keys = self.queries, self.keys
            for mesh_dim in dims:
                if mesh_dim not in of_queries:
                    queries = queries.split_along(mesh_dim, _SEQUENCE, self.length)
                if mesh_dim not in of_keys:
                    keys = keys.split_along(mesh_dim, _SEQUENCE, self.k.shape[_SEQUENCE])
            return self._attention(*self._placed(queries, keys))
        ulysses = [mesh_dim for mesh_dim in dims if self.names[mesh_dim] == "ulysses"]
        return self._ulysses(*ulysses) if ulysses else self._ring(*dims)

    def _is_regular(self, dims: Sequence[int]) -> bool:
        """Whether `dims` shard nothing but the sequence, and the others nothing but batches and heads."""
        pairs = enumerate(zip(self.queries.sharded, self.keys.sharded, strict=True))
        return not any(p.is_partial() for x in self.operator.inputs for p in x.placements) and all(
            self.names[mesh_dim] in CONTEXT_DIMS and {query, key} <= {None, _SEQUENCE}
            if mesh_dim in dims
            else query != -1 and key in (None, query)
            for mesh_dim, (query, key) in pairs
        )

    def _attention(self, *inputs: Tensor) -> _Outputs:
        return cast(_Outputs, dt.call(self.operator.param, *inputs))

    def _keys_for(self, queries: Sharding, keys: Sharding) -> Sharding:
        """The batches and heads that `queries` need, of the sequence as `keys` cut it."""
        cut: Any = [held.blocks(self.group) for held in queries.cut(_HEADS, self.heads)]
        needed = queries.with_cut(_HEADS, cut, queries.mesh_dims(_HEADS))
        return needed.with_cut(_SEQUENCE, keys.cuts.get(_SEQUENCE, ()), keys.mesh_dims(_SEQUENCE))

    def _placed(self, queries: Sharding, keys: Sharding) -> list[Tensor]:
        """All inputs, with the queries and any mask lying as `queries`."""
        keys = self._keys_for(queries, keys)
        masks = [_mask_sharding(queries, mask).move(mask) for mask in self.masks]
        return [queries.move(self.q), keys.move(self.k), keys.move(self.v), *masks]

    def _with_more_kv_heads(self, repeats: int) -> _Outputs:
        k, v = (dt.call(RepeatHeadsParam(repeats), x) for x in (self.k, self.v))
        return self._attention(self.q, k, v, *self.masks)

    def _ulysses(self, mesh_dim: int) -> _Outputs:
        """Shard the heads in place of the sequence. KV heads are repeated until each device has one."""
        heads = max(held.size for held in self.queries.cut(_HEADS, self.heads))
        wanted = min(heads, self.queries.mesh.shape[mesh_dim])
        repeats = next(
            n for n in range(1, heads + 1) if not self.group % n and heads // self.group * n >= wanted
        )
        if repeats > 1:
            return self._with_more_kv_heads(repeats)
        queries = self.queries.whole_along(mesh_dim).split_along(mesh_dim, _HEADS, self.heads, self.group)
        result = self._attention(*self._placed(queries, self.keys.whole_along(mesh_dim)))
        if isinstance(result, Tensor):
            return self.queries.move(result)
        output, sums = result
        return self.queries.move(output), self.queries.move(sums.unsqueeze(-1)).squeeze(-1)

    def _ring(self, mesh_dim: int | None = None) -> _Outputs:
        """Pass the keys around `mesh_dim`. With None each device has all keys, and one step is enough."""
        q, k, v, *masks = self._placed(self.queries, self.keys)
        keys = self._keys_for(self.queries, self.keys)
        sums: Sequence[Tensor] = ()
        for _ in range(0 if mesh_dim is None else keys.mesh.shape[mesh_dim] - 1):
            assert mesh_dim is not None
            # Asked for first, so that the next block travels while this one is attended to.
            following = keys.shifted(mesh_dim)
            blocks = following.move(k), following.move(v)
            sums = self._attend(self.queries, keys, q, k, v, masks, sums)
            keys, (k, v) = following, blocks
        return self._finished(*self._attend(self.queries, keys, q, k, v, masks, sums))

    def _split_kv(self, mesh_dims: Sequence[int]) -> _Outputs:
        """For few queries, as in decoding: each device attends to its own keys, and all are merged."""
        q, k, v, *masks = self._placed(self.queries, self.keys)
        count, copies = math.prod(self.keys.mesh.shape[mesh_dim] for mesh_dim in mesh_dims), self.queries
        for mesh_dim in mesh_dims:
            copies = copies.split_along(mesh_dim, _SEQUENCE, count * self.length, self.length)

        def copied(x: Tensor, sharding: Sharding) -> Tensor:
            return sharding.move(torch.cat([x] * count, _SEQUENCE))

        masks = [
            copied(mask, _mask_sharding(copies, mask)) if mask.shape[_SEQUENCE] > 1 else mask
            for mask in masks
        ]
        parts = self._attend(copies, self.keys, copied(q, copies), k, v, masks, ())
        return self._finished(*dt.call(MergeAttentionParam(count), *map(self.queries.move, parts)))

    def _attend(
        self,
        queries: Sharding,
        keys: Sharding,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        masks: list[Tensor],
        sums: Sequence[Tensor],
    ) -> tuple[Tensor, ...]:
        pairs = zip(queries.cut(_SEQUENCE, q.shape[-2]), keys.cut(_SEQUENCE, k.shape[-2]), strict=True)
        param = BlockAttentionParam(tuple(dict.fromkeys(pairs)), self.causal, self.scale)
        return tuple(dt.call(param, q, k, v, masks[0] if masks else None, *sums))

    def _finished(self, output: Tensor, top: Tensor, total: Tensor) -> _Outputs:
        """The operator's outputs, from a PartialAttention over all keys."""
        output = output.to(self.q.dtype)
        if len(self.operator.output_metas) == 1:
            return output
        return output, (top + total.log()).masked_fill(total == 0, 0).squeeze(-1)  # the 0 is torch's own


def _mask_sharding(queries: Sharding, mask: Tensor) -> Sharding:
    """How a mask lies beside these queries: whole on the dims along which it is broadcast."""
    return queries.keeping(lambda dim: mask.ndim >= -dim and mask.shape[dim] > 1)
