"""Distributing a module's weights, and adding the hooks that move its activations."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

import dtorch_core as dt
from dtorch_models._compat import tree_leaves
from dtorch_models._context import install_context
from dtorch_models._context_pipelines import denoisers_of, plain_outputs
from dtorch_models._generation.install import generating_parts, install_generation
from dtorch_models._meshes import dim_names, dim_size, moved, only
from dtorch_models._pipeline import assign_stages, check_micro_batches, install_pipeline
from dtorch_models._planning import PLAN_ATTRIBUTE, make_plan, output_head
from dtorch_models._saving import install_saving
from dtorch_models._styles import Style

_Module = TypeVar("_Module", bound=nn.Module)

Place = Callable[[torch.Tensor, Sequence[str], dt.DeviceMesh, Sequence[dt.Placement]], dt.Tensor]
"""Makes one weight or buffer, given the model's tensor, its qualified names, its mesh and its placements."""

_BATCHED_INPUTS: tuple[str, ...] = (
    "input_ids",
    "inputs_embeds",
    "pixel_values",
    "input_features",
    "input_values",
)
_BATCHED_INPUTS += ("decoder_input_ids", "decoder_inputs_embeds", "encoder_hidden_states")


@dataclass(frozen=True)
class _Replicate:
    """A forward hook that reduces or gathers a layer's output on some mesh dims."""

    mesh_dims: Sequence[str]

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        if isinstance(output, dt.Tensor):
            return moved(output, dt.Replicate(), *self.mesh_dims)
        return tuple([self(module, args, item) for item in output]) if type(output) is tuple else output


def _is_batch(value: Any) -> bool:
    """A vector of floats is one sample's features, and a vector of integers a batch of ids."""
    return isinstance(value, torch.Tensor) and value.ndim > (value.is_floating_point() or value.is_complex())


@dataclass(frozen=True)
class _SplitBatch:
    """A pre-forward hook that shards the main inputs over `dp`. Masks are sliced where they meet them."""

    mesh: dt.DeviceMesh
    names: Sequence[str]

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        names = [name for name, value in kwargs.items() if name in self.names and _is_batch(value)]
        if not names and not any(map(_is_batch, args[:1])):
            names = [name for name, value in kwargs.items() if _is_batch(value)][:1]
            given = tree_leaves((args, kwargs))
            if not names and self.mesh.size("dp") > 1 and not any(isinstance(x, dt.Tensor) for x in given):
                warnings.warn(
                    f"dp replicates this call of {type(module).__name__}, since its first argument is not a "
                    "batch in one tensor. Shard its inputs on dp with dt.distribute_tensor.",
                    stacklevel=1,
                )
        mains = (*args[:1], *(kwargs[name] for name in names))
        split = {id(x): self._split(x) for x in {id(x): x for x in mains}.values()}

        def placed(x: Any, main: bool) -> Any:
            # Activations given twice stay one tensor, as attention expects. Ids given as labels stay whole.
            return split[id(x)] if main or (id(x) in split and _is_batch(x) and x.is_floating_point()) else x

        keywords = {name: placed(x, name in names) for name, x in kwargs.items()}
        return tuple([placed(x, k == 0) for k, x in enumerate(args)]), keywords

    def _split(self, value: Any) -> Any:
        if not _is_batch(value):
            return value
        if not isinstance(value, dt.Tensor) and not value.requires_grad:
            return dt.distribute_tensor(value, self.mesh, only(self.mesh, "dp", dt.Shard(0)))
        if not isinstance(value, dt.Tensor):  # a copy keeps the input in the autograd graph
            value = dt.empty(value.shape, dtype=value.dtype, device_mesh=self.mesh).copy_(value)
        return value.redistribute(self.mesh, only(self.mesh, "dp", dt.Shard(0)))


def _install_batch_split(model: Any, homes: dict[nn.Module, dt.DeviceMesh]) -> None:
    # generate() calls an encoder by itself, and a PeftModel's calls the model inside it.
    callers = [model, *generating_parts(model)]
    two_part = [
        x for x in callers if getattr(getattr(x, "config", None), "is_encoder_decoder", False) is True
    ]
    for module in dict.fromkeys([*callers, *(x.get_encoder() for x in two_part)]):
        first = tuple(inspect.signature(module.forward).parameters)[:1]
        module.register_forward_pre_hook(
            _SplitBatch(homes[module], first + _BATCHED_INPUTS), with_kwargs=True
        )


def copy_weight(
    tensor: torch.Tensor, names: Sequence[str], mesh: dt.DeviceMesh, placements: Sequence[dt.Placement]
) -> dt.Tensor:
    return dt.distribute_tensor(tensor.detach(), mesh, placements)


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
    Make an optimizer afterwards, since the parameters are replaced.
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
    owners: dict[int, list[tuple[nn.Module, str, str]]] = {}  # a tied weight has several
    for path, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (
            *module.named_parameters("", False, False),
            *module.named_buffers("", False, False),
        ):
            if isinstance(tensor, dt.Tensor):
                raise dt.InputError("this model is already distributed: parallelize it only once")
            owners.setdefault(id(tensor), []).append((module, name, f"{path}.{name}".lstrip(".")))
    styles = make_plan(model, dim_size(mesh, "tp"), plan, example_inputs)
    placements = styles.placements(model)
    homes = assign_stages(model, mesh)

    # All are distributed before any is replaced, so that an error leaves the model as it was.
    replacements = []
    for places in owners.values():
        module, name, _ = places[0]
        tensor, home = getattr(module, name), homes[places[0][0]]
        placement = placements.get(id(tensor), dt.Replicate())
        new: torch.Tensor = place(tensor, [path for *_, path in places], home, only(home, "tp", placement))
        replacements.append(
            nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new
        )
    for places, new in zip(owners.values(), replacements, strict=True):
        for module, name, _ in places:
            setattr(module, name, new)

    head, replicating = output_head(model), styles.replicating_modules(model)
    for module in model.modules():
        if module is head:
            module.register_forward_hook(_Replicate(("dp", "tp")))
        elif module in replicating and "tp" in names:
            module.register_forward_hook(_Replicate(("tp",)))
    for repeat in styles.repeats:
        repeat.install(model)
    vars(model)[PLAN_ATTRIBUTE] = styles
    if "dp" in names:
        _install_batch_split(model, homes)
    install_context(model, mesh, homes)
    install_pipeline(model, mesh, homes, micro_batches)
    install_saving(model)
    install_generation(model)
    return model
