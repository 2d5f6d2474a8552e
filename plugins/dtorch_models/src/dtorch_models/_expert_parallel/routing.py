"""Sending each token to the devices that own its experts, and the results back.

A token goes once to each such device, with its choices and their weights. The device sums its experts'
results, so one row comes back. Buffers are padded to a length that the controller knows.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import dtorch_core as dt
from dtorch_core import extend
from dtorch_models._expert_parallel.products import ExpertLinearParam
from dtorch_models._expert_parallel.rows import add_rows, take_rows

_SIZE_BITS = 4  # that a buffer's length keeps. So padding adds under an eighth, and few shapes need inference


class Routed(NamedTuple):
    """A row for each pair of a token and an expert, laid out as `products.py` describes."""

    tokens: torch.Tensor
    weights: torch.Tensor  # the router's, as a column
    experts: torch.Tensor
    counts: torch.Tensor
    param: ExpertLinearParam

    def linear(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
        """Apply each row's expert of a stack of linear layers."""
        return dt.call(self.param, x.to(weight.dtype), weight, self.counts, bias)


def _first_expert(owner: Any, experts: int, owners: int) -> Any:
    return (owner * experts + owners - 1) // owners


def expert_counts(experts: int, owners: int) -> tuple[int, ...]:
    """How many experts each owner has. Expert `e` belongs to owner `e * owners // experts`."""
    return tuple(
        _first_expert(k + 1, experts, owners) - _first_expert(k, experts, owners) for k in range(owners)
    )


