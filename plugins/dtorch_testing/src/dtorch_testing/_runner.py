"""Checking one operator: every row of every example, then calls that hypothesis draws."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace

import hypothesis
from hypothesis import strategies as st

import dtorch_core as dt
from dtorch_testing._checks.call import Extra, check_extras, check_placed, on_each_row
from dtorch_testing._checks.gradients import has_own_formula
from dtorch_testing._checks.one_device import Reference
from dtorch_testing._coverage import Coverage
from dtorch_testing._errors import Fault, blame, summary
from dtorch_testing._examples import check_example
from dtorch_testing._report import Report
from dtorch_testing._search import RUN_LENGTH, configured
from dtorch_testing._session import Target, examples_of, select_one, session
from dtorch_testing._snippet import describe, failure_of
from dtorch_testing._strategies.calls import Drawn, placed, variations_of
from dtorch_testing._strategies.changes import Variations

_DEFAULT_CALLS = 100
_ROWS_OF_A_CALL = 2
_MAX_FAILURES = 10
_MAX_SHRUNK = 3
_WEIGHTS: dict[Extra | None, int] = {None: 12, "runtime": 4, "gradients": 3, "replay": 1}
_EXTRAS = [extra for extra, weight in _WEIGHTS.items() for _ in range(weight)]


def check_operator(
    operator: Target, *, device: str = "cpu", examples: int | None = None, seed: int = 0, shrink: bool = True
) -> Report:
    """Run every check on a registered operator, given as its class or `op_type`.

    Each example runs as it is on each of its rows. Then come `examples` varied calls: by default 100, or one
    for each example if that is more. Without `shrink` it stops at the first failure, and reports it as found.
    """
    cls = select_one(operator)
    if examples is not None and (type(examples) is not int or examples < 0):
        raise dt.InputError(f"examples must be an integer from 0 up, not {examples!r}")
    start = time.perf_counter()
    with session(device):
        report = _Run(cls, device, seed, shrink).run(examples)
    report.seconds = round(time.perf_counter() - start, 2)
    return report


class _Run:
    """After a failure it goes on with the examples that `describe` names otherwise, as in a family."""

    def __init__(self, cls: type[dt.Operator], device: str, seed: int, shrink: bool) -> None:
        self.cls, self.seed, self.shrink = cls, seed, shrink
        self.report = Report(cls.op_type, dt.OperatorFactory.default().plugin_of(cls), device)
        self.coverage = Coverage(cls)
        self._failed_examples: set[int] = set()

    def run(self, count: int | None) -> Report:
        try:
            examples = examples_of(self.cls, self.report.device)
            with blame("contract", "the hook dtorch_test_strategies"):
                offered = dt.OperatorFactory.default().test_strategies(self.cls)
            if not examples:
                raise Fault("coverage", "it has no examples: define the classmethod examples()")
        except Fault as fault:
            self._fail(fault)
            return self.report
        self.report.examples = len(examples)
        count = max(_DEFAULT_CALLS, len(examples)) if count is None else count
        thorough = (count + 90) // 100  # one example for each hundred calls, and none in a run of under ten
        usable = [
            each
            for index, each in enumerate(variations_of(examples))
            if self._is_open(each) and self._passes(each, index < thorough)
        ]
        if not usable and not self.report.failures:
            self.report.skipped = f"no example runs here: {self.coverage.last_refusal}"
            return self.report
        while usable := list(filter(self._is_open, usable)):
            found = self._search(
                usable, offered, self.coverage, count, f"failure {len(self.report.failures)}"
            )
            if found is not None:
                self._fail(found)
            if found is None or found.call is None or found.call.example is None:
                break
        self.coverage.fill(self.report, examples)
        return self.report

    def _fail(self, fault: Fault) -> None:
        self.report.failures.append(failure_of(fault, self.cls.op_type))
        if fault.call is not None and fault.call.example is not None:
            self._failed_examples.add(fault.call.example)

    def _is_open(self, variations: Variations) -> bool:
        failed = [failure.call for failure in self.report.failures]
        if not failed:
            return True
        fresh = (
            variations.example.example not in self._failed_examples
            and describe(variations.example) not in failed
        )
        return fresh and self.shrink and len(failed) < _MAX_FAILURES

    def _passes(self, variations: Variations, thorough: bool) -> bool:
        """Check an example. If it fails, report the same fault on a smaller call if hypothesis finds one."""
        try:
            return check_example(variations, self.coverage, self.seed, thorough=thorough)
        except Fault as fault:
            smaller = None
            if self._shrinks() and (fault.check != "contract" or fault.values):
                name = f"example {variations.example.example}"
                smaller = self._search([variations], (), Coverage(self.cls), _DEFAULT_CALLS, name)
            self._fail(smaller if smaller and smaller.check == fault.check else fault)
            return False

    def _shrinks(self) -> bool:
        return self.shrink and len(self.report.failures) < _MAX_SHRUNK

    def _search(
        self,
        examples: Sequence[Variations],
        offered: Sequence[st.SearchStrategy[object]],
        coverage: Coverage,
        count: int,
        name: str,
    ) -> Fault | None:
        """Draw and check calls until `coverage` has counted `count`. Returns the first fault, shrunk."""
        passed: set[str] = set()
        faults: list[Fault] = []
        strategy = placed(examples, offered)

        def conforms(call: Drawn, also: Extra | None) -> None:
            if not faults and (key := f"{call} {also}") in passed:
                return
            try:
                _check_drawn(call, also, coverage)
            except Fault as fault:
                faults.append(fault)
                raise
            if not faults:
                passed.add(key)

        for run in range(count // 2 + bool(count)):  # more than enough, unless there are few calls to draw
            if coverage.varied >= count:
                break
            test = configured(
                hypothesis.given(call=strategy, also=st.sampled_from(_EXTRAS))(conforms),
                seed=f"{self.seed} {name} {run}",
                count=min(RUN_LENGTH, count - coverage.varied + bool(run)),
                name=f"{self.cls.op_type} {self.report.device} {name}",
                shrink=self._shrinks(),
            )
            try:
                test()
            except Fault as fault:
                return fault
            except Exception as error:
                if faults and isinstance(error, hypothesis.errors.Flaky):
                    faults[-1].problem += " (not on every run)"
                    return faults[-1]
                if not offered:  # their strategies are the only code of a pack that runs unguarded
                    raise
                return Fault("contract", f"drawing from dtorch_test_strategies raised {summary(error)}")
        for each in examples if count else ():
            coverage.fixed_fields |= each.fixed_fields()
        return None


def _check_drawn(drawn: Drawn, also: Extra | None, coverage: Coverage) -> None:
    """Check a call on a few of its rows, which is cheap once it has run whole, and on its own placements."""
    call, reference = drawn.call, drawn.outcome
    if isinstance(reference, Fault):
        raise reference.with_traceback(None)
    coverage.count_changes(drawn.tried, drawn.kept)
    if not isinstance(reference, Reference):
        coverage.discard(str(reference))
        return
    if drawn.refusal:
        coverage.discard(drawn.refusal)
    unplaced = replace(call, mesh_shape=(1,), placements=None)
    rows = on_each_row(unplaced, reference, _ROWS_OF_A_CALL)
    for each in rows:
        check_placed(each, reference, coverage, runtime=also == "runtime" and call.placements is None)
    own = [call] if call.placements is not None or not rows else []
    for each in own:
        check_placed(each, reference, coverage, runtime=also == "runtime")
    # A replay starts a thread for each device, so it takes a row, which has few of them.
    slower = (rows or own) if also == "replay" else own + rows[: not own or has_own_formula(call.operator)]
    check_extras(unplaced, slower, reference, coverage, [also] if also else [])
