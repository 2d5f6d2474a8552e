"""Distributing a module's weights, and adding the hooks that move its activations."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

import dtorch_core as dt
from dtorch_models import _compat
from dtorch_models._checkpoint.saving import install_saving
from dtorch_models._common.meshes import dim_names, dim_size, only
from dtorch_models._context_parallel.install import install_context
from dtorch_models._data_parallel.install import install_data_parallel
from dtorch_models._generation.install import install_generation
from dtorch_models._patches.diffusers_pipeline import denoisers_of, plain_outputs
from dtorch_models._patches.transformer_encoder import install_padded_encoders
from dtorch_models._pipeline_parallel.install import assign_stages, check_micro_batches, install_pipeline
from dtorch_models._tensor_parallel.planner import PLAN_ATTRIBUTE, make_plan, output_head
from dtorch_models._tensor_parallel.styles import ReplicateOutput, Style
from dtorch_models._weights.additions import check_plain, drop_old_hooks, install_additions
from dtorch_models._weights.distribute import (
    Place,
    Target,
    attribute_tensors,
    copy_weight,
    distribute_all,
    renewing,
)

_Module = TypeVar("_Module", bound=nn.Module)


def parallelize(
    model: _Module,
    mesh: dt.DeviceMesh,
    *,
    plan: Mapping[str, Style] | None = None,
    example_inputs: Any = None,
    micro_batches: int = 1,
) -> _Module:
    """Distribute a model in place, and return it. It then takes plain or distributed inputs.

    `plan` maps module patterns to the styles that replace those chosen for `tp`. The choice comes from a dry
    run on `example_inputs`, a tensor, a tuple or a dict, which are guessed by default.
    With a `pp` dim, each call's batch is cut into up to `micro_batches` parts.
    Of a diffusers pipeline it distributes the transformer or UNet, which then returns plain tensors.
    Parameters stay the same objects, so optimizers, hooks and ties from before go on working.
    """
    denoisers = denoisers_of(model)
    for part in denoisers or [model]:
        distribute_model(
            part, mesh, copy_weight, plan=plan, example_inputs=example_inputs, micro_batches=micro_batches
        )
    for part in denoisers:
        part.register_forward_hook(plain_outputs)
    return model


def distribute_model(
    model: _Module,
    mesh: dt.DeviceMesh,
    place: Place,
    *,
    plan: Mapping[str, Style] | None = None,
    example_inputs: Any = None,
    micro_batches: int = 1,
) -> _Module:
    """`parallelize`, with each weight and buffer made by `place`."""
    names = dim_names(mesh)
    check_micro_batches(mesh, micro_batches)
    if not isinstance(model, nn.Module):
        raise dt.InputError(f"expected a torch.nn.Module, not {type(model).__name__}")
    check_plain(model, mesh)
    styles = make_plan(model, dim_size(mesh, "tp"), plan, example_inputs)
    placements = styles.placements(model)
    homes = assign_stages(model, mesh)

    targets: dict[int, Target] = {}  # a tied weight lies with its first owner
    for module in model.modules():
        for tensor in _compat.own_tensors(module).values():
            wanted = only(homes[module], "tp", placements.get(id(tensor), dt.Replicate()))
            if tensor.is_leaf and not isinstance(tensor, dt.Tensor):
                targets.setdefault(id(tensor), Target(tensor, homes[module], wanted))
    for module in model.modules():
        for tensor in attribute_tensors(module):
            targets.setdefault(id(tensor), Target(tensor, homes[module], None))
    with renewing(model):
        distribute_all(list(targets.values()), place)
    drop_old_hooks(model)

    head, replicating = output_head(model), styles.replicating_modules(model)
    for module in model.modules():
        if module is head:
            module.register_forward_hook(ReplicateOutput(("dp", "tp")))
        elif module in replicating and "tp" in names:
            module.register_forward_hook(ReplicateOutput(("tp",)))
    vars(model)[PLAN_ATTRIBUTE] = styles
    if "dp" in names:
        install_data_parallel(model, homes)
    install_padded_encoders(model)
    install_context(model, mesh, homes)
    install_pipeline(model, mesh, homes, micro_batches)
    install_saving(model)
    install_generation(model)
    install_additions(model, homes)
    return model
