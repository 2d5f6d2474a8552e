"""Driving a test with hypothesis, and shrinking its failure within a budget."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import hypothesis
from hypothesis import strategies as st

from dtorch_testing._case import Fault
from dtorch_testing._choices import Choices

_SHRINK_RUNS = 250

Draw = Callable[[Any], Any]


class _Stop(BaseException):
    """Ends the search. Hypothesis would take an Exception for one more failure."""


def size_of(fault: Fault) -> tuple[int, int, int]:
    case = fault.case
    if case is None:
        return 0, 0, 0
    return len(case.mesh_shape), sum(x.numel() for x in case.tensors), math.prod(case.mesh_shape)


def search(
    test: Callable[[Choices, Draw], object], count: int, seed: int, enough: Callable[[], bool]
) -> Fault | None:
    """The smallest fault found in up to `count` runs of `test`, ending early once there are `enough`."""
    faults: list[Fault] = []
    shrinks = 0

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=count,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(st.data())
    def run(data: st.DataObject) -> None:
        nonlocal shrinks
        shrinks += bool(faults)
        try:
            test(Choices(lambda n: data.draw(st.integers(0, n - 1))), data.draw)
        except Fault as fault:
            # Shrinking must not slip from one fault to another.
            if not faults or fault.check == faults[0].check:
                faults.append(fault)
                raise AssertionError from None
        if shrinks > _SHRINK_RUNS or (not faults and enough()):
            raise _Stop

    with suppress(_Stop):
        try:
            run()
        except Exception:
            if not faults and not enough():  # hypothesis may take the stop for flakiness
                raise
    return min(reversed(faults), key=size_of, default=None)
