"""The few torch calls that go wrong for a tensor subclass before `__torch_dispatch__` hears of them."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._dispatch import storage_calls
from dtorch_core._errors import InputError
from dtorch_core._tensor.tensor import Tensor

_aten = torch.ops.aten

# Composites that read one argument, at this position, through its data pointer.
_READ_ON_HOST = {
    _aten.tensor_split.tensor_indices_or_sections: 1,
    _aten.lstm.data: 1,
    _aten.gru.data: 1,
    _aten.rnn_tanh.data: 1,
    _aten.rnn_relu.data: 1,
    _compat.PAD_PACKED_SEQUENCE: 1,
}


def _read_first(position: int, proceed: Any, *args: Any, **kwargs: Any) -> Any:
    values = [x._read() if k == position and isinstance(x, Tensor) else x for k, x in enumerate(args)]
    return proceed(*values, **kwargs)


def _show_offset(proceed: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """The derivative of `as_strided` asks the wrapper itself for its offset, and wrappers start with 0."""
    if isinstance(x, Tensor):
        _compat.set_offset(x, x.storage_offset())
    return proceed(x, *args, **kwargs)


def _can_share_data(proceed: Any, a: Any, b: Any) -> bool:
    """`plain.data = distributed` would leave a tensor with no memory, and a crash at its next use."""
    return isinstance(a, Tensor) and isinstance(b, Tensor)


def _set_to_window(proceed: Any, x: Any, *args: Any) -> Any:
    """Torch would pass on only the source's storage, which says nothing of a distributed tensor."""
    with torch.no_grad():
        return storage_calls.CALLS[_aten.set_.source_Tensor_storage_offset](x, *args)


def _rank_into(proceed: Any, *args: Any, out: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    """For a subclass, torch returns the rank and leaves `out` unwritten."""
    rank = _aten.linalg_matrix_rank(*args, **kwargs)
    if not torch.can_cast(rank.dtype, out.dtype):
        raise InputError(f"result type {rank.dtype} can't be cast to the desired output type {out.dtype}")
    return out.resize_as_(rank).copy_(rank)


def _spare_vectors(values_only: Any, proceed: Any, *args: Any, **kwargs: Any) -> Any:
    """For a subclass, torch also computes the vectors that a gradient would need, which rounds otherwise."""
    return (values_only if _compat.bypassable(args, kwargs) else proceed)(*args, **kwargs)


def _lstm_by_cells(proceed: Any, x: Any, state: Any, weights: Any, *options: Any) -> Any:
    """On CPUs torch would call oneDNN's layer, which hands its backward a workspace of unknown size."""
    has_biases, layers, dropout, training, bidirectional, batch_first = options
    if x.device.type != "cpu" or not x.numel() or state[0].shape[-1] != state[1].shape[-1]:
        return proceed(x, state, weights, *options)
    x, count = x.transpose(0, 1) if batch_first else x, 4 if has_biases else 2
    last: list[tuple[Any, Any]] = []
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


@cache
def install() -> None:
    for op, position in _READ_ON_HOST.items():
        _compat.intercept(op, partial(_read_first, position))
    for packet in (_aten.as_strided, _aten.as_strided_, _aten.as_strided_copy, _aten.as_strided_scatter):
        _compat.intercept(packet.default, _show_offset)
    _compat.intercept(_aten.lstm.input, _lstm_by_cells)
    _compat.intercept(_compat.CAN_SHARE_DATA, _can_share_data)
    _compat.intercept(_aten.set_.source_Tensor_storage_offset, _set_to_window)
    for variant in _aten.linalg_matrix_rank.overloads():
        if "out" in variant:
            _compat.intercept(getattr(_aten.linalg_matrix_rank, variant), _rank_into)
    for op, values_only in _compat.VALUES_ONLY.items():
        _compat.intercept(op, partial(_spare_vectors, values_only))
