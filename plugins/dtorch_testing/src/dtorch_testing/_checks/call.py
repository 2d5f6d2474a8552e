"""All the checks of one call, in order."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal

from dtorch_testing._call import Call
from dtorch_testing._checks.contract import check_param
from dtorch_testing._checks.draws import check_draws, draws_sharded
from dtorch_testing._checks.gradients import Gradients, has_own_formula
from dtorch_testing._checks.kernels import is_inferred
from dtorch_testing._checks.one_device import BadValues, Reference, check_one_device
from dtorch_testing._checks.replay import check_replay
from dtorch_testing._checks.rows import check_rows, check_rows_refuse, place
from dtorch_testing._checks.runtime import check_through_runtime
from dtorch_testing._coverage import Coverage
from dtorch_testing._errors import NotChecked, Refused, about
from dtorch_testing._strategies.placements import on_row

Extra = Literal["runtime", "gradients", "replay"]
"""The checks that are too slow for every call."""

EXTRAS: tuple[Extra, ...] = ("runtime", "gradients", "replay")


def check_unplaced(call: Call, *, given: bool = False) -> Reference:
    """Check a call on one device. If that refuses its values, each row must refuse them too."""
    with about(call):
        check_param(call.operator, call.param)
    try:
        return check_one_device(call, given=given)
    except BadValues as refusal:
        for row in refusal.operator.rows[1:] if call.device == "cpu" else ():
            placed = on_row(call, row, 0)
            with suppress(Refused):
                check_rows_refuse(placed, place(placed, refusal.operator.param), str(refusal))
        raise


def on_each_row(call: Call, reference: Reference, most: int | None = None) -> list[Call]:
    """The call on each of its rows, or on `most` of them. Its seed picks those, and their cuts."""
    rows = reference.operator.rows[1:]
    turns = range(call.seed, call.seed + min(len(rows), most or len(rows)))
    return [on_row(call, rows[turn % len(rows)], call.seed // 7 + turn) for turn in turns]


def check_placed(call: Call, reference: Reference, coverage: Coverage, *, runtime: bool = False) -> None:
    """Check a call on its placements, and with `runtime` or where it decomposes, on `dt.Tensor`s too."""
    try:
        rows, moved = [], False
        if is_inferred(reference.operator):
            placed = place(call, reference.operator.param)
            check_rows(call, placed, reference)
            rows, moved = placed.rows, placed.moved
        runtime |= not is_inferred(reference.operator) or bool(moved and coverage.decompositions)
        taken = check_through_runtime(call, reference, unmatched=moved) if runtime else []
    except Refused as refusal:
        coverage.discard(str(refusal))
    else:
        coverage.count(reference.operator, rows, taken)


def check_extras(
    call: Call, placed: Sequence[Call], reference: Reference, coverage: Coverage, extras: Collection[Extra]
) -> None:
    """Check the gradient's formula and `draw_sharded`, and on the `placed` calls, what `extras` names."""

    @contextmanager
    def counted(name: str) -> Iterator[None]:
        try:
            yield
        except NotChecked as reason:
            coverage.not_checked(name, str(reason))
        except Refused:
            pass
        else:
            coverage.checked[name] += 1

    def each(name: str, check: Callable[[Call], None], calls: Sequence[Call]) -> None:
        for one in calls:
            with counted(name):
                check(one)

    if has_own_formula(call.operator) or "gradients" in extras:
        try:
            gradients = Gradients.of(call, reference)
        except NotChecked as reason:
            coverage.not_checked("gradients", str(reason))
        else:
            if has_own_formula(call.operator):
                with counted("gradient formula"):
                    gradients.check_formula()
            each("gradients", gradients.check_placed, placed if "gradients" in extras else ())
    if draws_sharded(reference.operator):
        each("draw_sharded", lambda one: check_draws(one, reference), placed[:1])
    if "replay" in extras:
        each("replay", lambda one: check_replay(one, reference), placed[:1])


def check_everything(call: Call) -> None:
    """Run every check on a call's placements, or if it has none, on each of its rows."""
    coverage = Coverage(call.operator)
    try:
        reference = check_unplaced(call, given=True)
    except BadValues as refusal:
        if call.placements is not None and refusal.operator.rows:
            check_rows_refuse(call, place(call, refusal.operator.param), str(refusal))
        raise
    for placed in [call] if call.placements is not None else on_each_row(call, reference) or [call]:
        check_placed(placed, reference, coverage, runtime=True)
        check_extras(call, [placed], reference, coverage, EXTRAS)
    if not coverage.cases:
        raise Refused(coverage.last_refusal)
