"""The ways in which checking a call can end early."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from dtorch_testing._call import Call


class ConformanceError(AssertionError):
    """An operator failed a check."""


class Refused(Exception):
    """The operator does not take this call, and is right not to."""


class NotChecked(Exception):
    """A check does not apply to this call. The message says why."""


class Fault(Exception):
    """The operator is wrong. `check` is one of the names in `Failure`, and `values` are tensors to show."""

    def __init__(self, check: str, problem: str, **values: torch.Tensor) -> None:
        super().__init__(problem)
        self.check = check
        self.problem = problem
        self.values = values
        self.rows: list[str] = []
        self.call: Call | None = None


def summary(error: BaseException) -> str:
    first = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first[:400]}"


@contextmanager
def blame(check: str, what: str) -> Iterator[None]:
    """Turn an exception of the operator's own code into a Fault."""
    try:
        yield
    except (Fault, Refused, NotChecked):
        raise
    except Exception as error:
        raise Fault(check, f"{what} raised {summary(error)}") from error


@contextmanager
def about(call: Call, rows: Sequence[str] = ()) -> Iterator[None]:
    """Tell a Fault which call and rows it belongs to."""
    try:
        yield
    except Fault as fault:
        fault.call, fault.rows = fault.call or call, fault.rows or list(rows)
        raise
