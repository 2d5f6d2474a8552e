"""A trace as text."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dtorch_core._tracing.trace import Trace


def summary(trace: Trace) -> str:
    moved = sum(record.bytes for record in trace.collectives)
    return (
        f"operators: {len(trace.operators):,}, collectives: {len(trace.collectives):,} ({moved:,} bytes), "
        f"fallbacks: {len(trace.fallbacks):,}, FLOPs: {trace.flops:,}"
    )


def table(trace: Trace) -> str:
    """A section for each kind of record, with like records on one row and the costliest first."""
    # Calls with no tensors go by type: a model's ranges have hundreds of names.
    operators = _totals(
        ((each.name if each.operator.inputs or each.operator.outputs else each.op_type,), each.flops)
        for each in trace.operators
    )
    collectives = _totals(
        ((each.kind, list(each.mesh_dims), each.cause or "(explicit)", _short(each.location)), each.bytes)
        for each in trace.collectives
    )
    fallbacks = _totals(((each.name, each.reason, _short(each.location)), None) for each in trace.fallbacks)
    fusions = _totals(((each.name, each.ran, _short(each.location)), None) for each in trace.fusions)
    sections = [
        _section(["Operator", "Calls", "FLOPs"], operators),
        _section(["Collective", "Calls", "Bytes", "Mesh dims", "Cause", "Line"], collectives),
        _section(["Fallback", "Calls", "Reason", "Line"], fallbacks),
        _section(["Fused", "Calls", "Ran", "Line"], fusions),
    ]
    return "\n\n".join([*filter(None, sections), summary(trace)])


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
    """A name must not start a new row, or drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _short(location: str) -> str:
    _, installed, rest = location.rpartition(f"{os.sep}site-packages{os.sep}")
    return rest if installed else location.removeprefix(os.getcwd() + os.sep)
