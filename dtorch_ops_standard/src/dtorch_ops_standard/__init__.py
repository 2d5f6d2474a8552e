"""The torch-backed operators of DTorch, and the fallback for the rest of torch."""

from collections.abc import Callable
from typing import Any

import dtorch_core as dt
from dtorch_ops_standard._attention import Attention, AttentionBackward
from dtorch_ops_standard._batch_norm import BatchNorm, BatchNormBackward
from dtorch_ops_standard._batched import Fourier, Linalg, Structured
from dtorch_ops_standard._class_losses import NllLoss, NllLossBackward
from dtorch_ops_standard._contractions import Linear, Matmul
from dtorch_ops_standard._convolution import Convolution, ConvolutionBackward
from dtorch_ops_standard._copies import Constant, Copy
from dtorch_ops_standard._counter import CounterDraw
from dtorch_ops_standard._einsum import Einsum, Outer
from dtorch_ops_standard._embedding_backward import EmbeddingBackward
from dtorch_ops_standard._encoder import EncoderLayer, MultiheadAttention
from dtorch_ops_standard._experts import GroupedMatmul
from dtorch_ops_standard._fallback import fallback_for
from dtorch_ops_standard._group_norm import GroupNorm, GroupNormBackward
from dtorch_ops_standard._indexing import Index, IndexPut, IndexWrite
from dtorch_ops_standard._lookups import Embedding, IsIn
from dtorch_ops_standard._losses import Loss, LossBackward
from dtorch_ops_standard._nn_functions import nn_function
from dtorch_ops_standard._norms import LayerNormBackward, Norm
from dtorch_ops_standard._optimizers import FusedStep
from dtorch_ops_standard._padding import ConstantPad
from dtorch_ops_standard._planes import Planes, PlanesBackward
from dtorch_ops_standard._pointwise import Frexp, LogSigmoid, Pointwise
from dtorch_ops_standard._random import Sample
from dtorch_ops_standard._rearranging import Flip, Repeat, Roll, Triangle
from dtorch_ops_standard._reductions import ArgExtreme, FirstMatch, Reduce
from dtorch_ops_standard._scans import Scan, SegmentScan
from dtorch_ops_standard._scattering import Gather, MaskedScatter, Scatter
from dtorch_ops_standard._segments import SegmentTotals
from dtorch_ops_standard._slicing import Cat, Select, Slice
from dtorch_ops_standard._softmax import Softmax, SoftmaxBackward
from dtorch_ops_standard._sorting import Search, Sort, TopK
from dtorch_ops_standard._statistics import AMinMax, Fold, Moments, OrderStatistic
from dtorch_ops_standard._strided import AsStrided
from dtorch_ops_standard._views import Expand, Permute, Reshape, Restride
from dtorch_ops_standard._windows import WindowBackward, WindowScatter

__all__ = ["dtorch_fallback", "dtorch_operators"]


@dt.hookimpl
def dtorch_operators() -> list[type[dt.Operator]]:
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
        FusedStep,
        Gather,
        GroupNorm,
        GroupNormBackward,
        GroupedMatmul,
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
        TopK,
        Triangle,
        WindowBackward,
        WindowScatter,
    ]


@dt.hookimpl
def dtorch_fallback(op: Any) -> Callable[..., Any]:
    return nn_function(op) or fallback_for(op)
