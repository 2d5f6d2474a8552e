"""Every private name of torch that this pack uses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload as OpOverload

_C: Any = torch._C

# Decompositions of a matrix that compute no vectors.
VALUES_ONLY: dict[OpOverload, Callable[..., Any]] = {
    torch.ops.aten.linalg_svdvals.default: lambda x, **rest: torch._linalg_svd(x, False, False, **rest)[1],
    torch.ops.aten.linalg_eigvalsh.default: lambda x, UPLO="L": torch._linalg_eigh(x, UPLO, False)[0],
    torch.ops.aten.linalg_eigvals.default: torch.ops.aten._linalg_eigvals.default,
}


def schema(op: OpOverload) -> torch.FunctionSchema:
    """An overload's FunctionSchema."""
    return op._schema


def kernel(op: OpOverload) -> Callable[..., Any]:
    """The overload's C++ entry, without the Python frame around it."""
    function: Callable[..., Any] = op._op
    return function


def has_own_kernel(op: OpOverload) -> bool:
    """False for a composite that torch takes apart, and for TorchScript's overloads on plain numbers."""
    name = op.name()
    return bool(
        _C._dispatch_has_kernel(name)
        and not _C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")
    )


def has_generic_kernel(op: OpOverload) -> bool:
    """Whether torch has a kernel for `op` that serves any device by calling other operators."""
    return bool(_C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeExplicitAutograd"))


def run_generic(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Call the kernel that `has_generic_kernel` tells of."""
    return op._op_dk(_C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def decomposition(op: OpOverload) -> Callable[..., Any] | None:
    """Torch's definition of an overload in terms of others. The import is slow, so it waits until needed."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)
