"""The values of the operators whose CPU kernel is absent, or differs from CUDA's.

Fused attention drops other weights than a GPU would. But as in torch's kernels, what a head drops depends
only on the seed, and on the generator's offset plus that head's share of the call.
"""

import math

import torch

_aten = torch.ops.aten


def _per_query_head(x, query):
    return x.float().repeat_interleave(query.shape[1] // x.shape[1], 1)


def _scale(query, scale):
    return query.shape[-1] ** -0.5 if scale is None else scale


def _scores(query, key, bias, causal, scale):
    scores = query.float() @ _per_query_head(key, query).mT * _scale(query, scale)
    if bias is not None:
        scores = scores + bias
    if causal:
        seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device="cpu").tril()
        scores = scores.masked_fill(~seen, -math.inf)
    return scores


def _dropout(query, key, p, philox, per_head=None):
    """The factor on each attention weight. A head takes `per_head` random numbers, or one for each weight."""
    if not p:
        return 1
    (seed, offset), shape = map(int, philox), (query.shape[2], key.shape[2])

    def draw(head):
        start = offset + head * (per_head or math.prod(shape))
        generator = torch.Generator().manual_seed(hash((seed % 2**64, start)) % 2**63)
        return torch.rand(shape, generator=generator, device="cpu") >= p

    kept = torch.stack([draw(head) for head in range(query.shape[0] * query.shape[1])])
    return kept.unflatten(0, query.shape[:2]) / (1 - p)


def _attention(query, key, value, bias, causal, scale, factors):
    scores = _scores(query, key, bias, causal, scale)
    lse = scores.logsumexp(-1)
    weights = scores.softmax(-1).masked_fill(lse.isneginf()[..., None], 0)
    return weights * factors @ _per_query_head(value, query), lse.masked_fill(lse.isneginf(), 0)


def _attention_backward(grad, query, key, value, bias, out, lse, causal, scale, factors):
    """Like the fused kernels, it trusts the `out` and `lse` that it is given."""
    weights = (_scores(query, key, bias, causal, scale) - lse[..., : query.shape[2], None]).exp()
    grad = grad.float()
    of_weights = grad @ _per_query_head(value, query).mT * factors
    of_scores = weights * (of_weights - (grad * out).sum(-1, keepdim=True))
    of_query = of_scores @ _per_query_head(key, query) * _scale(query, scale)
    of_key, of_value = of_scores.mT @ query.float() * _scale(query, scale), (weights * factors).mT @ grad
    of_key, of_value = (x.unflatten(1, (key.shape[1], -1)).sum(2) for x in (of_key, of_value))
    return of_query, of_key, of_value, of_scores


def _flash(query, key, value, p=0.0, causal=False, debug=False, *, scale=None, philox):
    found = _attention(query, key, value, None, causal, scale, _dropout(query, key, p, philox, 32))
    return *found, None, None, None, None, torch.tensor(philox, dtype=torch.uint64, device="cpu")


def _flash_backward(grad, query, key, value, out, lse, *rest, scale=None):
    p, causal, state, _ = rest[4:]
    factors = _dropout(query, key, p, state.tolist(), 32)
    return _attention_backward(grad, query, key, value, None, out, lse, causal, scale, factors)[:3]


def _efficient(query, key, value, bias, wants_lse, p=0.0, causal=False, *, scale=None, philox):
    out, lse = _attention(query, key, value, bias, causal, scale, _dropout(query, key, p, philox))
    return out, torch.nn.functional.pad(lse, (0, -lse.shape[-1] % 32))


def _efficient_backward(grad, query, key, value, bias, out, lse, *rest, scale=None):
    seed, offset, p, _, causal = (*rest, False)[:5]
    factors = _dropout(query, key, p, (seed, offset))
    return _attention_backward(grad, query, key, value, bias, out, lse, causal, scale, factors)


def _gru_cell(of_input, of_state, state, input_bias=None, state_bias=None):
    of_input = of_input if input_bias is None else of_input + input_bias
    of_state = of_state if state_bias is None else of_state + state_bias
    (r, z, n), (state_r, state_z, state_n) = of_input.chunk(3, 1), of_state.chunk(3, 1)
    reset, update = (r + state_r).sigmoid(), (z + state_z).sigmoid()
    new = (n + reset * state_n).tanh()
    return new + update * (state - new), torch.cat([reset, update, new, state, state_n], 1)


def _gru_cell_backward(grad, workspace, has_bias):
    reset, update, new, state, state_n = workspace.chunk(5, 1)
    of_update = grad * (state - new) * update * (1 - update)
    of_new = grad * (1 - update) * (1 - new * new)
    of_reset = of_new * state_n * reset * (1 - reset)
    of_input, of_state = (torch.cat([of_reset, of_update, x], 1) for x in (of_new, of_new * reset))
    return of_input, of_state, grad * update, of_input.sum(0), of_state.sum(0)


