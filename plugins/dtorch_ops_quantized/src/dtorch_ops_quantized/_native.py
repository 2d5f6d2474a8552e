"""Offering the native pack's kernel for products on a CPU. That pack may not be installed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_quantized._formats import GROUP
from dtorch_ops_quantized._operators import Linear

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def available() -> bool:
    """Whether the kernel can run. The first call may wait for its build."""
    try:
        import dtorch_native
    except ImportError:
        return False
    return dtorch_native.quantized_available()


def linear_kernel(operator: Linear, shard: dt.ShardInfo) -> Callable[..., torch.Tensor] | None:
    """The kernel for a product on one device, if its groups are whole multiples of `GROUP`."""
    width, groups = shard.input_shapes[0][-1], shard.input_shapes[2][1]
    floats = all(x is None or x.dtype in _FLOATS for x in (operator.inputs[0], *operator.inputs[2:]))
    if shard.device.type != "cpu" or not floats or not width or width % (groups * GROUP) or not available():
        return None
    adds_bias, exact = operator.adds_bias(shard), operator.param["exact"]

    def kernel(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None) -> Any:
        return torch.ops.dtorch_native.quantized_linear.default(
            x, codes, scales, bias if adds_bias else None, exact
        )

    vars(kernel)["narrow_inputs"] = operator.narrow_inputs
    return kernel
