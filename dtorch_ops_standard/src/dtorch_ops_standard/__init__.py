"""The torch-backed operators of DTorch, and the fallback for the rest of torch."""

from collections.abc import Callable
from typing import Any

import dtorch_core as dt
from dtorch_ops_standard._common.segments import SegmentTotals
from dtorch_ops_standard._compat import OpOverload
from dtorch_ops_standard._elementwise.copies import Constant, Copy
from dtorch_ops_standard._elementwise.counter_rng import CounterDraw
from dtorch_ops_standard._elementwise.pointwise import Frexp, LogSigmoid, Pointwise
from dtorch_ops_standard._elementwise.sampling import DropoutMask, Sample
from dtorch_ops_standard._fallback.fallback import fallback_for
from dtorch_ops_standard._fallback.intercepts import intercepts
from dtorch_ops_standard._fallback.nn_functions import nn_function
from dtorch_ops_standard._indexing.embedding_backward import EmbeddingBackward, TableGradient
from dtorch_ops_standard._indexing.gather_scatter import Gather, MaskedScatter, Scatter
from dtorch_ops_standard._indexing.index import Index, IndexPut, IndexWrite
from dtorch_ops_standard._indexing.lookups import Embedding, IsIn
from dtorch_ops_standard._linalg.batched import Fourier, Linalg, Structured
from dtorch_ops_standard._linalg.einsum import Einsum, Outer
from dtorch_ops_standard._linalg.grouped_matmul import GroupedMatmul
from dtorch_ops_standard._linalg.matmul import Linear, Matmul
from dtorch_ops_standard._nn.attention.inference import Attention
from dtorch_ops_standard._nn.attention.training import AttentionBackward, FusedAttention
from dtorch_ops_standard._nn.batch_norm import BatchNorm, BatchNormBackward
from dtorch_ops_standard._nn.convolution import Convolution, ConvolutionBackward
from dtorch_ops_standard._nn.group_norm import GroupNorm, GroupNormBackward
from dtorch_ops_standard._nn.layer_norm import LayerNormBackward, Norm
from dtorch_ops_standard._nn.losses import Loss, LossBackward
from dtorch_ops_standard._nn.nll_loss import NllLoss, NllLossBackward
from dtorch_ops_standard._nn.optimizers import FusedStep
from dtorch_ops_standard._nn.pooling import Planes, PlanesBackward
from dtorch_ops_standard._nn.softmax import Softmax, SoftmaxBackward
from dtorch_ops_standard._nn.transformer import EncoderLayer, MultiheadAttention
from dtorch_ops_standard._reductions.histogram import Histogram
from dtorch_ops_standard._reductions.reduce import ArgExtreme, FirstMatch, Reduce
from dtorch_ops_standard._reductions.scans import Scan, SegmentScan
from dtorch_ops_standard._reductions.sorting import Search, Sort, TopK
from dtorch_ops_standard._reductions.statistics import AMinMax, Fold, Moments, OrderStatistic
from dtorch_ops_standard._reshaping.as_strided import AsStrided
from dtorch_ops_standard._reshaping.padding import ConstantPad
from dtorch_ops_standard._reshaping.rearranging import Flip, Repeat, Roll, Triangle
from dtorch_ops_standard._reshaping.slice_scatter import WindowBackward, WindowScatter
from dtorch_ops_standard._reshaping.slicing import Cat, Select, Slice
from dtorch_ops_standard._reshaping.views import Expand, Permute, Reshape, Restride

__all__ = ["dtorch_fallback", "dtorch_intercepts", "dtorch_operators"]


@dt.hookimpl
def dtorch_operators() -> list[type[dt.Operator]]:
    """Register the operators that have sharding rules, one for each family of torch overloads."""
    return [
        AMinMax,
        ArgExtreme,
        AsStrided,
        Attention,
        AttentionBackward,
        BatchNorm,
        BatchNormBackward,
        Cat,
        Constant,
        ConstantPad,
        Convolution,
        ConvolutionBackward,
        Copy,
        CounterDraw,
        DropoutMask,
        Einsum,
        Embedding,
        EmbeddingBackward,
        EncoderLayer,
        Expand,
        FirstMatch,
        Flip,
        Fold,
        Fourier,
        Frexp,
        FusedAttention,
        FusedStep,
        Gather,
        GroupNorm,
        GroupNormBackward,
        GroupedMatmul,
        Histogram,
        Index,
        IndexPut,
        IndexWrite,
        IsIn,
        LayerNormBackward,
        Linalg,
        Linear,
        LogSigmoid,
        Loss,
        LossBackward,
        MaskedScatter,
        Matmul,
        Moments,
        MultiheadAttention,
        NllLoss,
        NllLossBackward,
        Norm,
        OrderStatistic,
        Outer,
        Permute,
        Planes,
        PlanesBackward,
        Pointwise,
        Reduce,
        Repeat,
        Reshape,
        Restride,
        Roll,
        Sample,
        Scan,
        Scatter,
        Search,
        SegmentScan,
        SegmentTotals,
        Select,
        Slice,
        Softmax,
        SoftmaxBackward,
        Sort,
        Structured,
        TableGradient,
        TopK,
        Triangle,
        WindowBackward,
        WindowScatter,
    ]


@dt.hookimpl
def dtorch_fallback(op: OpOverload) -> Callable[..., Any]:
    """Serve any other overload: through overloads that have rules, or else on replicated tensors."""
    return nn_function(op) or fallback_for(op)


@dt.hookimpl
def dtorch_intercepts() -> dict[OpOverload, Callable[..., Any]]:
    return intercepts()
