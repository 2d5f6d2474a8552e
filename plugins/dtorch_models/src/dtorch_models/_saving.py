"""Saving a distributed model with libraries that read a tensor's memory."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

import dtorch_core as dt


def full_state_dict(source: nn.Module | Mapping[str, Any]) -> dict[str, Any]:
    """A module's state dict, or the one given, as plain CPU tensors. Tied weights are one tensor."""
    state = dict(source.state_dict() if isinstance(source, nn.Module) else source)
    gathered: dict[torch.Size, list[tuple[dt.Tensor, torch.Tensor]]] = {}
    for name, value in state.items():
        if isinstance(value, dt.Tensor):
            alike = gathered.setdefault(value.shape, [])
            whole = next((whole for other, whole in alike if other.is_set_to(value)), None)
            if whole is None:
                whole = value.full_tensor_async().result().cpu()
                alike.append((value, whole))
            state[name] = whole
    return state


class SavePretrained:
    """Stands in for a model's `save_pretrained`, and gathers the weights first."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)  # a cycle would keep a deleted model's memory until a collection

    def __call__(self, *args: Any, state_dict: Mapping[str, Any] | None = None, **kwargs: Any) -> Any:
        model: Any = self._model()
        if model is None:
            raise dt.InputError("the model was deleted before its save_pretrained was called")
        gathered = full_state_dict(model if state_dict is None else state_dict)
        return type(model).save_pretrained(model, *args, state_dict=gathered, **kwargs)

    def __reduce__(self) -> Any:
        return SavePretrained, (self._model(),)
