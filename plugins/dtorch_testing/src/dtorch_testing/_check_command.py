"""`dtorch check`."""

from __future__ import annotations

import faulthandler
import gc
import json
import os
import re
import sys
import tempfile
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

import click

from dtorch_testing._api import checks
from dtorch_testing._report import Report
from dtorch_testing._suggest import Suggestion, suggest_rows

_TORCH_WARNING = re.compile(rb"\[W\d+ ")


@click.command()
@click.argument("targets", metavar="[PLUGIN_OR_OP]...", nargs=-1)
@click.option(
    "--device", type=click.Choice(["cpu", "cuda"]), help="Default: cpu, and cuda if there is a GPU."
)
@click.option(
    "--examples",
    type=click.IntRange(min=0),
    metavar="N",
    help="Varied calls for each operator. Default: 100, or one for each of its examples if that is more.",
)
@click.option("--seed", type=int, default=0, show_default=True, help="The same seed gives the same cases.")
@click.option("--no-shrink", is_flag=True, help="Report an operator's first failure as it was found.")
@click.option("--suggest", is_flag=True, help="Also search for sound rows that an operator lacks.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    targets: Sequence[str],
    device: str | None,
    examples: int | None,
    seed: int,
    no_shrink: bool,
    suggest: bool,
    as_json: bool,
) -> int:
    """Check that operators give on any placements what they give on one device.

    Name plugins or op_types; by default all operators are checked. Exits with 1 on a failure.
    """
    todo = checks(*targets, device=device, examples=examples, seed=seed, shrink=not no_shrink)
    if not todo:
        raise click.ClickException("no operator is installed, so there is nothing to check")
    gc.freeze()  # or an eighth of the time goes into collections that walk torch's own objects
    click.get_current_context().call_on_close(gc.unfreeze)
    reports: list[Report] = []
    suggestions: dict[str, list[Suggestion]] = {}
    bar = click.progressbar(
        todo,
        file=sys.stderr,
        show_pos=True,
        item_show_func=lambda check: check and str(check),
        hidden=not sys.stderr.isatty(),
    )
    with bar:
        for check in bar:
            with _without_torch_warnings():
                reports.append(report := check.run())
            if suggest and report.status == "passed" and report.op_type not in suggestions:
                suggestions[report.op_type] = suggest_rows(check.operator, device=check.device, seed=seed)
    if as_json:
        found = {op_type: [asdict(each) for each in rows] for op_type, rows in suggestions.items()}
        result = {"seed": seed, "reports": [report.to_json() for report in reports]}
        click.echo(json.dumps(result | ({"suggestions": found} if suggest else {}), indent=2))
    else:
        _print(reports, suggestions, seed)
    return int(any(report.failures for report in reports))


@contextmanager
def _without_torch_warnings() -> Iterator[None]:
    """Torch's C++ warns straight on stderr of the odd calls that the kit makes on purpose. Keep the rest."""
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        faulthandler.enable(stderr)  # a kernel that crashes the process is at least named
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            faulthandler.enable(2)
            held.seek(0)
            stderr.writelines(line for line in held if not _TORCH_WARNING.match(line))


def _print(reports: Sequence[Report], suggestions: dict[str, list[Suggestion]], seed: int) -> None:
    ran = [report for report in reports if not report.skipped]
    table = [("OPERATOR", "DEVICE", "CASES", "DISCARDED", "ROWS", "SECONDS", "RESULT")] + [
        (
            r.op_type,
            r.device,
            str(r.cases),
            str(r.discarded),
            f"{r.rows_reached}/{r.rows}",
            f"{r.seconds:.1f}",
            r.status,
        )
        for r in ran
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    for report in ran:
        if report.failures or report.notes or report.unchecked or report.hints:
            click.echo(f"\n{report}")
    for op_type, found in suggestions.items():
        click.echo(f"\nRows that {op_type} lacks:" if found else f"\nFound no row that {op_type} lacks.")
        for suggestion in found:
            click.echo(textwrap.indent(str(suggestion), "    "))
    counts = Counter(report.status for report in reports)
    reasons = Counter(f"on {r.device} ({r.skipped})" for r in reports if r.skipped)
    skipped = "".join(f", {count} skipped {reason}" for reason, count in reasons.items())
    click.echo(
        f"\n{counts['passed']} passed, {counts['failed']} failed{skipped}: "
        f"{sum(r.cases for r in ran)} cases, "
        f"{sum(r.rows_reached for r in ran)} of {sum(r.rows for r in ran)} rows, seed {seed}"
    )
