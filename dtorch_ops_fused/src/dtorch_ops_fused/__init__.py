"""Fused operators and graph rewrites for DTorch."""

from collections.abc import Callable

import dtorch_core as dt
from dtorch_ops_fused._dead import drop_dead
from dtorch_ops_fused._functions import (
    apply_rotary_emb,
    layer_norm_mul_add,
    rms_norm,
    silu_linear_chunk,
    silu_mul,
)
from dtorch_ops_fused._fusion import fuse
from dtorch_ops_fused._operators import LayerNormMulAdd, RmsNorm, Rotary, SiluLinearChunk, SiluMul

__all__ = ["apply_rotary_emb", "layer_norm_mul_add", "rms_norm", "silu_linear_chunk", "silu_mul"]


@dt.hookimpl
def dtorch_operators() -> list[type[dt.Operator]]:
    return [LayerNormMulAdd, RmsNorm, Rotary, SiluLinearChunk, SiluMul]


@dt.hookimpl
def dtorch_rewrites() -> list[Callable[[dt.LogicalGraph], None]]:
    return [fuse, drop_dead]
