"""Overloads that are served before autograd sees them: the core's own, and those of `dtorch_intercepts`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._compat import OpOverload
from dtorch_core._dispatch import storage_calls
from dtorch_core._errors import PluginError
from dtorch_core._operators.factory import OperatorFactory
from dtorch_core._plugins import plugins
from dtorch_core._tensor.tensor import Tensor

_aten = torch.ops.aten
_Function = Callable[..., Any]


def _show_offset(proceed: _Function, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """The derivative of `as_strided` asks the wrapper itself for its offset, and wrappers start with 0."""
    if isinstance(x, Tensor):
        _compat.set_offset(x, x.storage_offset())
    return proceed(x, *args, **kwargs)


def _set_to_window(proceed: _Function, x: torch.Tensor, *args: Any) -> Any:
    """Torch would pass on only the source's storage, which says nothing of a distributed tensor."""
    with torch.no_grad():
        return storage_calls.CALLS[_aten.set_.source_Tensor_storage_offset](x, *args)


_OWN: dict[OpOverload, _Function] = {
    _aten.as_strided.default: _show_offset,
    _aten.as_strided_.default: _show_offset,
    _aten.as_strided_copy.default: _show_offset,
    _aten.as_strided_scatter.default: _show_offset,
    _aten.set_.source_Tensor_storage_offset: _set_to_window,
    _compat.CAN_SHARE_DATA: lambda proceed, a, b: storage_calls.can_share_data(a, b),
}


def _checked(table: Mapping[OpOverload, _Function]) -> dict[OpOverload, _Function]:
    for op, function in (found := dict(table)).items():
        if not isinstance(op, OpOverload) or not callable(function):
            raise PluginError(f"dtorch_intercepts must map overloads to functions, not {op} to {function!r}")
        if op in _OWN:
            raise PluginError(f"{op} is intercepted by the core itself")
    return found


@cache
def install(dispatch: _Function) -> None:
    """Register the intercepts with torch's dispatcher, once for the process.

    An operator that lists an intercepted composite still gets it whole, through `dispatch`, where it can.
    """
    for op, function in (_OWN | plugins().merge("dtorch_intercepts", "the intercept of", _checked)).items():
        whole = _compat.is_composite(op) and OperatorFactory.default().for_torch(op)
        _compat.intercept(op, function, dispatch if whole else None)
