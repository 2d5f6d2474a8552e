"""Placing what enters a distributed model later: a parameter, a module, or a loaded state.

torch reports these to global hooks, which do nothing for a module that has no Location.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import dtorch_core as dt
from dtorch_core import extend
from dtorch_models import _compat
from dtorch_models._common.meshes import batch_dims, named_placements, only
from dtorch_models._common.modules import ModuleMeshes, is_layer, is_transposed
from dtorch_models._common.quantization import CODES
from dtorch_models._data_parallel.install import SplitBatch, finish_call, split_batches
from dtorch_models._fully_sharded.placing import fully_sharded
from dtorch_models._tensor_parallel.install import ReplicateOutput
from dtorch_models._tensor_parallel.plan import PLAN_ATTRIBUTE
from dtorch_models._weights.distribute import (
    Target,
    copy_weight,
    dim_order,
    distribute_all,
    has_memory,
    is_on,
    permuted,
    refreshing_views,
)
from dtorch_models._weights.meta_device import install_to_empty
from dtorch_models._weights.optimizers import before_step
from dtorch_models._weights.states import install_state_loading

LOCATION_ATTRIBUTE = "_dtorch_location"


class FeatureSplit(NamedTuple):
    """How `tp` splits the `length` input or output features of a layer."""

    inputs: bool
    length: int
    shard: dt.Shard


@dataclass(frozen=True)
class Location:
    """Marks a module as distributed, on `mesh`. In an adapter, `adapted` is its base layer's split."""

    mesh: dt.DeviceMesh
    adapted: FeatureSplit | None = None

    def __deepcopy__(self, memo: dict[int, object]) -> Location:
        return self


def _location(module: nn.Module | None) -> Location | None:
    return None if module is None else vars(module).get(LOCATION_ATTRIBUTE)


def _feature_split(layer: nn.Module | None) -> FeatureSplit | None:
    """How `tp` splits a layer's features, or None if the layer takes and gives whole ones."""
    tensors = _compat.own_tensors(layer) if layer is not None and is_layer(layer) else {}
    weight = tensors.get("weight", tensors.get(CODES))
    if layer is None or not isinstance(weight, dt.Tensor):
        return None
    shard = named_placements(weight).get("tp")
    if not isinstance(shard, dt.Shard) or shard.dim > 1:
        return None
    inputs, length = (
        bool(shard.dim) != (is_transposed(layer) and "weight" in tensors),
        weight.shape[shard.dim],
    )
    if inputs and weight.dtype == torch.uint8:  # a byte of codes has two features
        sizes = shard.sizes and torch.tensor(shard.sizes).mul(2).tolist()
        groups = shard.groups if isinstance(shard.groups, int) else [2 * each for each in shard.groups]
        length, shard = 2 * length, dt.Shard(1, sizes=sizes, block=2, groups=groups)
    gathers = not inputs and any(isinstance(hook, ReplicateOutput) for hook in _compat.own_hooks(layer))
    return None if gathers else FeatureSplit(inputs, length, shard)


def _target(tensor: torch.Tensor, old: torch.Tensor | None, mesh: dt.DeviceMesh) -> Target:
    """Where a new tensor goes: where the `old` one that it replaces lay, or else replicated on `mesh`."""
    if isinstance(old, dt.Tensor):
        return Target(tensor, old.device_mesh, extend.placements_like(old, tensor.shape))
    return Target(tensor, mesh, [dt.Replicate()] * mesh.ndim)


def _stored(target: Target) -> Target:
    return target._replace(placements=fully_sharded(target.tensor, target.mesh, target.placements or ()))


def _adapter_target(layer: nn.Module, weight: torch.Tensor, location: Location) -> Target | None:
    """Split an adapter's weight as its base layer is split, if it meets the split features."""
    if not (split := location.adapted) or not is_layer(layer):
        return None
    dim = int(split.inputs != is_transposed(layer))
    if weight.shape[dim] != split.length:
        return None
    if split.inputs:
        layer.register_forward_hook(ReplicateOutput(("tp",)))
    shard = dt.Shard(dim, sizes=split.shard.sizes, block=split.shard.block, groups=split.shard.groups)
    return Target(weight, location.mesh, only(location.mesh, "tp", shard))


