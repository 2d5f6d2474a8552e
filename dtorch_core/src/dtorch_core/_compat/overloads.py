"""Asking torch about operator overloads and their arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

_C: Any = torch._C

OpOverload = torch._ops.OpOverload
LOCAL_SCALAR_DENSE = torch.ops.aten._local_scalar_dense.default
CONJ_VIEW = torch.ops.aten._conj.default
NEG_VIEW = torch.ops.aten._neg_view.default
CAN_SHARE_DATA = torch.ops.aten._has_compatible_shallow_copy_type.default


flatten: Callable[..., tuple[Any, Any]] = _pytree.tree_flatten


def is_container(kind: type) -> bool:
    """Whether `flatten` may open a value of this type."""
    return kind in _pytree.SUPPORTED_NODES or issubclass(kind, tuple)


def schema(op: OpOverload) -> Any:
    return op._schema


def overload_of(op: Any) -> Any:
    """The overload behind what `torch.library.custom_op` returns, or a packet's default one."""
    if isinstance(op, torch._ops.OpOverloadPacket):
        return op.default if "default" in op.overloads() else op
    return getattr(op, "_opoverload", op)


def is_composite(op: OpOverload) -> bool:
    """Whether torch defines `op` only in terms of other operators."""
    return bool(_C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"))


def run_composite(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Run torch's own C++ definition, not a Python one that the compiler may have registered over it."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def direct(op: OpOverload) -> Callable[..., Any]:
    """An overload's C function, which skips a Python frame."""
    return op._op


def is_torchs_own(op: OpOverload) -> bool:
    """Whether it is no custom operator, whose kernel might have state."""
    return op.namespace in ("aten", "prims", "profiler")


def is_random(op: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def reads_values(op: OpOverload, args: Any) -> bool:
    """Whether a call on plain tensors gives a Python value, or a shape, that depends on their elements."""
    if op is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags


def overload_names() -> list[str]:
    """Every overload that the dispatcher knows, such as "aten::add.Tensor"."""
    return list(torch._C._dispatch_get_all_op_names())
