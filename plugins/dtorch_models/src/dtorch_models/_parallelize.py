"""Distributing a module's weights, and adding the hooks that move its activations."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

import dtorch_core as dt
from dtorch_models._plan import tensor_parallel_plan
from dtorch_models._saving import SavePretrained

_Module = TypeVar("_Module", bound=nn.Module)

_MESH_DIMS = ("dp", "tp")
_BATCHED_INPUTS = ("input_ids", "inputs_embeds", "pixel_values", "input_features", "input_values")


def dim_names(mesh: dt.DeviceMesh) -> tuple[str, ...]:
    names = mesh.mesh_dim_names if isinstance(mesh, dt.DeviceMesh) else None
    if not names or not set(names) <= set(_MESH_DIMS):
        raise dt.InputError(
            f"the mesh's dim names choose the parallelism, and must be dp or tp, but got {mesh!r}. "
            'For example: dt.init_device_mesh("cpu", (2, 4), mesh_dim_names=("dp", "tp"))'
        )
    return names


def _only(mesh: dt.DeviceMesh, name: str, placement: dt.Placement) -> list[dt.Placement]:
    return [placement if own == name else dt.Replicate() for own in dim_names(mesh)]


@dataclass(frozen=True)
class _Replicate:
    """A forward hook that reduces or gathers a layer's output on some mesh dims."""

    mesh_dims: Sequence[int]

    def __call__(self, module: nn.Module, args: Any, output: dt.Tensor) -> dt.Tensor:
        placements = list(output.placements)
        for dim in self.mesh_dims:
            placements[dim] = dt.Replicate()
        return output.redistribute(placements=placements)


@dataclass(frozen=True)
class _SplitBatch:
    """A pre-forward hook that shards the main input over `dp`. Masks are sliced where they meet it."""

    mesh: dt.DeviceMesh

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        split = {name: self._split(value) for name, value in kwargs.items() if name in _BATCHED_INPUTS}
        return (*map(self._split, args[:1]), *args[1:]), kwargs | split

    def _split(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.ndim < 2:
            return value
        if not isinstance(value, dt.Tensor) and not value.requires_grad:
            return dt.distribute_tensor(value, self.mesh, _only(self.mesh, "dp", dt.Shard(0)))
        if not isinstance(value, dt.Tensor):  # a copy keeps the input in the autograd graph
            value = dt.empty(value.shape, dtype=value.dtype, device_mesh=self.mesh).copy_(value)
        return value.redistribute(self.mesh, _only(self.mesh, "dp", dt.Shard(0)))


def parallelize(model: _Module, mesh: dt.DeviceMesh) -> _Module:
    """Distribute a model in place, and return it. It then takes plain or distributed inputs.

    `tp` splits the layers of Llama-family and GPT-2 models, and `dp` splits the batch of any model. Logits
    come out replicated. Make an optimizer afterwards, since the parameters are replaced.
    """
    names = dim_names(mesh)
    if not isinstance(model, nn.Module):
        raise dt.InputError(f"expected a torch.nn.Module, not {type(model).__name__}")
    owners: dict[int, list[tuple[nn.Module, str]]] = {}  # a tied weight has several
    for module in model.modules():
        for name, tensor in (
            *module.named_parameters("", False, False),
            *module.named_buffers("", False, False),
        ):
            if isinstance(tensor, dt.Tensor):
                raise dt.InputError("this model is already distributed: parallelize it only once")
            owners.setdefault(id(tensor), []).append((module, name))
    styles = tensor_parallel_plan(model) if "tp" in names else {}
    if "tp" in names and mesh.size("tp") > 1 and not styles:
        warnings.warn(
            f"no tensor-parallel plan fits {type(model).__name__}, so tp replicates it", stacklevel=2
        )

    # All are distributed before any is replaced, so that an error leaves the model as it was.
    replacements = []
    for places in owners.values():
        module, name = next((place for place in places if place[0] in styles), places[0])
        tensor = getattr(module, name)
        placement: dt.Placement = dt.Replicate()
        if module in styles:
            placement = styles[module].placement(module, name, tensor.shape, mesh.size("tp"))
        new: torch.Tensor = dt.distribute_tensor(tensor.detach(), mesh, _only(mesh, "tp", placement))
        replacements.append(
            nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new
        )
    for places, new in zip(owners.values(), replacements, strict=True):
        for module, name in places:
            setattr(module, name, new)

    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    for module in model.modules():
        if module is head:
            module.register_forward_hook(_Replicate(range(mesh.ndim)))
        elif module in styles and styles[module].replicates_output:
            module.register_forward_hook(_Replicate([names.index("tp")]))
    if "dp" in names:
        model.register_forward_pre_hook(_SplitBatch(mesh), with_kwargs=True)
    method = getattr(type(model), "save_pretrained", None)
    if method and "state_dict" in inspect.signature(method).parameters:
        vars(model)["save_pretrained"] = SavePretrained(model)
    return model
