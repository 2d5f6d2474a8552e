"""Checking an example as it is, on each of its rows."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch

import dtorch_core as dt
from dtorch_testing._case import Case, Fault, Refused, about
from dtorch_testing._choices import Choices
from dtorch_testing._contract import check_param
from dtorch_testing._kernel import is_inferred
from dtorch_testing._placed import place, row_text
from dtorch_testing._placements import anywhere, on_each_length, on_rows
from dtorch_testing._tally import Tally
from dtorch_testing._vary import Variations
from dtorch_testing._whole import Reference, run_whole

_TRIES_FOR_A_ROW = 300


def sweep(example: Case, tally: Tally, choices: Choices) -> bool:
    """Returns whether the device has a kernel for the example."""
    with about(example):
        check_param(example.cls, example.param)
        try:
            reference = run_whole(example, given=True)
        except Refused as refusal:
            if example.device == "cpu":
                raise Fault("contract", f"example {example.example} is refused: {refusal}") from None
            tally.discard(refusal)  # torch lacks some CUDA kernels, such as integer matmul
            return False
    tally.unbound += not reference.bound
    tally.check(anywhere(example, (2,), choices), reference, through_runtime=True)
    _on_each_row(example, reference, tally, choices)
    for row in reference.operator.rows[1:]:
        key = reference.operator.describe(), row_text(row.inputs, row.outputs)
        tally.declared.setdefault(key, example.example)
        if key not in tally.reached:
            _seek(row, example, reference, tally, choices)
    # Half precision often has rules and decompositions of its own.
    halves = [torch.float16, torch.bfloat16] if example.device == "cuda" else [torch.bfloat16]
    if any(x.is_floating_point() for x in example.tensors) and (
        example.device == "cuda" or tally.decompositions
    ):
        for dtype in halves:
            with suppress(Refused):
                case = Variations(example).in_dtype(dtype)
                _on_each_row(case, run_whole(case), tally, choices)
    return True


def _on_each_row(case: Case, reference: Reference, tally: Tally, choices: Choices) -> None:
    for row in reference.operator.rows[1:]:
        tally.check(on_rows(case, (3,), [row], choices, "hole"), reference)
        if any(isinstance(p, dt.Shard) for p in row.inputs):
            tally.check(
                on_rows(case, (2,), [row], choices, "grouped" if row.any_split else "chunk"), reference
            )
    if tally.decompositions and is_inferred(reference.operator):
        for placed in on_each_length(case, choices):
            with suppress(Refused):
                if place(placed, reference.operator.param).moved:
                    tally.check(placed, reference)


def _seek(row: Any, example: Case, reference: Reference, tally: Tally, choices: Choices) -> None:
    """A row may take only a few cuts, or be chosen only when another mesh dim rules out an earlier one."""
    for _ in range(_TRIES_FOR_A_ROW):
        rows = [row, choices.pick(reference.operator.rows)] if choices.one_in(3) else [row]
        case = on_rows(example, (2,) * len(rows), rows, choices)
        with suppress(Refused):
            if row_text(row.inputs, row.outputs) in place(case, reference.operator.param).rows:
                tally.check(case, reference)
                return
