"""Checking one operator: every row of every example, then a search through variations."""

from __future__ import annotations

import random
import time
from collections.abc import Sequence
from typing import Any

import dtorch_core as dt
from dtorch_testing._case import Case, Fault, blame, summary
from dtorch_testing._choices import Choices
from dtorch_testing._explore import Explorer
from dtorch_testing._report import Report
from dtorch_testing._search import search, size_of
from dtorch_testing._session import Target, examples_of, select, session
from dtorch_testing._snippet import describe, failure_of
from dtorch_testing._sweep import sweep
from dtorch_testing._tally import Tally

_DEFAULT_CASES = 100
_MAX_FAILURES = 10
_MAX_SHRUNK = 3


def check_operator(
    operator: Target, *, device: str = "cpu", examples: int | None = None, seed: int = 0
) -> Report:
    """Run every check on a registered operator, given as its class or `op_type`.

    Each example runs as it is on each of its rows. Then come `examples` varied cases: by default 100, or one
    for each example if that is more.
    """
    found = select([operator])
    if len(found) != 1:
        raise dt.InputError(f"{operator!r} names {len(found)} operators: for a plugin, use checks()")
    if examples is not None and (type(examples) is not int or examples < 0):
        raise dt.InputError(f"examples must be an integer from 0 up, not {examples!r}")
    start = time.perf_counter()
    with session(device):
        report = _Run(found[0], device, seed).run(examples)
    report.seconds = round(time.perf_counter() - start, 2)
    return report


class _Run:
    """After a failure it goes on with the examples that `describe` names otherwise, as in a family."""

    def __init__(self, cls: type[dt.Operator], device: str, seed: int) -> None:
        self.cls, self.seed = cls, seed
        self.report = Report(cls.op_type, dt.OperatorFactory.default().plugin_of(cls), device)
        self.tally = Tally(cls)

    def run(self, count: int | None) -> Report:
        try:
            examples = examples_of(self.cls, self.report.device)
            with blame("contract", "the hook dtorch_test_strategies"):
                strategies = dt.OperatorFactory.default().test_strategies(self.cls)
            if not examples:
                raise Fault("coverage", "it has no examples: define the classmethod examples()")
        except Fault as fault:
            self._fail(fault)
            return self.report
        self.report.examples = len(examples)
        choices = Choices(random.Random(self.seed).randrange)
        usable = []
        for example in examples:
            try:
                if self._is_open(example) and sweep(example, self.tally, choices):
                    usable.append(example)
            except Fault as fault:
                self._fail(self._shrunk(fault, example))
        if not usable and not self.report.failures:
            self.report.skipped = f"no example runs here: {self.tally.last_refusal}"
            return self.report
        self._explore(usable, strategies, max(_DEFAULT_CASES, len(examples)) if count is None else count)
        self.tally.fill(self.report)
        return self.report

    def _fail(self, fault: Fault) -> None:
        self.report.failures.append(failure_of(fault, self.cls.op_type))

    def _is_open(self, case: Case) -> bool:
        failed = [failure.call for failure in self.report.failures]
        return not failed or (len(failed) < _MAX_FAILURES and describe(case) not in failed)

    def _explore(self, examples: Sequence[Case], strategies: Sequence[Any], count: int) -> None:
        varied = self.tally.varied
        while count and (examples := [example for example in examples if self._is_open(example)]):
            explorer = Explorer(examples, strategies, self.tally)
            try:
                fault = search(
                    explorer, 3 * count, self.seed, lambda: max(varied.values(), default=0) >= count
                )
            except Exception as error:  # a strategy is the only code of a pack that runs unguarded
                if not strategies:
                    raise
                fault = Fault("contract", f"drawing from dtorch_test_strategies raised {summary(error)}")
            if fault is None:
                return
            self._fail(fault)
            if fault.case is None or fault.case.example is None:
                return

    def _shrunk(self, fault: Fault, example: Case) -> Fault:
        """The same fault on a smaller case, if hypothesis finds one."""
        if len(self.report.failures) >= _MAX_SHRUNK or (fault.check == "contract" and not fault.values):
            return fault
        smaller = search(Explorer([example], (), Tally(self.cls)), _DEFAULT_CASES, self.seed, lambda: False)
        return (
            smaller
            if smaller and smaller.check == fault.check and size_of(smaller) <= size_of(fault)
            else fault
        )
