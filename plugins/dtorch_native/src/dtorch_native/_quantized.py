"""The product on quantized weights. Few programs need it, so it is a library of its own."""

from __future__ import annotations

import threading
import warnings
from functools import cache

from dtorch_native import _loader
from dtorch_native._cache import BuildError
from dtorch_native._custom_ops import load_ops

SOURCES = _loader.SOURCES / "quantized"

_lock = threading.Lock()


@cache
def _build() -> bool:
    try:
        load_ops("quantized", sorted(SOURCES.iterdir()), vectors=True)
    except BuildError as error:
        warnings.warn(f"quantized products run several times slower, since {error}", stacklevel=1)
        return False
    return True


def load() -> bool:
    """Whether the library is loaded. The first call builds it, unless the cache has it."""
    with _lock:
        return _build()
