"""The hooks that bring a layer's inputs to its stage. The core sends what they miss, at each use."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

import dtorch_core as dt
from dtorch_models._common.meshes import named_placements


class _Forward(threading.local):
    def __init__(self) -> None:
        self.sent: list[Any] = []  # for each stack that is running: the copies of each tensor, by stage
        self.lent: dict[nn.Module, list[tuple[dt.Tensor, dt.Tensor, int]]] = {}


_forward = _Forward()


def send(tensor: dt.Tensor, mesh: dt.DeviceMesh) -> dt.Tensor:
    """The tensor on another mesh, sharded as before on the dims that both meshes name."""
    own = named_placements(tensor)
    found = [own.get(name) for name in mesh.mesh_dim_names or [""] * mesh.ndim]
    return tensor.redistribute(mesh, [p if isinstance(p, dt.Shard) else dt.Replicate() for p in found])


def _send_once(tensor: dt.Tensor, mesh: dt.DeviceMesh) -> dt.Tensor:
    if not _forward.sent:
        return send(tensor, mesh)
    copies = _forward.sent[-1].setdefault(tensor, {})
    key = mesh, torch.is_grad_enabled() and tensor.requires_grad
    copy, writes = copies.get(key, (None, None))
    if copy is None or writes != (tensor.write_count, copy.write_count):
        copy = send(tensor, mesh)
        copies[key] = copy, (tensor.write_count, copy.write_count)
    return copy  # type: ignore[no-any-return]


def open_stack(module: nn.Module, args: Any) -> None:
    _forward.sent.append(WeakIdKeyDictionary())


def close_stack(module: nn.Module, args: Any, output: Any) -> None:
    del _forward.sent[-1:]


@dataclass(frozen=True)
class Receive:
    """A pre-forward hook. With `strangers_only` it moves just what lies on no stage of this pipeline."""

    mesh: dt.DeviceMesh
    strangers_only: bool = False

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        lent: list[Any] = []
        moved = self._move(args, lent), {name: self._move(value, lent) for name, value in kwargs.items()}
        if not lent:
            return None
        _forward.lent[module] = lent
        return moved

    def _move(self, value: Any, lent: list[Any]) -> Any:
        if type(value) is tuple:  # a list or dict stays itself, since the layer may add to it
            return tuple([self._move(item, lent) for item in value])
        if not isinstance(value, dt.Tensor) or value.device_mesh == self.mesh:
            return value
        if self.strangers_only and value.device_mesh.pipeline == self.mesh.pipeline:
            return value
        copy = _send_once(value, self.mesh)
        lent.append((value, copy, copy.write_count))
        return copy


def return_writes(module: nn.Module, args: Any, output: Any) -> None:
    """A layer that changed an argument in place changed only a copy, and its caller must see that."""
    for tensor, copy, writes in _forward.lent.pop(module, ()):
        if copy.write_count != writes:
            tensor.copy_(send(copy, tensor.device_mesh))
