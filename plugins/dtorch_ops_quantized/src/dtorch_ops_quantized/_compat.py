"""Every private name of torch that this package uses."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

# The names that are only imported here.
__all__ = ["tree_map_only"]

make_wrapper: Any = torch.Tensor._make_wrapper_subclass


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The dict in which a module keeps its own parameters."""
    return module._parameters


def write_count(tensor: torch.Tensor) -> int:
    return tensor._version


def shares_memory(result: torch.Tensor, source: torch.Tensor) -> bool:
    """Whether a call's result is its argument, or a view of the same base."""
    return result is source or result._base is (source if source._base is None else source._base)


def call_as_tensor(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Make a call without the `__torch_function__` of its arguments."""
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)
