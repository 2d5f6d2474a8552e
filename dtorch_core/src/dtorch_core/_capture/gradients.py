"""The `.grad` of the leaves that a captured call uses: an input at its start, and an effect afterwards."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, MutableMapping
from typing import Any

import torch

from dtorch_core._capture.plain_calls import plain_key
from dtorch_core._capture.weak_map import WeakMap
from dtorch_core._tensor.aliasing import root_of
from dtorch_core._tensor.tensor import Tensor


def memory_of(tensor: Any) -> Any:
    """What a segment holds of a tensor from outside: a distributed one's root, or a plain one itself."""
    return root_of(tensor._ref) if isinstance(tensor, Tensor) else tensor


def gradient_memory(leaf: torch.Tensor) -> Any:
    return memory_of(leaf.grad)


def _layout(grad: Any, numbers: MutableMapping[Any, int], unused: int) -> object:
    if grad is None:
        return None
    shared = numbers.setdefault(memory_of(grad), unused)
    if not isinstance(grad, Tensor):
        return shared, type(grad), grad.requires_grad, plain_key(grad)
    ref, views = grad._ref, []
    while ref.parent is not None:
        views.append((ref.strategy.operator.param, ref.position))
        ref = ref.parent
    return shared, type(grad), grad.requires_grad, ref.operand.spec, views


def gradient_layouts(leaves: Iterable[torch.Tensor]) -> list[object]:
    """All about the leaves' gradients except their values and identity: also which ones share memory."""
    numbers: WeakMap[Any, int] = WeakMap()
    grads = [leaf.grad for leaf in leaves]
    found = iter([_layout(x, numbers, k) for k, x in enumerate([x for x in grads if x is not None])])
    return [None if x is None else next(found) for x in grads]


class GradientLog:
    """Follows the gradients of the leaves that one recorded call uses, and keeps none of either alive.

    `initial` numbers the memory of each gradient that the call found, as `gradient_layouts` does.
    """

    def __init__(self) -> None:
        self.layouts: WeakMap[torch.Tensor, object] = WeakMap()  # at the start of the call
        self.initial: WeakMap[Any, int] = WeakMap()
        self._last: WeakMap[torch.Tensor, weakref.ref[torch.Tensor] | None] = WeakMap()
        self._found = 0

    def touch(self, leaf: torch.Tensor) -> None:
        """The leaf's gradient is about to be read or changed."""
        if leaf not in self.layouts:
            grad = leaf.grad
            self.layouts[leaf] = _layout(grad, self.initial, self._found)
            self._last[leaf] = None if grad is None else weakref.ref(grad)
            self._found += grad is not None

    def assigned(self) -> list[torch.Tensor]:
        """The leaves whose `.grad` has become another object since the last time of asking."""
        leaves = []
        for leaf, last in list(self._last.items()):
            grad = leaf.grad
            if (last is not None) if grad is None else (last is None or last() is not grad):
                leaves.append(leaf)
                self._last[leaf] = None if grad is None else weakref.ref(grad)
        return leaves
