"""From the routes of a transfer to the NCCL call that one device makes for it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import dtorch_core as dt
from dtorch_core import extend

Region = tuple[dt.Ranges, ...]
Kind = Literal["copy", "all_reduce", "reduce_scatter", "all_gather", "all_to_all"]


class Plan(NamedTuple):
    """One device's part in a transfer.

    Attributes:
        kind: NCCL's collective, or "copy" if no data passes between this device and another.
        members: The devices that it is linked to, and itself, in the order of their ranks.
        sends: For each member, the region of this device's shard that it gets, or None.
        receives: For each member, the region of that member's shard that this device gets, or None.
        places: For each member, where that piece goes in the new shard, or None.
        even: Whether every member sends a piece of one size to every member.
    """

    kind: Kind
    members: tuple[dt.Device, ...]
    sends: Sequence[Region | None]
    receives: Sequence[Region | None]
    places: Sequence[Region | None]
    even: bool


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple([ranges.size for ranges in region])


def size_of(region: Region | None) -> int:
    return 0 if region is None else math.prod(shape_of(region))


def _pieces(transfer: extend.Transfer) -> dict[tuple[dt.Device, dt.Device], tuple[Region, Region]]:
    """The source and target region of what each sender gives to each receiver."""
    sources = transfer.source.mesh.devices
    return {
        (sources[sender], receiver): (route.source, route.target)
        for index, receiver in enumerate(transfer.target.mesh.devices)
        for route in transfer.routes(index)
        for sender in route.senders
    }


def _linked(device: dt.Device, links: Sequence[tuple[dt.Device, dt.Device]]) -> tuple[dt.Device, ...]:
    found = {device}
    while more := {end for link in links if not found.isdisjoint(link) for end in link} - found:
        found |= more
    return tuple(sorted(found))


def plan_for(transfer: extend.Transfer, device: dt.Device) -> Plan:
    """The device's Plan. All its members come to the same kind."""
    pieces = _pieces(transfer)
    members = _linked(device, list(pieces))
    table = [[pieces.get((sender, receiver), (None, None))[0] for receiver in members] for sender in members]
    sizes = {size_of(region) for row in table for region in row}
    even, rank = len(sizes) == 1, members.index(device)
    kind: Kind = "all_to_all"
    if len(members) == 1:
        kind = "copy"
    elif even and transfer.sums_in_transit and len(set(table[0])) == len(members):
        kind = "reduce_scatter"
    elif even and all(len(set(row)) == 1 for row in table):
        kind = "all_reduce" if transfer.sums_in_transit else "all_gather"
    places = [pieces.get((sender, device), (None, None))[1] for sender in members]
    return Plan(kind, members, table[rank], [row[rank] for row in table], places, even)


def cut_dim(regions: Sequence[Region | None], shape: Sequence[int]) -> int | None:
    """The dim along which these regions cut a tensor of `shape` into equal blocks, in order. Or else None."""
    whole = [dt.Ranges.span(0, length) for length in shape]
    for dim, length in enumerate(shape):
        step, rest = divmod(length, len(regions))
        blocks = (dt.Ranges.span(k * step, (k + 1) * step) for k in range(len(regions)))
        if not rest and list(regions) == [(*whole[:dim], block, *whole[dim + 1 :]) for block in blocks]:
            return dim
    return None
