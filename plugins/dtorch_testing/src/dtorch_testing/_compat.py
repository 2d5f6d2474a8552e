"""Every private name of torch that the kit uses."""

from __future__ import annotations

from typing import Any, TypeAlias

import torch

Overload: TypeAlias = "torch._ops.OpOverload[..., Any]"


def arguments(op: Overload) -> list[torch.Argument]:
    """The arguments in an overload's schema."""
    return list(op._schema.arguments)


def declared_type(argument: torch.Argument) -> str:
    """An argument's type, in which a dtype is "ScalarType". `argument.type` calls that an int."""
    return str(argument.real_type)
