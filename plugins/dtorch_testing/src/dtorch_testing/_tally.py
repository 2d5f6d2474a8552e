"""Checking placed cases, and keeping count of what they have covered."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import dtorch_core as dt
from dtorch_testing._calls import check_through_runtime
from dtorch_testing._case import Case, Refused
from dtorch_testing._kernel import is_inferred
from dtorch_testing._placed import check_rows, place
from dtorch_testing._report import Failure, Report
from dtorch_testing._whole import Reference


def check_placed(case: Case, reference: Reference, *, through_runtime: bool) -> tuple[list[str], set[int]]:
    """Check a case on its placements. Returns the rows that it reached, and the decompositions."""
    if not is_inferred(reference.operator):
        return [], check_through_runtime(case, reference, unmatched=False)
    placed = place(case, reference.operator.param)
    check_rows(case, placed, reference)
    if through_runtime or (placed.moved and dt.OperatorFactory.default().decompositions(case.cls)):
        return placed.rows, check_through_runtime(case, reference, unmatched=placed.moved)
    return placed.rows, set()


class Tally:
    """A family's rows depend on the call, so each row counts once for each name that `describe` gives."""

    def __init__(self, cls: type[dt.Operator]) -> None:
        self.cls = cls
        self.decompositions = dt.OperatorFactory.default().decompositions(cls)
        self.declared: dict[tuple[str, str], int | None] = {}  # with the first example that has the row
        self.reached: set[tuple[str, str]] = set()
        self.taken: set[int] = set()
        self.cases = self.discarded = self.decomposed = self.unbound = 0
        self.varied: Counter[str] = Counter()  # "taken" and "refused"
        self.changes_tried: Counter[str] = Counter()
        self.changes_taken: Counter[str] = Counter()
        self.last_refusal = ""

    def check(self, case: Case, reference: Reference, *, through_runtime: bool = False) -> bool:
        """Check a case and count it. Returns whether the operator took it."""
        try:
            rows, taken = check_placed(case, reference, through_runtime=through_runtime)
        except Refused as refusal:
            self.discard(refusal)
            return False
        name = reference.operator.describe()
        self.reached.update((name, row) for row in rows)
        self.taken |= taken
        self.cases += 1
        self.decomposed += bool(taken)
        return True

    def discard(self, refusal: Refused) -> None:
        self.discarded += 1
        self.last_refusal = str(refusal)

    def fill(self, report: Report) -> None:
        """Write the counts into a report. Where there is no other failure, too little coverage is one."""
        report.cases, report.discarded, report.decomposed = self.cases, self.discarded, self.decomposed
        report.rows, report.rows_reached = len(self.declared), len(self.declared.keys() & self.reached)
        if not report.failures:
            report.failures += self._gaps()
            report.notes += self._notes()

    def _gaps(self) -> Iterator[Failure]:
        for (name, row), example in self.declared.items():
            if (name, row) not in self.reached:
                problem = (
                    f"no case reached this row of example {example}: an earlier row takes the same inputs, "
                    "the lengths of its sharded dims do not fit together, or check_input refuses it"
                )
                yield Failure("coverage", name, problem, [row])
        taken, refused = self.varied["taken"], self.varied["refused"]
        if refused > max(taken, 10) or not self.cases:
            problem = f"it refused {refused} varied cases and took {taken}. The last: {self.last_refusal}"
            yield Failure("coverage", self.cls.op_type, problem)

    def _notes(self) -> Iterator[str]:
        for kind, count in self.changes_tried.items():
            if count >= 10 and not self.changes_taken[kind]:
                yield f"it refused every {kind} but those of its examples"
        for index, function in enumerate(self.decompositions):
            if index not in self.taken:
                yield f"the decomposition {getattr(function, '__qualname__', function)} took no case"
        if self.cls.torch_ops and self.unbound:
            yield f"{self.unbound} examples were not compared with torch: define to_torch()"
