"""Making a plain tensor distributed while it stays the same Python object."""

from __future__ import annotations

import types
import weakref
from collections import OrderedDict
from functools import cache
from typing import Any

import torch
from torch import nn

from dtorch_core import _compat
from dtorch_core._errors import InputError
from dtorch_core._runtime.runtime import runtime, start_hooks
from dtorch_core._tensor.aliasing import new_epoch
from dtorch_core._tensor.gradients import GradientPlacer
from dtorch_core._tensor.plain_gradients import is_plain_hook
from dtorch_core._tensor.tensor import Tensor, rebind, wrap_view

_PLACING = -1  # the key of the placing hook. Torch's keys count up from 0


class _Parameter(Tensor, nn.Parameter):
    """The base between a user's Parameter subclass and nn.Parameter. The user's methods come before ours."""

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True) -> Any:
        if not isinstance(data, Tensor):
            return _compat.make_subclass(cls._plain_class, data, requires_grad)
        parameter = nn.Parameter(data.detach(), requires_grad)
        parameter.__class__ = cls
        return parameter


def _holds_own_data(kind: type[torch.Tensor]) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


@cache
def _distributed_class(kind: type[torch.Tensor]) -> type[Tensor]:
    """The class of a tensor once distributed. The fast path needs ordinary ones to be exactly Tensor."""
    if kind in (torch.Tensor, nn.Parameter) or _holds_own_data(kind):
        return Tensor
    bases = kind, _Parameter if issubclass(kind, nn.Parameter) else Tensor
    body = {"_plain_class": kind, "__module__": kind.__module__}
    return types.new_class(kind.__name__, bases, exec_body=lambda namespace: namespace.update(body))


def set_data(tensor: torch.Tensor, value: Tensor) -> None:
    """Do `tensor.data = value` even if `tensor` is plain. It becomes a distributed alias of `value`.

    It stays the same object, with its attributes, hooks and `.grad`, and an instance of its class.
    """
    if not isinstance(tensor, torch.Tensor) or not isinstance(value, Tensor):
        raise InputError(
            f"set_data takes a tensor and a dt.Tensor, not {type(tensor).__name__} and {type(value).__name__}"
        )
    if isinstance(tensor, Tensor):
        return rebind(tensor, value)
    if not tensor.is_leaf:
        raise InputError("set_data cannot distribute a tensor that has a history: detach() it first")
    kind, grad, new = type(tensor), tensor.grad, wrap_view(runtime(), value._resolved()._ref, tensor)
    distributed = _distributed_class(kind)
    with torch.inference_mode(tensor.is_inference()):
        torch.Tensor.requires_grad_(new, tensor.requires_grad)
    if tensor.grad_dtype != tensor.dtype:
        new.grad_dtype = tensor.grad_dtype
    new.grad = grad

    attributes, (before, after) = dict(vars(tensor)), _compat.gradient_hooks(tensor)
    if isinstance(tensor, nn.Parameter):
        setattr(tensor, _compat.PARAMETER_FLAG, True)
    vars(tensor).update(vars(new))
    tensor.__class__ = distributed
    _compat.swap_impl(tensor, new)
    old: torch.Tensor = new
    old.__class__, old.__dict__ = kind if _holds_own_data(kind) else torch.Tensor, attributes
    new_epoch()

    if tensor.requires_grad or before is not None or after is not None:
        before = OrderedDict() if before is None else before  # the user's handles refer to this very table
        users = {key: hook for key, hook in before.items() if not is_plain_hook(hook)}
        before.clear()
        before.update({_PLACING: GradientPlacer(vars(tensor))} | users)
        _compat.set_gradient_hooks(tensor, before, after)
    if old.requires_grad and _compat.is_in_use(old):
        _forward_gradients(old, tensor)


def _forward_gradients(old: torch.Tensor, tensor: torch.Tensor) -> None:
    """Pass on to `tensor` the gradients of autograd graphs that still end in its `old` plain self."""
    target = weakref.ref(tensor)

    def forward(leaf: torch.Tensor) -> None:
        grad, leaf.grad = leaf.grad, None
        if (found := target()) is not None and found.requires_grad:
            torch.autograd.backward(found, grad)

    old.grad = None
    _compat.set_gradient_hooks(old, OrderedDict(), OrderedDict({0: forward}))


def _assign_data(parameter: nn.Parameter, value: torch.Tensor) -> None:
    (set_data if isinstance(value, Tensor) else _compat.set_data)(parameter, value)  # type: ignore[arg-type]


def _accept_distributed_data() -> None:
    """Let `parameter.data = distributed` move a plain parameter to the mesh, as it would move it to a GPU."""
    nn.Parameter.data = property(_compat.get_data, _assign_data)  # type: ignore[assignment]


start_hooks.append(_accept_distributed_data)