def _rounded_up(length: int) -> int:
    step = 1 << max(length.bit_length() - _SIZE_BITS, 0)
    return max(-(-length // step) * step, 1)


class _Sources:
    """The parts of the tokens, one for each device along the mesh dims that split them, in equal blocks."""

    def __init__(self, tokens: dt.Tensor) -> None:
        self.mesh = mesh = tokens.device_mesh
        names = mesh.mesh_dim_names or ()
        self._given, self._length = tokens.placements, len(tokens)
        self._dims = [
            dim
            for dim, name in enumerate(names)
            if mesh.shape[dim] > 1 and (name == "ep" or self._given[dim].is_shard(0))
        ]
        self._ep = next((dim for dim in self._dims if names[dim] == "ep"), None)
        self.count = math.prod(mesh.shape[dim] for dim in self._dims)
        self.owners = 1 if self._ep is None else mesh.shape[self._ep]
        self.block = max(-(-self._length // self.count), 1)
        # Sources that exchange tokens are neighbours, unless `ep` is the outermost dim that splits them.
        self._strided = len(self._dims) > 1 and self._ep == self._dims[0]

    def _moved(self, x: Any, placement: Callable[[int], dt.Placement]) -> Any:
        """Place `x` on the mesh dims that split the tokens. A pending sum on another stays pending."""
        wanted = [placement(dim) if dim in self._dims else old for dim, old in enumerate(x.placements)]
        return x.redistribute(placements=wanted)

    def split(self, x: dt.Tensor) -> Any:
        """From `[tokens, n]` to `[sources, block, n]`, with zeros to fill the last blocks."""
        even = [dt.Shard(0) if dim in self._dims else dt.Replicate() for dim in range(self.mesh.ndim)]
        padded: Any = x
        if (length := self.count * self.block) > len(x):
            zeros = dt.zeros(length, x.shape[1], dtype=x.dtype, device_mesh=self.mesh, placements=even)
            padded = torch.cat([x, zeros[len(x) :]])
        return padded.redistribute(placements=even).unflatten(0, (self.count, self.block))

    def join(self, x: torch.Tensor) -> Any:
        """The inverse of `split`, which gives each device the tokens that it came with."""
        rows = x.flatten(0, 1)
        rows = rows if len(rows) == self._length else rows[: self._length]
        return self._moved(rows, lambda dim: p if (p := self._given[dim]).is_shard(0) else dt.Replicate())

    def grouped(self, x: torch.Tensor) -> torch.Tensor:
        """A view of dim 0 as `[groups, owners]`, where a group is the sources that exchange tokens."""
        if self._strided:
            return x.unflatten(0, (self.owners, -1)).transpose(0, 1)  # type: ignore[no-any-return]
        return x.unflatten(0, (-1, self.owners))  # type: ignore[no-any-return]

    def send(self, x: torch.Tensor) -> torch.Tensor:
        """The all-to-all from `[sources, owners * sent, n]` to `[groups, owners, owners * sent, n]`."""
        other = dt.Shard(0, groups=self.owners if self._strided else 1)
        arrived = self._moved(
            x.unflatten(1, (self.owners, -1)), lambda dim: dt.Shard(1) if dim == self._ep else other
        )
        return self.grouped(arrived).transpose(1, 2).flatten(2, 3)

    def send_back(self, x: torch.Tensor) -> Any:
        """The inverse of `send`."""
        x = x.unflatten(2, (self.owners, -1)).transpose(1, 2)
        x = (x.transpose(0, 1) if self._strided else x).flatten(0, 1)
        return self._moved(x, lambda dim: dt.Shard(0)).flatten(1, 2)


def _capacities(sources: _Sources, hits: torch.Tensor, choices: int, experts: int) -> tuple[int, int]:
    """Room for the tokens from one device to another, and for one device's pairs of a token and an expert.

    `hits[source, owner, token]` is how many of the token's experts that owner has.
    """
    owners, block = sources.owners, sources.block
    if torch.compiler.is_compiling():  # a replay must hold any routing
        return block, owners * block * choices
    if extend.holds_values():
        counts = torch.stack([hits.clamp(max=1).sum(-1), hits.sum(-1)], -1).cpu()
        counts = torch.tensor(counts.tolist(), device="cpu")
        sent, routed = int(counts[..., 0].max()), int(sources.grouped(counts[..., 1]).sum(1).max())
    else:  # the router is taken to choose evenly
        most = max(expert_counts(experts, owners))
        missed = math.comb(experts - most, choices) / max(math.comb(experts, choices), 1)
        sent, routed = int(block * (1 - missed)) + 1, owners * block * choices * most // experts + 1
    sent = min(_rounded_up(sent), block)
    return sent, min(_rounded_up(routed), owners * sent * choices)


def route(
    tokens: dt.Tensor,
    choices: dt.Tensor,
    weights: dt.Tensor,
    experts: int,
    compute: Callable[[Routed], torch.Tensor],
) -> Any:
    """For each token, the sum of what `compute` gives for its `choices` among so many `experts`."""
    sources, width = _Sources(tokens), choices.shape[1]
    owners, mesh = sources.owners, sources.mesh
    param = ExpertLinearParam(expert_counts(experts, owners), choices.numel())
    most, owner = max(param.experts), dt.arange(owners, device_mesh=mesh)[:, None]
    # Choices travel in one buffer with their weights. They count from 1, so that padding chooses no expert.
    exact = torch.promote_types(weights.dtype, torch.float32)
    notes = sources.split(torch.cat([weights.to(exact), choices.to(exact) + 1], 1))  # type: ignore[arg-type]
    x = sources.split(tokens)

    if owners == 1:
        x, notes, routed = x.unsqueeze(1), notes.unsqueeze(1), sources.block * width
    else:
        targets = (notes[..., width:].long() - 1) * owners // experts
        hits = (targets.unsqueeze(1) == owner[..., None]).sum(-1)
        sent, routed = _capacities(sources, hits, width, experts)
        idle, order = hits.eq(0).sort(stable=True)
        packed = order.masked_fill(idle, -1)[..., :sent].flatten(1)
        x, notes = sources.send(take_rows(x, packed)), sources.send(take_rows(notes, packed))

    first, chosen = _first_expert(owner, experts, owners), notes[..., width:].long().flatten(2) - 1
    local, pairs = torch.where(chosen * owners // experts == owner, chosen - first, most).sort(stable=True)
    local, pairs = local[..., :routed], pairs[..., :routed]
    pairs = pairs.masked_fill(local == most, -1)
    counts = (local.unsqueeze(2) == dt.arange(most, device_mesh=mesh)[:, None]).sum(-1)
    rows, ids = pairs // width, (local + first).clamp(max=experts - 1)
    scales = take_rows(notes[..., :width].flatten(2).unsqueeze(-1), pairs).to(weights.dtype)
    y = add_rows(compute(Routed(take_rows(x, rows), scales, ids, counts, param)), rows, x.shape[2])

    y = y.to(tokens.dtype)
    y = y.squeeze(1) if owners == 1 else add_rows(sources.send_back(y), packed, sources.block)
    return sources.join(y)
