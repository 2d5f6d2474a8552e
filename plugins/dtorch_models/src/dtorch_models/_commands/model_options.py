"""The arguments that say which model a command runs, and where. They are checked before torch is imported."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import sys
from collections.abc import Callable
from typing import Any

import click

import dtorch_core as dt
from dtorch_models._commands.options import check_text, parse_dtype, parse_mesh, quantize_option
from dtorch_models._common.limits import MOST_RUN_DEVICES

_OPTIONS = [
    click.argument("model", callback=check_text),
    click.option(
        "--mesh", default="tp=1", show_default=True, callback=parse_mesh, help="Such as tp=2 or dp=2,tp=4."
    ),
    click.option(
        "--device", type=click.Choice(["cpu", "cuda", "auto"]), help="By default GPUs, if there are enough."
    ),
    click.option(
        "--dtype",
        callback=parse_dtype,
        help="float32, bfloat16 or float16. By default float32 on CPUs, and the checkpoint's own on GPUs.",
    ),
    quantize_option,
    click.option("--executor", help="By default DTORCH_EXECUTOR, or else auto."),
]


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """For a pack's command: `MODEL`, `--mesh` and the other options with which `dtorch generate` loads it."""

    model: str
    mesh: dict[str, int]
    device: str | None
    dtype: str | None
    quantize: str | None
    executor: str | None

    @classmethod
    def add(cls, command: Callable[..., None]) -> Callable[..., None]:
        """Decorate a click command's function with them. Its first argument is then a ModelOptions."""

        @functools.wraps(command)
        def gathering(**options: Any) -> None:
            own = cls(**{field.name: options.pop(field.name) for field in dataclasses.fields(cls)})
            count, executor = math.prod(own.mesh.values()), own.executor or os.environ.get("DTORCH_EXECUTOR")
            if count > MOST_RUN_DEVICES and str(executor).strip().lower() != "cluster":
                raise click.UsageError(
                    f"--mesh makes {count:,} devices, and the most on one host is {MOST_RUN_DEVICES}"
                )
            command(own, **options)

        return functools.reduce(lambda function, option: option(function), reversed(_OPTIONS), gathering)

    def load(self) -> tuple[Any, Any, dt.DeviceMesh]:
        """Start the runtime, and return the distributed model, its tokenizer and its mesh."""
        name = os.path.expanduser(self.model)
        if name.startswith((".", os.sep)) and not os.path.isdir(name):
            raise click.ClickException(f"cannot load the model {self.model!r}: there is no such folder")
        dt.init(self.executor)
        if self.device != "cuda":
            from dtorch_models._generation import native

            native.start_build()  # a first run builds while transformers is imported
        import torch
        import transformers

        from dtorch_models._api.from_pretrained import from_pretrained
        from dtorch_models._compat import drop_vocabulary_copy

        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        device = self.device or "auto"
        if device == "auto":
            device = "cuda" if torch.cuda.device_count() >= math.prod(self.mesh.values()) else "cpu"
        mesh = dt.init_device_mesh(device, tuple(self.mesh.values()), mesh_dim_names=tuple(self.mesh))
        dtype = self.dtype or ("float32" if device == "cpu" else "auto")
        try:
            model = from_pretrained(name, mesh, dtype=dtype, quantize=self.quantize)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        except Exception as error:  # the hub client, safetensors and tokenizers each raise types of their own
            raise click.ClickException(f"cannot load the model {self.model!r}: {error}") from error
        if not model.can_generate():
            raise click.ClickException(
                f"{self.model!r} is a {type(model).__name__}, which does not generate text"
            )
        drop_vocabulary_copy(tokenizer)
        return model, tokenizer, mesh
