"""The fused operators as separate torch calls: what runs below the size where a kernel wins.

They take plain or distributed tensors, and autograd can differentiate them. Half types are widened, as in the
kernels, and rounded once.
"""

from __future__ import annotations

import torch
from torch import Tensor

from dtorch_ops_fused import _compat

_WIDE = frozenset([torch.float32, torch.float64])


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype in _WIDE else x.float()


def _like(y: Tensor, x: Tensor) -> Tensor:
    return y if y.dtype == x.dtype else y.to(x.dtype)


def tables(frequencies: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """The cos and sin of each channel, from a complex frequency for each pair."""
    cos, sin = frequencies.real, frequencies.imag
    if interleaved:
        return torch.stack([cos, cos], -1).flatten(-2), torch.stack([sin, sin], -1).flatten(-2)
    return torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)


def rotary(x: Tensor, cos: Tensor, sin: Tensor | None, interleaved: bool) -> Tensor:
    if sin is None:
        cos, sin = tables(cos, interleaved)
    wide, half = _wide(x), x.shape[-1] // 2
    if interleaved:
        a, b = wide.unflatten(-1, (half, 2)).unbind(-1)
        turned = torch.stack([-b, a], -1).flatten(-2)
    else:
        a, b = wide.split_with_sizes([half, half], -1)
        turned = torch.cat([-b, a], -1)
    return _like(torch.addcmul(wide * cos, turned, sin), x)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    y = torch.rms_norm(_wide(x), (x.shape[-1],), None, eps)
    return _like(y if weight is None else y * weight, x)


def layer_norm_mul_add(
    x: Tensor, scale: Tensor, shift: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    if weight is None and bias is None:
        y = torch.layer_norm(_wide(x), x.shape[2:], None, None, eps)
    else:
        wide = _wide(x)
        weight, bias = (each if each is None else _like(each, wide) for each in (weight, bias))
        y = torch.layer_norm(wide, x.shape[2:], weight, bias, eps)
    return _like(torch.addcmul(shift.unsqueeze(1), y, gain(scale)), x)


def gain(scale: Tensor) -> Tensor:
    return _wide(scale).unsqueeze(1) + 1.0


def silu_mul(a: Tensor, b: Tensor) -> Tensor:
    return _compat.silu(a) * b if _compat.is_transformed() else _compat.silu(a).mul_(b)


def silu_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.nn.functional.linear(_compat.silu(x), weight, bias)
