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
from dtorch_models._common.modules import Arguments

_Received = tuple[dt.Tensor, dt.Tensor, int]  # an input, its copy on this stage, and that copy's write count


class _Forward(threading.local):
    def __init__(self) -> None:
        # For each stack that is running: the copies of each tensor, by stage.
        self.sent: list[WeakIdKeyDictionary] = []
        self.received: dict[nn.Module, list[_Received]] = {}


_forward = _Forward()


def send(tensor: dt.Tensor, mesh: dt.DeviceMesh) -> dt.Tensor:
    """The tensor on another mesh, sharded as before on the dims that both meshes name."""
    own = named_placements(tensor)
    found = [own.get(name) for name in mesh.mesh_dim_names or [""] * mesh.ndim]
    return tensor.redistribute(mesh, [p if isinstance(p, dt.Shard) else dt.Replicate() for p in found])


def _send_once(tensor: dt.Tensor, mesh: dt.DeviceMesh) -> dt.Tensor:
    """Send a tensor, or reuse the copy that this pass of the stack has sent, if neither has changed."""
    if not _forward.sent:
        return send(tensor, mesh)
    copies = _forward.sent[-1].setdefault(tensor, {})
    key = mesh, torch.is_grad_enabled() and tensor.requires_grad
    copy, writes = copies.get(key, (None, None))
    if copy is None or writes != (tensor.write_count, copy.write_count):
        copy = send(tensor, mesh)
        copies[key] = copy, (tensor.write_count, copy.write_count)
    return copy  # type: ignore[no-any-return]


def open_stack(module: nn.Module, args: object) -> None:
    """A pre-forward hook. Until `close_stack`, a tensor is sent to each stage only once."""
    _forward.sent.append(WeakIdKeyDictionary())


def close_stack(module: nn.Module, args: object, output: object) -> None:
    """A forward hook that drops the copies sent since `open_stack`."""
    del _forward.sent[-1:]


@dataclass(frozen=True)
class Receive:
    """A pre-forward hook that sends inputs to `mesh`. With `foreign_only`, those outside its pipeline."""

    mesh: dt.DeviceMesh
    foreign_only: bool = False

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        received: list[_Received] = []
        moved = (
            self._move(args, received),
            {name: self._move(value, received) for name, value in kwargs.items()},
        )
        if not received:
            return None
        _forward.received[module] = received
        return moved

    def _move(self, value: Any, received: list[_Received]) -> Any:
        if type(value) is tuple:  # a list or dict stays itself, since the layer may add to it
            return tuple([self._move(item, received) for item in value])
        if not isinstance(value, dt.Tensor) or value.device_mesh == self.mesh:
            return value
        if self.foreign_only and value.device_mesh.pipeline == self.mesh.pipeline:
            return value
        copy = _send_once(value, self.mesh)
        received.append((value, copy, copy.write_count))
        return copy


def return_writes(module: nn.Module, args: object, output: object) -> None:
    """A forward hook. If the layer wrote to the copy of an input, it sends that write back."""
    for tensor, copy, writes in _forward.received.pop(module, ()):
        if copy.write_count != writes:
            tensor.copy_(send(copy, tensor.device_mesh))
