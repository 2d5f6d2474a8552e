"""Linear layers and embeddings on int8 and int4 weights.

A weight `[N, K]` is two tensors. Its codes are int8 `[N, K]`, or uint8 `[N, K / 2]` with two int4 values in
each byte. Its scales are floats `[N, G]`, one for each group of `K / G` neighbours in a row.
"""

from collections.abc import Callable

import torch

import dtorch_core as dt
from dtorch_ops_quantized import _native
from dtorch_ops_quantized._formats import GROUP
from dtorch_ops_quantized._operators import Dequantize, Embedding, Linear
from dtorch_ops_quantized._quantize import HoldNarrow, Quantize, quantize
from dtorch_ops_quantized._torchao import from_torchao, torchao_group
from dtorch_ops_quantized._weight import set_weight

__all__ = ["GROUP", "from_torchao", "quantize", "set_weight", "torchao_group"]


@dt.hookimpl
def dtorch_operators() -> list[type[dt.Operator]]:
    return [Dequantize, Embedding, HoldNarrow, Linear, Quantize]


@dt.hookimpl
def dtorch_kernel(operator: dt.Operator, shard: dt.ShardInfo) -> Callable[..., torch.Tensor] | None:
    """Offer the vector kernel for a product on a CPU."""
    return _native.linear_kernel(operator, shard) if type(operator) is Linear else None