def _lstm_cell(of_input, of_state, cell, input_bias=None, state_bias=None):
    gates = of_input + of_state + (0 if input_bias is None else input_bias + state_bias)
    enter, keep, new, show = gates.chunk(4, 1)
    enter, keep, new, show = enter.sigmoid(), keep.sigmoid(), new.tanh(), show.sigmoid()
    cell = keep * cell + enter * new
    return show * cell.tanh(), cell, torch.cat([enter, keep, new, show], 1)


def _lstm_cell_backward(of_output, of_cell, before, after, workspace, has_bias):
    (enter, keep, new, show), shown = workspace.chunk(4, 1), after.tanh()
    of_output, of_cell = (torch.zeros_like(after) if x is None else x for x in (of_output, of_cell))
    of_cell = of_cell + of_output * show * (1 - shown * shown)
    parts = of_cell * new * enter * (1 - enter), of_cell * before * keep * (1 - keep)
    parts += of_cell * enter * (1 - new * new), of_output * shown * show * (1 - show)
    return torch.cat(parts, 1), of_cell * keep, torch.cat(parts, 1).sum(0)


def _fused_dropout(x, p, train):
    """CUDA's kernel does not draw what `bernoulli_` would, and neither does this."""
    kept = torch.rand_like(x, dtype=torch.float32) >= (0 if train is False else p)
    return x * kept * (1 if train is False else 0 if p == 1 else 1 / (1 - p)), kept


def _rms_norm(x, shape, weight, eps):
    mean = (
        x.to(torch.promote_types(x.dtype, torch.float32))
        .square()
        .mean(list(range(-len(shape), 0)), keepdim=True)
    )
    rstd = (mean + (torch.finfo(torch.float32).eps if eps is None else eps)).rsqrt()
    return x * rstd * (1 if weight is None else weight), rstd


def _rms_norm_backward(grad, x, shape, rstd, weight, wanted):
    normed, weighted = x * rstd, grad.to(rstd.dtype) * (1 if weight is None else weight)
    along = (weighted * normed).mean(list(range(-len(shape), 0)), keepdim=True)
    return (weighted - normed * along) * rstd, (grad * normed).sum_to_size(shape)


def _batch_norm(x, *rest):
    """The CPU's kernel refuses to train on no elements."""
    if x.numel():
        return _aten.native_batch_norm.default(x, *rest)
    return x, *torch.zeros(2, x.shape[1], device="cpu")


def _log_sigmoid_backward(grad, x, buffer):
    """Only the CPU's kernels fill and read the buffer."""
    return grad * (-x).sigmoid()


def _aminmax(x, *, dim=None, keepdim=False):
    """Over all dims, CUDA's kernel keeps none."""
    return torch.aminmax(x, dim=dim, keepdim=keepdim and dim is not None)


def _with_long_targets(op, position):
    """CUDA's host code looks at the dtype of the targets only if there are any."""
    return lambda *args: op(*args[:position], args[position].long(), *args[position + 1 :])


def _in_own_dtype(op):
    return lambda grad, out, dim, input_dtype: op(grad, out, dim, grad.dtype)


REFERENCES = {
    _aten._scaled_dot_product_flash_attention.default: _flash,
    _aten._scaled_dot_product_flash_attention_backward.default: _flash_backward,
    _aten._scaled_dot_product_efficient_attention.default: _efficient,
    _aten._scaled_dot_product_efficient_attention_backward.default: _efficient_backward,
    _aten._thnn_fused_gru_cell.default: _gru_cell,
    _aten._thnn_fused_gru_cell_backward.default: _gru_cell_backward,
    _aten._thnn_fused_lstm_cell.default: _lstm_cell,
    _aten._thnn_fused_lstm_cell_backward_impl.default: _lstm_cell_backward,
    _aten.log_sigmoid_backward.default: _log_sigmoid_backward,
    _aten.nll_loss2d_forward.default: _with_long_targets(_aten.nll_loss2d_forward.default, 1),
    _aten.nll_loss2d_backward.default: _with_long_targets(_aten.nll_loss2d_backward.default, 2),
    _aten.aminmax.default: _aminmax,
    _aten.native_batch_norm.default: _batch_norm,
    _aten.native_dropout.default: _fused_dropout,
    _aten._fused_rms_norm.default: _rms_norm,
    _aten._fused_rms_norm_backward.default: _rms_norm_backward,
    _aten._softmax.default: lambda x, dim, widen: x.softmax(dim, torch.float32 if widen else None),
    _aten._log_softmax.default: lambda x, dim, widen: x.log_softmax(dim, torch.float32 if widen else None),
    _aten._softmax_backward_data.default: _in_own_dtype(_aten._softmax_backward_data),
    _aten._log_softmax_backward_data.default: _in_own_dtype(_aten._log_softmax_backward_data),
    _aten.histc.default: lambda x, *args: torch.histc(x.double(), *args).to(x.dtype),
}

# These are also given the generator's seed and offset.
DROPS = {
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_efficient_attention.default,
}
