"""What checking an operator found."""

from __future__ import annotations

import textwrap
from dataclasses import asdict, dataclass, field
from typing import Literal

_MAX_LINE = 4000


@dataclass(frozen=True)
class Failure:
    """One fault. `check` is meta, torch, placement, decomposition, kernel, gradient, draws, replay,
    contract, coverage or crash.

    `rows` has the row of each mesh dim, and `snippet` is a script that fails in the same way. `falsifying` is
    hypothesis's own note of the case, unless an example failed as it is.
    """

    check: str
    call: str
    problem: str
    rows: list[str] = field(default_factory=list)
    values: list[str] = field(default_factory=list)
    snippet: str = ""
    falsifying: str = ""

    def __str__(self) -> str:
        lines = [*(f"row: {row}" for row in self.rows), *self.values]
        if self.snippet:
            script = "\n".join(map(_shortened, self.snippet.splitlines()))
            lines += ["To reproduce:", textwrap.indent(script, "    ")]
        return "\n".join(
            [f"[{self.check}] {self.call}: {self.problem}", *(textwrap.indent(x, "  ") for x in lines)]
        )


def _shortened(line: str) -> str:
    return line if len(line) <= _MAX_LINE else f"{line[:200]} ...  # cut short: --json has it whole"


@dataclass
class Report:
    """The result for one operator on one device type.

    `varied` counts the calls that hypothesis drew, and `discarded` the variations that were refused. `cases`
    counts each placement of a call that was checked, and `decomposed` those that a decomposition took. `rows`
    are those of the examples, other than all-Replicate. `checked` counts the slower checks by name.
    `unchecked` says what no case checked and why, and `hints` lists those that narrowed the search.
    """

    op_type: str
    plugin: str
    device: str
    examples: int = 0
    varied: int = 0
    cases: int = 0
    discarded: int = 0
    rows: int = 0
    rows_reached: int = 0
    decomposed: int = 0
    seconds: float = 0.0
    skipped: str | None = None
    checked: dict[str, int] = field(default_factory=dict)
    unchecked: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    @property
    def status(self) -> Literal["passed", "failed", "skipped"]:
        return "failed" if self.failures else "skipped" if self.skipped else "passed"

    def to_json(self) -> dict[str, object]:
        return {"status": self.status, **asdict(self)}

    def __str__(self) -> str:
        counts = f"{self.cases} cases, {self.discarded} discarded, {self.rows_reached} of {self.rows} rows"
        details = [
            *([f"hints: {', '.join(self.hints)}"] if self.hints else []),
            *(f"not checked: {what}" for what in self.unchecked),
            *(f"note: {note}" for note in self.notes),
            *map(str, self.failures),
        ]
        head = f"{self.op_type} on {self.device} {self.status}: {self.skipped or counts}"
        return "\n".join([head, *(textwrap.indent(detail, "  ") for detail in details)])
