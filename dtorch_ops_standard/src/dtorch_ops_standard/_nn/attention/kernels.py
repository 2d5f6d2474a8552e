"""Attention and its backward on one device's shards: torch's fused kernels, or else plain products.

All tensors are [batch, head, position, ...]. Dropout takes a seed and an offset into the Philox stream, from
which head i of the whole call starts `i * numbers_per_head` further on. So a shard can draw its own part.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.functional import pad

import dtorch_core as dt
from dtorch_ops_standard import _compat
from dtorch_ops_standard._common.layers import widened
from dtorch_ops_standard._common.shapes import is_half
from dtorch_ops_standard._compat import AttentionKernel
from dtorch_ops_standard._elementwise.counter_rng import splitmix

OFFSET_STEP = 4  # a CUDA generator's offset is always a multiple of this
_ALIGNMENT = 16  # bytes, of the rows that the fused kernels load
_SUMS_ALIGNMENT = 32  # the efficient kernel pads each head's log-sum-exps to a multiple of this

_generator_lock = threading.Lock()  # devices that are folded onto one GPU share its generator

Tensors = Sequence[Any]


def numbers_per_head(kernel: AttentionKernel | None, queries: int, keys: int) -> int:
    """How far dropout on one head moves the offset of the generator."""
    return 32 if kernel == "flash" else queries * keys


@dataclass(frozen=True)
class Call:
    """One device's part of a call. It holds these `batches` and `heads`, of `head_count` heads in all."""

    kernel: AttentionKernel | None
    is_causal: bool
    scale: float
    dropout_p: float
    seed: int
    offset: int
    batches: dt.Ranges
    heads: dt.Ranges
    head_count: int


def usable_kernel(
    wanted: AttentionKernel, q: torch.Tensor, v: torch.Tensor, masked: bool, is_causal: bool
) -> AttentionKernel | None:
    """The CUDA kernel for these shards. It heeds no switch, so the backward pass gets the forward's."""
    if not q.is_cuda or not (is_half(q.dtype) or q.dtype == torch.float32):
        return None
    if torch.cuda.get_device_capability(q.device) < (8, 0):
        return None if q.dtype == torch.bfloat16 else "efficient"
    if wanted == "efficient" or not is_half(q.dtype):
        return "efficient"
    if wanted == "cudnn" and torch.backends.cudnn.enabled and min(q.shape[2], v.shape[2]) > 1:
        return "cudnn"
    # Flash aligns a causal mask with the last key, and the others with the first.
    fits = q.shape[3] == v.shape[3] <= 256 and not (is_causal and q.shape[2] != v.shape[2])
    return "flash" if fits and not masked else "efficient"


def forward(
    call: Call, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None
) -> Tensors:
    """The output, and the log-sum-exp of each query's scores."""
    k, v = _for_each_query_head(call, q, k, v)
    inputs = q, k, v, _additive(mask, q.dtype)
    return _by_runs(_fused_forward, call, inputs) if call.kernel else _forward_by_products(call, *inputs)


def backward(call: Call, inputs: Tensors, mask: torch.Tensor | None, of_mask: bool) -> list[torch.Tensor]:
    """The gradients of query, key, value and perhaps the mask.

    `inputs` are the output's gradient, the query, key and value, and the two results of `forward`.
    """
    grad, q, k, v, output, sums = inputs
    given: Tensors = q, *_for_each_query_head(call, q, k, v), _additive(mask, q.dtype), grad, output, sums
    if call.kernel:
        found = _by_runs(lambda *args: _fused_backward(*args, of_mask), call, given)
    else:
        found = _backward_by_products(call, *given)
    of_keys = [y if y.shape[1] == k.shape[1] else y.unflatten(1, (k.shape[1], -1)).sum(2) for y in found[1:3]]
    return [found[0], *of_keys, *([found[3].sum_to_size(mask.shape)] if mask is not None and of_mask else [])]


def _for_each_query_head(call: Call, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Tensors:
    """Repeat grouped keys and values, unless the kernel takes groups and gets all heads in one call."""
    group = q.shape[1] // k.shape[1]
    in_parts = call.dropout_p and q.shape[1] < call.head_count
    if group == 1 or (call.kernel in ("flash", "cudnn") and not in_parts):
        return k, v
    return k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)


