"""One concrete call to check, and the two ways in which checking it can end early."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

import dtorch_core as dt

Inputs = Sequence[torch.Tensor | None]
Placements = Sequence[Sequence[dt.Placement] | None]


@dataclass(frozen=True, eq=False)
class Case:
    """A call with whole CPU inputs, and where to put them. Checking it gives the same verdict every time.

    `placements` has an entry for each input, or is None for a call on one device. `seed` fixes the summands
    of Partial inputs and the draws of a random operator. `example` is the example that it came from.
    """

    cls: type[dt.Operator]
    param: Any
    inputs: Inputs
    device: str = "cpu"
    mesh_shape: tuple[int, ...] = (1,)
    placements: Placements | None = None
    seed: int = 0
    example: int | None = None

    @property
    def hints(self) -> dt.CheckHints:
        return self.cls.check_hints(self.param)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [x for x in self.inputs if x is not None]


class Refused(Exception):
    """The operator does not take this case, and is right not to."""


class Fault(Exception):
    """The operator is wrong. `check` is meta, torch, placement, decomposition or contract."""

    def __init__(self, check: str, problem: str, *values: str) -> None:
        super().__init__(problem)
        self.check = check
        self.problem = problem
        self.values = list(values)
        self.rows: list[str] = []
        self.case: Case | None = None


def summary(error: BaseException) -> str:
    first = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first[:400]}"


@contextmanager
def blame(check: str, what: str) -> Iterator[None]:
    """Turn an exception of the operator's own code into a Fault."""
    try:
        yield
    except (Fault, Refused):
        raise
    except Exception as error:
        raise Fault(check, f"{what} raised {summary(error)}") from error


@contextmanager
def about(case: Case, rows: Sequence[str] = ()) -> Iterator[None]:
    """Tell a Fault which case and rows it belongs to."""
    try:
        yield
    except Fault as fault:
        fault.case, fault.rows = fault.case or case, fault.rows or list(rows)
        raise
