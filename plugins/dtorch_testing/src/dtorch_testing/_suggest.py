"""Searching for sound rows that an operator does not declare."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any

import dtorch_core as dt
from dtorch_testing._case import Case, Fault, Refused
from dtorch_testing._choices import Choices
from dtorch_testing._kernel import is_inferred
from dtorch_testing._placed import check_rows, place, row_text
from dtorch_testing._placements import MESHES, on_rows
from dtorch_testing._session import Target, examples_of, select, session
from dtorch_testing._vary import Variations
from dtorch_testing._whole import Reference, run_whole

_MAX_CANDIDATES = 3000
_TRIALS = 40

_Row = tuple[tuple[Any, ...], tuple[Any, ...]]


@dataclass(frozen=True)
class Suggestion:
    """Rows that held on every trial of one example, as lines for `placement_signature`."""

    call: str
    param: str
    shapes: list[tuple[int, ...] | None]
    rows: list[str]

    def __str__(self) -> str:
        return "\n".join([f"# {self.call}: {self.param}, on inputs of shapes {self.shapes}", *self.rows])


def suggest_rows(operator: Target, *, device: str = "cpu", seed: int = 0) -> list[Suggestion]:
    """Try every simple row that the operator lacks, on variations of each example."""
    suggestions: list[Suggestion] = []
    with session(device):
        for cls in select([operator]):
            with suppress(Fault):  # a broken examples() is for the checks to report
                suggestions += _for_class(cls, device, Choices(random.Random(seed).randrange))
    return suggestions


def _for_class(cls: type[dt.Operator], device: str, choices: Choices) -> Iterator[Suggestion]:
    for example in examples_of(cls, device):
        try:
            reference = run_whole(example, given=True)
        except (Fault, Refused):
            continue
        operator = reference.operator
        # With no values to compare, any row would seem sound.
        if not is_inferred(operator) or not operator.outputs or example.hints.uninitialized:
            continue
        covered = {row_text(row.inputs, ()) for row in operator.declared_rows}
        trials: list[tuple[Case, Reference]] = []
        rows = []
        for row in islice(_candidates(operator), _MAX_CANDIDATES):
            if row_text(row[0], ()) in covered or not _holds(row, [(example, reference)] * 2, choices):
                continue
            trials = trials or _trials(example, reference, choices)
            if _holds(row, trials, choices):
                covered.add(row_text(row[0], ()))
                inputs, outputs = (", ".join(f"dt.{p!r}" if p else "None" for p in side) for side in row)
                rows.append(f"rules.add(inputs=[{inputs}], outputs=[{outputs}])")
        if rows:
            shapes = [None if x is None else tuple(x.shape) for x in example.inputs]
            yield Suggestion(operator.describe(), repr(example.param), shapes, rows)


def _candidates(operator: dt.Operator) -> Iterator[_Row]:
    """Rows that shard dims of one length, then rows that pass one kind of Partial."""
    whole, reductions = dt.Replicate(), [dt.Partial(op) for op in ("sum", "max", "min")]
    for length in dict.fromkeys(n for x in operator.inputs if x for n in x.shape if n > 1):

        def shards(operand: Any, length: int = length) -> list[Any]:
            return [dt.Shard(dim) for dim, n in enumerate(operand.shape) if n == length]

        inputs = product(*([*shards(x), whole] if x else [None] for x in operator.inputs))
        yield from product(inputs, product(*([*shards(y), whole, *reductions] for y in operator.outputs)))
    for partial in reductions:
        inputs = product(*([partial, whole] if x else [None] for x in operator.inputs))
        yield from product(inputs, product(*([whole, partial] for _ in operator.outputs)))


def _trials(example: Case, reference: Reference, choices: Choices) -> list[tuple[Case, Reference]]:
    variations, trials = Variations(example), [(example, reference)]
    for seed in range(_TRIALS):
        changes = variations.draw(choices)
        for kept in (changes, [change for change in changes if change.kind == "values"]):
            with suppress(Fault, Refused):
                case = variations.apply(kept, seed)
                trials.append((case, run_whole(case)))
                break
    return trials


def _holds(row: _Row, trials: Sequence[tuple[Case, Reference]], choices: Choices) -> bool:
    signature = dt.PlacementSignature.builder().add(*row).finish()
    base = trials[0][0].cls
    cls = type(base.__name__, (base,), {"placement_signature": lambda self: signature})
    reached = 0
    for index, (case, reference) in enumerate(trials):
        mesh, style = (
            (MESHES[index], ("chunk", "hole")[index]) if index < 2 else (choices.pick(MESHES[:2]), None)
        )
        placed_case = on_rows(replace(case, cls=cls), mesh, signature.rules, choices, style)
        try:
            placed = place(placed_case, reference.operator.param)
            if placed.rows == [row_text(*row)]:
                check_rows(placed_case, placed, reference)
                reached += 1
        except Refused:
            continue
        except Fault:
            return False
    return 2 * reached >= len(trials)
