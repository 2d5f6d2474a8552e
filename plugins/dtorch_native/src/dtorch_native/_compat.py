"""Every private name of torch that this package uses."""

from __future__ import annotations

from torch._ops import OpOverload

__all__ = ["OpOverload", "defaults"]


def defaults(op: OpOverload) -> dict[str, object]:
    """The names of an overload's arguments, in order, with their defaults."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}
