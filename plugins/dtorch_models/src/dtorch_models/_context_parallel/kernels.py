"""Attention of queries over one block of keys, on plain tensors, in a form that merges with other blocks'."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch.backends import cuda
from torch.nn.functional import pad

from dtorch_models import _compat

_SCORES_AT_ONCE = 1 << 20
_BIAS_ALIGNMENT = 16  # of the rows of a mask, for CUDA's memory-efficient kernel
_TORCH_TILE = 512  # the keys that torch's CPU kernel takes at once
_TINY = torch.finfo(torch.float32).tiny
_FAR = 1024.0  # a log-sum-exp beyond this has lost too many digits to weigh its block


class PartialAttention(NamedTuple):
    """The attention `output` over some keys, whose log-sum-exp for each query is `top + log(total)`.

    `total` is 1, except where rounding has swallowed part of `top`: under a mask of `finfo.min` it counts the
    keys. Both have a last dim of 1. A query that saw no key has -inf and 0, and an output of zeros.
    """

    output: torch.Tensor
    top: torch.Tensor
    total: torch.Tensor

    def rows(self, start: int, length: int) -> PartialAttention:
        return PartialAttention(*[x.narrow(-2, start, length) for x in self])

    def clear(self) -> PartialAttention:
        return PartialAttention(self.output.zero_(), self.top.fill_(-math.inf), self.total.zero_())

    def merge(self, other: PartialAttention) -> None:
        """Merge in the attention over other keys, in place."""
        top = torch.logaddexp(self.top, other.top)
        base = _finite(top)
        own, new = self.total * (self.top - base).exp_(), other.total * (other.top - base).exp_()
        self.top.copy_(top)
        total = torch.add(own, new, out=self.total).clamp(min=_TINY)
        terms = self.output.mul_(own.div_(total)), other.output, new.div_(total)
        # The CPU's kernel widens its whole operand first, which would cost two more blocks of memory.
        pieces = 8 if self.output.is_cpu and self.output.dtype != other.output.dtype else 1
        for output, addend, weight in zip(*[x.chunk(pieces, -2) for x in terms], strict=True):
            output.addcmul_(addend, weight)


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums of this one accumulate in."""
    return torch.promote_types(dtype, torch.float32)


def _finite(top: torch.Tensor) -> torch.Tensor:
    return top.masked_fill(top == -math.inf, 0)


def is_far(mask: torch.Tensor | None) -> bool:
    """Whether an additive mask may move a whole row of scores far from zero. On CUDA, asking waits for it."""
    if mask is None or mask.dtype == torch.bool:
        return False
    if mask.is_cuda and torch.cuda.is_current_stream_capturing():
        return True
    return bool((_finite(mask.amax(-1)).abs() > _FAR).any())


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
    scale: float,
    far: bool,
) -> PartialAttention:
    """The attention of queries over one block of keys, by torch's fused kernel where that is exact.

    No input is empty. A causal block is square, since kernels align the others in different ways. `far` is
    what `is_far` says of the mask.
    """
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.full_like(mask, -math.inf, dtype=q.dtype).masked_fill_(mask, 0)
        mask = mask[(None,) * (q.ndim - mask.ndim)].expand(*[-1] * (q.ndim - 1), k.shape[-2])
    if causal and mask is not None:
        mask = mask.where(_causal_mask(q.shape[-2], k.shape[-2], 0, q.device), -math.inf)
        causal, far = False, is_far(mask)
    found = None
    if not far and q.ndim == 4 and all(x.stride(-1) == 1 for x in (q, k, v)):
        found = (_on_cuda if q.is_cuda else _on_cpu)(q, k, v, mask, causal, scale)
    if found is None:
        return _by_products(q, k, v, mask, causal, scale)
    output, top = found[0], found[1].unsqueeze(-1)
    total = torch.ones_like(top)
    if mask is not None:  # torch's kernels report a log-sum-exp of 0 for a query that saw no key
        fully_masked = mask.amax(-1, keepdim=True) == -math.inf
        top.masked_fill_(fully_masked, -math.inf)
        total.masked_fill_(fully_masked, 0)
        if q.is_cuda:  # the CPU's kernel gives zeros, or the NaN that a hidden key or value spreads
            output.masked_fill_(fully_masked, 0)
    return PartialAttention(output, top, total)


