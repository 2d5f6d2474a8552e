"""The options of the executors and of the worker command, with the environment variables behind them."""

from __future__ import annotations

import codecs
import math
import os
import re
from contextlib import suppress
from pathlib import Path

import dtorch_core as dt

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 29600
_MIN_SECRET_CHARS = 16


def find_secret(path: str | os.PathLike[str] | None) -> bytes:
    """The secret in the file `path`, or else in the file DTORCH_SECRET_FILE, or else in DTORCH_SECRET."""
    advice = "Make one with: (umask 077; python -c 'import secrets; print(secrets.token_hex())' > FILE)"
    if path := path or os.environ.get("DTORCH_SECRET_FILE"):
        try:
            secret = Path(path).expanduser().read_bytes().removeprefix(codecs.BOM_UTF8).strip()
        except OSError as error:
            raise dt.InputError(f"cannot read the secret file {path}: {error.strerror}") from None
    elif not (secret := os.environb.get(b"DTORCH_SECRET", b"").strip()):
        raise dt.InputError(f"a cluster needs a secret: set DTORCH_SECRET_FILE or DTORCH_SECRET. {advice}")
    if len(secret) < _MIN_SECRET_CHARS:
        raise dt.InputError(f"the secret must have at least {_MIN_SECRET_CHARS} characters. {advice}")
    return secret


def seconds(name: str, value: float | str | None, default: float) -> float:
    """A duration: the option `name`, or else the variable DTORCH_NAME, or else the default."""
    given = os.environ.get(f"DTORCH_{name.upper()}") or default if value is None else value
    number = re.sub(r"(?i)(?<=[0-9.])\s*s(ec(onds?)?)?\s*$", "", given) if isinstance(given, str) else given
    with suppress(TypeError, ValueError):
        if math.isfinite(found := float(number)) and 0.1 <= found <= 6000:
            return found
    raise dt.InputError(f"{name} must be from 0.1 to 6000 seconds, not {given!r}")


def switch(name: str, value: bool | None) -> bool:
    """An on/off setting: the option `name`, or else the variable DTORCH_NAME, or else off."""
    text = os.environ.get(f"DTORCH_{name.upper()}", "").strip().lower()
    return text not in ("", "0", "false", "off", "no") if value is None else value
