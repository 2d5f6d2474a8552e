"""The vector kernel of products on a CPU. The native pack builds it, and may not be installed."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_quantized._formats import GROUP
from dtorch_ops_quantized._operators import Linear

_SOURCES = Path(__file__).parent / "csrc"
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)

_lock = threading.Lock()


@cache
def _load() -> bool:
    if not find_spec("dtorch_native"):
        return False
    import dtorch_native

    if not dtorch_native.available():  # `dtorch plugins` says why
        return False
    try:
        dtorch_native.load_ops("quantized", sorted(_SOURCES.iterdir()), vectors=True)
    except dtorch_native.BuildError as error:
        warnings.warn(f"quantized products run several times slower, since {error}", stacklevel=1)
        return False
    return True


def available() -> bool:
    """Whether the kernel can run. The first call builds it, unless the cache has it."""
    with _lock:
        return _load()


def linear_kernel(operator: Linear, shard: dt.ShardInfo) -> Callable[..., torch.Tensor] | None:
    """The kernel for a product on one device, if its groups are whole multiples of `GROUP`."""
    width, groups = shard.input_shapes[0][-1], shard.input_shapes[2][1]
    floats = all(x is None or x.dtype in _FLOATS for x in (operator.inputs[0], *operator.inputs[2:]))
    if shard.device.type != "cpu" or not floats or not width or width % (groups * GROUP) or not available():
        return None
    adds_bias, exact = operator.adds_bias(shard), operator.param["exact"]

    def kernel(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None) -> Any:
        return torch.ops.dtorch_quantized.vector_linear.default(
            x, codes, scales, bias if adds_bias else None, exact
        )

    vars(kernel)["narrow_inputs"] = operator.narrow_inputs
    return kernel
