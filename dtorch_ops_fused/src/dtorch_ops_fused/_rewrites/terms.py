"""The language that patterns are written in."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import dtorch_core as dt


@dataclass(frozen=True, eq=False)
class Input:
    """Any tensor that passes `where`, and the same one wherever this name stands."""

    name: str
    where: Callable[[dt.Operand], bool] | None = None


@dataclass(frozen=True, eq=False)
class Number:
    """Any real number, which the kernel gets as a constant."""

    name: str


@dataclass(frozen=True, eq=False)
class Call:
    """An output of an ATen overload.

    An argument is a term, a list of terms, a value, or a test of the value and the operator. Those left out
    must have their defaults. With `outlasts_kernel`, a long kernel may come before the call's reader.
    """

    overload: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    output: int = 0
    outlasts_kernel: bool = False


class Either:
    """The first of these that lets the whole pattern match. None stands for an absent tensor."""

    def __init__(self, *options: Term | None) -> None:
        self.options = options


Term = Input | Call | Either


@dataclass(frozen=True, eq=False)
class Pattern:
    """A composite to fuse, whose last call is `root`. The FuseOp counts as one of the `dominant` overloads.

    With a `formula`, a kernel takes the `inputs` and then the `constants`.
    """

    name: str
    root: Term
    dominant: tuple[str, ...]
    formula: str | None = None
    inputs: tuple[str, ...] = ()
    constants: tuple[str, ...] = ()


def heads(term: Any) -> Iterator[Call]:
    """The calls that could be the last of a term."""
    if isinstance(term, Call):
        yield term
    elif isinstance(term, Either | list):
        for option in term if isinstance(term, list) else term.options:
            yield from heads(option)


def parts(*terms: Term) -> list[Call]:
    """Each call whose output another call of these terms reads."""
    found: dict[Call, None] = {}
    pending = [call for term in terms for call in heads(term)]
    while pending:
        fresh = [call for call in heads(list(pending.pop().arguments.values())) if call not in found]
        found.update(dict.fromkeys(fresh))
        pending += fresh
    return list(found)
