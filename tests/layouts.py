"""Hypothesis strategies for meshes and placements, and an independent model of what they mean."""

import itertools
import math

import torch
from hypothesis import strategies as st

import dtorch_core as dt


@st.composite
def meshes(draw, device_type="cpu"):
    shape = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3).filter(lambda s: math.prod(s) <= 12))
    ids = draw(st.permutations(range(math.prod(shape) + 2)))[: math.prod(shape)]
    return dt.DeviceMesh(device_type, torch.tensor(ids).reshape(shape))


@st.composite
def cuts(draw, total, count):
    """`count` sizes, zeros too, that add up to `total`."""
    edges = sorted(draw(st.lists(st.integers(0, total), min_size=count - 1, max_size=count - 1)))
    return [b - a for a, b in itertools.pairwise([0, *edges, total])]


@st.composite
def placements(draw, mesh, shape):
    pending, chosen = dt.Partial(draw(st.sampled_from(["sum", "sum", "max", "min"]))), []
    for count in mesh.shape:
        kind = draw(st.sampled_from(["R", "P", *["S"] * 3 * bool(shape)]))
        if kind != "S":
            chosen.append(pending if kind == "P" else dt.Replicate())
            continue
        dim = draw(st.integers(0, len(shape) - 1))
        nested = any(p.is_shard(dim) for p in chosen)
        form = draw(st.sampled_from(["plain", "block", *["sizes", "groups", "both"] * (not nested)]))
        options = {"block": draw(st.integers(2, 3))} if form == "block" else {}
        if form == "sizes":
            options["sizes"] = draw(cuts(shape[dim], count))
        if form in ("groups", "both"):
            options["groups"] = draw(cuts(shape[dim], draw(st.integers(2, 3))))
        if form == "both":
            options["sizes"] = [draw(cuts(length, count)) for length in options["groups"]]
        chosen.append(dt.Shard(dim, **options))
    return chosen


def _part(tensor, shard, position, count):
    groups = shard.groups
    lengths = [tensor.shape[shard.dim] // groups] * groups if isinstance(groups, int) else list(groups)
    parts = []
    for k, segment in enumerate(tensor.split(lengths, shard.dim)):
        if shard.sizes is not None:
            sizes = shard.sizes[k] if isinstance(shard.sizes[0], tuple) else shard.sizes
            parts.append(segment.split(list(sizes), shard.dim)[position])
        else:
            step = math.ceil(math.ceil(lengths[k] / shard.block) / count) * shard.block
            indices = torch.arange(lengths[k])[position * step : (position + 1) * step]
            parts.append(segment.index_select(shard.dim, indices))
    return torch.cat(parts, shard.dim)


def shards_of(tensor, mesh, layout):
    """Each device's shard of an integer-valued tensor. The parts of a Partial are unequal."""
    found = []
    for coordinate in itertools.product(*map(range, mesh.shape)):
        local = tensor
        for placement, position, count in zip(layout, coordinate, mesh.shape, strict=True):
            if placement.is_shard():
                local = _part(local, placement, position, count)
            elif placement.is_partial("sum"):
                local = torch.full_like(local, position) if position else local - sum(range(count))
            elif placement.is_partial():
                away = (local.abs() + position) % count
                local = local - away if placement.reduce_op == "max" else local + away
        found.append(local)
    return found


def check_redistribution(data, device_type="cpu"):
    shape = data.draw(st.lists(st.integers(0, 7), max_size=3))
    whole = torch.arange(torch.Size(shape).numel()).view(shape) - 9
    mesh = data.draw(meshes(device_type))
    before = data.draw(placements(mesh, shape))
    if any(p.is_partial() for p in before):  # unequal parts, from the model rather than from DTorch
        spelt = dt.zeros(shape, device_mesh=mesh, placements=before).placements
        x = dt.from_local_tensors(shards_of(whole, mesh, before), mesh, spelt)
    else:
        x = dt.distribute_tensor(whole, mesh, before)
    target = data.draw(st.just(mesh) | meshes(device_type))
    after = data.draw(placements(target, shape))

    y = x.redistribute(target, after)

    assert (y.device_mesh, list(y.placements)) == (target, after)
    if not any(p.is_partial() for p in after):
        for local, expected in zip(y.local_tensors(), shards_of(whole, target, after), strict=True):
            assert torch.equal(local.cpu(), expected)
    assert torch.equal(y.full_tensor().cpu(), whole)
    assert torch.equal(x.full_tensor().cpu(), whole)
