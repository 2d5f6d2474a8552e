"""The mesh dims that choose the parallelism, and placements that speak of one of them."""

from __future__ import annotations

from collections.abc import Mapping

import dtorch_core as dt

CONTEXT_DIMS = ("ulysses", "ring")
BATCH_DIMS = ("dp", "fsdp", "ep")
MESH_DIMS = (*BATCH_DIMS, "tp", "pp", *CONTEXT_DIMS)


def mesh_text(sizes: Mapping[str, int]) -> str:
    """A mesh's sizes as `--mesh` takes them, such as "dp=2,tp=4"."""
    return ",".join(f"{name}={size}" for name, size in sizes.items())


def dim_names(mesh: dt.DeviceMesh) -> tuple[str, ...]:
    """The names of a mesh's dims. Raises InputError unless each names a parallelism."""
    names = mesh.mesh_dim_names if isinstance(mesh, dt.DeviceMesh) else None
    if not names or not set(names) <= set(MESH_DIMS):
        raise dt.InputError(
            f"the mesh's dim names choose the parallelism, and must be among {', '.join(MESH_DIMS)}, but got "
            f'{mesh!r}. For example: dt.init_device_mesh("cpu", (2, 4), mesh_dim_names=("dp", "tp"))'
        )
    return names


def dim_size(mesh: dt.DeviceMesh, name: str) -> int:
    """The length of a dim, or 1 if the mesh lacks it."""
    return mesh.size(name) if name in (mesh.mesh_dim_names or ()) else 1


def batch_dims(mesh: dt.DeviceMesh) -> list[str]:
    """The names of a mesh's dims that split the batch."""
    return [name for name in mesh.mesh_dim_names or () if name in BATCH_DIMS]


def by_rows(mesh: dt.DeviceMesh) -> list[dt.Placement]:
    """The placements of a batch: its rows are sharded on each dim that splits it."""
    return [dt.Shard(0) if name in BATCH_DIMS else dt.Replicate() for name in mesh.mesh_dim_names or [""]]


def only(mesh: dt.DeviceMesh, name: str, placement: dt.Placement) -> list[dt.Placement]:
    """This placement on one dim, if the mesh has it, and Replicate on the others."""
    return [placement if own == name else dt.Replicate() for own in mesh.mesh_dim_names or [""] * mesh.ndim]


def named_placements(tensor: dt.Tensor) -> dict[str, dt.Placement]:
    """A tensor's placements by the names of its mesh's dims. Empty if they have no names."""
    return dict(zip(tensor.device_mesh.mesh_dim_names or (), tensor.placements, strict=False))


def moved(tensor: dt.Tensor, placement: dt.Placement, *names: str) -> dt.Tensor:
    """The tensor with this placement on the named dims of its own mesh. The others stay as they are."""
    own = tensor.device_mesh.mesh_dim_names
    if not own:
        return tensor
    placements = [
        placement if name in names else old for name, old in zip(own, tensor.placements, strict=True)
    ]
    return tensor.redistribute(placements=placements)
