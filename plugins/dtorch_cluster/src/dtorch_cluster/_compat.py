"""Every private name of torch that this package uses."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch._ops import OpOverload as OpOverload

if TYPE_CHECKING:  # a build of torch without torch.distributed lacks them
    from torch._C._distributed_c10d import ProcessGroup as ProcessGroup
    from torch._C._distributed_c10d import Store as Store

dist: Any = torch.distributed  # type checkers cannot see its classes


def gloo_group(store: Store, rank: int, size: int, timeout: timedelta, host: str) -> ProcessGroup:
    """A group that listens on `host` alone. torch's public constructor would use the host name's address."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._threads, options._timeout = [gloo.create_device(hostname=host)], 1, timeout
    group: ProcessGroup = gloo(store, rank, size, options)
    return group


class CustomOp(NamedTuple):
    """What `torch.library.custom_op` and `register_kernel` were given."""

    function: Callable[..., object]
    schema: str
    mutates: list[str]
    kernels: dict[str | None, Callable[..., object]]


def write_count(tensor: torch.Tensor) -> int | None:
    """A number that grows with each write to a tensor, or None if torch does not count them."""
    return None if tensor.is_inference() else tensor._version


def wrapped_code(value: object) -> list[object]:
    """The functions that a decorator's result or a custom op runs."""
    if isinstance(value, torch._library.custom_ops.CustomOpDef):
        value = value._opoverload
    if isinstance(value, OpOverload):
        parts = custom_op(value)
        return [parts.function, *parts.kernels.values()] if parts else []
    return [inspect.getattr_static(value, "__wrapped__", None)]


def custom_op(op: OpOverload) -> CustomOp | None:
    """The definition of an overload, if `torch.library.custom_op` made it."""
    found = torch._library.custom_ops.OPDEFS.get(op.name())
    if found is None:
        return None
    wrapped = found._backend_fns.items()
    kernels = {kind: inspect.getclosurevars(inspect.unwrap(each)).nonlocals["fn"] for kind, each in wrapped}
    mutates = [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    return CustomOp(found._init_fn, found._schema, mutates, kernels)
