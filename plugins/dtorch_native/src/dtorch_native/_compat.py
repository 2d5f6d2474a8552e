"""This package's uses of private torch names."""

from __future__ import annotations

from typing import Any


def defaults(op: Any) -> dict[str, Any]:
    """The names of an overload's arguments, in order, with their defaults."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}
