"""The public functions. On plain tensors they skip the runtime, which would cost more than a small call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

import dtorch_core as dt
from dtorch_ops_fused import _compat
from dtorch_ops_fused._kernels import selection
from dtorch_ops_fused._operators import checks, composites, operators

_PLAIN = frozenset([torch.Tensor, torch.nn.Parameter])
_PLAIN_OR_NONE = _PLAIN | {type(None)}
_call: Callable[..., torch.Tensor] = dt.call


def _is_distributed(call: str, required: dict[str, Any], **optional: Any) -> bool:
    """Whether any argument is a distributed tensor. Raises InputError for one that is no tensor."""
    for name, x in (required | optional).items():
        if not isinstance(x, torch.Tensor) and (x is not None or name in required):
            raise dt.InputError(f"{call} needs {name} to be a tensor, not {type(x).__name__}")
    return any(isinstance(x, dt.Tensor) for x in (*required.values(), *optional.values()))


def _by_kernel(cls: type[operators.Rowwise], param: dt.OpParam, inputs: Sequence[Any]) -> torch.Tensor | None:
    """The result on plain tensors, or None if the composite must give it, as when autograd has to see it."""
    x = inputs[0]
    if torch.compiler.is_compiling() or _compat.is_intercepted():
        return None
    for each in inputs:
        if each is not None and (
            type(each) not in _PLAIN
            or each.device != x.device
            or each.layout != torch.strided
            or (each.requires_grad and torch.is_grad_enabled())
            or unpack_dual(each).tangent is not None
        ):
            return None
    (formula, constants), arguments = cls.formula(param), cls.arguments(param, inputs)
    spec = selection.choose(formula, arguments, constants, x)
    return selection.launch(spec, arguments, selection.memory_order(formula, x.stride())) if spec else None


def apply_rotary_emb(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor | None = None, *, interleaved: bool = True
) -> torch.Tensor:
    """Rotary position embedding: `x * cos + rotate(x) * sin`, where `rotate` turns (a, b) into (-b, a).

    Args:
        x: Queries or keys, `[B, H, S, D]`. Half types are computed in float32 and cast back.
        cos: `[S, D]`. Or, without `sin`, each pair's complex frequency, `[S, D / 2]`.
        sin: `[S, D]`.
        interleaved: Whether pairs are neighbouring channels. If false, they come from the two halves.
    """
    if not (type(x) in _PLAIN and type(cos) in _PLAIN and type(sin) in _PLAIN_OR_NONE) and _is_distributed(
        "apply_rotary_emb", {"x": x, "cos": cos}, sin=sin
    ):
        return _call(operators.RotaryParam(bool(interleaved)), x, cos, sin)
    checks.rotary(x, cos, sin)
    if x.numel() >= selection.SMALLEST:
        y = _by_kernel(operators.Rotary, operators.RotaryParam(interleaved), (x, cos, sin))
        if y is not None:
            return y
    return composites.rotary(x, cos, sin, interleaved)


def rms_norm(x: torch.Tensor, weight: torch.Tensor | None = None, eps: float = 1e-6) -> torch.Tensor:
    """RMS normalization of the last dim: `x / sqrt(mean(x², -1) + eps) * weight`, in x's dtype.

    Args:
        x: `[..., C]`.
        weight: `[C]`, or None for no scaling.
        eps: A finite number from 0 up.
    """
    if not (type(x) in _PLAIN and type(weight) in _PLAIN_OR_NONE) and _is_distributed(
        "rms_norm", {"x": x}, weight=weight
    ):
        return _call(operators.RmsNormParam(eps), x, weight)
    checks.rms_norm(x, weight, eps)
    if x.numel() >= selection.SMALLEST:
        y = _by_kernel(operators.RmsNorm, operators.RmsNormParam(eps), (x, weight))
        if y is not None:
            return y
    return composites.rms_norm(x, weight, eps)


def layer_norm_mul_add(
    x: torch.Tensor,
    scale: torch.Tensor,
    shift: torch.Tensor,
    *,
    eps: float = 1e-6,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Adaptive layer norm: `layer_norm(x) * (1 + scale[:, None]) + shift[:, None]`, in x's dtype.

    Args:
        x: `[B, S, C]`.
        scale: `[B, C]`.
        shift: `[B, C]`.
        eps: The norm's epsilon.
        weight: The norm's own weight, `[C]`.
        bias: The norm's own bias, `[C]`.
    """
    inputs = x, scale, shift, weight, bias
    plain = type(x) in _PLAIN and type(scale) in _PLAIN and type(shift) in _PLAIN
    if not (plain and type(weight) in _PLAIN_OR_NONE and type(bias) in _PLAIN_OR_NONE) and _is_distributed(
        "layer_norm_mul_add", {"x": x, "scale": scale, "shift": shift}, weight=weight, bias=bias
    ):
        return _call(operators.LayerNormMulAddParam(eps), *inputs)
    checks.layer_norm_mul_add(*inputs, eps)
    if x.numel() >= selection.SMALLEST:
        y = _by_kernel(operators.LayerNormMulAdd, operators.LayerNormMulAddParam(eps), inputs)
        if y is not None:
            return y
    return composites.layer_norm_mul_add(*inputs, eps)


def silu_mul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """The gated activation `silu(a) * b`, of two tensors with one shape and dtype."""
    if not (type(a) in _PLAIN and type(b) in _PLAIN) and _is_distributed("silu_mul", {"a": a, "b": b}):
        return _call(operators.SiluMulParam(), a, b)
    dtype = a.dtype
    if dtype is not b.dtype or dtype not in checks.FLOATS or not a.is_same_size(b):  # quicker than the check
        checks.silu_mul(a, b)
    if a.numel() >= selection.SMALLEST_ELEMENTWISE:
        y = _by_kernel(operators.SiluMul, operators.SiluMulParam(), (a, b))
        if y is not None:
            return y
    return composites.silu_mul(a, b)


def silu_linear_chunk(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, chunks: int
) -> tuple[torch.Tensor, ...]:
    """A diffusion block's modulation: `linear(silu(x), weight, bias).chunk(chunks, -1)`.

    Args:
        x: `[..., C]`.
        weight: `[N, C]`. If it is placed as `Shard(0, groups=chunks)`, each chunk is split over all devices.
        bias: `[N]`, or None.
        chunks: How many results, as for `torch.chunk`.
    """
    plain = type(x) in _PLAIN and type(weight) in _PLAIN and type(bias) in _PLAIN_OR_NONE
    distributed = not plain and _is_distributed("silu_linear_chunk", {"x": x, "weight": weight}, bias=bias)
    if distributed and not torch.is_autocast_enabled(x.device.type):  # which chooses dtypes only for `linear`
        found = dt.call(operators.SiluLinearChunkParam(chunks), x, weight, bias)
        return found if isinstance(found, tuple) else (found,)
    if weight.ndim != 2 or (bias is not None and (bias.ndim != 1 or bias.numel() == 1 != len(weight))):
        checks.silu_linear_chunk(x, weight, bias, chunks)  # `linear` would broadcast these
    try:
        return composites.silu_linear(x, weight, bias).chunk(chunks, -1)
    except (RuntimeError, TypeError):  # checking first would make it slower than the composite
        checks.silu_linear_chunk(x, weight, bias, chunks)
        raise
