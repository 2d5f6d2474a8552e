"""Every private name of torch that this package uses."""

from __future__ import annotations

import inspect
from datetime import timedelta
from typing import Any, NamedTuple

import torch

dist: Any = torch.distributed  # type checkers cannot see its classes
OpOverload = torch._ops.OpOverload


def gloo_group(store: Any, rank: int, size: int, timeout: timedelta, host: str) -> Any:
    """A group that listens on `host` alone. torch's public constructor would use the host name's address."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._threads, options._timeout = [gloo.create_device(hostname=host)], 1, timeout
    return gloo(store, rank, size, options)


def nccl_group(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timeout
    return nccl(store, rank, size, options)


class CustomOp(NamedTuple):
    function: Any
    schema: str
    mutates: list[str]
    kernels: dict[str | None, Any]


def write_count(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def wrapped_code(value: object) -> list[object]:
    """The functions that a decorator's result or a custom op runs."""
    if isinstance(value, torch._library.custom_ops.CustomOpDef):
        value = value._opoverload
    if isinstance(value, OpOverload):
        parts = custom_op(value)
        return [parts.function, *parts.kernels.values()] if parts else []
    return [inspect.getattr_static(value, "__wrapped__", None)]


def custom_op(op: Any) -> CustomOp | None:
    """What `torch.library.custom_op` was given, if it made this overload."""
    found = torch._library.custom_ops.OPDEFS.get(op.name())
    if found is None:
        return None
    wrapped = found._backend_fns.items()
    kernels = {kind: inspect.getclosurevars(inspect.unwrap(each)).nonlocals["fn"] for kind, each in wrapped}
    mutates = [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    return CustomOp(found._init_fn, found._schema, mutates, kernels)
