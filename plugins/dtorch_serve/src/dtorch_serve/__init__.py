"""OpenAI's API over a `dm.Engine`, and the commands `dtorch serve` and `dtorch chat`."""

from typing import TYPE_CHECKING

__all__ = ["create_app"]

if TYPE_CHECKING:
    from dtorch_serve._app import create_app
else:

    def __getattr__(name: str) -> object:
        """Import FastAPI only on use, so that the commands check their arguments at once."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from dtorch_serve._app import create_app

        return create_app
