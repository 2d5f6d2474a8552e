"""Gathering the gradients of plain tensors that were used with distributed ones."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.hooks import unserializable_hook

from dtorch_core import _compat
from dtorch_core._call_site import current_site
from dtorch_core._errors import PlacementError
from dtorch_core._runtime.runtime import runtime
from dtorch_core._tensor.tensor import Tensor, gather
from dtorch_core._tracing.trace import strictness


def _to_plain(grad: torch.Tensor) -> torch.Tensor:
    if not isinstance(grad, Tensor):
        return grad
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


unserializable_hook(_to_plain)  # so that saving a hooked tensor does not warn


def is_plain_hook(hook: object) -> bool:
    return hook is _to_plain


def keep_plain(tensor: torch.Tensor) -> None:
    """See that a plain tensor which is used with distributed ones gets a plain gradient."""
    hooks, _ = _compat.gradient_hooks(tensor)
    if not (hooks and any(map(is_plain_hook, hooks.values()))):
        tensor.register_hook(_to_plain)
    # After a write in place, the tensor's hooks stay with its earlier node.
    node: Any = tensor.grad_fn
    if node is not None and "dtorch" not in node.metadata:
        node.metadata["dtorch"] = node.register_prehook(lambda grads: tuple(map(_to_plain, grads)))
