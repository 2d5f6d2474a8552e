"""Cutting a whole tensor into each device's shard, in plain torch."""

from __future__ import annotations

from collections.abc import Sequence

import torch

import dtorch_core as dt
from dtorch_testing._memory import laid_out_like


def torch_device(device_type: str) -> torch.device:
    return torch.device("cuda", 0) if device_type == "cuda" else torch.device("cpu")


def reduce_op(placed: dt.Operand | dt.Tensor) -> str | None:
    """The reduction that is pending, if any is."""
    return next((p.reduce_op for p in placed.placements if isinstance(p, dt.Partial)), None)


def term_of_each_device(operand: dt.Operand) -> list[int]:
    """Which term of the pending reduction each device holds."""
    dims = [dim for dim, placement in enumerate(operand.placements) if placement.is_partial()]
    keys = [tuple(coordinate[dim] for dim in dims) for coordinate in operand.device_mesh.coordinates]
    return list(map(sorted(set(keys)).index, keys))


def unequal_terms(value: torch.Tensor, op: str, count: int, seed: int) -> list[torch.Tensor]:
    """Different tensors whose sum, max or min is exactly `value`, in any order and with no overflow."""
    if count == 1:
        return [value]
    generator = torch.Generator().manual_seed(seed)

    def draw(low: int, high: int) -> torch.Tensor:
        return torch.randint(low, high, value.shape, generator=generator)

    owner = draw(0, count)
    if value.dtype == torch.bool:
        either = torch.logical_or if op == "min" else torch.logical_and
        return [torch.where(owner == k, value, either(value, draw(0, 2))) for k in range(count)]
    inexact = value.is_floating_point() or value.is_complex()
    wide = torch.complex128 if value.is_complex() else torch.float64
    exact = value.to(wide)
    if op != "sum":
        terms, step = [], (exact.abs() / 2 + (exact == 0) if inexact else 1) * (-1 if op == "max" else 1)
        for k in range(count):
            other = exact + draw(1, 4) * step
            other = (other if inexact else other.long()).to(value.dtype)
            loses = other < value if op == "max" else other > value
            terms.append(torch.where((owner != k) & loses, other, value))
        return terms
    # Each element is split between two devices, since a third term would make the order of adding matter.
    # The terms of a float are as large as it is, so that rounding them costs what rounding it does.
    if inexact:
        first = torch.where(draw(0, 3) > 0, value * 2, value / 2)
    else:
        first = (exact + draw(1, 4) * (draw(0, 2) * 2 - 1)).long().to(value.dtype)
    second = value - first
    sound = (first.to(wide) + second.to(wide) == exact) & (exact.abs() < 2**52)
    partner, zero = (owner + draw(1, count)) % count, torch.zeros_like(value)
    first, second = torch.where(sound, first, value), torch.where(sound, second, zero)
    return [torch.where(owner == k, first, torch.where(partner == k, second, zero)) for k in range(count)]


def index_of_shard(operand: dt.Operand, device: int) -> tuple[slice | torch.Tensor, ...]:
    """The index that picks one device's shard from the whole tensor."""
    region = operand.ranges(device)
    if all(len(ranges) <= 1 for ranges in region):
        return tuple(slice(ranges.start, ranges.start + ranges.size) for ranges in region)
    return torch.meshgrid([ranges.indices() for ranges in region], indexing="ij")


def split(value: torch.Tensor, operand: dt.Operand, seed: int) -> list[torch.Tensor]:
    """Each device's shard, laid out in memory as the whole is."""
    held, op = term_of_each_device(operand), reduce_op(operand)
    terms = unequal_terms(value, op, max(held) + 1, seed) if op else [value]
    device = torch_device(operand.device_mesh.device_type)
    return [laid_out_like(terms[t][index_of_shard(operand, k)], value, device) for k, t in enumerate(held)]


def distribute(
    value: torch.Tensor, mesh: dt.DeviceMesh, placements: Sequence[dt.Placement] | None, seed: int
) -> dt.Tensor:
    """As `dt.distribute_tensor`, except that no device holds the whole of a pending reduction."""
    if placements is None or not any(p.is_partial() for p in placements):
        return dt.distribute_tensor(value, mesh, placements)
    operand = dt.Operand.of(dt.TensorMeta.of(value), mesh, placements)
    return dt.from_local_tensors(split(value, operand, seed), mesh, operand.placements)
