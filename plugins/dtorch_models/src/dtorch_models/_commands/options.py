"""Reading options as people type them, and the limits on them. It needs no torch."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import click

from dtorch_models._common.meshes import MESH_DIMS

MOST_PLANNED_DEVICES = 16384
MOST_RUN_DEVICES = 256  # of one host
LONGEST_RING = 256  # each of its devices meets every other, in each layer
MOST_LAYERS = 1024
MOST_TOKENS = 2**24  # in a row
MOST_ROWS = 2**20
MOST_MICRO_BATCHES = 1024

_DTYPES = {
    "float32": ("fp32", "f32", "float"),
    "bfloat16": ("bf16",),
    "float16": ("fp16", "f16", "half"),
    "auto": (),
}
_PREFIXES = {"k": 1, "m": 2, "g": 3, "t": 4}


def dtype_name(text: str) -> str | None:
    """torch's name for a dtype that weights commonly have, or "auto"."""
    word = text.strip().lower().removeprefix("torch.")
    return next((name for name, others in _DTYPES.items() if word in (name, *others)), None)


def parse_dtype(ctx: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    """`auto` leaves the choice to the command."""
    if text is not None and dtype_name(text) is None:
        raise click.BadParameter(f"expected one of {', '.join(_DTYPES)}, or bf16, fp16 or fp32; got {text!r}")
    return None if text is None or dtype_name(text) == "auto" else dtype_name(text)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\s,;]+", re.sub(r"\s*[=:]\s*", "=", text.lower()))


def parse_mesh(ctx: click.Context, parameter: click.Parameter, text: str | None) -> dict[str, int] | None:
    if text is None:
        return None
    found = [re.fullmatch(rf"({'|'.join(MESH_DIMS)})=?([1-9][0-9]{{0,8}})", word) for word in _words(text)]
    sizes = {match[1]: int(match[2]) for match in found if match}
    if len(sizes) < len(found) or not sizes:
        raise click.BadParameter(
            f"expected some of {', '.join(MESH_DIMS)}, once each, with sizes from 1, as in dp=2,tp=4; "
            f"got {text!r}"
        )
    if (count := math.prod(sizes.values())) > MOST_PLANNED_DEVICES:
        raise click.BadParameter(
            f"{text!r} makes {count:,} devices, and the most is {MOST_PLANNED_DEVICES:,}"
        )
    if sizes.get("ring", 1) > LONGEST_RING:
        raise click.BadParameter(f"{text!r} has a ring of {sizes['ring']:,}, and the most is {LONGEST_RING}")
    return sizes


def parse_dims(ctx: click.Context, parameter: click.Parameter, text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(_words(text)))
    if not names or not set(names) <= set(MESH_DIMS):
        raise click.BadParameter(f"expected some of {', '.join(MESH_DIMS)}, as in dp,tp; got {text!r}")
    return names


def parse_bytes(ctx: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    """Bytes, or bytes a second. A bare number is in GB, and a network's rate may be in bits."""
    if text is None:
        return None
    pattern = r"([0-9]*\.?[0-9]+(?:e[+-]?[0-9]{1,2})?)\.?\s*(?:([kmgt])(i?)(b|bit)?(/s|ps)?)?"
    if match := re.fullmatch(pattern, text.strip().rstrip(","), re.IGNORECASE):
        number, prefix, binary, unit, rate = match.groups(default="")
        bits = unit.lower() == "bit" or (unit == "b" and (rate == "ps" or bool(rate and prefix.isupper())))
        value = float(number) * (1024 if binary else 1000) ** _PREFIXES[prefix.lower() or "g"]
        if 0 < value < 1e18:
            return float(value / (8 if bits else 1))
    raise click.BadParameter(f"expected a positive number, as in 80, 80GB or 74.5GiB; got {text!r}")


class Count(click.IntRange):
    """From 1 to `most`. Commas may group its digits."""

    def __init__(self, most: int | None = None) -> None:
        super().__init__(1, most)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        if isinstance(value, str) and re.fullmatch(r"\s*(\d+|\d{1,3}(,\d{3})+),?\s*", value):
            value = value.replace(",", "")
        return int(super().convert(value, param, ctx))


def check_layers(config: Mapping[str, object]) -> None:
    """Of a config.json, and the configs inside it."""
    for name, value in config.items():
        if isinstance(value, dict):
            check_layers(value)
        elif type(value) is int and value > MOST_LAYERS and re.search(r"(layers|n_layer|num_blocks)$", name):
            raise click.ClickException(f"the config's {name} is {value:,}, and the most is {MOST_LAYERS:,}")
