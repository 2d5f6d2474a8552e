"""Finding that a saved state does not fit a model or an optimizer, before any of it is loaded."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

import dtorch_core as dt
from dtorch_models import _compat

Shapes = Mapping[str, Sequence[int] | None]
"""The shape of each entry of a state, or None for one that is no tensor."""

_LISTED = 8
_LIKE_PARAMETER = {"acc_delta", "ax", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq"}
_LIKE_PARAMETER |= {"momentum_buffer", "prev", "square_avg", "step_size", "sum", "variance"}
_DEFINING_OPTIONS = {"alpha", "beta2_decay", "betas", "dampening", "etas", "lambd", "lr_decay", "rho"}


def listed(items: Iterable[str]) -> str:
    """The first few items, for a message."""
    items = sorted(items)
    return ", ".join(items[:_LISTED]) + (f" and {len(items) - _LISTED} more" if items[_LISTED:] else "")


def shapes_of(state: Mapping[str, Any]) -> Shapes:
    return {key: getattr(value, "shape", None) for key, value in state.items()}


def check_keys(
    source: str, model: object, wanted: Shapes, stored: Shapes, optional: Collection[str] = ()
) -> None:
    """Raise InputError, in the words of torch's own, unless `stored` has the `wanted` keys and shapes."""
    faults = []
    if missing := [f'"{key}"' for key in wanted if key not in stored and key not in optional]:
        faults.append(f"Missing key(s) in state_dict: {listed(missing)}")
    if unexpected := [f'"{key}"' for key in stored if key not in wanted and key not in optional]:
        faults.append(f"Unexpected key(s) in state_dict: {listed(unexpected)}")
    if mismatched := [
        f"{key}: it is {tuple(got)} and should be {tuple(shape)}"
        for key, shape in wanted.items()
        if shape is not None and (got := stored.get(key)) is not None
        if tuple(got) not in (tuple(shape), tuple(shape) or (1,))
    ]:
        faults.append(f"size mismatch for {listed(mismatched)}")
    if faults:
        name = type(model).__name__
        raise dt.InputError(f"{source} does not fit {name}, and nothing was loaded. {'. '.join(faults)}.")


def check_weights(
    source: str, model: nn.Module, stored: Shapes, strict: bool = True, optional: Collection[str] = ()
) -> None:
    """Raise what `model.load_state_dict` would. A module that loads in its own way is not checked."""
    wanted, own = dict[str, Sequence[int] | None](), list[str]()
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = path and f"{path}."
        own += [prefix + name for name in _compat.unchecked_prefixes(module)]
        for name, tensor in _compat.saved_tensors(module).items():
            wanted[prefix + name] = None if nn.parameter.is_lazy(tensor) else tensor.shape
    wanted, stored = ({k: v for k, v in x.items() if not k.startswith(tuple(own))} for x in (wanted, stored))
    counters = [key for key in wanted if key.endswith("num_batches_tracked")]  # old files have none
    check_keys(source, model, wanted, stored, {*optional, *counters} if strict else {*wanted, *stored})


def tied_keys(model: nn.Module, stored: Shapes) -> set[str]:
    """The model's keys whose storage is among the `stored` ones. safetensors keeps one name for each."""
    tensors = {key: x for key, x in model.state_dict().items() if isinstance(x, torch.Tensor)}
    present = {x.data_ptr() for key, x in tensors.items() if key in stored}
    return {key for key, x in tensors.items() if x.data_ptr() in present}


def check_optimizer_state(source: str, optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> None:
    """Raise InputError if one of torch's optimizers could not step with this state."""
    if type(optimizer).__module__.startswith("torch.optim") and (fault := _optimizer_fault(optimizer, saved)):
        name = type(optimizer).__name__
        raise dt.InputError(f"{source} does not fit this {name}, and nothing was loaded: {fault}")


def _optimizer_fault(optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> str | None:
    groups, own = saved["param_groups"], optimizer.param_groups
    counts, wanted = ([len(group["params"]) for group in each] for each in (groups, own))
    if counts != wanted:
        return f"its parameter groups have {counts} parameters, and should have {wanted}"
    for number, (group, mine) in enumerate(zip(groups, own, strict=True)):
        if absent := (optimizer.defaults.keys() & _DEFINING_OPTIONS) - group.keys():
            return f"it is of another kind of optimizer, which has no {listed(absent)}"
        for place, (key, parameter) in enumerate(zip(group["params"], mine["params"], strict=True)):
            for name, shape in shapes_of(saved["state"].get(key, {})).items():
                if name in _LIKE_PARAMETER and shape is not None and shape != parameter.shape:
                    which = f"{name} of parameter {place} in group {number}"
                    return f"{which} is {tuple(shape)} and should be {tuple(parameter.shape)}"
    return None
