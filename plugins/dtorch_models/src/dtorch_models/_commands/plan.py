"""The arguments of `dtorch plan`. They are checked before torch is imported."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from dtorch_models._commands.options import (
    Count,
    parse_bytes,
    parse_dims,
    parse_dtype,
    parse_mesh,
    quantize_option,
)
from dtorch_models._commands.progress import progress
from dtorch_models._common import limits
from dtorch_models._common.dtypes import dtype_name
from dtorch_models._sizing.gpus import GPUS
from dtorch_models._sizing.optimizers import OPTIMIZERS

_TRAINING_OPTIONS = ("optimizer", "mixed_precision", "checkpointing", "lora", "lora_targets")


class _Words(click.Choice[str]):
    """A choice whose words may be joined by a dash, an underscore or a space, in any letter case."""

    def normalize_choice(self, choice: object, ctx: click.Context | None) -> str:
        return "-".join(re.findall("[^-_ ]+", str(choice).lower()))


def _parse_half(ctx: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    if text is not None and dtype_name(text) not in ("bfloat16", "float16"):
        raise click.BadParameter(f"expected bf16 or fp16; got {text!r}")
    return text and dtype_name(text)


def _parse_names(ctx: click.Context, parameter: click.Parameter, text: str | None) -> tuple[str, ...] | None:
    return tuple(re.findall(r"[^\s,;]+", text or "")) or None


def _check_training(train: bool, options: dict[str, Any]) -> None:
    """Refuse options that would have no effect."""
    source = click.get_current_context().get_parameter_source
    for name in ("work", "quantize") if train else _TRAINING_OPTIONS:
        if source(name) is not ParameterSource.DEFAULT:
            fault = "is for inference: leave it out with --train" if train else "needs --train"
            raise click.UsageError(f"--{name.replace('_', '-')} {fault}")
    if options["lora_targets"] and not options["lora"]:
        raise click.UsageError("--lora-targets needs a rank, as in --lora 16")


def _check_local_config(model: str, subfolder: str) -> None:
    """Apply the limits before torch is imported. An unreadable file is reported later, by the sizer."""
    path, config = Path(os.path.expanduser(model)), None
    with suppress(OSError, ValueError, RecursionError):
        config = json.loads((path if path.is_file() else path / subfolder / "config.json").read_bytes())
    if isinstance(config, dict):
        limits.check_layers(config)


@click.command("plan", context_settings={"show_default": True})
@click.argument("model")
@click.option("--mesh", callback=parse_mesh, help="Such as tp=8,pp=2.")
@click.option("--devices", type=Count(limits.MOST_PLANNED_DEVICES), help="Rank the meshes of this many.")
@click.option(
    "--dims", default="dp,fsdp,ep,tp,pp", callback=parse_dims, help="The dims that --devices tries."
)
@click.option("--batch", type=Count(limits.MOST_ROWS), default=1)
@click.option("--seq", type=Count(limits.MOST_TOKENS), help="By default 2048, or the model's limit if less.")
@click.option(
    "--work",
    type=click.Choice(["forward", "prefill", "decode"]),
    default="forward",
    help="A plain call, one that keeps only the last logits, or one more token after that.",
)
@click.option("--train", is_flag=True, help="Size a training step: forward, backward and the optimizer's.")
@click.option("--optimizer", type=_Words(list(OPTIMIZERS)), default="adamw")
@click.option(
    "--mixed-precision", callback=_parse_half, help="bf16 or fp16: autocast, by default over float32 weights."
)
@click.option("--checkpointing", is_flag=True, help="Compute each layer's activations again in the backward.")
@click.option("--lora", type=Count(limits.MOST_ROWS), metavar="RANK", help="Train only a LoRA adapter.")
@click.option(
    "--lora-targets", callback=_parse_names, help="Such as q_proj,v_proj or all-linear. By default peft's."
)
@click.option("--micro-batches", type=Count(limits.MOST_MICRO_BATCHES), default=1, help="For a mesh with pp.")
@click.option(
    "--dtype",
    callback=parse_dtype,
    help="float32, bfloat16 or float16. By default, or with auto, the config's, or else float32.",
)
@quantize_option
@click.option("--gpu", type=_Words(list(GPUS)), default="h100")
@click.option("--memory", callback=parse_bytes, help="GB a device, in place of the GPU's.")
@click.option("--host-size", type=Count(), default=8, help="GPUs on each host.")
@click.option("--network", default="50", callback=parse_bytes, help="GB/s for each GPU between hosts.")
@click.option("--subfolder", default="", help="Where config.json is, as in a diffusers pipeline.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    mesh: dict[str, int] | None,
    devices: int | None,
    dims: tuple[str, ...],
    train: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Size MODEL on a dry run, with no weights and no GPU. It is a hub name, a folder or a config.json."""
    if (mesh is None) == (devices is None):
        raise click.UsageError("give either --mesh, as in --mesh tp=8,pp=2, or --devices, as in --devices 16")
    if options["micro_batches"] > 1 and "pp" not in (mesh or dims):
        raise click.UsageError("--micro-batches needs a pp dim")
    _check_training(train, options)
    if train and mesh and options["batch"] < (replicas := mesh.get("dp", 1) * mesh.get("fsdp", 1)):
        click.echo(
            f"Warning: --batch is the whole batch, so with fewer than {replicas} rows some devices get none",
            err=True,
        )
    _check_local_config(options["model"], options["subfolder"])
    from dtorch_models._sizing.report import as_text
    from dtorch_models._sizing.sizer import Request, Sizer
    from dtorch_models._sizing.training import Training

    training = Training(**{name: options.pop(name) for name in _TRAINING_OPTIONS})
    if training.mixed_precision:
        options["dtype"] = options["dtype"] or "float32"
    sizer = Sizer(Request(**options, training=training if train else None))
    with progress(sizer.status):
        report = sizer.size(mesh) if mesh else sizer.rank(devices or 1, dims)
    click.echo(json.dumps(report, indent=2) if as_json else as_text(report))
