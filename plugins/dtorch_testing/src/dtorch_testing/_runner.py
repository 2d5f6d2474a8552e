"""Checking one operator: every row of every example, then a search through variations."""

from __future__ import annotations

import random
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import dtorch_core as dt
from dtorch_testing._calls import check_through_runtime
from dtorch_testing._case import Case, Fault, Refused, about, blame
from dtorch_testing._choices import Choices
from dtorch_testing._contract import check_param
from dtorch_testing._kernel import is_inferred
from dtorch_testing._placed import check_rows, check_rows_refuse, place, row_text
from dtorch_testing._placements import MESHES, anywhere, on_each_length, on_rows
from dtorch_testing._report import Failure, Report
from dtorch_testing._search import Draw, search, size_of
from dtorch_testing._session import Target, as_case, examples_of, select, session
from dtorch_testing._snippet import describe, failure_of
from dtorch_testing._vary import Change, Variations
from dtorch_testing._whole import BadValues, Reference, run_whole

DEFAULT_CASES = 100
_MAX_FAILURES = 10
_MAX_SHRUNK = 3
_TRIES_FOR_A_ROW = 40


def check_operator(
    operator: Target, *, device: str = "cpu", examples: int | None = None, seed: int = 0
) -> Report:
    """Run every check on a registered operator, given as its class or `op_type`.

    Each example runs as it is on each of its rows. Then come `examples` varied cases: by default 100, or one
    for each example if that is more.
    """
    found = select([operator])
    if len(found) != 1:
        raise dt.InputError(
            f"{operator!r} names {len(found)} operators: use dtorch_testing.checks for a plugin"
        )
    if examples is not None and (type(examples) is not int or examples < 0):
        raise dt.InputError(f"examples must be an integer from 0 up, not {examples!r}")
    start = time.perf_counter()
    with session(device):
        report = _Run(found[0], device, seed).run(examples)
    report.seconds = round(time.perf_counter() - start, 2)
    return report


def check_placed(case: Case, reference: Reference, *, through_runtime: bool) -> tuple[list[str], set[int]]:
    """Check a case on its placements. Returns the rows that it reached, and the decompositions."""
    if not is_inferred(reference.operator):
        return [], check_through_runtime(case, reference, unmatched=False)
    placed = place(case, reference.operator.param)
    check_rows(case, placed, reference)
    taken = check_through_runtime(case, reference, unmatched=placed.moved) if through_runtime else set()
    return placed.rows, taken


