"""Finding a model's experts, placing them on `ep`, and giving them a `forward` that routes the tokens."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import nn

import dtorch_core as dt
from dtorch_models import _compat
from dtorch_models._common.meshes import BATCH_DIMS, dim_size
from dtorch_models._common.modules import ModuleMeshes, StandIn
from dtorch_models._expert_parallel.routing import Routed, expert_counts, route

_INTERFACE = "transformers.integrations.moe"


def _names(module: Any) -> list[str]:
    """The attributes that hold the experts' stacks: the up and down weights, then any biases."""
    weights = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return weights + [f"{name}_bias" for name in weights if module.has_bias]


def _is_routable(module: nn.Module) -> bool:
    """Whether a module computes what transformers' experts interface says, from stacks of plain floats."""
    interface = getattr(inspect.getattr_static(module, "forward", None), "__globals__", {}).get("__name__")
    if interface != _INTERFACE or not hasattr(module, "has_gate"):
        return False
    stacks = dict(module.named_parameters(recurse=False))
    return stacks.keys() <= set(_names(module)) and all(
        x.is_floating_point() and x.element_size() > 1 for x in stacks.values()
    )


def find_experts(model: nn.Module) -> dict[str, Any]:
    """The modules, by name, that each hold the experts of one layer."""
    return {name: module for name, module in model.named_modules() if _is_routable(module)}


def expert_placements(model: nn.Module, mesh: dt.DeviceMesh) -> dict[int, dt.Placement]:
    """The placement on `ep` of each stack, by its id. Raises InputError if the model cannot use the dim."""
    if (owners := dim_size(mesh, "ep")) == 1:
        return {}
    if not (layers := find_experts(model)):
        raise dt.InputError(
            f"the mesh has ep={owners}, but {type(model).__name__} has no experts that can be placed: those "
            "are unquantized modules with the forward of transformers' use_experts_implementation. To split "
            "the batch of another model, name the dim dp or fsdp"
        )
    placements: dict[int, dt.Placement] = {}
    for name, module in layers.items():
        if (experts := len(module.down_proj)) < owners:
            raise dt.InputError(
                f"the mesh has ep={owners}, but {name or type(module).__name__} has only {experts} experts: "
                "give ep at most that many devices, and the others to dp, fsdp or tp"
            )
        shard = dt.Shard(0, sizes=expert_counts(experts, owners))
        stacks = list(module.parameters(recurse=False))
        stacks += module.parametrizations.parameters() if hasattr(module, "parametrizations") else []
        placements |= {id(x): shard for x in stacks if x.shape[:1] == (experts,)}
    return placements


@dataclass(frozen=True, eq=False)
class _RoutedForward(StandIn):
    """Stands in for the `forward` of a layer's experts."""

    module: Any
    mesh: dt.DeviceMesh

    def arguments(self) -> tuple[object, ...]:
        return self.module, self.mesh

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return MethodType(type(self.module).forward, self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs:  # models name the three arguments in their own ways
            args = inspect.signature(self.__wrapped__).bind(*args, **kwargs).args
        up, down, *biases = [getattr(self.module, name) for name in _names(self.module)]
        if self.module.is_transposed:
            up, down = up.mT, down.mT
        tokens, choices, weights = map(self._on_mesh, args)
        return route(tokens, choices, weights, len(down), lambda rows: self._compute(rows, up, down, *biases))

    def _on_mesh(self, x: torch.Tensor) -> Any:
        if not isinstance(x, dt.Tensor):  # a copy keeps it in the autograd graph
            return dt.empty(x.shape, dtype=x.dtype, device_mesh=self.mesh).copy_(x)
        return x if x.device_mesh == self.mesh else x.redistribute(self.mesh)

    def _compute(
        self, rows: Routed, up: Any, down: Any, up_bias: Any = None, down_bias: Any = None
    ) -> torch.Tensor:
        module = self.module
        hidden = rows.linear(rows.tokens, up, up_bias)
        hidden = _compat.apply_gate(module, hidden) if module.has_gate else module.act_fn(hidden)
        normed = getattr(module, "has_post_expert_norm", False)
        # Scaled first, a sum over `tp` stays pending until each token has one row again. Without one, it is
        # the narrower side that is scaled, since the backward pass keeps a copy.
        first = dim_size(self.mesh, "tp") > 1 or down.shape[2] <= down.shape[1]
        if first and down_bias is None and not normed:
            return rows.linear(hidden * rows.weights, down, None)  # type: ignore[no-any-return]
        result = rows.linear(hidden, down, down_bias)
        result = _compat.apply_expert_norm(module, result, rows.experts) if normed else result
        return result * rows.weights  # type: ignore[no-any-return]


def install_expert_parallel(model: nn.Module, mesh: dt.DeviceMesh, meshes: ModuleMeshes) -> None:
    """Route tokens wherever the batch is split. The model's own code would sort the whole batch's."""
    if any(dim_size(mesh, name) > 1 for name in BATCH_DIMS):
        for module in find_experts(model).values():
            vars(module)["forward"] = _RoutedForward(module, meshes[module])
