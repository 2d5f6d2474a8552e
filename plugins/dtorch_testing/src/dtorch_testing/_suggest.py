"""Searching for sound rows that an operator does not declare."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, product

import dtorch_core as dt
from dtorch_testing._call import Call
from dtorch_testing._checks.kernels import is_inferred
from dtorch_testing._checks.one_device import Reference, check_one_device
from dtorch_testing._checks.rows import check_rows, place, row_text
from dtorch_testing._errors import Fault, Refused
from dtorch_testing._search import sample
from dtorch_testing._session import Target, examples_of, select, session
from dtorch_testing._strategies.calls import varied
from dtorch_testing._strategies.changes import Variations
from dtorch_testing._strategies.placements import on_row

_MAX_CANDIDATES = 3000
_TRIALS = 40

_Row = tuple[tuple[dt.Placement | None, ...], tuple[dt.Placement, ...]]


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
                suggestions += _for_class(cls, device, seed)
    return suggestions


def _for_class(cls: type[dt.Operator], device: str, seed: int) -> Iterator[Suggestion]:
    for example in examples_of(cls, device):
        try:
            reference = check_one_device(example, given=True)
        except (Fault, Refused):
            continue
        operator = reference.operator
        # With no values to compare, any row would seem sound.
        if not is_inferred(operator) or not operator.outputs or example.hints.uninitialized:
            continue
        covered = {row_text(row.inputs, ()) for row in operator.declared_rows}
        trials: list[tuple[Call, Reference]] = []
        rows = []
        for row in islice(candidate_rows(operator), _MAX_CANDIDATES):
            if row_text(row[0], ()) in covered or not _holds(row, [(example, reference)] * 2):
                continue
            trials = trials or _trials(example, reference, seed)
            if _holds(row, trials):
                covered.add(row_text(row[0], ()))
                inputs, outputs = (", ".join(f"dt.{p!r}" if p else "None" for p in side) for side in row)
                rows.append(f"rules.add(inputs=[{inputs}], outputs=[{outputs}])")
        if rows:
            shapes = [None if x is None else tuple(x.shape) for x in example.inputs]
            yield Suggestion(operator.describe(), repr(example.param), shapes, rows)


def candidate_rows(operator: dt.Operator) -> Iterator[_Row]:
    """Rows that shard dims of one length, then rows that pass one kind of Partial."""
    whole, reductions = dt.Replicate(), [dt.Partial(op) for op in ("sum", "max", "min")]
    for length in dict.fromkeys(n for x in operator.inputs if x for n in x.shape if n > 1):

        def shards(operand: dt.Operand, length: int = length) -> list[dt.Placement]:
            return [dt.Shard(dim) for dim, n in enumerate(operand.shape) if n == length]

        inputs = product(*([*shards(x), whole] if x else [None] for x in operator.inputs))
        yield from product(inputs, product(*([*shards(y), whole, *reductions] for y in operator.outputs)))
    for partial in reductions:
        inputs = product(*([partial, whole] if x else [None] for x in operator.inputs))
        yield from product(inputs, product(*([whole, partial] for _ in operator.outputs)))


def _trials(example: Call, reference: Reference, seed: int) -> list[tuple[Call, Reference]]:
    """Calls of the example's ranks and param, which are all that a suggested row is claimed for."""
    drawn = sample(varied(Variations(example), ("size", "dtype", "layout", "values")), _TRIALS, seed)
    return [(example, reference), *((d.call, d.outcome) for d in drawn if isinstance(d.outcome, Reference))]


def _holds(row: _Row, trials: Sequence[tuple[Call, Reference]]) -> bool:
    signature = dt.PlacementSignature.builder().add(*row).finish()
    base = trials[0][0].operator
    cls = type(base.__name__, (base,), {"placement_signature": lambda self: signature})
    reached = 0
    for turn, (call, reference) in enumerate(trials):
        (only,) = signature.rows(
            [x and x.meta for x in reference.operator.inputs], reference.operator.output_metas
        )[1:]
        on_it = on_row(replace(call, operator=cls), only, turn)
        try:
            placed = place(on_it, reference.operator.param)
            if placed.rows == [row_text(*row)]:
                check_rows(on_it, placed, reference)
                reached += 1
        except Refused:
            continue
        except Fault:
            return False
    return 2 * reached >= len(trials)
