"""Every private name of torch that the kit uses."""

from typing import Any


def arguments(op: Any) -> list[Any]:
    """The arguments in an overload's schema."""
    return list(op._schema.arguments)