def spread_by_later_values(v: torch.Tensor, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """Which outputs of each KV head are NaN, given the positions of the queries and of the values `v`.

    Torch's causal CPU kernel weighs the later values of a query's own tile by zero. A ring skips them.
    """
    queries = queries[:, None]
    weighed = (keys > queries) & (keys // _TORCH_TILE == queries // _TORCH_TILE)
    return weighed.float() @ (~v.isfinite()).float() > 0


def _causal_mask(queries: int, keys: int, first: int, device: torch.device) -> torch.Tensor:
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(first)


def _on_cpu(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, causal: bool, scale: float
) -> tuple[torch.Tensor, torch.Tensor] | None:
    if q.shape[-1] != v.shape[-1] or (
        mask is not None and mask.dtype not in (q.dtype, accumulation_dtype(q.dtype))
    ):
        return None
    output, sums = _compat.cpu_flash_attention(q, k, v, 0.0, causal, attn_mask=mask, scale=scale)
    # The kernel also reports 0 for a query whose scores are all -inf, which infinite inputs can cause.
    trusted = sums.abs().max() <= _FAR and (sums.all() or (q.sum() + k.sum()).isfinite())
    return (output, sums) if trusted else None


def _on_cuda(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, causal: bool, scale: float
) -> tuple[torch.Tensor, torch.Tensor] | None:
    group = q.shape[1] // k.shape[1]
    if q.shape[-1] % 8 or v.shape[-1] % 8 or (mask is not None and mask.dtype != q.dtype):
        return None
    q, k, v = (x if _is_aligned(x) else x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    if mask is None and cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, None, 0.0, causal, group > 1)):
        output, sums, *_ = _compat.flash_attention(q, k, v, 0.0, causal, scale=scale)
        return output, sums
    if group > 1:  # the other kernel takes no groups of heads
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    if mask is not None:
        keys = k.shape[2]
        mask = pad(mask, (0, _BIAS_ALIGNMENT - keys % _BIAS_ALIGNMENT)).contiguous()
        mask = mask[..., :keys].expand(*q.shape[:3], keys)
    if not cuda.can_use_efficient_attention(cuda.SDPAParams(q, k, v, mask, 0.0, causal, False)):
        return None
    output, sums, *_ = _compat.efficient_attention(q, k, v, mask, True, 0.0, causal, scale=scale)
    return output, sums[..., : q.shape[2]]  # the kernel pads them


def _is_aligned(x: torch.Tensor) -> bool:
    return not any(step % 8 for step in (x.storage_offset(), *x.stride()[:-1]))


def _by_products(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, causal: bool, scale: float
) -> PartialAttention:
    """Attention as plain products, for any inputs. It takes few queries at a time, to keep scores small."""
    dtype, length, keys = accumulation_dtype(q.dtype), q.shape[-2], k.shape[-2]
    k, v = k.to(dtype).mT, v.to(dtype)
    result = PartialAttention(
        *[q.new_empty((*q.shape[:-1], width), dtype=dtype) for width in (v.shape[-1], 1, 1)]
    )
    step = max(1, _SCORES_AT_ONCE // (math.prod(q.shape[:-2]) * keys))

    def grouped_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return (a.reshape(*b.shape[:-2], -1, a.shape[-1]) @ b).view(*a.shape[:-1], b.shape[-1])

    for start in range(0, length, step):
        count = min(step, length - start)
        output, top, total = result.rows(start, count)
        scores = grouped_product(q.narrow(-2, start, count).to(dtype), k).mul_(scale)
        if mask is not None:
            scores += mask if mask.shape[-2] == 1 else mask.narrow(-2, start, count)
        if causal:
            scores.masked_fill_(~_causal_mask(count, keys, start, q.device), -math.inf)
        top.copy_(scores.logsumexp(-1, keepdim=True))
        total.copy_(scores.sub_(_finite(top)).exp_().sum(-1, keepdim=True))
        output.copy_(grouped_product(scores, v).div_(total.clamp(min=_TINY)))
    return result
