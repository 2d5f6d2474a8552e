"""Reading the weights that torchao has quantized. They keep their values. torchao itself is not imported."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_quantized._formats import pack_int4

_CLASSES = ("Int8Tensor", "IntxUnpackedToInt8Tensor")
_OF_ACTIVATIONS = ("act_quant_kwargs", "act_pre_scale", "activation_quantization")


def _refusal(weight: torch.Tensor, detail: str = "") -> dt.InputError:
    return dt.InputError(
        f"torchao's {type(weight).__name__}{detail} cannot be distributed. Use Int8WeightOnlyConfig or "
        'IntxWeightOnlyConfig, or load the float model with quantize="int8" or "int4"'
    )


def torchao_group(weight: Any) -> int:
    """The number of neighbours in a row that share a scale, or 1 if the row has one scale.

    Raises:
        InputError: It is not of a scheme that `from_torchao` takes.
    """
    if type(weight).__name__ not in _CLASSES:
        raise _refusal(weight)
    if any(getattr(weight, name, None) is not None for name in _OF_ACTIVATIONS):
        raise _refusal(weight, " with quantized or scaled activations")
    if weight.ndim != 2:
        raise _refusal(weight, f" of {weight.ndim} dims")
    group: int = weight.block_size[1]
    return 1 if group == weight.shape[1] else group


def from_torchao(
    weight: Any, mesh: dt.DeviceMesh, placements: Sequence[dt.Placement]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Distribute a matrix that torchao has quantized to integers, and return its codes and scales.

    Raises:
        InputError: It is of another scheme, which the message names.
    """
    group, (rows, width) = torchao_group(weight), weight.shape
    shape = rows // weight.block_size[0], width // weight.block_size[1]

    def by_row(values: torch.Tensor) -> torch.Tensor:
        return values.reshape(shape).repeat_interleave(weight.block_size[0], 0)

    values = weight.qdata.unflatten(1, (shape[1], -1))
    if weight.zero_point is not None and weight.zero_point.any():
        shifted = values - by_row(weight.zero_point).float().unsqueeze(-1)
        values = shifted.to(torch.int8)
        if not torch.equal(values.float(), shifted):
            raise _refusal(weight, " with zero points that do not fit in its 8 bits")
    # The view recuts a weight that is cut inside a group.
    codes: Any = dt.distribute_tensor(values.flatten(1), mesh, placements)
    codes = codes.unflatten(1, values.shape[1:])
    beside = [dt.Replicate() if p.is_shard(2) else p for p in codes.placements]
    scales = dt.distribute_tensor(by_row(weight.scale).to(weight.dtype), mesh, beside)
    if group % 2 == 0 and values.min() >= -8 and values.max() <= 7:
        codes = pack_int4(codes)
    return codes.flatten(1).clone(), scales
