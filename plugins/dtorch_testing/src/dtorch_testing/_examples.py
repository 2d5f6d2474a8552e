"""Checking an example as it is, on each of its rows."""

from __future__ import annotations

from contextlib import suppress

import torch
from hypothesis import strategies as st

import dtorch_core as dt
from dtorch_testing._call import Call
from dtorch_testing._checks.call import Extra, check_extras, check_placed, check_unplaced
from dtorch_testing._checks.gradients import has_own_formula
from dtorch_testing._checks.kernels import is_inferred
from dtorch_testing._checks.one_device import Reference
from dtorch_testing._checks.rows import place, row_text
from dtorch_testing._coverage import Coverage
from dtorch_testing._errors import Fault, Refused, about
from dtorch_testing._search import first_of
from dtorch_testing._strategies.changes import Variations
from dtorch_testing._strategies.placements import Row, on_each_dim, on_row, on_rows

_TRIES_FOR_A_ROW = 300


def check_example(variations: Variations, coverage: Coverage, seed: int, *, thorough: bool) -> bool:
    """Returns whether the device has a kernel for it. `thorough` adds a replay, and ATen's gradient."""
    example = variations.example
    with about(example):
        try:
            reference = check_unplaced(example, given=True)
        except Refused as refusal:
            if example.device == "cpu":
                raise Fault("contract", f"example {example.example} is refused: {refusal}") from None
            coverage.discard(str(refusal))  # torch lacks some CUDA kernels, such as integer matmul
            return False
    coverage.unbound += not reference.bound
    placed = _on_each_row(example, reference, coverage, runtime=True)
    extras: list[Extra] = ["gradients"] if thorough or has_own_formula(example.operator) else []
    check_extras(example, placed, reference, coverage, [*extras, "replay"] if thorough else extras)
    for row in reference.operator.rows[1:]:
        key = reference.operator.describe(), row_text(row.inputs, row.outputs)
        coverage.declared.setdefault(key, example.example)
        if key not in coverage.reached and (found := _reaching(row, example, reference.operator, seed)):
            check_placed(found, reference, coverage)
    # Half precision often has rows and decompositions of its own.
    halves = [torch.float16, torch.bfloat16] if example.device == "cuda" else [torch.bfloat16]
    if any(x.is_floating_point() for x in example.tensors) and (
        example.device == "cuda" or coverage.decompositions
    ):
        for dtype in halves:
            with suppress(Refused):
                call = variations.in_dtype(dtype)
                _on_each_row(call, check_unplaced(call), coverage, runtime=False)
    return True


def _on_each_row(call: Call, reference: Reference, coverage: Coverage, *, runtime: bool) -> list[Call]:
    """Check each row on two cuts, and placements that may decompose. Returns a call for each row."""
    rows, turn, placed = reference.operator.rows[1:], call.example or 0, []
    for number, row in enumerate(rows):
        placed.append(on_row(call, row, 0))
        check_placed(on_row(call, row, 1 + 2 * (turn + number)), reference, coverage)
        through_runtime = runtime and number == turn % len(rows)
        if through_runtime or any(isinstance(p, dt.Shard) for p in row.inputs):
            check_placed(placed[-1], reference, coverage, runtime=through_runtime)
    if coverage.decompositions and is_inferred(reference.operator):
        for each in on_each_dim(call):
            with suppress(Refused):
                if place(each, reference.operator.param).moved:
                    check_placed(each, reference, coverage)
    if not rows:
        placed = [next(on_each_dim(call), call)]
        check_placed(placed[0], reference, coverage, runtime=runtime)
    return placed


def _reaching(row: Row, example: Call, operator: dt.Operator, seed: int) -> Call | None:
    """A row may take only a few cuts, or be chosen only when another mesh dim rules out an earlier one."""

    def reaches(call: Call) -> bool:
        try:
            return row_text(row.inputs, row.outputs) in place(call, operator.param).rows
        except Refused:
            return False

    alone = on_rows(example, (2,), [row])
    paired = st.sampled_from(operator.rows).flatmap(lambda other: on_rows(example, (2, 2), [row, other]))
    return first_of(alone | paired, reaches, _TRIES_FOR_A_ROW, seed)
