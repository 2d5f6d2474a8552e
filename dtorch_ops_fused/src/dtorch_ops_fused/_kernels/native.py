"""Launching the vector kernels of the pack dtorch-native, which serve CPU devices if it is installed."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

import torch

from dtorch_ops_fused._kernels.spec import KernelSpec

INSTALLED = find_spec("dtorch_native") is not None

# Each formula's operator, the places of the formula's inputs among its tensors, and its fixed arguments.
_OPERATORS: dict[str, tuple[str, tuple[int, ...], tuple[bool, ...]]] = {
    "rotary_pairs": ("rotary", (0, 1, 2), (True,)),
    "rotary_halves": ("rotary", (0, 1, 2), (False,)),
    "rms_norm": ("rms_norm", (0, 1), ()),
    "layer_norm_mul_add": ("layer_norm", (0, 3, 4, 1, 2), ()),
    "silu_mul": ("silu_mul", (0, 1), ()),
}


def available() -> bool:
    """Whether the kernels can run. The first call may wait for the pack's build."""
    return INSTALLED and bool(import_module("dtorch_native").available())


def launch(spec: KernelSpec, inputs: Sequence[torch.Tensor | None], dims: tuple[int, ...]) -> torch.Tensor:
    """Run a kernel, giving a result whose dims lie in the order `dims`."""
    name, places, fixed = _OPERATORS[spec.formula]
    op, tensors = getattr(torch.ops.dtorch_native, name).default, [inputs[place] for place in places]
    result: torch.Tensor = op(*tensors, *fixed, *spec.constants, getattr(torch, spec.output), dims)
    return result
