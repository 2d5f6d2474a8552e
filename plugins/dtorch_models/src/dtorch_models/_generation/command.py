"""The arguments of `dtorch generate`. They are checked before torch is imported."""

from __future__ import annotations

from typing import Any

import click

from dtorch_models._generation import native
from dtorch_models._meshes import parse_mesh


@click.command("generate")
@click.argument("model")
@click.option("--prompt", required=True, help="The text to answer or continue.")
@click.option(
    "--mesh", default="tp=1", show_default=True, callback=parse_mesh, help="Such as tp=2 or dp=2,tp=4."
)
@click.option("--max-new-tokens", type=click.IntRange(min=1), default=128, show_default=True)
@click.option(
    "--temperature",
    type=click.FloatRange(min=0),
    default=0.0,
    help="Sample at this temperature; 0 is greedy.",
)
@click.option("--seed", type=click.IntRange(0, 2**64 - 1), help="The seed for sampling.")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), help="By default GPUs, if there are enough.")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    help="By default float32 on CPUs, and the checkpoint's own on GPUs.",
)
@click.option("--executor", help="By default DTORCH_EXECUTOR, or else auto.")
@click.option(
    "--trace",
    type=click.Path(dir_okay=False, writable=True),
    help="Write a timeline of the run to this file, for Perfetto or Chrome.",
)
def command(**options: Any) -> None:
    """Generate text with MODEL, a hub name or a folder, split over a mesh of devices."""
    import dtorch_core as dt

    dt.init(options.pop("executor"))
    if options["device"] != "cuda":
        native.start_build()  # a first run builds while transformers is imported
    from dtorch_models._generation.run import Request, generate

    generate(Request(**options))
