"""Cutting a whole tensor into shards and putting shards together, in plain torch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

import dtorch_core as dt
from dtorch_testing._case import Case, Fault
from dtorch_testing._compare import Slack, expect_same, identical, show
from dtorch_testing._memory import laid_out_like

_COMBINE: dict[str, Any] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


def reduce_op(operand: Any) -> str | None:
    return next((p.reduce_op for p in operand.placements if isinstance(p, dt.Partial)), None)


def _terms(operand: dt.Operand) -> list[int]:
    """Which term of the pending reduction each device holds."""
    dims = [dim for dim, placement in enumerate(operand.placements) if placement.is_partial()]
    keys = [tuple(coordinate[dim] for dim in dims) for coordinate in operand.device_mesh.coordinates]
    return [sorted(set(keys)).index(key) for key in keys]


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
    wide = torch.complex128 if value.is_complex() else torch.float64
    exact = value.to(wide)
    if op != "sum":
        terms = []
        for k in range(count):
            other = (exact + draw(1, 4) * (-1 if op == "max" else 1)).long().to(value.dtype)
            loses = other < value if op == "max" else other > value
            terms.append(torch.where((owner != k) & loses, other, value))
        return terms
    # Each element is split between two devices, since a third term would make the order of adding matter.
    first, second = value, torch.zeros_like(value)
    noise = draw(1, 4) * (draw(0, 2) * 2 - 1)
    for guess in (exact / 2, exact * 2, exact + noise):
        a = (guess if value.is_floating_point() or value.is_complex() else guess.long()).to(value.dtype)
        b = (exact - a.to(wide)).to(value.dtype)
        sound = (
            (a.to(wide) + b.to(wide) == exact) & (exact - b.to(wide) == a.to(wide)) & (exact.abs() < 2**52)
        )
        sound &= (a != value) & ((first == value) | (draw(0, 3) > 0))
        first, second = torch.where(sound, a, first), torch.where(sound, b, second)
    partner, zero = (owner + draw(1, count)) % count, torch.zeros_like(value)
    return [torch.where(owner == k, first, torch.where(partner == k, second, zero)) for k in range(count)]


def _index(operand: dt.Operand, device: int) -> tuple[Any, ...]:
    region = operand.ranges(device)
    if all(len(ranges) <= 1 for ranges in region):
        return tuple(slice(ranges.start, ranges.start + ranges.size) for ranges in region)
    return torch.meshgrid([ranges.indices() for ranges in region], indexing="ij")


def split(value: torch.Tensor, operand: dt.Operand, seed: int, device: torch.device) -> list[torch.Tensor]:
    """Each device's shard, laid out in memory as the whole is."""
    held, op = _terms(operand), reduce_op(operand)
    terms = unequal_terms(value, op, max(held) + 1, seed) if op else [value]
    return [laid_out_like(terms[term][_index(operand, k)], value, device) for k, term in enumerate(held)]


def assemble(case: Case, name: str, shards: Sequence[torch.Tensor], operand: dt.Operand) -> torch.Tensor:
    """The whole tensor that the shards stand for. Raises a Fault if replicas disagree."""
    held = _terms(operand)
    terms = [torch.zeros(operand.shape, dtype=operand.dtype) for _ in range(max(held) + 1)]
    first: dict[Any, int] = {}
    for k, (term, shard) in enumerate(zip(held, shards, strict=True)):
        twin = first.setdefault((term, operand.ranges(k)), k)
        if twin == k:
            terms[term][_index(operand, k)] = shard.cpu()
        elif not identical(shard, shards[twin]):
            try:  # CUDA kernels that use atomics do not repeat bit for bit
                expect_same("placement", name, case, shard, shards[twin], Slack(), exact=case.device == "cpu")
            except Fault:
                raise Fault(
                    "placement",
                    f"devices {twin} and {k} hold replicas of {name}, but their values differ",
                    show(f"device {twin}", shards[twin]),
                    show(f"device {k}", shard),
                ) from None
    op = reduce_op(operand)
    if op is None:
        return terms[0]
    if operand.dtype.is_floating_point and operand.dtype.itemsize < 4:
        terms = [term.float() for term in terms]
    whole: torch.Tensor = reduce(_COMBINE[op], terms)
    return whole.to(operand.dtype)
