"""DTorch: PyTorch across many devices from one ordinary Python process."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dtorch_core import _released

_released.install_importer()

if TYPE_CHECKING:
    from dtorch_core._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        """Import torch only when a name is first used. `__all__` is one of them."""
        if (name.startswith("_") and name != "__all__") or name in ("cli", "extend", "hookspecs"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        api = import_module("dtorch_core._api")
        globals().update({public: getattr(api, public) for public in api.__all__}, __all__=api.__all__)
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))
