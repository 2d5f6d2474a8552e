"""The pack's hooks. Every program that uses DTorch loads this module, so it must not import transformers."""

from __future__ import annotations

from collections.abc import Callable

import torch

import dtorch_core as dt
from dtorch_core import extend
from dtorch_models._checkpoint.read_operator import ReadWeight
from dtorch_models._context_parallel.attention import decompose_attention, decompose_attention_backward
from dtorch_models._context_parallel.operators import BlockAttention, MergeAttention, RepeatHeads
from dtorch_models._expert_parallel.products import ExpertLinear, ExpertOuter
from dtorch_models._expert_parallel.rows import AddRows, TakeRows
from dtorch_models._fully_sharded.prefetch import prefetch
from dtorch_models._generation.attention import CacheAttention, PagedAttention, PagedWrite, native_kernel
from dtorch_models._patches.experts import EXPERTS_PRODUCT, experts_product, has_grouped_mm
from dtorch_models._tools.install import install_tools

install_tools()


@dt.hookimpl
def dtorch_operators() -> list[type[dt.Operator]]:
    return [
        AddRows,
        BlockAttention,
        CacheAttention,
        ExpertLinear,
        ExpertOuter,
        MergeAttention,
        PagedAttention,
        PagedWrite,
        ReadWeight,
        RepeatHeads,
        TakeRows,
    ]


@dt.hookimpl
def dtorch_decompositions() -> dict[str, Callable[..., object]]:
    return {
        "standard::attention": decompose_attention,
        "standard::fused_attention": decompose_attention,
        "standard::attention_backward": decompose_attention_backward,
    }


@dt.hookimpl
def dtorch_rewrites() -> list[Callable[[extend.LogicalGraph], None]]:
    return [prefetch]


@dt.hookimpl
def dtorch_kernel(operator: dt.Operator, shard: dt.ShardInfo) -> Callable[..., torch.Tensor] | None:
    return native_kernel(operator, shard) if isinstance(operator, CacheAttention) else None


@dt.hookimpl(tryfirst=True)
def dtorch_fallback(op: object) -> Callable[..., torch.Tensor] | None:
    return experts_product if str(op) == EXPERTS_PRODUCT and has_grouped_mm() else None
