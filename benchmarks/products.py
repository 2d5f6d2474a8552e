"""The limit of decoding SmolLM2-135M: its bare matrix-vector products, timed by products.c."""

import os
import platform
import shlex
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from timing import Timers

from models import smol_config

NAME, STEPS = "the bare products", 50


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    """Kept until this process ends."""
    return tempfile.TemporaryDirectory(prefix="dtorch-products-")


def _build() -> Path:
    program = Path(_folder().name, "products")
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    flags = ["-O3", native, "-ffast-math", "-Wall", "-Wextra", "-pthread"]
    compiler = shlex.split(os.environ.get("CC", "cc"))
    subprocess.run([*compiler, *flags, Path(__file__).with_suffix(".c"), "-o", program], check=True)
    return program


def _timers(work: str, program: Path, kinds: list[str]) -> Timers:
    config = smol_config()
    sizes = [
        config.num_hidden_layers,
        config.hidden_size,
        config.intermediate_size,
        config.num_key_value_heads * config.head_dim,
        config.vocab_size,
    ]

    def run(kind: str) -> tuple[float, Any]:
        arguments = [getattr(torch, kind).itemsize, torch.get_num_threads(), STEPS, *sizes]
        return float(subprocess.check_output([program, *map(str, arguments)])), None

    return {(work, kind): partial(run, kind) for kind in kinds}


def contenders(work: str, kinds: list[str]) -> dict[str, tuple[Any, ...]]:
    """With weights of each kind, for `measure_apart`; int8 has int8 inputs. Empty if it cannot be built."""
    try:
        program = _build()
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"Skipped {NAME}: {error}\n")
        return {}
    return {NAME: (partial(_timers, work, program, kinds),)}