_Window = tuple[torch.Size, tuple[int, ...], int]  # the shape, strides and offset of a view

# By plain storage, while that lives: each view of it that was distributed, and the tensor that this became.
_sources: weakref.WeakKeyDictionary[torch.UntypedStorage, list[tuple[_Window, weakref.ref[Any]]]]
_sources = weakref.WeakKeyDictionary()


def _distributed_alias(tensor: torch.Tensor, mesh: dt.DeviceMesh) -> dt.Tensor | None:
    """The distributed tensor that was made of the same memory, if neither has changed since."""
    for window, held in _sources.get(tensor.untyped_storage(), ()):
        if (alias := held()) is None or not is_on(alias, mesh) or alias.dtype != tensor.dtype:
            continue
        order = dim_order(tensor, tensor.detach().as_strided(*window))
        if order is not None and alias.shape == window[0]:
            value: dt.Tensor = permuted(alias.detach(), order)
            if torch.equal(value.full_tensor().to(tensor.device), tensor):
                return value
    return None


def _shard(tensor: dt.Tensor, target: Target) -> None:
    """Shard a replicated tensor, such as `weight.new_zeros(...)`. A sharded one is the user's choice."""
    wanted = target.placements or ()
    whole = all(p == dt.Replicate() for p in tensor.placements)
    if whole and tensor.device_mesh == target.mesh and any(p.is_shard() for p in wanted):
        with suppress(dt.PlacementError):  # a view lies as its base does
            tensor.redistribute_(wanted)


def _distribute(targets: Sequence[Target]) -> None:
    """Distribute new tensors. Tied ones stay tied even if they come one by one, as in `load_state_dict`."""
    fresh = []
    for target in {id(each.tensor): each for each in targets}.values():
        tensor = target.tensor
        if isinstance(tensor, dt.Tensor):
            _shard(tensor, target)
        elif has_memory(tensor) and tensor.is_leaf:
            if (alias := _distributed_alias(tensor, target.mesh)) is None:
                fresh.append(target)
            else:
                dt.set_data(tensor, alias)
    noted = [(x.untyped_storage(), (x.shape, x.stride(), int(x.storage_offset())), x) for x, _, _ in fresh]
    distribute_all(fresh)
    for storage, window, tensor in noted:
        living = [entry for entry in _sources.get(storage, ()) if entry[1]() is not None]
        _sources[storage] = [*living, (window, weakref.ref(tensor))]


def _on_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    if location := _location(module):
        _distribute([_stored(_target(parameter, _compat.own_tensors(module).get(name), location.mesh))])