def _additive(mask: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor | None:
    """A mask of 4 dims that is added to the scores. Its broadcast dims get a length of 1."""
    if mask is None:
        return None
    mask = _unexpanded(mask[(None,) * (4 - mask.ndim)])
    if mask.dtype == torch.bool:
        return torch.full(mask.shape, -math.inf, dtype=dtype, device=mask.device).masked_fill_(mask, 0)
    return mask


def _unexpanded(x: torch.Tensor) -> torch.Tensor:
    return x[tuple([slice(None if step else 1) for step in x.stride()])]


def _runs(call: Call) -> Iterator[tuple[tuple[slice, slice], int]]:
    """The parts of a shard whose heads are consecutive in the whole call, with the number of their first."""
    row = 0
    for start, stop in call.batches:
        if call.heads.size == call.head_count:
            yield (slice(row, row + stop - start), slice(None)), start * call.head_count
        else:
            for batch in range(start, stop):
                at, column = row + batch - start, 0
                for first, last in call.heads:
                    index = slice(at, at + 1), slice(column, column + last - first)
                    yield index, batch * call.head_count + first
                    column += last - first
        row += stop - start


def _by_runs(function: Callable[..., Tensors], call: Call, inputs: Tensors) -> Tensors:
    """Call a fused kernel so that each head drops what it would in one call on the whole tensors."""
    runs = list(_runs(call)) if call.dropout_p else []
    if not runs or (len(runs) == 1 and not runs[0][1]):
        return function(call, *inputs)
    q, k, v, mask, *rest = inputs
    inputs = q, k, v, None if mask is None else mask.expand(*q.shape[:2], -1, -1), *rest
    step, results = numbers_per_head(call.kernel, q.shape[2], k.shape[2]), None
    for index, first in runs:
        parts = [None if x is None else x[index] for x in inputs]
        # Heads of zeros go first where the run's own offset is one that a generator cannot have.
        extra = first % OFFSET_STEP if first * step % OFFSET_STEP else 0
        if extra:
            parts = [None if x is None else _after_zero_heads(x, extra) for x in parts]
        found = function(replace(call, offset=call.offset + (first - extra) * step), *parts)
        if extra:
            found = [y[0, extra:].unflatten(0, q[index].shape[:2]) for y in found]
        if len(runs) == 1:
            return found
        if results is None:
            rows, heads = q.shape[:2]
            whole = index[1] == slice(None)  # keys may then still be grouped
            results = [y.new_empty(rows, y.shape[1] if whole else heads, *y.shape[2:]) for y in found]
        for result, y in zip(results, found, strict=True):
            result[index] = y
    return results or ()


def _after_zero_heads(x: torch.Tensor, count: int) -> torch.Tensor:
    heads = x.flatten(0, 1)
    return torch.cat([heads.new_zeros(count, *heads.shape[1:]), heads])[None]


def _aligned(x: torch.Tensor) -> torch.Tensor:
    """The tensor with rows that start at aligned addresses, padded with zeros to an aligned length."""
    count = _ALIGNMENT // x.dtype.itemsize
    if x.stride(-1) == 1 and not any(n % count for n in (x.shape[-1], x.storage_offset(), *x.stride()[:-1])):
        return x
    result = x.new_zeros(*x.shape[:-1], -(-x.shape[-1] // count) * count)
    result[..., : x.shape[-1]] = x
    return result


def _bias(call: Call, mask: torch.Tensor | None, q: torch.Tensor, keys: int) -> torch.Tensor | None:
    if mask is None:
        return None
    mask = _aligned(_unexpanded(mask).to(q.dtype).expand(-1, -1, -1, keys))[..., :keys]
    return mask.expand(q.shape[0], -1 if call.kernel == "cudnn" else q.shape[1], q.shape[2], keys)


@contextmanager
def _drawing(call: Call, device: torch.device) -> Iterator[None]:
    """Put the call's seed and offset in the device's default generator, which is all the kernels read."""
    if not call.dropout_p:
        yield
        return
    generator = torch.cuda.default_generators[device.index]
    with _generator_lock:
        state = generator.get_state()
        try:
            generator.manual_seed(call.seed).set_offset(call.offset)
            yield
        finally:
            generator.set_state(state)


def _fused_forward(call: Call, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any) -> Tensors:
    qkv, bias = [_aligned(x) for x in (q, k, v)], _bias(call, mask, q, k.shape[2])
    kernel = _compat.ATTENTION_KERNELS[call.kernel or "efficient"]
    with _drawing(call, q.device):
        own = () if call.kernel == "flash" else (bias, True)
        output, sums, *_ = kernel(*qkv, *own, call.dropout_p, call.is_causal, scale=call.scale)
    return output[..., : v.shape[3]], sums.flatten(2)[..., : q.shape[2]]


def _fused_backward(call: Call, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any) -> Tensors:
    mask, grad, output, sums, of_mask = rest
    inputs, output = [_aligned(x) for x in (grad, q, k, v)], _aligned(output)
    bias, lengths = _bias(call, mask, q, k.shape[2]), (None, None, q.shape[2], k.shape[2])
    p, causal, kernel = (
        call.dropout_p,
        call.is_causal,
        _compat.ATTENTION_BACKWARDS[call.kernel or "efficient"],
    )
    # The efficient kernel reads its seed on the host, and the others on the device.
    device = "cpu" if call.kernel == "efficient" else q.device
    if p:
        state = torch.tensor([call.seed, call.offset], dtype=torch.int64, device=device)
    else:
        state = torch.empty(2, dtype=torch.int64, device=device)
    if call.kernel == "flash":
        state = state.view(torch.uint64)
        args = *inputs, output, sums.contiguous(), *lengths, p, causal, state, state[0]
    elif call.kernel == "cudnn":
        args = (
            *inputs,
            output,
            sums.contiguous()[..., None],
            state[0],
            state[1].clone(),
            bias,
            *lengths,
            p,
            causal,
        )
    else:
        sums = pad(sums, (0, -q.shape[2] % _SUMS_ALIGNMENT), value=math.inf).contiguous()
        # It takes no strides of the output, which must lie as its forward pass leaves it.
        output = output.transpose(1, 2).contiguous().transpose(1, 2)
        args = *inputs, bias, output, sums, state[0], state[1], p, [True, True, True, of_mask], causal
    found = kernel(*args, scale=call.scale)
    return [*(y[..., : x.shape[3]] for x, y in zip((q, k, v), found, strict=False)), *found[3 : 3 + of_mask]]


def _scores(call: Call, q: torch.Tensor, k: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    scores: torch.Tensor = widened(q) @ widened(k).mT * call.scale
    if mask is not None:
        scores += mask
    if call.is_causal:
        later = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).triu_(1)
        scores.masked_fill_(later, -math.inf)
    return scores


def _dropped(call: Call, weights: torch.Tensor) -> torch.Tensor:
    if not call.dropout_p:
        return weights
    device, count = weights.device, math.prod(weights.shape[2:])
    heads = call.batches.indices(device)[:, None] * call.head_count + call.heads.indices(device)
    positions = heads[..., None] * count + torch.arange(count, device=device) + call.offset
    bits = splitmix(torch.tensor(call.seed, device=device), positions).view(weights.shape)
    kept = bits.double() / 2.0**64 + 0.5 >= call.dropout_p
    return weights * kept / (1 - call.dropout_p)


def _forward_by_products(call: Call, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any) -> Tensors:
    scores = _scores(call, q, k, mask)
    sums = scores.logsumexp(-1)
    unseen = sums.isneginf()  # as in torch's kernels, a query that sees no key gives zeros
    weights = scores.softmax(-1).masked_fill_(unseen[..., None], 0)
    return _dropped(call, weights) @ widened(v), sums.masked_fill_(unseen, 0)


def _backward_by_products(
    call: Call, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any
) -> Tensors:
    mask, grad, output, sums = rest
    weights = (_scores(call, q, k, mask) - sums[..., None]).exp()
    grad, q, k, v = map(widened, (grad, q, k, v))
    of_scores = weights * (_dropped(call, grad @ v.mT) - (grad * output).sum(-1, keepdim=True))
    return (
        of_scores @ k * call.scale,
        of_scores.mT @ q * call.scale,
        _dropped(call, weights).mT @ grad,
        of_scores,
    )
