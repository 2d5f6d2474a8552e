"""`dtorch check`."""

from __future__ import annotations

import gc
import json
import sys
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain

import click

import dtorch_core as dt
from dtorch_testing._api import Check, checks
from dtorch_testing._report import Failure, Report
from dtorch_testing._suggest import Suggestion, suggest_rows
from dtorch_testing._workers import Crash, run_in_workers, without_torch_warnings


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
@click.option(
    "--jobs",
    "-j",
    type=click.IntRange(min=0),
    default=1,
    metavar="N",
    help="Processes that check on the CPU. Default: 1. With 0 this one does, as a debugger needs.",
)
@click.option("--suggest", is_flag=True, help="Also search for sound rows that an operator lacks.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    targets: Sequence[str],
    device: str | None,
    examples: int | None,
    seed: int,
    no_shrink: bool,
    jobs: int,
    suggest: bool,
    as_json: bool,
) -> int:
    """Check that operators give on any placements what they give on one device.

    Name plugins or op_types; by default all operators are checked. Exits with 1 on a failure.
    """
    todo = checks(*targets, device=device, examples=examples, seed=seed, shrink=not no_shrink)
    if not todo:
        raise click.ClickException("no operator is installed, so there is nothing to check")
    gc.freeze()  # so that no collection walks torch's own objects
    click.get_current_context().call_on_close(gc.unfreeze)
    done: dict[Check, Report] = {}
    suggestions: dict[str, list[Suggestion]] = {}

    def run(check: Check) -> tuple[Report, list[Suggestion] | None]:
        with without_torch_warnings():
            report = check.run()
        if not suggest or report.status != "passed" or report.op_type in suggestions:
            return report, None
        return report, suggest_rows(check.operator, device=check.device, seed=seed)

    forked = [check for check in todo if jobs and check.device == "cpu"]  # CUDA does not survive a fork
    outcomes = chain(
        run_in_workers(run, forked, jobs), ((check, run(check)) for check in todo if check not in forked)
    )
    bar = click.progressbar(
        outcomes,
        length=len(todo),
        file=sys.stderr,
        show_pos=True,
        item_show_func=lambda outcome: outcome and str(outcome[0]),
        hidden=not sys.stderr.isatty(),
    )
    with bar:
        for check, outcome in bar:
            done[check], rows = (_crashed(check, outcome), None) if isinstance(outcome, Crash) else outcome
            if rows is not None:
                suggestions[check.operator.op_type] = rows
    reports = [done[check] for check in todo]
    if as_json:
        found = {op_type: [asdict(each) for each in rows] for op_type, rows in suggestions.items()}
        result = {"seed": seed, "reports": [report.to_json() for report in reports]}
        click.echo(json.dumps(result | ({"suggestions": found} if suggest else {}), indent=2))
    else:
        _print(reports, suggestions, seed)
    return int(any(report.failures for report in reports))


def _crashed(check: Check, crash: Crash) -> Report:
    op_type, plugin = check.operator.op_type, dt.OperatorFactory.default().plugin_of(check.operator)
    problem = f"the process ended with {crash.cause}; check_input must refuse a call that crashes its kernel"
    failure = Failure("crash", op_type, problem, values=[f"last call: {crash.trail}"] if crash.trail else [])
    return Report(op_type, plugin, check.device, failures=[failure])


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