def _on_module(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    if new is None or not (location := _location(parent)) or (old := _compat.child(parent, name)) is new:
        return
    targets: list[Target] = []
    _adopt(new, old, location, targets)
    with refreshing_views(new):
        _distribute(targets)


def _adopt(new: nn.Module, old: nn.Module | None, outer: Location, targets: list[Target]) -> None:
    """Give a module, and those inside it, the placements and hooks of those that they replace."""
    location = _location(old) or outer
    if old is not None and old is not new and old in new.modules():  # a wrapper, such as an adapter
        location, old = Location(location.mesh, _feature_split(old) or location.adapted), None
    if _location(new):
        if old is not None and old is not new and new in old.modules():  # the wrapper is taken off
            _inherit_hooks(new, old)
        return
    _set_location(new, location)
    if old is not None:
        _inherit_hooks(new, old)
    if batch_dims(location.mesh):
        split_batches(new, location.mesh)
    before = {} if old is None else _compat.own_tensors(old)
    for name, tensor in _compat.own_tensors(new).items():
        adapting = name == "weight" and not before and (isinstance(tensor, dt.Tensor) or has_memory(tensor))
        found = _adapter_target(new, tensor, location) if adapting else None
        targets.append(_stored(found or _target(tensor, before.get(name), location.mesh)))
    for name, inner in new.named_children():
        _adopt(inner, None if old is None else _compat.child(old, name), location, targets)


def _inherit_hooks(new: nn.Module, old: nn.Module) -> None:
    present = _compat.own_hooks(new)
    for hook in _compat.own_hooks(old):
        if hook not in present and hook is not finish_call and not isinstance(hook, SplitBatch):
            _compat.copy_hook(hook, old, new)


def _before_loading(
    module: nn.Module, state: dict[str, Any], prefix: str, options: Mapping[str, object], *_: object
) -> None:
    """Bring a state from another mesh to this one. With `assign`, each tensor takes the old placements."""
    if not _location(module):
        return
    if not options.get("assign_to_params_buffers"):
        for name, old in _compat.own_tensors(module).items():
            if _is_placed_differently(given := state.get(prefix + name), old):
                state[prefix + name] = _copy_like(given, old)
        return
    # Those of inner modules too, since only here are both names of a tied weight seen.
    copies: dict[torch.Size, list[tuple[dt.Tensor, dt.Tensor]]] = defaultdict(list)
    for path, inner in module.named_modules(remove_duplicate=False):
        for name, old in _compat.own_tensors(inner).items():
            key = prefix + f"{path}.{name}".lstrip(".")
            if _is_placed_differently(given := state.get(key), old):
                tied = [copy for source, copy in copies[old.shape] if source.is_set_to(given)]
                state[key] = tied[0] if tied else _copy_like(given, old)
                copies[old.shape].append((given, state[key]))
            elif type(given) is torch.Tensor and isinstance(old, dt.Tensor) and _is_buffer(old):
                state[key] = given = given.detach()
                _distribute([_target(given, old, old.device_mesh)])


def _is_buffer(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, nn.Parameter)


def _is_placed_differently(given: object, old: object) -> TypeGuard[dt.Tensor]:
    if not (isinstance(given, dt.Tensor) and isinstance(old, dt.Tensor)) or given.shape != old.shape:
        return False
    return (given.device_mesh, given.placements) != (old.device_mesh, old.placements)


def _copy_like(given: dt.Tensor, old: Any) -> dt.Tensor:
    return copy_weight(given, old.device_mesh, extend.placements_like(old, old.shape))


def check_plain(model: nn.Module, mesh: dt.DeviceMesh) -> None:
    """Raise InputError if a model is lazy or already distributed. It may share weights with one on `mesh`."""
    for module in model.modules():
        tensors = _compat.own_tensors(module).values()
        foreign = any(isinstance(x, dt.Tensor) and not is_on(x, mesh) for x in tensors)
        if foreign or (_location(module) and (module is model or PLAN_ATTRIBUTE in vars(module))):
            raise dt.InputError("this model is already distributed: parallelize it only once")
        if any(map(nn.parameter.is_lazy, tensors)):
            raise dt.InputError(
                "this model has lazy layers with no weights yet: run it once, then parallelize"
            )


def _set_location(module: nn.Module, location: Location) -> None:
    if LOCATION_ATTRIBUTE not in vars(module) and not isinstance(module, torch.jit.ScriptModule):
        module.register_load_state_dict_pre_hook(_before_loading)
    vars(module)[LOCATION_ATTRIBUTE] = location


def install_additions(model: nn.Module, meshes: ModuleMeshes) -> None:
    """Give each module its Location, so that whatever is added to it later is distributed too."""
    adapted: dict[nn.Module, FeatureSplit | None] = {}
    for module in model.modules():
        if (split := _feature_split(_compat.child(module, "base_layer"))) is not None:  # as peft names it
            adapted |= dict.fromkeys(module.modules(), split)
        _set_location(module, Location(meshes[module], adapted.get(module)))
    _register_hooks()


@cache
def _register_hooks() -> None:
    nn.modules.module.register_module_parameter_registration_hook(_on_parameter)
    nn.modules.module.register_module_module_registration_hook(_on_module)
    register_optimizer_step_pre_hook(before_step)
    install_state_loading()
    install_to_empty()
