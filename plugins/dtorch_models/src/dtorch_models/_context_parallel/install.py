"""The hooks that shard the sequence over `ulysses` and `ring`, and gather it again.

Attention needs no hook, since `attention.py` serves any call whose sequence these dims shard.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import nn

import dtorch_core as dt
from dtorch_models._common.meshes import CONTEXT_DIMS, dim_size, moved
from dtorch_models._common.modules import Arguments, ModuleMeshes, map_outputs, output_head
from dtorch_models._context_parallel.sharding import Sharding

# A block's first tensor is a sequence, and so are these, as transformers and diffusers name them.
_SEQUENCES = ("hidden_states", "encoder_hidden_states")


@lru_cache(maxsize=256)
def _sequence_shards(mesh: dt.DeviceMesh, shape: tuple[int, ...], causal: bool) -> dict[int, dt.Placement]:
    """The cut of dim 1, by mesh dim. The ring divides the sequence, and ulysses each of those parts."""
    names, dim, length = mesh.mesh_dim_names or (), 1 - len(shape), shape[1]
    held = Sharding(mesh, (None,) * mesh.ndim, {})
    for mesh_dim in (names.index(name) for name in ("ring", "ulysses") if dim_size(mesh, name) > 1):
        if causal and names[mesh_dim] == "ring":
            # Late tokens attend to more keys, so each device pairs an early stretch with a late one.
            count = 2 * mesh.shape[mesh_dim]
            spans = [dt.Ranges.span(length * k // count, length * (k + 1) // count) for k in range(count)]
            cut = [spans[at[mesh_dim]] | spans[-1 - at[mesh_dim]] for at in mesh.coordinates]
            held = held.with_cut(dim, cut, [mesh_dim])
        else:
            held = held.split_along(mesh_dim, dim, length)
    return {mesh_dim: p for mesh_dim, p in enumerate(held.placements(shape)) if p.is_shard()}


@dataclass(frozen=True)
class _SplitSequence:
    """A pre-forward hook that shards dim 1 of [batch, sequence, width] states, or of token ids.

    Masks and position embeddings are sliced where they meet them.
    """

    mesh: dt.DeviceMesh
    causal: bool
    takes_ids: bool

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        names = [name for name in _SEQUENCES if name in kwargs]
        if not args and not names:
            names = [name for name, value in kwargs.items() if isinstance(value, torch.Tensor)][:1]
        if not self._is_sequence(next(iter((*args, *map(kwargs.get, names))), None)):
            return None
        return (*map(self._split, args[:1]), *args[1:]), kwargs | {n: self._split(kwargs[n]) for n in names}

    def _is_sequence(self, value: object) -> bool:
        """Whether a value has over one token. One being decoded stays whole, and goes to the cache."""
        if not isinstance(value, torch.Tensor):
            return False
        is_ids = self.takes_ids and value.ndim == 2 and value.dtype in (torch.int32, torch.int64)
        return (value.ndim == 3 or is_ids) and value.shape[1] > 1

    def _split(self, value: Any) -> Any:
        if not self._is_sequence(value):
            return value
        if not isinstance(value, dt.Tensor) and value.requires_grad:  # a copy keeps it in the autograd graph
            value = dt.empty(value.shape, dtype=value.dtype, device_mesh=self.mesh).copy_(value)
        mesh = value.device_mesh if isinstance(value, dt.Tensor) else self.mesh
        shards = _sequence_shards(mesh, tuple(value.shape), self.causal)
        if not isinstance(value, dt.Tensor):
            return dt.distribute_tensor(
                value, mesh, [shards.get(k, dt.Replicate()) for k in range(mesh.ndim)]
            )
        given = value.placements
        if all(given[mesh_dim].is_shard(1) for mesh_dim in shards):
            return value  # in whatever cut the blocks before left it
        others = [dt.Replicate() if placement.is_shard(1) else placement for placement in given]
        return value.redistribute(placements=[shards.get(k, other) for k, other in enumerate(others)])


@dataclass(frozen=True)
class _GatherSequence:
    """A forward hook that makes a module's outputs whole on these mesh dims."""

    names: Sequence[str]

    def __call__(self, module: nn.Module, args: object, output: object) -> object:
        return map_outputs(lambda tensor: moved(tensor, dt.Replicate(), *self.names), output)


def _is_block(module: nn.Module) -> bool:
    """Whether a module has a linear layer inside, and is no UNet stage around the real blocks."""
    linear = any(weight.ndim == 2 for child in module.children() for weight in child.parameters())
    return linear and not any(hasattr(part, "transformer_blocks") for part in module.modules())


def _stacks(module: nn.Module) -> Iterator[tuple[nn.Module, list[nn.Module]]]:
    """The outermost runs of blocks, each with the module that calls them. FLUX's two lists are one run."""
    blocks: list[nn.Module] = []
    for child in module.children():
        is_list = isinstance(child, nn.ModuleList | nn.Sequential)
        for member in child.children() if is_list else [child]:
            if is_list and _is_block(member):
                blocks.append(member)
            else:
                yield from _stacks(member)
    if blocks:
        yield module, blocks


def install_context_parallel(model: nn.Module, mesh: dt.DeviceMesh, meshes: ModuleMeshes) -> None:
    """Shard the sequence at each block's input, and gather it after the last, if the mesh asks."""
    names = tuple(name for name in CONTEXT_DIMS if dim_size(mesh, name) > 1)
    if not names:
        return
    attends = any("Attention" in type(part).__name__ for part in model.modules())  # a ResNet is "eager" too
    if attends and getattr(getattr(model, "config", None), "_attn_implementation", None) == "eager":
        warnings.warn(
            f"{' and '.join(names)} cannot serve the eager attention of {type(model).__name__}, which "
            'gathers keys and values. Use attn_implementation="sdpa" if the model has it.',
            stacklevel=4,
        )
    head = output_head(model)
    stacks = list(_stacks(model)) or [(model, [model])]
    for owner, blocks in stacks:
        causal = any(getattr(part, "is_causal", None) is True for block in blocks for part in block.modules())
        for block in blocks:
            hook = _SplitSequence(meshes[block], causal, takes_ids=block is model)
            block.register_forward_pre_hook(hook, with_kwargs=True)
        # What follows the blocks is known to take each token alone only up to one of these two layers.
        if isinstance(head, nn.Linear) and owner is stacks[-1][0]:
            continue  # `GatherLogits` does it, unless a loss has taken the logits as they lie
        last = getattr(owner, "proj_out", None)
        (last if isinstance(last, nn.Linear) else blocks[-1]).register_forward_hook(_GatherSequence(names))
