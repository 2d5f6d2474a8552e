"""How `fsdp` cuts a weight. The core gathers a stored Shard where it is used, so no module needs a hook."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

import dtorch_core as dt
from dtorch_models._common.meshes import dim_size


def fully_sharded(
    tensor: torch.Tensor, mesh: dt.DeviceMesh, placements: Sequence[dt.Placement]
) -> list[dt.Placement]:
    """A parameter's placements, with its cut for `fsdp` added. Vectors are too small to be worth a gather."""
    result, devices = list(placements), dim_size(mesh, "fsdp")
    if devices == 1 or not isinstance(tensor, nn.Parameter) or nn.parameter.is_lazy(tensor):
        return result
    at = (mesh.mesh_dim_names or ()).index("fsdp")
    taken = {p.dim % tensor.ndim for p in result if isinstance(p, dt.Shard)}
    free = [dim for dim, length in enumerate(tensor.shape) if dim not in taken and length >= devices]
    if not free or sum(length > 1 for length in tensor.shape) < 2 or result[at] != dt.Replicate():
        return result

    def excess(dim: int) -> float:
        """By how much the largest shard exceeds an even share. Up to 1% counts as none."""
        return max(-(-tensor.shape[dim] // devices) * devices / tensor.shape[dim], 1.01)

    # Of equals, the outermost dim gives shards that are gathered with no copy.
    result[at] = dt.Shard(min(free, key=lambda dim: (excess(dim), -tensor.stride()[dim])), stored=True)
    return result
