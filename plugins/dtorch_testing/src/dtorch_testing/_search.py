"""Driving a test with hypothesis, and shrinking its failure within a budget.

Hypothesis draws from the packs' strategies, and a seed for all other choices. Given those one by one, it
would spend most of a short run on small mutations of a few cases.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import hypothesis
from hypothesis import strategies as st

from dtorch_testing._case import Fault
from dtorch_testing._choices import Choices

_STRATEGY_SHRINKS = 100
_CHOICE_SHRINKS = 150

Draw = Callable[[Any], Any]
_Test = Callable[[Choices, Draw], object]


class _Stop(BaseException):
    """Ends the search. Hypothesis would take an Exception for one more failure."""


class _Found(NamedTuple):
    """A fault, with the choices and the strategies' values that led to it."""

    fault: Fault
    choices: list[int]
    drawn: list[Any]


def size_of(fault: Fault) -> tuple[int, int, int]:
    case = fault.case
    if case is None:
        return 0, 0, 0
    return sum(x.numel() for x in case.tensors), math.prod(case.mesh_shape), len(case.mesh_shape)


def _attempt(test: _Test, below: Callable[[int], int], draw: Draw) -> _Found | None:
    choices: list[int] = []
    drawn: list[Any] = []

    def noted(values: list[Any], value: Any) -> Any:
        values.append(value)
        return value

    try:
        test(Choices(lambda n: noted(choices, below(n))), lambda strategy: noted(drawn, draw(strategy)))
    except Fault as fault:
        return _Found(fault, choices, drawn)
    return None


def search(test: _Test, count: int, seed: int, enough: Callable[[], bool]) -> Fault | None:
    """The smallest fault found in up to `count` runs of `test`, ending early once there are `enough`."""
    found: list[_Found] = []
    errors: list[Exception] = []
    shrinks, stopped = 0, False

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
    @hypothesis.given(st.binary(min_size=8, max_size=8), st.data())
    def run(salt: bytes, data: st.DataObject) -> None:
        nonlocal shrinks, stopped
        shrinks += bool(found)
        try:
            result = _attempt(test, random.Random(f"{seed} {salt.hex()}").randrange, data.draw)
        except hypothesis.errors.UnsatisfiedAssumption:
            raise
        except Exception as error:
            errors.append(error)
            raise _Stop from None
        # Shrinking must not slip from one fault to another.
        failed = result is not None and (not found or result.fault.check == found[0].fault.check)
        found.extend([result] if result and failed else [])
        stopped = (shrinks > _STRATEGY_SHRINKS or not found[0].drawn) if found else enough()
        if stopped:
            raise _Stop
        if failed:
            raise AssertionError

    with suppress(_Stop):
        try:
            run()
        except Exception:
            if not (found or stopped or errors):  # hypothesis may take the stop for flakiness
                raise
    if errors:
        raise errors[0]
    return _shrink(test, min(reversed(found), key=lambda each: size_of(each.fault))) if found else None


def _replay(test: _Test, choices: Sequence[int], drawn: Sequence[Any]) -> _Found | None:
    numbers, values = iter(choices), iter(drawn)
    with suppress(StopIteration):  # it asks for a strategy's value that the first run never drew
        return _attempt(test, lambda n: min(next(numbers, 0), n - 1), lambda _: next(values))
    return None


def _shrink(test: _Test, best: _Found) -> Fault:
    """Lower one choice after another, for as long as the case still fails and is no larger."""
    tried = {tuple(best.choices)}
    for _ in range(2):
        position = 0
        while position < len(best.choices) and len(tried) < _CHOICE_SHRINKS:
            for value in range(min(best.choices[position], 3)):
                choices = (*best.choices[:position], value, *best.choices[position + 1 :])
                result = None if choices in tried else _replay(test, choices, best.drawn)
                tried.add(choices)
                if (
                    result
                    and result.fault.check == best.fault.check
                    and size_of(result.fault) <= size_of(best.fault)
                ):
                    best = result
                    break
            position += 1
    return best.fault
