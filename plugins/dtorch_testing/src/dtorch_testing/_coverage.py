"""Keeping count of what the checks of one operator have covered, and of what they have not."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

import dtorch_core as dt
from dtorch_testing._call import Call
from dtorch_testing._checks.runtime import Decomposition, name_of
from dtorch_testing._report import Failure, Report

_ENOUGH_TRIES = 10  # before "it refused every ..." means anything


class Coverage:
    """A family's rows depend on the call, so each row counts once for each name that `describe` gives."""

    def __init__(self, cls: type[dt.Operator]) -> None:
        self.cls = cls
        self.decompositions = dt.OperatorFactory.default().decompositions(cls)
        self.declared: dict[tuple[str, str], int | None] = {}  # with the first example that has the row
        self.reached: set[tuple[str, str]] = set()
        self.checked: Counter[str] = Counter()
        self.fixed_fields: set[str] = set()
        self.cases = self.varied = self.discarded = self.decomposed = self.unbound = 0
        self.last_refusal = ""
        self._reasons: dict[str, Counter[str]] = {}
        self._taken: list[Decomposition] = []
        self._tried: Counter[str] = Counter()
        self._kept: Counter[str] = Counter()
        self._unchanged = 0

    def count(self, operator: dt.Operator, rows: Iterable[str], taken: Sequence[Decomposition]) -> None:
        """Note a call that passed on its placements."""
        name = operator.describe()
        if not self.varied:  # a varied call may reach any row with lengths of 0 or 1, and prove nothing
            self.reached.update((name, row) for row in rows)
        self._taken += [function for function in taken if function not in self._taken]
        self.cases += 1
        self.decomposed += bool(taken)

    def count_changes(self, tried: Collection[str], kept: Collection[str]) -> None:
        """Note a varied call, with the kinds of change that were drawn and those that the operator took."""
        self.varied += 1
        self._tried.update(tried)
        self._kept.update(kept)
        self._unchanged += not {*kept} - {"values", "param"} and bool({*tried} - {"values", "param"})

    def discard(self, refusal: str) -> None:
        self.discarded += 1
        self.last_refusal = refusal

    def not_checked(self, what: str, reason: str) -> None:
        self._reasons.setdefault(what, Counter())[reason] += 1

    def fill(self, report: Report, examples: Sequence[Call]) -> None:
        """Write the counts into a report. Where there is no other failure, too little coverage is one."""
        report.cases, report.varied, report.discarded = self.cases, self.varied, self.discarded
        report.decomposed, report.checked = self.decomposed, dict(self.checked)
        report.rows, report.rows_reached = len(self.declared), len(self.declared.keys() & self.reached)
        report.hints = list(dict.fromkeys(hint for example in examples for hint in _hints(example)))
        if not report.failures:
            report.failures += self._gaps()
            report.notes += self._notes()
            report.unchecked += self._unchecked(examples)

    def _gaps(self) -> Iterator[Failure]:
        for (name, row), example in self.declared.items():
            if (name, row) not in self.reached:
                problem = (
                    f"no case reached this row of example {example}: an earlier row takes the same inputs, "
                    "the lengths of its sharded dims do not fit together, or check_input refuses it"
                )
                yield Failure("coverage", name, problem, [row])
        if self._unchanged > max(0.9 * self.varied, 2 * _ENOUGH_TRIES) or not self.cases:
            problem = f"it refused every other tensor in {self._unchanged} of {self.varied} calls"
            yield Failure("coverage", self.cls.op_type, f"{problem}. The last: {self.last_refusal}")

    def _notes(self) -> Iterator[str]:
        for kind, count in sorted(self._tried.items()):
            if count >= _ENOUGH_TRIES and not self._kept[kind] and kind != "broadcast":
                yield f"it refused every {kind} but those of its examples"

    def _unchecked(self, examples: Sequence[Call]) -> Iterator[str]:
        for what, reasons in self._reasons.items():
            if not self.checked[what]:
                yield f"{what}: {reasons.most_common(1)[0][0]}"
        for what in ("gradients", "replay"):
            if not self.checked[what] and what not in self._reasons:
                yield f"{what}: the run was too short to draw a call for it"
        if self.fixed_fields:
            yield f"other values of {', '.join(sorted(self.fixed_fields))}: no type or hint offers any"
        for function in self.decompositions:
            if function not in self._taken:
                yield f"the decomposition {name_of(function)}: it took no case"
        if self.cls.torch_ops and self.unbound:
            yield f"equality with torch, for {self.unbound} examples: define to_torch()"
        if not self.declared:
            yield "rows: it has none, so it always runs on whole tensors"
        if any(example.hints.uninitialized for example in examples):
            yield "values that a hint calls uninitialized"


def _hints(example: Call) -> Iterator[str]:
    """The hints that differ from the defaults, as they would be written."""
    hints, default = example.hints, dt.CheckHints()
    for field in dataclasses.fields(hints):
        value = getattr(hints, field.name)
        if value and value != getattr(default, field.name):
            yield f"{field.name}={list(value) if isinstance(value, range | tuple) else value!r}"
