"""The arguments of `dtorch generate`. They are checked before torch is imported."""

from __future__ import annotations

import math
import os
from typing import Any

import click

from dtorch_models._commands.options import Count, parse_dtype, parse_mesh
from dtorch_models._common.limits import MOST_RUN_DEVICES

_COLDEST, _HOTTEST = 1e-5, 1e4


def _text(ctx: click.Context, parameter: click.Parameter, text: str) -> str:
    """Refuse an argument that is not valid UTF-8, on which a tokenizer would fail obscurely."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise click.BadParameter(
            f"character {error.start + 1} is not valid UTF-8: convert the text"
        ) from None
    return text


def _temperature(ctx: click.Context, parameter: click.Parameter, value: float) -> float:
    """Check the temperature. One near 0 becomes 0, which is greedy, since dividing by it would overflow."""
    if not 0 <= value <= _HOTTEST:
        raise click.BadParameter(f"expected a number from 0 to {_HOTTEST:,.0f}, not {value}")
    return value if value >= _COLDEST else 0.0


@click.command("generate")
@click.argument("model", callback=_text)
@click.option("--prompt", required=True, callback=_text, help="The text to answer or continue.")
@click.option(
    "--mesh", default="tp=1", show_default=True, callback=parse_mesh, help="Such as tp=2 or dp=2,tp=4."
)
@click.option("--max-new-tokens", type=Count(), default=128, show_default=True)
@click.option(
    "--temperature",
    callback=_temperature,
    default=0.0,
    help="Sample at this temperature; 0 is greedy.",
)
@click.option("--seed", type=click.IntRange(0, 2**64 - 1), help="The seed for sampling.")
@click.option(
    "--device", type=click.Choice(["cpu", "cuda", "auto"]), help="By default GPUs, if there are enough."
)
@click.option(
    "--dtype",
    callback=parse_dtype,
    help="float32, bfloat16 or float16. By default float32 on CPUs, and the checkpoint's own on GPUs.",
)
@click.option("--executor", help="By default DTORCH_EXECUTOR, or else auto.")
@click.option(
    "--compile/--no-compile", default=True, help="With --no-compile, devices replay each step in Python."
)
@click.option(
    "--trace",
    type=click.Path(dir_okay=False, writable=True),
    help="Write a timeline of the run to this file, for Perfetto or Chrome.",
)
def command(**options: Any) -> None:
    """Generate text with MODEL, a hub name or a folder, split over a mesh of devices."""
    count, executor = (
        math.prod(options["mesh"].values()),
        options["executor"] or os.environ.get("DTORCH_EXECUTOR"),
    )
    if count > MOST_RUN_DEVICES and str(executor).strip().lower() != "cluster":
        raise click.UsageError(
            f"--mesh makes {count:,} devices, and the most on one host is {MOST_RUN_DEVICES}"
        )
    if options["device"] == "auto":
        options["device"] = None
    import dtorch_core as dt

    dt.init(options.pop("executor"))
    if options["device"] != "cuda":
        from dtorch_models._generation import native

        native.start_build()  # a first run builds while transformers is imported
    from dtorch_models._commands.generate_run import Request, generate

    generate(Request(**options))
