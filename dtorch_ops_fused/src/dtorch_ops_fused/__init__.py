"""Fused operators, for plain or distributed tensors, and the rewrites that find them in unmodified models."""

from collections.abc import Callable

import dtorch_core as dt
from dtorch_core import extend
from dtorch_ops_fused._operators.functions import (
    apply_rotary_emb,
    layer_norm_mul_add,
    rms_norm,
    silu_linear_chunk,
    silu_mul,
)
from dtorch_ops_fused._operators.operators import LayerNormMulAdd, RmsNorm, Rotary, SiluLinearChunk, SiluMul
from dtorch_ops_fused._rewrites.dead_code import drop_dead
from dtorch_ops_fused._rewrites.fusion import fuse

__all__ = ["apply_rotary_emb", "layer_norm_mul_add", "rms_norm", "silu_linear_chunk", "silu_mul"]


@dt.hookimpl
def dtorch_operators() -> list[type[dt.Operator]]:
    return [LayerNormMulAdd, RmsNorm, Rotary, SiluLinearChunk, SiluMul]


@dt.hookimpl
def dtorch_rewrites() -> list[Callable[[extend.LogicalGraph], None]]:
    return [fuse, drop_dead]
