"""The names that pickles from earlier releases hold, and the importer that resolves them.

A pickle names each class and function by its module. A pack lists its own in a `_released.MOVED` of the same
form, which is imported only when one of that pack's modules is asked for and missing.
"""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

# By released module, the modules in which to look for its names today, in order.
MOVED: dict[str, tuple[str, ...]] = {
    "dtorch_core._client": (),
    "dtorch_core._client.call": ("dtorch_core",),
    "dtorch_core._client.capture": (),
    "dtorch_core._client.capture.captured": ("dtorch_core._capture.captured",),
    "dtorch_core._client.creation": ("dtorch_core",),
    "dtorch_core._client.runtime": ("dtorch_core",),
    "dtorch_core._client.tensor": ("dtorch_core",),
    "dtorch_core._client.trace": ("dtorch_core", "dtorch_core._tracing.records"),
    "dtorch_core._execution.spans": ("dtorch_core",),
    "dtorch_core._layout.meta": ("dtorch_core",),
}


class _Importer:
    """The last finder of `sys.meta_path`, so it sees only imports that would fail."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if not package.startswith("dtorch_") or not inner.startswith("_") or inner == "_released":
            return None
        try:
            homes = import_module(f"{package}._released").MOVED[name]
        except (ModuleNotFoundError, KeyError):
            return None
        return ModuleSpec(name, self, loader_state=homes, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        def find(name: str) -> object:
            for home in () if name.startswith("__") else map(import_module, spec.loader_state):
                if hasattr(home, name):
                    return getattr(home, name)
            raise AttributeError(f"module {spec.name!r} has no attribute {name!r}")

        module = ModuleType(spec.name)
        vars(module)["__getattr__"] = find
        return module

    def exec_module(self, module: ModuleType) -> None:
        pass


def install_importer() -> None:
    sys.meta_path.append(_Importer())
