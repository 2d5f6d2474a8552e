"""The arguments of `dtorch generate`. They are checked before torch is imported."""

from __future__ import annotations

import os
from importlib.util import find_spec
from typing import Any

import click

from dtorch_models._commands.model_options import ModelOptions
from dtorch_models._commands.options import Count, check_text
from dtorch_models._common.limits import HOTTEST


def _temperature(ctx: click.Context, parameter: click.Parameter, value: float) -> float:
    if not 0 <= value <= HOTTEST:
        raise click.BadParameter(f"expected a number from 0 to {HOTTEST:,.0f}, not {value}")
    return value


def _check_timeline(path: str) -> None:
    """A bad path fails now, and not after the run."""
    if not find_spec("dtorch_ops_system"):
        raise click.ClickException("--trace needs the pack dtorch-ops-system")
    if not os.access(os.path.dirname(path) or ".", os.W_OK):
        raise click.ClickException(
            f"cannot write the timeline to {path!r}: its folder is missing or read-only"
        )


@click.command("generate")
@ModelOptions.add
@click.option("--prompt", required=True, callback=check_text, help="The text to answer or continue.")
@click.option("--max-new-tokens", type=Count(), default=128, show_default=True)
@click.option(
    "--temperature",
    callback=_temperature,
    default=0.0,
    help="Sample at this temperature; 0 is greedy.",
)
@click.option("--seed", type=click.IntRange(0, 2**64 - 1), help="The seed for sampling.")
@click.option(
    "--compile/--no-compile", default=True, help="With --no-compile, devices replay each step in Python."
)
@click.option(
    "--trace",
    type=click.Path(dir_okay=False, writable=True),
    help="Write a timeline of the run to this file, for Perfetto or Chrome.",
)
def command(source: ModelOptions, **options: Any) -> None:
    """Generate text with MODEL, a hub name or a folder, split over a mesh of devices."""
    if options["trace"] is not None:
        _check_timeline(options["trace"])
    loaded = source.load()
    from dtorch_models._commands.generate_run import Request, generate

    generate(Request(**options), *loaded)
