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

_aten = torch.ops.aten
_Function = Callable[..., Any]

# These read their second argument through its data pointer.
_READ_ON_HOST = """
    tensor_split.tensor_indices_or_sections lstm.data gru.data rnn_tanh.data rnn_relu.data
    _pad_packed_sequence
"""


def _read_sizes(proceed: _Function, x: torch.Tensor, sizes: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    plain = sizes.full_tensor_async().result() if isinstance(sizes, dt.Tensor) else sizes
    return proceed(x, plain, *args, **kwargs)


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
    """On CPUs torch would call oneDNN's layer, which hands its backward a workspace of unknown size."""
    has_biases, layers, dropout, training, bidirectional, batch_first = options
    if x.device.type != "cpu" or not x.numel() or state[0].shape[-1] != state[1].shape[-1]:
        return proceed(x, state, weights, *options)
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
        _aten.lstm.input: _lstm_by_cells,
        **dict.fromkeys(overloads(_READ_ON_HOST), _read_sizes),
        **{getattr(rank, variant): _rank_into for variant in rank.overloads() if "out" in variant},
        **{op: partial(_skip_vectors, function) for op, function in _compat.VALUES_ONLY.items()},
    }
