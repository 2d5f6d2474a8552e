"""Drawing one varied case and checking it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from dtorch_testing._case import Case, Refused, about
from dtorch_testing._choices import Choices
from dtorch_testing._contract import check_param
from dtorch_testing._placed import check_rows_refuse, place
from dtorch_testing._placements import MESHES, anywhere, on_rows
from dtorch_testing._search import Draw
from dtorch_testing._session import as_case
from dtorch_testing._tally import Tally
from dtorch_testing._vary import Variations
from dtorch_testing._whole import BadValues, Reference, run_whole


@dataclass(frozen=True)
class Explorer:
    """The test that hypothesis runs."""

    examples: Sequence[Case]
    strategies: Sequence[Any]
    tally: Tally

    def __call__(self, choices: Choices, draw: Draw) -> None:
        seed = choices.below(1 << 16)
        try:
            if self.strategies and choices.one_in(2):
                drawn = draw(choices.pick(self.strategies))
                case = replace(as_case(self.tally.cls, drawn, self.examples[0].device), seed=seed)
                with about(case):
                    check_param(case.cls, case.param)
                reference = _run_whole(case, choices)
            else:
                case, reference = self._vary(choices.pick(self.examples), seed, choices)
        except Refused as refusal:
            self.tally.discard(refusal)
            taken = False
        else:
            taken = self._place(case, reference, choices)
        self.tally.varied["taken" if taken else "refused"] += 1

    def _vary(self, example: Case, seed: int, choices: Choices) -> tuple[Case, Reference]:
        """The example with all the changes drawn, or with those that it takes: a param may fix a size."""
        variations = Variations(example)
        changes = kept = variations.draw(choices)
        wanted = {change.kind for change in changes} - {"values"}
        self.tally.changes_tried.update(wanted)
        try:
            case = variations.apply(changes, seed)
            found = case, _run_whole(case, choices)
        except Refused:
            kept = []
            for change in changes if len(changes) > 1 else ():
                with suppress(Refused):
                    case = variations.apply([*kept, change], seed)
                    found = case, _run_whole(case, choices)
                    kept.append(change)
            if not wanted & {change.kind for change in kept}:
                raise
        self.tally.changes_taken.update({change.kind for change in kept})
        return found

    def _place(self, case: Case, reference: Reference, choices: Choices) -> bool:
        rows, mesh = reference.operator.rows, choices.pick(MESHES)
        if len(rows) < 2 or choices.one_in(2 if self.tally.decompositions else 4):
            return self.tally.check(anywhere(case, mesh, choices), reference, through_runtime=True)
        chosen = [choices.pick([*rows[1:], rows[0]] if dim else rows[1:]) for dim in range(len(mesh))]
        return self.tally.check(
            on_rows(case, mesh, chosen, choices), reference, through_runtime=choices.one_in(4)
        )


def _run_whole(case: Case, choices: Choices) -> Reference:
    try:
        return run_whole(case)
    except BadValues as refusal:
        if case.device == "cpu" and (rows := refusal.operator.rows[1:]):
            placed = on_rows(case, (2,), [choices.pick(rows)], choices)
            check_rows_refuse(placed, place(placed, refusal.operator.param), str(refusal))
        raise
