"""Keeping an optimizer's state where its parameters lie."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch.optim import Optimizer

import dtorch_core as dt
from dtorch_core import extend
from dtorch_models._checkpoint.host_memory import MappedFiles
from dtorch_models._checkpoint.matching import check_optimizer_state
from dtorch_models._common.patching import Function, wrap
from dtorch_models._weights.distribute import has_memory, is_on

_HOST_STATE = ("step", "mu_product", "eta", "mu")  # what torch's optimizers keep as plain scalars


def _is_misplaced(key: object, value: object, parameter: dt.Tensor) -> bool:
    if isinstance(value, dt.Tensor):
        if value.device_mesh == parameter.device_mesh:
            return False
        return value.shape == parameter.shape or not is_on(value, parameter.device_mesh)
    if not isinstance(value, torch.Tensor):
        return False
    on_host = not value.ndim and (parameter.ndim or key in _HOST_STATE)
    return not on_host and has_memory(value)


def _placed(value: torch.Tensor, parameter: dt.Tensor) -> dt.Tensor:
    like = extend.placements_like(parameter, value.shape) if value.shape == parameter.shape else None
    return dt.distribute_tensor(value, parameter.device_mesh, like)


def before_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    """Move optimizer state from before `parallelize` to its parameter's mesh."""
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, dt.Tensor) and isinstance(state, dict):
            for key, value in state.items():
                if _is_misplaced(key, value, parameter):
                    state[key] = _placed(value, parameter)


def _loaded(key: object, value: Any, parameter: torch.Tensor, files: MappedFiles) -> Any:
    if isinstance(parameter, dt.Tensor):
        alike = isinstance(value, dt.Tensor) and value.shape == parameter.shape
        if _is_misplaced(key, value, parameter) or (alike and value.placements != parameter.placements):
            placed = _placed(value, parameter)
            files.release(value)
            return placed
    return value.clone() if files.holds(value) else value  # the file may be overwritten


def _parameters(groups: list[dict[str, Any]]) -> list[Any]:
    return [parameter for group in groups for parameter in group["params"]]


def _before_loading(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Send each tensor to its devices, before torch would move all of them to the controller's."""
    check_optimizer_state("the state", optimizer, saved)
    state, files = dict(saved["state"]), MappedFiles()
    pairs = zip(_parameters(saved["param_groups"]), _parameters(optimizer.param_groups), strict=False)
    for index, parameter in pairs:
        if isinstance(state.get(index), Mapping):
            state[index] = {key: _loaded(key, x, parameter, files) for key, x in state[index].items()}
    return {**saved, "state": state}


def _load_state_dict(load: Function, /, self: Optimizer, *args: Any, **kwargs: Any) -> Any:
    if not any(isinstance(x, dt.Tensor) for x in _parameters(self.param_groups)):
        return load(self, *args, **kwargs)
    with self.register_load_state_dict_pre_hook(_before_loading):  # after the user's hooks
        return load(self, *args, **kwargs)


@cache
def install_optimizer_loading() -> None:
    wrap(Optimizer, "load_state_dict", _load_state_dict)
