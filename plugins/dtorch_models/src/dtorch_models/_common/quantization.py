"""The names of quantization schemes, and the pack that serves them. The commands use this without torch."""

from __future__ import annotations

from importlib.util import find_spec

import dtorch_core as dt

SCHEMES = ("int8", "int4")


def require_pack(need: str) -> None:
    if not find_spec("dtorch_ops_quantized"):
        raise dt.InputError(
            f"{need} needs the pack dtorch-ops-quantized: install it from the same place as dtorch-core"
        )


def checked_scheme(given: object) -> str | None:
    """The value of `quantize` as one of SCHEMES, or None. Raises InputError if it cannot be served."""
    name = str(given).lower().strip().removeprefix("torch.")
    if given is False or name == "none":
        return None
    if name not in SCHEMES:
        raise dt.InputError(f"the schemes of quantization are {' and '.join(SCHEMES)}, not {given!r}")
    require_pack(f"quantizing to {name}")
    return name
