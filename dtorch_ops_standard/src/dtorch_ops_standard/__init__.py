"""The torch-backed operators of DTorch, and the fallback for the rest of torch."""

from collections.abc import Callable
from typing import Any

import dtorch_core as dt
from dtorch_ops_standard._attention import Attention
from dtorch_ops_standard._contractions import Linear, Matmul
from dtorch_ops_standard._copies import Constant, Copy
from dtorch_ops_standard._fallback import fallback_for
from dtorch_ops_standard._indexing import Index, IndexPut, IndexWrite
from dtorch_ops_standard._lookups import Embedding, IsIn
from dtorch_ops_standard._norms import Norm
from dtorch_ops_standard._pointwise import Frexp, Pointwise
from dtorch_ops_standard._rearranging import Flip, Repeat, Roll, Triangle
from dtorch_ops_standard._reductions import ArgExtreme, FirstMatch, Reduce
from dtorch_ops_standard._scans import Scan, SegmentScan
from dtorch_ops_standard._scattering import Gather, MaskedScatter, Scatter
from dtorch_ops_standard._segments import SegmentTotals
from dtorch_ops_standard._slicing import Cat, Select, Slice
from dtorch_ops_standard._softmax import Softmax
from dtorch_ops_standard._sorting import Search, SegmentTopK, Sort, TopK
from dtorch_ops_standard._statistics import AMinMax, Fold, Moments, OrderStatistic
from dtorch_ops_standard._views import Expand, Permute, Reshape, Restride
from dtorch_ops_standard._windows import WindowBackward, WindowScatter

__all__ = ["dtorch_fallback", "dtorch_operators"]


@dt.hookimpl
def dtorch_operators() -> list[type[dt.Operator]]:
    return [
        AMinMax,
        ArgExtreme,
        Attention,
        Cat,
        Constant,
        Copy,
        Embedding,
        Expand,
        FirstMatch,
        Flip,
        Fold,
        Frexp,
        Gather,
        Index,
        IndexPut,
        IndexWrite,
        IsIn,
        Linear,
        MaskedScatter,
        Matmul,
        Moments,
        Norm,
        OrderStatistic,
        Permute,
        Pointwise,
        Reduce,
        Repeat,
        Reshape,
        Restride,
        Roll,
        Scan,
        Scatter,
        Search,
        SegmentScan,
        SegmentTopK,
        SegmentTotals,
        Select,
        Slice,
        Softmax,
        Sort,
        TopK,
        Triangle,
        WindowBackward,
        WindowScatter,
    ]


@dt.hookimpl
def dtorch_fallback(op: Any) -> Callable[..., Any]:
    return fallback_for(op)
