"""A trace as text."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from dtorch_core._tracing.records import CollectiveRecord, FallbackRecord, FusionRecord, OperatorRecord


def sections(
    operators: Sequence[OperatorRecord],
    collectives: Sequence[CollectiveRecord],
    fallbacks: Sequence[FallbackRecord],
    fusions: Sequence[FusionRecord],
) -> list[str]:
    """A table for each kind of record, with like records on one row and the costliest first."""
    # Calls with no tensors go by type: a model's ranges have hundreds of names.
    calls = _totals(
        ((each.name if each.operator.inputs or each.operator.outputs else each.op_type,), each.flops)
        for each in operators
    )
    moved = _totals(
        ((each.kind, list(each.mesh_dims), each.cause or "(explicit)", _short(each.location)), each.bytes)
        for each in collectives
    )
    slow = _totals(((each.name, each.reason, _short(each.location)), None) for each in fallbacks)
    fused = _totals(((each.name, each.ran, _short(each.location)), None) for each in fusions)
    return [
        _section(["Operator", "Calls", "FLOPs"], calls),
        _section(["Collective", "Calls", "Bytes", "Mesh dims", "Cause", "Line"], moved),
        _section(["Fallback", "Calls", "Reason", "Line"], slow),
        _section(["Fused", "Calls", "Ran", "Line"], fused),
    ]


def _totals(records: Iterable[tuple[Sequence[Any], int | None]]) -> list[list[Any]]:
    """For each distinct key: its first part, the count, the sum of any amounts, and its other parts."""
    calls, amounts = Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()
    for parts, amount in records:
        calls[key := tuple(map(str, parts))] += 1
        if amount is not None:
            amounts[key] += amount
    ranked = sorted(calls, key=lambda key: (-amounts[key], -calls[key]))
    return [[key[0], calls[key], *([amounts[key]] if key in amounts else []), *key[1:]] for key in ranked]


def _section(header: list[str], rows: list[list[Any]]) -> str:
    if not rows:
        return ""
    cells = [header] + [[f"{x:,}" if isinstance(x, int) else _printable(x) for x in row] for row in rows]
    formats = [
        f"{'>' if isinstance(first, int) else '<'}{max(map(len, column))}"
        for first, column in zip(rows[0], zip(*cells, strict=True), strict=True)
    ]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in cells)


def _printable(text: str) -> str:
    """Escape control characters, so that a name cannot start a new row or drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _short(location: str) -> str:
    _, installed, rest = location.rpartition(f"{os.sep}site-packages{os.sep}")
    return rest if installed else location.removeprefix(os.getcwd() + os.sep)
