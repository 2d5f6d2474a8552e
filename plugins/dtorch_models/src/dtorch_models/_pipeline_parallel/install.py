"""Which stage holds each module, and the hooks that move activations between stages."""

from __future__ import annotations

import warnings

from torch import nn

import dtorch_core as dt
from dtorch_models._common.limits import MOST_MICRO_BATCHES
from dtorch_models._common.meshes import dim_size
from dtorch_models._common.modules import ModuleMeshes
from dtorch_models._pipeline_parallel.schedule import MicroBatched
from dtorch_models._pipeline_parallel.sends import Receive, close_stack, open_stack, return_writes
from dtorch_models._pipeline_parallel.stages import partition_model


def check_micro_batches(mesh: dt.DeviceMesh, micro_batches: int) -> None:
    """Raise InputError unless this is a count of micro-batches that the mesh can take."""
    if type(micro_batches) is not int or not 1 <= micro_batches <= MOST_MICRO_BATCHES:
        raise dt.InputError(
            f"micro_batches must be an integer from 1 to {MOST_MICRO_BATCHES}, not {micro_batches!r}"
        )
    if micro_batches > 1 and "pp" not in (mesh.mesh_dim_names or ()):
        raise dt.InputError(f"micro_batches={micro_batches} needs a mesh with a dim named pp, not {mesh!r}")


def assign_stages(model: nn.Module, mesh: dt.DeviceMesh) -> ModuleMeshes:
    """The sub-mesh, without the `pp` dim, of every module. The model is not changed."""
    if "pp" not in (mesh.mesh_dim_names or ()):
        return dict.fromkeys(model.modules(), mesh)
    stages = mesh.stages("pp")
    partition = partition_model(model, len(stages))
    used = len({partition.stages[unit] for unit in partition.units})
    if max(used, 1) < len(stages):
        warnings.warn(
            f"{type(model).__name__} has layers for only {max(used, 1)} of {len(stages)} stages", stacklevel=4
        )
    return {module: stages[partition.stages.get(module, 0)] for module in model.modules()}


def install_pipeline_parallel(
    model: nn.Module, mesh: dt.DeviceMesh, meshes: ModuleMeshes, micro_batches: int = 1
) -> None:
    """Add the sends and the micro-batches. It comes after the other parallelisms, whose hooks it wraps."""
    if "pp" not in (mesh.mesh_dim_names or ()):
        return
    model.register_forward_pre_hook(Receive(meshes[model], True), with_kwargs=True, prepend=True)
    model.register_forward_hook(return_writes, always_call=True)
    if dim_size(mesh, "pp") == 1:
        return
    partition = partition_model(model, mesh.size("pp"))
    for unit in partition.units:
        if unit is not model:
            unit.register_forward_pre_hook(Receive(meshes[unit]), with_kwargs=True, prepend=True)
            unit.register_forward_hook(return_writes, always_call=True)
    for stack, blocks in partition.stacks.items():
        stack.register_forward_pre_hook(open_stack, prepend=True)
        stack.register_forward_hook(close_stack, always_call=True)
        if micro_batches > 1:
            inner = vars(stack).get("forward")
            vars(stack)["forward"] = MicroBatched(stack, meshes[blocks[0]], micro_batches, inner)
