"""`parallelize`: distribute a model's weights, then let each parallelism's `install` add its hooks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from torch import nn

import dtorch_core as dt
from dtorch_models import _compat
from dtorch_models._checkpoint.saving import install_saving
from dtorch_models._common.meshes import dim_names, dim_size
from dtorch_models._context_parallel.install import install_context_parallel
from dtorch_models._data_parallel.install import install_data_parallel
from dtorch_models._dry_run.inputs import ModelInputs
from dtorch_models._expert_parallel.install import expert_placements, install_expert_parallel
from dtorch_models._fully_sharded.placing import fully_sharded
from dtorch_models._generation.install import install_generation
from dtorch_models._patches.diffusers_pipeline import denoisers_of, plain_outputs
from dtorch_models._patches.transformer_encoder import install_padded_encoders
from dtorch_models._pipeline_parallel.install import (
    assign_stages,
    check_micro_batches,
    install_pipeline_parallel,
)
from dtorch_models._tensor_parallel.install import install_tensor_parallel
from dtorch_models._tensor_parallel.planner import make_plan
from dtorch_models._tensor_parallel.styles import Style
from dtorch_models._weights.additions import check_plain, install_additions
from dtorch_models._weights.distribute import (
    Place,
    Target,
    attribute_tensors,
    copy_weight,
    distribute_all,
    refreshing_views,
)
from dtorch_models._weights.meta_device import computing_buffers
from dtorch_models._weights.pickling import install_pickling
from dtorch_models._weights.quantization import Quantization

_Module = TypeVar("_Module", bound=nn.Module)


def parallelize(
    model: _Module,
    mesh: dt.DeviceMesh,
    *,
    plan: Mapping[str, Style] | None = None,
    example_inputs: ModelInputs | None = None,
    micro_batches: int = 1,
    quantize: str | None = None,
) -> _Module:
    """Distribute a model over a mesh, in place.

    The model then takes plain or distributed inputs, and gives distributed outputs. Parameters stay the same
    objects, so optimizers, hooks and ties from before go on working. After an error the model is unchanged.

    Args:
        model: Any module. Or a diffusers pipeline, whose transformer or UNet is distributed, and then returns
            plain tensors.
        mesh: The devices, with dims named `dp`, `fsdp`, `ep`, `tp`, `pp`, `ulysses` or `ring`.
        plan: Patterns of module names, with the styles that replace those derived for `tp`.
        example_inputs: A tensor, a tuple or a dict, for the dry run that derives the styles. By default they
            are guessed from the config and the first layer.
        micro_batches: With a `pp` dim, each call's batch is cut into up to this many parts.
        quantize: "int8" or "int4" replaces the weights of linear layers and vocabularies by codes and scales,
            which changes the results a little. It needs the pack dtorch-ops-quantized.

    Returns:
        `model` itself.

    Raises:
        InputError: The model is already distributed, a dim has another name, or the plan does not fit.
    """
    denoisers = denoisers_of(model)
    for part in denoisers or [model]:
        distribute_model(
            part,
            mesh,
            copy_weight,
            plan=plan,
            example_inputs=example_inputs,
            micro_batches=micro_batches,
            quantize=quantize,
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
    example_inputs: ModelInputs | None = None,
    micro_batches: int = 1,
    quantize: str | None = None,
) -> _Module:
    """Do the work of `parallelize` for one module, with each weight and buffer made by `place`."""
    dim_names(mesh)
    check_micro_batches(mesh, micro_batches)
    if not isinstance(model, nn.Module):
        raise dt.InputError(f"expected a torch.nn.Module, not {type(model).__name__}")
    check_plain(model, mesh)
    experts = expert_placements(model, mesh)
    quantized = Quantization(model, quantize)
    tp_plan = make_plan(model, dim_size(mesh, "tp"), plan, example_inputs, quantized.group)
    placements = tp_plan.placements(model)
    meshes = assign_stages(model, mesh)

    targets: dict[int, Target] = {}  # a tied weight lies with its first owner
    for module in model.modules():
        for tensor in _compat.own_tensors(module).values():
            cuts = {"tp": placements.get(id(tensor)), "ep": experts.get(id(tensor))}
            wanted = [cuts.get(name) or dt.Replicate() for name in meshes[module].mesh_dim_names or [""]]
            if tensor.is_leaf and not isinstance(tensor, dt.Tensor):
                wanted = fully_sharded(tensor, meshes[module], wanted)
                targets.setdefault(id(tensor), Target(tensor, meshes[module], wanted))
    for module in model.modules():
        for tensor in attribute_tensors(module):
            targets.setdefault(id(tensor), Target(tensor, meshes[module], None))
    quantized.distribute(targets, place)
    with refreshing_views(model), computing_buffers(model):
        distribute_all(list(targets.values()), place)
    quantized.install()

    install_tensor_parallel(model, mesh, tp_plan)
    install_expert_parallel(model, mesh, meshes)
    install_data_parallel(model, mesh, meshes)
    install_padded_encoders(model)
    install_context_parallel(model, mesh, meshes)
    install_pipeline_parallel(model, mesh, meshes, micro_batches)
    install_saving(model)
    install_generation(model)
    install_additions(model, meshes)
    install_pickling()
    return model
