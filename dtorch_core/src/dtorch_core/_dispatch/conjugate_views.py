"""Conjugate and negative views.

As in torch, such a view is its base's memory and a flag on the tensor. Operators and shards never see the
flag: a call on a flagged tensor is served here, by calls on unflagged ones.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._dispatch.arguments import map_tensors, written_tensors
from dtorch_core._errors import InputError
from dtorch_core._execution.future import Future
from dtorch_core._layout.spec import Spec
from dtorch_core._runtime.runtime import runtime
from dtorch_core._tensor.tensor import Tensor, rebind, wrap_view

_aten = torch.ops.aten


class FlaggedTensor(Tensor):
    """A dt.Tensor with `is_conj()` or `is_neg()`. Being another type, it costs the others no check."""

    def _resolved(self) -> Tensor:
        value: Tensor = _apply_flags(self, _flagged(self, False, False))
        return value

    def _copy_to(self, spec: Spec) -> Tensor:
        return self._resolved()._copy_to(spec)

    def full_tensor_async(self, *, on_cpu: bool = False) -> Future[torch.Tensor]:
        return self._resolved().full_tensor_async(on_cpu=on_cpu)

    def local_tensors(self) -> list[torch.Tensor]:
        return self._resolved().local_tensors()


def _flagged(x: Tensor, conj: bool, neg: bool) -> Tensor:
    """An alias of `x` with exactly these flags."""
    alias = wrap_view(runtime(), x._ref, x)
    if conj or neg:
        _compat.set_flags(alias, conj, neg)
        alias.__class__ = FlaggedTensor
    return alias


def _apply_flags(x: torch.Tensor, value: Any) -> Any:
    value = value.conj_physical() if x.is_conj() else value
    return value.neg() if x.is_neg() else value


def _bare(x: torch.Tensor) -> torch.Tensor:
    return _flagged(x, False, False) if isinstance(x, FlaggedTensor) else x


FLIPS: dict[_compat.OpOverload, Callable[..., Any]] = {
    _compat.CONJ_VIEW: lambda x: _flagged(x, not x.is_conj(), x.is_neg()),
    _compat.NEG_VIEW: lambda x: _flagged(x, x.is_conj(), not x.is_neg()),
}


def serve(op: _compat.OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Serve a call that has a flagged tensor among its arguments."""
    if op in FLIPS:
        return FLIPS[op](*args)
    if _compat.is_composite(op):
        return _compat.run_composite(op, args, kwargs)
    returns = _compat.schema(op).returns
    if torch.Tag.inplace_view in op.tags or any(y.alias_info and not y.alias_info.is_write for y in returns):
        return _view(op, args, kwargs)
    values: dict[int, Tensor] = {}

    def resolve(x: torch.Tensor) -> torch.Tensor:
        if isinstance(x, FlaggedTensor) and id(x) not in values:
            values[id(x)] = x._resolved()
        return values.get(id(x), x)

    resolved = map_tensors(resolve, args, kwargs)
    result = op(*resolved[0], **resolved[1])
    for target in written_tensors(op, args, kwargs):
        if isinstance(target, FlaggedTensor):
            _bare(target).copy_(_apply_flags(target, values[id(target)]))
            result = target if result is values[id(target)] else result
    return result


def _view(op: _compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x = args[0]
    if op is _aten.view.dtype or (op is _aten.view_as_real.default and x.is_conj()):
        raise InputError(
            f"{op} cannot take a conjugate or negative view: call resolve_conj() or resolve_neg() first"
        )
    bare = map_tensors(_bare, args, kwargs)
    result = op(*bare[0], **bare[1])
    if torch.Tag.inplace_view in op.tags:
        rebind(x, _flagged(result, x.is_conj(), x.is_neg()))
        return x
    return map_tensors(lambda y: _flagged(y, x.is_conj(), x.is_neg()), [result], {})[0][0]
