"""Attention with gradients or dropout on a CUDA mesh, taken before torch picks one of its CUDA overloads.

Those pad and expand the mask, keep their seed on the host, and return numbers among their results, so they
cannot run on shards as they are called. The operators of `training.py` do those steps on each device.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable

import dtorch_core as dt
from dtorch_ops_standard import _compat
from dtorch_ops_standard._common.base import aten, named
from dtorch_ops_standard._compat import AttentionKernel
from dtorch_ops_standard._nn.attention import kernels, rules
from dtorch_ops_standard._nn.attention.training import AttentionBackwardParam, FusedAttentionParam


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, param: FusedAttentionParam, *inputs: torch.Tensor) -> torch.Tensor:
        output, sums = dt.call(param, *inputs)
        if param.dropout_p and output.is_cuda:
            # A device in this process borrows the program's generator. Wait until all have given it back.
            sums[..., :0].local_tensors()
        ctx.param = param
        ctx.save_for_backward(*inputs[:3], output, sums, *inputs[3:])
        return output  # type: ignore[no-any-return]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        param = AttentionBackwardParam(**vars(ctx.param), of_mask=any(ctx.needs_input_grad[4:]))
        found = dt.call(param, grad, *ctx.saved_tensors)
        return None, *found, *[None] * (len(ctx.needs_input_grad) - 1 - len(found))


def _kernel(
    mesh: dt.DeviceMesh, given: dict[str, Any], tensors: list[torch.Tensor]
) -> AttentionKernel | None:
    """The kernel that torch would choose on one GPU, or None to let torch take the call apart."""
    if mesh.controller_device.type != "cuda":
        # Torch takes the tensors for the CPU's. Its flash overload serves, but has no dropout.
        cuda = torch.backends.cuda
        if not given["dropout_p"] or not (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled()):
            return None
        return "flash" if cuda.flash_sdp_enabled() else "efficient"
    options = {name: given[name] for name in ("dropout_p", "is_causal", "enable_gqa")}
    shells = [_compat.shell(x.shape, x.stride(), x.dtype, mesh.controller_device) for x in tensors]
    for shell, x in zip(shells, tensors, strict=True):
        shell.requires_grad = x.requires_grad
    kernel = _compat.cuda_attention_kernel(*shells, **options)
    if kernel == "cudnn" and given["dropout_p"] and mesh.size() > 1:
        # Which numbers cuDNN gives each head is not published, so a shard could not draw its own.
        return "flash" if given["attn_mask"] is None else "efficient"
    return kernel


def _dropout_state(device: torch.device, kernel: AttentionKernel, q: torch.Tensor, keys: int) -> torch.Tensor:
    """The seed and offset for dropout. The generator moves on as torch's own kernel would move it."""
    if device.type != "cuda":
        return (
            torch.empty(2, dtype=torch.int64, device="cpu").random_().mul(torch.tensor([1, 0], device="cpu"))
        )
    torch.cuda.init()
    generator = torch.cuda.default_generators[device.index]
    seed, offset = generator.initial_seed(), generator.get_offset()
    count = q.shape[0] * q.shape[1] * kernels.numbers_per_head(kernel, q.shape[2], keys)
    generator.set_offset(offset + count + -count % kernels.OFFSET_STEP)
    return torch.tensor([seed, offset], dtype=torch.uint64, device="cpu").view(torch.int64)


def attend(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Serve `scaled_dot_product_attention` where it needs a gradient or drops weights."""
    mesh = next((x.device_mesh for x in (*args, *kwargs.values()) if isinstance(x, dt.Tensor)), None)
    if mesh is None or mesh.device_type != "cuda" or _compat.acts_before_autograd(mesh.controller_device):
        return proceed(*args, **kwargs)
    given = named(aten.scaled_dot_product_attention.default, args, kwargs)
    q, k, v, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    tensors, p = [q, k, v] if mask is None else [q, k, v, mask], given["dropout_p"]
    regular = q.ndim == 4 and rules.is_regular(q, k, v, mask, given["enable_gqa"]) and 0 <= p < 1
    kernel = _kernel(mesh, given, tensors) if regular and all(x.numel() for x in tensors) else None
    if kernel is None:
        return proceed(*args, **kwargs)
    if mask is not None and mask.requires_grad:
        kernel = "efficient"  # no other has the mask's gradient
    tensors = [_on(mesh, x) for x in tensors]
    if p:
        tensors.append(_dropout_state(mesh.controller_device, kernel, q, k.shape[2]))
    param = FusedAttentionParam(given["is_causal"], given["scale"], p, kernel)
    return _Attention.apply(param, *tensors)  # type: ignore[no-untyped-call]


def _on(mesh: dt.DeviceMesh, x: torch.Tensor) -> torch.Tensor:
    """Bring to `mesh` a tensor of another stage, or a plain one whose gradient must find its way back."""
    if isinstance(x, dt.Tensor):
        same_pipeline = mesh.pipeline is not None and x.device_mesh.pipeline == mesh.pipeline
        return x.redistribute(mesh, x.placements) if same_pipeline and x.device_mesh != mesh else x
    return x * dt.ones((), device_mesh=mesh, dtype=x.dtype) if x.requires_grad else x
