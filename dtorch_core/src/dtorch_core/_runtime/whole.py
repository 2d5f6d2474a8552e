"""Calling an operator's kernel on whole plain tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._layout.ranges import Ranges
from dtorch_core._layout.spec import ShardInfo
from dtorch_core._operators.operator import Operator


def compute_whole(operator: Operator, inputs: Sequence[Any], device: torch.device) -> Any:
    def region(shape: Sequence[int]) -> Any:
        return tuple([Ranges.span(0, length) for length in shape])

    held = tuple([None if x is None else region(x.shape) for x in inputs])
    made = tuple([region(meta.shape) for meta in operator.output_metas])
    with _compat.plain_torch():
        return operator.compute(inputs, ShardInfo(device, (0,) * operator.device_mesh.ndim, held, made))
