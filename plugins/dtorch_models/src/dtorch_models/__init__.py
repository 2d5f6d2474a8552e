"""Run unmodified models across a mesh whose dims are named `dp` and `tp`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["from_pretrained", "full_state_dict", "parallelize"]

if TYPE_CHECKING:
    from dtorch_models._loading import from_pretrained
    from dtorch_models._parallelize import parallelize
    from dtorch_models._saving import full_state_dict
else:

    def __getattr__(name: str) -> Any:
        """Import torch and transformers only on use, so that the command checks its arguments at once."""
        modules = {"from_pretrained": "_loading", "full_state_dict": "_saving", "parallelize": "_parallelize"}
        if name not in modules:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{modules[name]}"), name)
