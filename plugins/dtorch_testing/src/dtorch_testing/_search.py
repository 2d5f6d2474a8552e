"""Running hypothesis: its settings, its seeds and its database."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

import hypothesis
from hypothesis import Phase
from hypothesis import strategies as st
from hypothesis.database import ExampleDatabase

_T = TypeVar("_T")

# After its tenth case hypothesis spends most of a run on near copies of earlier cases. Runs that stop before
# then draw each case afresh, which finds more in a hundred cases. Each starts with the simplest case.
RUN_LENGTH = 9


class _Partition(ExampleDatabase):
    """A part of a database. Hypothesis keys failures by the test function, which all operators share."""

    def __init__(self, database: ExampleDatabase, name: str) -> None:
        super().__init__()
        self._database, self._prefix = database, f"dtorch {name} ".encode()

    def save(self, key: bytes, value: bytes) -> None:
        self._database.save(self._prefix + key, value)

    def fetch(self, key: bytes) -> Iterable[bytes]:
        return self._database.fetch(self._prefix + key)

    def delete(self, key: bytes, value: bytes) -> None:
        self._database.delete(self._prefix + key, value)


def configured(
    test: Callable[..., None], *, seed: str, count: int, name: str | None = None, shrink: bool = False
) -> Callable[[], None]:
    """A `@given` test with the kit's settings. With a `name`, it keeps failures in the profile's database."""
    database = hypothesis.settings().database
    options = hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=count,
        database=_Partition(database, name) if name and database is not None else None,
        deadline=None,
        derandomize=False,
        phases=[Phase.reuse, Phase.generate, *[Phase.shrink] * shrink],
        print_blob=False,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    return options(hypothesis.seed(seed)(test))  # in this order, since a seed turns the database off


def sample(strategy: st.SearchStrategy[_T], count: int, seed: object) -> Iterable[_T]:
    """About `count` values, drawn as they are needed."""
    for run in range(-(-count // RUN_LENGTH)):
        found: list[_T] = []

        def collect(value: _T) -> None:
            found.append(value)  # noqa: B023

        with suppress(hypothesis.errors.Unsatisfiable):
            configured(hypothesis.given(strategy)(collect), seed=f"{seed} {run}", count=RUN_LENGTH)()
        yield from found[bool(run) :]


def first_of(
    strategy: st.SearchStrategy[_T], wanted: Callable[[_T], bool], count: int, seed: int
) -> _T | None:
    return next(filter(wanted, sample(strategy, count, seed)), None)
