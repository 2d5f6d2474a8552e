"""The overloads that go through torch's own decompositions, where running them whole would communicate.

Each is here because its decomposition calls only operators with rules, makes no tensor from nothing, and
does the kernel's own arithmetic.
"""

from __future__ import annotations

from collections.abc import Sequence

import dtorch_core as dt
from dtorch_ops_standard._common.base import aten, overloads
from dtorch_ops_standard._compat import OpOverload

_DATA_MOVEMENT = overloads("""
    alias_copy diagonal_copy expand_copy narrow_copy permute_copy split_with_sizes_copy squeeze_copy
    squeeze_copy.dim squeeze_copy.dims t_copy transpose_copy.int unbind_copy.int unfold_copy unsqueeze_copy
    view_copy _chunk_cat _unsafe_masked_index channel_shuffle pixel_shuffle pixel_unshuffle rot90 take
""")
_ARITHMETIC = overloads("""
    _addmm_activation _euclidean_dist _prelu_kernel _weight_norm_interface dist glu glu_backward trace vdot
""")

DECOMPOSED = frozenset(_DATA_MOVEMENT + _ARITHMETIC)


def is_decomposable(op: OpOverload, inputs: Sequence[dt.Operand]) -> bool:
    """Whether a call may be decomposed. That would promote mixed dtypes, and can fail on empty tensors."""
    if op is aten.take.default and not inputs[1].ndim:
        return False  # it would read the index as a Python number
    alike = all(x.dtype == inputs[0].dtype and x.dtype.is_floating_point for x in inputs)
    return (alike or op in _DATA_MOVEMENT) and all(x.meta.numel for x in inputs)
