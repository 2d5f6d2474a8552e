"""The hooks that all-reduce or all-gather the outputs of split layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

import dtorch_core as dt
from dtorch_models._common.meshes import BATCH_DIMS, CONTEXT_DIMS, moved, named_placements
from dtorch_models._common.modules import is_transposed, map_outputs, output_head
from dtorch_models._tensor_parallel.plan import PLAN_ATTRIBUTE, TensorParallelPlan


@dataclass(frozen=True)
class ReplicateOutput:
    """A forward hook that reduces or gathers a layer's output on some mesh dims."""

    mesh_dims: Sequence[str]

    def __call__(self, module: nn.Module, args: object, output: object) -> object:
        if isinstance(output, dt.Tensor):
            return moved(output, dt.Replicate(), *self.mesh_dims)
        return tuple([self(module, args, item) for item in output]) if type(output) is tuple else output


@dataclass(frozen=True)
class GatherLogits:
    """A language model's forward hook. Logits stay sharded if they have made a loss, and so does their batch
    while they have a gradient."""

    def __call__(self, module: nn.Module, args: object, output: Any) -> object:
        values = list(output.values()) if isinstance(output, Mapping) else output
        first = next(iter(values), None) if isinstance(values, list | tuple) else values
        if not isinstance(first, dt.Tensor) or not first.ndim:  # a loss comes before the logits
            return None
        names = ("tp", *CONTEXT_DIMS, *(() if first.requires_grad else BATCH_DIMS))
        whole = moved(first, dt.Replicate(), *names)
        return map_outputs(lambda x: whole if x is first else x, output)


def install_tensor_parallel(model: nn.Module, mesh: dt.DeviceMesh, plan: TensorParallelPlan) -> None:
    """Add the hooks that a plan calls for, and keep it on the model."""
    head, replicating = output_head(model), plan.replicating_modules(model)
    shard = (
        named_placements(weight).get("tp")
        if isinstance(weight := getattr(head, "weight", None), dt.Tensor)
        else None
    )
    by_vocabulary = isinstance(shard, dt.Shard) and shard.dim == is_transposed(head or model)
    for module in model.modules():
        if head is not None and output_head(module) is head:
            module.register_forward_hook(GatherLogits())
        splits = not by_vocabulary if module is head else module in replicating
        if splits and "tp" in (mesh.mesh_dim_names or ()):
            module.register_forward_hook(ReplicateOutput(("tp",)))
    vars(model)[PLAN_ATTRIBUTE] = plan
