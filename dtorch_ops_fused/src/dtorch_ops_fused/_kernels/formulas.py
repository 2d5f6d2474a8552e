"""The maths compiled for CUDA. Each formula acts along the last dim and broadcasts over the others.

The first argument has the result's elements. All tensors are in float32 or wider.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Pair = tuple[Tensor, Tensor]  # the even and the odd elements of each row


def rotary_pairs(x: Pair, cos: Pair, sin: Pair) -> Pair:
    return x[0] * cos[0] - x[1] * sin[0], x[1] * cos[1] + x[0] * sin[1]


def rotary_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The halves stay apart, since with one index for both Triton would load the partners one by one."""
    x, cos, sin = (each.unflatten(-1, (2, -1)) for each in (x, cos, sin))
    sign = torch.arange(2, device=x.device)[:, None] * 2 - 1
    return x * cos + x.flip(-2) * sign * sin


def _mean(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True) * (1 / x.shape[-1])


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    unit = x * (_mean(x * x) + eps).rsqrt()
    return unit if weight is None else unit * weight


def layer_norm_mul_add(
    x: Tensor, gain: Tensor, shift: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    # Two plain sums are faster than the compiler's running variance.
    y = rms_norm(x - _mean(x), weight, eps)
    return (y if bias is None else y + bias) * gain + shift


def silu_mul(a: Tensor, b: Tensor) -> Tensor:
    return a / (1 + (-a).exp()) * b


ELEMENTWISE = frozenset(["silu_mul"])  # to these, the last dim is like any other
PAIRED = frozenset(["rotary_pairs"])  # these take and return Pairs
FORMULAS: dict[str, Callable[..., Any]] = {
    formula.__name__: formula
    for formula in (rotary_pairs, rotary_halves, rms_norm, layer_norm_mul_add, silu_mul)
}
