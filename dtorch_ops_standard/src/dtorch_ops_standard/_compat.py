"""Every private name of torch that this pack uses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch._ops import OpOverload as OpOverload
from torch.nn.attention import SDPBackend

_C: Any = torch._C

# Decompositions of a matrix that compute no vectors.
VALUES_ONLY: dict[OpOverload, Callable[..., Any]] = {
    torch.ops.aten.linalg_svdvals.default: lambda x, **rest: torch._linalg_svd(x, False, False, **rest)[1],
    torch.ops.aten.linalg_eigvalsh.default: lambda x, UPLO="L": torch._linalg_eigh(x, UPLO, False)[0],
    torch.ops.aten.linalg_eigvals.default: torch.ops.aten._linalg_eigvals.default,
}

AttentionKernel = Literal["flash", "efficient", "cudnn"]
_SDPA_BACKENDS: dict[int, AttentionKernel] = {
    SDPBackend.FLASH_ATTENTION.value: "flash",
    SDPBackend.EFFICIENT_ATTENTION.value: "efficient",
    SDPBackend.CUDNN_ATTENTION.value: "cudnn",
}
ATTENTION_KERNELS, ATTENTION_BACKWARDS = (
    {
        name: getattr(torch.ops.aten, f"_scaled_dot_product_{name}_attention{suffix}").default
        for name in _SDPA_BACKENDS.values()
    }
    for suffix in ("", "_backward")
)
CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


class _Shell(torch.Tensor):
    __torch_function__ = _C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


def shell(
    shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """A tensor with no memory, for torch's functions that only look at a tensor's meta."""
    return torch.Tensor._make_wrapper_subclass(_Shell, shape, stride, dtype=dtype, device=device)


def cuda_attention_kernel(*shells: torch.Tensor, **options: Any) -> AttentionKernel | None:
    """The fused kernel that `scaled_dot_product_attention` would choose for CUDA tensors like these."""
    choice = torch.ops.aten._fused_sdp_choice.default._op_dk(_C.DispatchKey.CUDA, *shells, **options)
    return _SDPA_BACKENDS.get(choice)


def acts_before_autograd(device: torch.device) -> bool:
    """Whether autocast, or a transform such as vmap, has yet to see a call on tensors of this device."""
    return bool(torch.is_autocast_enabled(device.type) or _C._are_functorch_transforms_active())


def is_transformed() -> bool:
    """Whether forward-mode AD or a transform such as vmap is active."""
    return bool(torch.autograd.forward_ad._current_level >= 0 or _C._are_functorch_transforms_active())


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
