"""Gathering the gradients of plain tensors that were used with distributed ones."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.hooks import unserializable_hook

from dtorch_core import _compat
from dtorch_core._call_site import current_site
from dtorch_core._errors import InputError, PlacementError
from dtorch_core._layout.mesh import DeviceMesh
from dtorch_core._runtime.runtime import runtime
from dtorch_core._tensor.tensor import Tensor, gather
from dtorch_core._tracing.trace import strictness


class _ToPlain:
    """The gradient hook of a plain tensor on `device`, which may be another GPU than the mesh's first."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        unserializable_hook(self)  # so that saving a hooked tensor does not warn

    def __call__(self, grad: torch.Tensor) -> torch.Tensor:
        return _to_plain(grad).to(self._device) if isinstance(grad, Tensor) else grad


def _to_plain(grad: Tensor) -> torch.Tensor:
    if strictness.get() and not grad._spec.whole:
        raise PlacementError(
            f"the gradient of a plain tensor lies as {grad._spec} and has to be gathered, which dt.strict() "
            "forbids. Distribute that tensor, or detach() it."
        )
    if grad.requires_grad and torch.is_grad_enabled():
        return grad.full_tensor()
    plain: torch.Tensor = gather(
        runtime(), [grad._resolved()], current_site(), "the gradient of a plain tensor"
    )[0]
    return plain


def is_plain_hook(hook: object) -> bool:
    return isinstance(hook, _ToPlain)


def keep_plain(tensor: torch.Tensor) -> None:
    """See that a plain tensor which is used with distributed ones gets a plain gradient."""
    hooks, _ = _compat.gradient_hooks(tensor)
    if not (hooks and any(map(is_plain_hook, hooks.values()))):
        tensor.register_hook(_ToPlain(tensor.device))
    # After a write in place, the tensor's hooks stay with its earlier node.
    node: Any = tensor.grad_fn
    if node is not None and "dtorch" not in node.metadata:
        hook = _ToPlain(tensor.device)
        node.metadata["dtorch"] = node.register_prehook(lambda grads: tuple(map(hook, grads)))


def check_gradient_devices(name: str, tensors: Iterable[torch.Tensor | None], mesh: DeviceMesh) -> None:
    """Raise InputError for a plain tensor whose gradient autograd could not carry back from the mesh."""
    own = mesh.controller_device
    for x in tensors if torch.is_grad_enabled() else ():
        if x is None or isinstance(x, Tensor) or not x.requires_grad or x.is_meta:
            continue
        if x.device.type != own.type and x.ndim:
            raise InputError(
                f"{name} got a plain tensor on {x.device} that requires a gradient, beside distributed ones "
                f"on {own}. Move it with .to('{own}'), distribute it, or detach() it."
            )