class _Run:
    def __init__(self, cls: type[dt.Operator], device: str, seed: int) -> None:
        factory = dt.OperatorFactory.default()
        self.cls, self.device, self.seed = cls, device, seed
        self.report = Report(cls.op_type, factory.plugin_of(cls), device)
        self.decompositions = factory.decompositions(cls)
        self.choices = Choices(random.Random(seed).randrange)
        # A family's rows depend on the call, so a row is counted for each name that `describe` gives.
        self.declared: dict[tuple[str, str], Case] = {}
        self.reached: set[tuple[str, str]] = set()
        self.taken: set[int] = set()
        self.failed: set[str] = set()
        self.unbound = 0
        self.swept = 0, 0  # the cases taken and discarded before any was varied
        self.tried: Counter[str] = Counter()
        self.accepted: Counter[str] = Counter()
        self.last_refusal = ""

    def run(self, count: int | None) -> Report:
        try:
            examples = examples_of(self.cls, self.device)
            with blame("contract", "the hook dtorch_test_strategies"):
                strategies = dt.OperatorFactory.default().test_strategies(self.cls)
            if not examples:
                raise Fault("coverage", "it has no examples: define the classmethod examples()")
        except Fault as fault:
            self._fail(fault)
            return self.report
        self.report.examples = len(examples)
        for example in examples:
            if self._going() and describe(example) not in self.failed:
                try:
                    self._sweep(example)
                except Fault as fault:
                    self._fail(self._shrunk(fault, example))
        self.swept = self.report.cases, self.report.discarded
        self._explore(examples, strategies, max(DEFAULT_CASES, len(examples)) if count is None else count)
        self._conclude()
        return self.report

    def _going(self) -> bool:
        return len(self.report.failures) < _MAX_FAILURES

    def _fail(self, fault: Fault) -> None:
        self.report.failures.append(failure := failure_of(fault, self.cls.op_type))
        self.failed.add(failure.call)

    def _check(self, case: Case, reference: Reference, *, through_runtime: bool) -> None:
        try:
            rows, taken = check_placed(case, reference, through_runtime=through_runtime)
        except Refused as refusal:
            self._discard(refusal)
            return
        name = reference.operator.describe()
        self.reached.update((name, row) for row in rows)
        self.taken |= taken
        self.report.cases += 1
        self.report.decomposed += bool(taken)

    def _discard(self, refusal: Refused) -> None:
        self.report.discarded += 1
        self.last_refusal = str(refusal)

    def _sweep(self, example: Case) -> None:
        """Check an example as it is, on each of its rows."""
        with about(example):
            check_param(self.cls, example.param)
            try:
                reference = run_whole(example, given=True)
            except Refused as refusal:
                if self.device == "cpu":
                    raise Fault("contract", f"example {example.example} is refused: {refusal}") from None
                self._discard(refusal)  # torch lacks some CUDA kernels, such as integer matmul
                return
        self.unbound += not reference.bound
        self._check(anywhere(example, (2,), self.choices), reference, through_runtime=True)
        self._sweep_rows(example, reference)
        if self.decompositions and is_inferred(reference.operator):
            for case in on_each_length(example, self.choices):
                with suppress(Refused):
                    if place(case, reference.operator.param).moved:
                        self._check(case, reference, through_runtime=True)
        for dtype in (torch.float16, torch.bfloat16) if self.device == "cuda" else ():
            if any(x.is_floating_point() for x in example.tensors):
                with suppress(Refused):
                    case = Variations(example).in_dtype(dtype)
                    self._sweep_rows(case, run_whole(case), count=False)

    def _sweep_rows(self, example: Case, reference: Reference, *, count: bool = True) -> None:
        name = reference.operator.describe()
        for row in reference.operator.rows[1:]:
            key = name, row_text(row.inputs, row.outputs)
            if count:
                self.declared.setdefault(key, example)
            for case in self._cuts_of(example, row):
                self._check(case, reference, through_runtime=False)
            # A row with `derive` may take only a few cuts.
            for _ in range(_TRIES_FOR_A_ROW if row.derive else 0):
                if key not in self.reached:
                    case = on_rows(example, self.choices.pick(MESHES[:2]), [row], self.choices)
                    self._check(case, reference, through_runtime=False)

    def _cuts_of(self, example: Case, row: Any) -> Iterator[Case]:
        yield on_rows(example, (3,), [row], self.choices, "hole")
        if any(isinstance(p, dt.Shard) for p in row.inputs):
            yield on_rows(example, (2,), [row], self.choices, "grouped" if row.any_split else "chunk")

    def _explore(self, examples: Sequence[Case], strategies: Sequence[Any], count: int) -> None:
        target = self.report.cases + count
        attempt = 0
        while count and self._going():
            if not (sound := [example for example in examples if describe(example) not in self.failed]):
                return
            test = partial(self._vary, sound, strategies)
            try:
                fault = search(test, 3 * count, self.seed + attempt, lambda: self.report.cases >= target)
            except Exception as error:  # a pack's strategy is the only code here that is not blamed
                if not strategies:
                    raise
                fault = Fault("contract", f"drawing from dtorch_test_strategies raised {error!r}")
            if fault is None:
                return
            repeated = fault.case is None or describe(fault.case) in self.failed
            self._fail(fault)
            if repeated:
                return
            attempt += 1

    def _shrunk(self, fault: Fault, example: Case) -> Fault:
        if len(self.report.failures) >= _MAX_SHRUNK or (fault.check == "contract" and not fault.values):
            return fault
        smaller = search(partial(self._vary, [example], ()), DEFAULT_CASES, self.seed, lambda: False)
        if smaller and smaller.check == fault.check and size_of(smaller) <= size_of(fault):
            return smaller
        return fault

    def _vary(
        self, examples: Sequence[Case], strategies: Sequence[Any], choices: Choices, draw: Draw
    ) -> None:
        """Draw one case and check it."""
        seed = choices.below(256)
        try:
            if strategies and choices.one_in(2):
                drawn = draw(choices.pick(strategies))
                case = replace(as_case(self.cls, drawn, self.device), seed=seed)
                with about(case):
                    check_param(self.cls, case.param)
                reference = run_whole(case)
            else:
                # Hypothesis repeats its draws, so one index alone would leave most of a large family out.
                example = examples[(choices.below(len(examples)) + 97 * seed) % len(examples)]
                variations = Variations(example)
                case, reference = self._settle(variations, variations.draw(choices), seed, choices)
        except Refused as refusal:
            self._discard(refusal)
            return
        rows, mesh = reference.operator.rows, choices.pick(MESHES)
        if len(rows) > 1 and not choices.one_in(2 if self.decompositions else 4):
            chosen = [choices.pick([*rows[1:], rows[0]] if dim else rows[1:]) for dim in range(len(mesh))]
            self._check(on_rows(case, mesh, chosen, choices), reference, through_runtime=choices.one_in(4))
        else:
            self._check(anywhere(case, mesh, choices), reference, through_runtime=True)

    def _settle(
        self, variations: Variations, changes: list[Change], seed: int, choices: Choices
    ) -> tuple[Case, Reference]:
        """The case with all the changes, or with those that the operator takes: a param may fix a size."""
        attempt: Callable[[list[Change]], tuple[Case, Reference]] = partial(
            self._attempt, variations, seed, choices
        )
        wanted = {change.kind for change in changes} - {"values"}
        self.tried.update(wanted)
        try:
            settled, kept = attempt(changes), changes
        except Refused as refusal:
            self.last_refusal, kept = str(refusal), []
            for change in changes if len(changes) > 1 else ():
                with suppress(Refused):
                    settled = attempt([*kept, change])
                    kept.append(change)
            if not kept or (wanted and not wanted & {change.kind for change in kept}):
                raise
        self.accepted.update({change.kind for change in kept})
        return settled

    def _attempt(
        self, variations: Variations, seed: int, choices: Choices, changes: list[Change]
    ) -> tuple[Case, Reference]:
        case = variations.apply(changes, seed)
        try:
            return case, run_whole(case)
        except BadValues as refusal:
            if self.device == "cpu" and (rows := refusal.operator.rows[1:]):
                on_row = on_rows(case, (2,), [choices.pick(rows)], choices)
                check_rows_refuse(on_row, place(on_row, refusal.operator.param), str(refusal))
            raise

    def _conclude(self) -> None:
        report = self.report
        missed = [key for key in self.declared if key not in self.reached]
        report.rows, report.rows_reached = len(self.declared), len(self.declared) - len(missed)
        for name, row in missed:
            if name not in self.failed and self._going():
                problem = (
                    f"no case reached this row of example {self.declared[name, row].example}: an earlier row "
                    "takes the same inputs, or the lengths of its sharded dims do not fit together"
                )
                report.failures.append(Failure("coverage", name, problem, [row]))
        taken, refused = report.cases - self.swept[0], report.discarded - self.swept[1]
        if not report.failures and (refused > max(taken, 10) or not report.cases):
            problem = (
                f"it refused {refused} varied cases and took {taken}; the last refusal: {self.last_refusal}"
            )
            report.failures.append(Failure("coverage", self.cls.op_type, problem))
        for kind, count in self.tried.items():
            if count >= 10 and not self.accepted[kind]:
                report.notes.append(f"it refused every other {kind} than those of its examples")
        for index, function in enumerate(self.decompositions):
            if index not in self.taken and not report.failures:
                report.notes.append(
                    f"the decomposition {getattr(function, '__qualname__', function)} took no case"
                )
        if self.cls.torch_ops and self.unbound:
            report.notes.append(f"{self.unbound} examples were not compared with torch: define to_torch()")
