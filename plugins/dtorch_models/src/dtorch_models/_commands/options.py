"""click callbacks that read options as people type them. They need no torch."""

from __future__ import annotations

import math
import re
from typing import Any

import click

import dtorch_core as dt
from dtorch_models._common.dtypes import DTYPE_NAMES, dtype_name
from dtorch_models._common.limits import LONGEST_RING, MOST_PLANNED_DEVICES
from dtorch_models._common.meshes import MESH_DIMS
from dtorch_models._common.quantization import SCHEMES, checked_scheme

_PREFIXES = {"k": 1, "m": 2, "g": 3, "t": 4}


def check_text(ctx: click.Context, parameter: click.Parameter, text: str) -> str:
    """Refuse an argument that is not valid UTF-8, on which a tokenizer would fail obscurely."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise click.BadParameter(
            f"character {error.start + 1} is not valid UTF-8: convert the text"
        ) from None
    return text


def parse_dtype(ctx: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    """torch's name for the dtype, or None for `auto`, which leaves the choice to the command."""
    if text is not None and dtype_name(text) is None:
        raise click.BadParameter(
            f"expected one of {', '.join(DTYPE_NAMES)}, or bf16, fp16 or fp32; got {text!r}"
        )
    return None if text is None or dtype_name(text) == "auto" else dtype_name(text)


def _parse_scheme(ctx: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    try:
        return checked_scheme(text)
    except dt.InputError as error:
        raise click.BadParameter(str(error)) from None


quantize_option = click.option(
    "--quantize",
    callback=_parse_scheme,
    metavar="|".join(SCHEMES),
    help="Hold the weights in 8 or 4 bits, which changes the results a little.",
)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\s,;]+", re.sub(r"\s*[=:]\s*", "=", text.lower()))


def parse_mesh(ctx: click.Context, parameter: click.Parameter, text: str | None) -> dict[str, int] | None:
    """The size of each dim, from such as "dp=2,tp=4"."""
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
    """Names of mesh dims, from such as "dp,tp"."""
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
    """An integer option from 1 to `most`. Commas may group its digits."""

    name = "integer"

    def __init__(self, most: int | None = None) -> None:
        super().__init__(1, most)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        if isinstance(value, str) and re.fullmatch(r"\s*(\d+|\d{1,3}(,\d{3})+),?\s*", value):
            value = value.replace(",", "")
        return int(super().convert(value, param, ctx))
