"""The fast path of a cached call: building its key, and recording it. It is inlined for speed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from dtorch_core._call_site import Site
from dtorch_core._graph.graph import Handle, Node
from dtorch_core._operators.factory import dense_meta
from dtorch_core._operators.inferred import InferredOp
from dtorch_core._operators.operand import Operand
from dtorch_core._runtime.runtime import Runtime
from dtorch_core._runtime.strategy import freeze
from dtorch_core._tensor.aliasing import current
from dtorch_core._tensor.plain_gradients import keep_plain
from dtorch_core._tensor.tensor import Tensor
from dtorch_core._tracing.trace import open_traces

_new: Any = object.__new__
_new_tuple: Any = tuple.__new__


def add_keys(rt: Runtime, values: Iterable[Any], key: list[Any], tensors: list[Any], site: Site) -> None:
    """Add to `key` all that inference may depend on, and to `tensors` the tensors, in order."""
    for value in values:
        kind = type(value)
        if kind is Tensor:
            tensors.append(value)
            ref = value._ref
            if ref.parent is not None and ref.seen != ref.root.writes:
                current(rt, ref, site)
            key.append(ref.operand.spec)
        elif kind is int or value is None:
            key.append(value)
        elif kind is list or kind is tuple:
            key.append(list)
            add_keys(rt, value, key, tensors, site)
            key.append(tuple)
        elif kind is bool or (kind is float and (value > 0 or value < 0)):
            key += kind, value
        elif not isinstance(value, torch.Tensor):
            key.append(freeze(value))
        elif isinstance(value, Tensor):
            tensors.append(value)
            key.append((current(rt, value._ref, site).spec, value.is_conj(), value.is_neg()))
        else:
            tensors.append(value)
            if value.requires_grad and torch.is_grad_enabled():
                keep_plain(value)
                key.append(value.device)
            key.append(dense_meta(value))


def record(rt: Runtime, inferred: InferredOp, tensors: list[Any], site: Site) -> Operand:
    """An inlined `Runtime.emit` for one output. `tensors` are up to date, and are the leading inputs."""
    special = inferred.slow_path or open_traces or rt.tape or rt.recorders or rt.observer
    if special or len(tensors) != len(inferred.inputs):
        absent = [None] * (len(inferred.inputs) - len(tensors))
        return rt.emit(inferred, [current(rt, tensor._ref, site) for tensor in tensors] + absent, site)[0]
    eager = rt.eager
    append = eager.graph.append
    operand: Operand = _new(Operand)
    operand.spec = inferred.outputs[0]
    operand.handle = handle = Handle(operand, append)
    handle.inferred = inferred
    inputs = []
    for tensor in tensors:
        source = tensor._ref.operand
        inputs.append(source.handle)
    if inferred.shared:
        operand._storage, operand.version = source._storage or source.handle, source.version
    node = _new_tuple(Node, (inferred, inputs, (handle,), site, None))
    append(node)
    eager.recent.append(node)
    eager.room -= inferred.weight
    if eager.room <= 0:
        eager.flush(full=True)
    return operand
