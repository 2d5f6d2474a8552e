"""The hooks that all-reduce or all-gather the outputs of split layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

import dtorch_core as dt
from dtorch_models._common.meshes import moved
from dtorch_models._common.modules import output_head
from dtorch_models._tensor_parallel.plan import PLAN_ATTRIBUTE, TensorParallelPlan


@dataclass(frozen=True)
class ReplicateOutput:
    """A forward hook that reduces or gathers a layer's output on some mesh dims."""

    mesh_dims: Sequence[str]

    def __call__(self, module: nn.Module, args: object, output: object) -> object:
        if isinstance(output, dt.Tensor):
            return moved(output, dt.Replicate(), *self.mesh_dims)
        return tuple([self(module, args, item) for item in output]) if type(output) is tuple else output


def install_tensor_parallel(model: nn.Module, mesh: dt.DeviceMesh, plan: TensorParallelPlan) -> None:
    """Add the hooks that a plan calls for, and keep it on the model. Logits are gathered over `dp` too."""
    head, replicating = output_head(model), plan.replicating_modules(model)
    for module in model.modules():
        if module is head:
            module.register_forward_hook(ReplicateOutput(("dp", "tp")))
        elif module in replicating and "tp" in (mesh.mesh_dim_names or ()):
            module.register_forward_hook(ReplicateOutput(("tp",)))
    vars(model)[PLAN_ATTRIBUTE] = plan
