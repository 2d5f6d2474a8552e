"""What `requires_grad` would say during a recording, in which autograd itself is kept from running."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from dtorch_core._capture.plain_calls import tensors_in
from dtorch_core._capture.weak_map import WeakMap

_DATA: Any = torch.Tensor.data


class AutogradFlags:
    """Tracks the tensors that would require a gradient in an uncaptured call, but lack the flag."""

    def __init__(self) -> None:
        self._tracked: WeakMap[torch.Tensor, None] = WeakMap()

    def track(self, tensor: torch.Tensor) -> None:
        self._tracked[tensor] = None

    def tracks(self, tensor: torch.Tensor) -> bool:
        return tensor in self._tracked

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Make a torch call without autograd, and track the results that autograd would have."""
        inputs = tensors_in([*args, *kwargs.values()]) if torch.is_grad_enabled() else []
        sources = [x.requires_grad or x in self._tracked for x in inputs]
        if not any(sources):
            return function(*args, **kwargs)
        with torch.no_grad():
            result = function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        if name.startswith(("detach", "new_")) or name.endswith("_like") or function == _DATA.__get__:
            return result
        if sources[0] or not (name == "to" or name.endswith("_as")):  # the second tensor is only a pattern
            for y in inputs[:1] if name == "__setitem__" else tensors_in(result):
                if (y.is_floating_point() or y.is_complex()) and not y.requires_grad:
                    self.track(y)
        return result
