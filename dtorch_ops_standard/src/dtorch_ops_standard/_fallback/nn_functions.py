"""The layer and optimiser overloads that a function serves, by calling operators that have rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dtorch_ops_standard._common.base import overloads
from dtorch_ops_standard._compat import OpOverload
from dtorch_ops_standard._nn.batch_norm import BATCH_NORMS
from dtorch_ops_standard._nn.layer_norm import rms_norm_backward
from dtorch_ops_standard._nn.optimizers import over_lists
from dtorch_ops_standard._nn.transformer import refuse_nesting

_FUNCTIONS = {
    **BATCH_NORMS,
    **dict.fromkeys(overloads("_fused_rms_norm_backward"), rms_norm_backward),
    **dict.fromkeys(overloads("_nested_tensor_from_mask"), refuse_nesting),
}


def nn_function(op: OpOverload) -> Callable[..., Any] | None:
    """The function that serves a layer's or an optimiser's overload, or None."""
    return _FUNCTIONS.get(op) or over_lists(op)
