"""Finding the tensors among the arguments of a torch call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from dtorch_core import _compat


def map_tensors(
    function: Callable[[Any], object], args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[Any, dict[str, Any]]:
    """Copies of `args` and `kwargs` with `function` applied to each tensor, also inside lists."""
    return _visit(function, args), {name: _visit(function, value) for name, value in kwargs.items()}


def _visit(function: Callable[[Any], object], value: object) -> Any:
    """Map one value. As a closure that calls itself it would be a cycle, which keeps tensors alive."""
    if isinstance(value, list | tuple):
        return [_visit(function, item) for item in value]
    return function(value) if isinstance(value, torch.Tensor) else value


def written_tensors(
    op: _compat.OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
) -> list[Any]:
    """The tensors among the arguments that the overload's schema says it writes."""
    targets: list[torch.Tensor] = []
    for index, argument in enumerate(_compat.schema(op).arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            map_tensors(targets.append, [args[index] if index < len(args) else kwargs.get(argument.name)], {})
    return targets
