"""In-place and `out=` overloads, built from the functional ones so that they share their rules."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard import _compat
from dtorch_ops_standard._base import aten


def _is_out(argument: Any) -> bool:
    return bool(argument.kwarg_only and argument.alias_info and argument.alias_info.is_write)


def _functional(op: Any, name: str) -> Any:
    """The overload called `name` that takes the same arguments, less the `out` ones."""

    def signature(overload: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in _compat.schema(overload).arguments if not _is_out(a)]

    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    candidates = [getattr(packet, variant) for variant in packet.overloads()] if packet else []
    matching = (c for c in candidates if signature(c) == signature(op) and not _compat.schema(c).is_mutable)
    return next(matching, None)


def _store(target: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    if not torch.can_cast(result.dtype, target.dtype):
        raise dt.InputError(
            f"result type {result.dtype} can't be cast to the desired output type {target.dtype}"
        )
    if result.shape != target.shape:
        raise dt.InputError(
            f"output with shape {list(target.shape)} doesn't match the result's {list(result.shape)}"
        )
    return target.copy_(result)


def _in_place(functional: Any, target: torch.Tensor, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    return _store(target, functional(target, *args, **kwargs))


def _in_place_view(functional: Any, target: torch.Tensor, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    target.data = functional(target, *args, **kwargs)
    return target


def _into(functional: Any, names: list[str], /, *args: Any, **kwargs: Any) -> Any:
    targets = [kwargs.pop(name) for name in names]
    results = functional(*args, **kwargs)
    for target, result in zip(targets, [results] if len(names) == 1 else results, strict=True):
        if target.shape != result.shape and isinstance(target, dt.Tensor):
            target.data = torch.empty_like(result, dtype=target.dtype)
        elif target.shape != result.shape:
            target.resize_(result.shape)
        _store(target, result)
    return targets[0] if len(names) == 1 else tuple(targets)


def _stack(tensors: list[torch.Tensor], dim: int = 0) -> torch.Tensor:
    if len({tensor.shape for tensor in tensors}) > 1:
        raise dt.InputError(
            f"stack expects each tensor to be equal size, but got {[list(t.shape) for t in tensors]}"
        )
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


_COMPOSED: dict[Any, Callable[..., Any]] = {
    aten.stack.default: _stack,
    aten.is_same_size.default: lambda a, b: a.shape == b.shape,
    aten.equal.default: lambda a, b: a.shape == b.shape and bool((a == b).all()),
    aten.lift_fresh.default: lambda x: x,
}


def derive(op: Any) -> Callable[..., Any] | None:
    """A function that serves `op` through other overloads, or None."""
    if op in _COMPOSED:
        return _COMPOSED[op]
    name, arguments = str(op).split(".")[1], _compat.schema(op).arguments
    outs = [argument for argument in arguments if _is_out(argument)]
    if outs and all(str(argument.type) == "Tensor" for argument in outs):
        functional = _functional(op, name)
        return functional and partial(_into, functional, [argument.name for argument in outs])
    functional = _functional(op, name[:-1]) if name.endswith("_") else None
    if functional and torch.Tag.inplace_view in op.tags and _compat.schema(functional).returns[0].alias_info:
        return partial(_in_place_view, functional)
    if functional and dt.OperatorFactory.default().for_torch(functional):
        return partial(_in_place, functional)
    return None
