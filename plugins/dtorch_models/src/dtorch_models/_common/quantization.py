"""The names of quantization schemes, and the pack that serves them. The commands use this without torch."""

from __future__ import annotations

from collections.abc import Iterable
from importlib.util import find_spec

import dtorch_core as dt

SCHEMES = ("int8", "int4")
CODES = "weight_codes"  # the parameter of a quantized layer, `[outputs, inputs]` with 1 or 2 inputs in a byte
_DEQUANTIZED = ("fp8", "mxfp4")  # transformers loads these as floats where it has no kernel for them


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


def check_library_scheme(config: object, *, loaded: bool = True) -> None:
    """Raise InputError if a library's `quantization_config` keeps weights in a scheme not torchao's."""
    options = config if isinstance(config, dict) else getattr(config, "__dict__", {})
    method = options.get("quant_method", "bitsandbytes" if "load_in_8bit" in options else None)
    name = getattr(method, "value", method)
    if name not in (None, "torchao") and (loaded or not (name in _DEQUANTIZED or options.get("dequantize"))):
        raise dt.InputError(
            f"weights that {name} has quantized cannot be distributed. "
            'Load the float model with quantize="int8" or "int4", or quantize it with torchao'
        )


def check_unquantized(names: Iterable[str]) -> None:
    """Raise InputError if a state that is to be saved for another library has a quantized layer."""
    if any(name.rpartition(".")[2] == CODES for name in names):
        raise dt.InputError(
            "save_pretrained cannot write quantized weights. Keep the checkpoint that they came from, which "
            "loads to the same values again. Save an adapter with peft's own save_pretrained"
        )
