"""Composites that go wrong for a tensor subclass before any operator hears of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

import dtorch_core as dt
from dtorch_core import extend
from dtorch_ops_standard import _compat
from dtorch_ops_standard._common.base import overloads
from dtorch_ops_standard._compat import OpOverload
from dtorch_ops_standard._indexing.embedding_backward import look_up
from dtorch_ops_standard._nn.attention.autograd import attend

_aten = torch.ops.aten
_Function = Callable[..., Any]

# These read their second argument through its data pointer.
_READ_ON_HOST = "tensor_split.tensor_indices_or_sections _pad_packed_sequence"
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def _on_host(sizes: torch.Tensor) -> torch.Tensor:
    return sizes.full_tensor_async(on_cpu=True).result() if isinstance(sizes, dt.Tensor) else sizes


def _read_sizes(proceed: _Function, x: torch.Tensor, sizes: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return proceed(x, _on_host(sizes), *args, **kwargs)


def _without_cudnn(proceed: _Function, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Torch's path through cuDNN reads the storage of the weights, or the values of the lengths."""
    cudnn: Any = torch.backends.cudnn
    if not (x.is_cuda and cudnn.enabled):
        return proceed(x, *args, **kwargs)
    try:
        cudnn.enabled = False
        return proceed(x, *args, **kwargs)
    finally:
        cudnn.enabled = True


def _leave_unflattened(proceed: _Function, weights: Sequence[torch.Tensor], *args: Any) -> torch.Tensor:
    """A recurrent module asks cuDNN to move its weights into one buffer, which shards cannot share."""
    return weights[0].new_empty(0)


def _packed_layers(proceed: _Function, *args: Any) -> Any:
    return _read_sizes(partial(_without_cudnn, proceed), *args)


def _ctc_loss(proceed: _Function, scores: torch.Tensor, targets: torch.Tensor, *args: Any) -> Any:
    """For a subclass torch keeps the lengths as tensors, and CUDA's backward refuses those on the host."""
    lengths, options = args[:2], args[2:]
    if not scores.is_cuda or any(x.is_floating_point() for x in lengths):
        return proceed(scores, targets, *args)
    listed = [_on_host(x).flatten().tolist() for x in lengths]
    return _aten.ctc_loss.IntList(scores, targets, *listed, *options)


def _rank_into(proceed: _Function, *args: Any, out: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    """For a subclass, torch returns the rank and leaves `out` unwritten."""
    rank = _aten.linalg_matrix_rank(*args, **kwargs)
    if not torch.can_cast(rank.dtype, out.dtype):
        raise dt.InputError(f"result type {rank.dtype} can't be cast to the desired output type {out.dtype}")
    return out.resize_as_(rank).copy_(rank)


def _skip_vectors(values_only: _Function, proceed: _Function, *args: Any, **kwargs: Any) -> Any:
    """For a subclass, torch also computes the vectors that a gradient would need, which rounds otherwise."""
    return (values_only if extend.bypassable(args, kwargs) else proceed)(*args, **kwargs)


def _lstm_by_cells(
    proceed: _Function,
    x: torch.Tensor,
    state: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    *options: Any,
) -> Any:
    """Torch would call oneDNN's or cuDNN's layer, which hands its backward a workspace of unknown size."""
    has_biases, layers, dropout, training, bidirectional, batch_first = options
    if not x.numel() or state[0].shape[-1] != state[1].shape[-1]:
        return _without_cudnn(proceed, x, state, weights, *options)
    x, count = x.transpose(0, 1) if batch_first else x, 4 if has_biases else 2
    last: list[tuple[torch.Tensor, torch.Tensor]] = []
    for layer in range(layers):
        x, halves = torch.dropout(x, dropout if layer else 0.0, training), []
        for order in (1, -1)[: 1 + bidirectional]:
            k, outputs = len(last), []
            own, h, c = weights[k * count : (k + 1) * count], state[0][k], state[1][k]
            # torch.lstm_cell adds in place to the state's product, which would gather a sharded batch.
            for step in _aten.linear(x, *own[::2]).unbind()[::order]:
                enter, keep, new, show = (step + _aten.linear(h, *own[1::2])).chunk(4, -1)
                c = keep.sigmoid() * c + enter.sigmoid() * new.tanh()
                h = show.sigmoid() * c.tanh()
                outputs.append(h)
            last.append((h, c))
            halves.append(torch.stack(outputs[::order]))
        x = torch.cat(halves, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last, strict=True))


def intercepts() -> dict[OpOverload, _Function]:
    """The function for each such overload, in the form of the hook `dtorch_intercepts`."""
    rank = _aten.linalg_matrix_rank
    return {
        **{getattr(_aten, name).input: _without_cudnn for name in _RECURRENT},
        **{getattr(_aten, name).data: _packed_layers for name in _RECURRENT},
        _aten.lstm.input: _lstm_by_cells,
        **dict.fromkeys(overloads("_cudnn_rnn_flatten_weight"), _leave_unflattened),
        _aten.ctc_loss.Tensor: _ctc_loss,
        _aten.ctc_loss.IntList: _without_cudnn,
        _aten.scaled_dot_product_attention.default: attend,
        _aten.embedding.default: look_up,
        **dict.fromkeys(overloads(_READ_ON_HOST), _read_sizes),
        **{getattr(rank, variant): _rank_into for variant in rank.overloads() if "out" in variant},
        **{op: partial(_skip_vectors, function) for op, function in _compat.VALUES_ONLY.items()},
    }
