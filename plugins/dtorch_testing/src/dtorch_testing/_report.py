"""What checking an operator found."""

from __future__ import annotations

import textwrap
from dataclasses import asdict, dataclass, field
from typing import Any, Literal


class ConformanceError(AssertionError):
    """An operator failed a check."""


@dataclass(frozen=True)
class Failure:
    """One fault. `check` is meta, torch, placement, decomposition, contract or coverage.

    `rows` has the row of each mesh dim, and `snippet` is a script that fails in the same way.
    """

    check: str
    call: str
    problem: str
    rows: list[str] = field(default_factory=list)
    values: list[str] = field(default_factory=list)
    snippet: str = ""

    def __str__(self) -> str:
        lines = [*(f"row: {row}" for row in self.rows), *self.values]
        if self.snippet:
            lines += ["To reproduce:", textwrap.indent(self.snippet, "    ")]
        return "\n".join(
            [f"[{self.check}] {self.call}: {self.problem}", *(textwrap.indent(x, "  ") for x in lines)]
        )


@dataclass
class Report:
    """The result for one operator on one device type.

    `cases` ran to the end and `discarded` were refused. `rows` are those of the examples, other than
    all-Replicate. `decomposed` counts the cases that a decomposition took.
    """

    op_type: str
    plugin: str
    device: str
    examples: int = 0
    cases: int = 0
    discarded: int = 0
    rows: int = 0
    rows_reached: int = 0
    decomposed: int = 0
    seconds: float = 0.0
    skipped: str | None = None
    notes: list[str] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    @property
    def status(self) -> Literal["passed", "failed", "skipped"]:
        return "failed" if self.failures else "skipped" if self.skipped else "passed"

    def to_json(self) -> dict[str, Any]:
        return {"status": self.status, **asdict(self)}

    def __str__(self) -> str:
        counts = f"{self.cases} cases, {self.discarded} discarded, {self.rows_reached} of {self.rows} rows"
        details = [*(f"note: {note}" for note in self.notes), *map(str, self.failures)]
        head = f"{self.op_type} on {self.device} {self.status}: {self.skipped or counts}"
        return "\n".join([head, *(textwrap.indent(detail, "  ") for detail in details)])
