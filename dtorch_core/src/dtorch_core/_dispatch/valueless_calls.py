"""The calls that a tensor with no values takes: those that do not read it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._call_site import current_site
from dtorch_core._dispatch.storage_calls import CALLS
from dtorch_core._layout.spec import Spec
from dtorch_core._layout.tensor_meta import TensorMeta
from dtorch_core._operators.movement_ops import fill_op
from dtorch_core._operators.operand import Operand
from dtorch_core._runtime.runtime import runtime
from dtorch_core._tensor.aliasing import Ref, new_epoch
from dtorch_core._tensor.tensor import Tensor, wrap, wrap_view
from dtorch_core._tensor.valueless import is_valueless, valueless_ref

_aten = torch.ops.aten
_OVERWRITES = ("copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_", "exponential_")


def _allocated(x: Tensor) -> Operand:
    rt, like = runtime(), x._spec
    with rt.lock:
        return rt.emit(fill_op(Spec.of(like.meta, like.mesh, like.layout), None), (), current_site())[0]


def _alias(op: _compat.OpOverload, x: Tensor) -> Tensor:
    return wrap_view(runtime(), x._ref, x)


def _copy(op: _compat.OpOverload, x: Tensor, **options: Any) -> torch.Tensor:
    like, device = x._spec, options.get("device") or x.device
    if device.type not in (x.device.type, "meta"):
        like.check_live()
    with _compat.plain_torch():
        shown = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        result: torch.Tensor = op(shown, **{key: value for key, value in options.items() if key != "device"})
    if device.type == "meta":
        return result
    return wrap(runtime(), valueless_ref(Spec.of(TensorMeta.of(result), like.mesh, like.layout)))


def _make_alike(op: _compat.OpOverload, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return op(wrap(runtime(), Ref(_allocated(x))), *args, **kwargs)


def _overwrite(op: _compat.OpOverload, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    ref = x._ref
    before, ref.operand = ref.operand, _allocated(x)
    new_epoch()
    try:
        return op(x, *args, **kwargs)
    except BaseException:
        ref.operand = before
        raise


def server(op: _compat.OpOverload, first: object) -> Callable[..., Any] | None:
    """What serves a call whose `first` argument has no values, given the overload and its arguments."""
    if not (isinstance(first, Tensor) and is_valueless(first._ref)):
        return None
    name = op.overloadpacket.__name__
    if op in (_compat.CAN_SHARE_DATA, _aten.is_set_to.default):
        return lambda op, *args: CALLS[op](*args)
    if name in ("detach", "alias"):
        return _alias
    if name in ("clone", "_to_copy"):
        return _copy
    if name.endswith("_like") or name.startswith("new_"):
        return _make_alike
    if _compat.is_composite(op):
        return lambda op, *args, **kwargs: _compat.taking_apart(op)(*args, **kwargs)
    return _overwrite if name in _OVERWRITES else None
