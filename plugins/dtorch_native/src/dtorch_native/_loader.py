"""Build the pack's extension module at first use, and load it."""

from __future__ import annotations

import importlib.util
import os
import sysconfig
import threading
from pathlib import Path
from types import ModuleType

from dtorch_native import _instruction_sets
from dtorch_native._cache import Build, BuildError, Library, torch_compile_flags, torch_link_flags

SOURCES = Path(__file__).parent / "csrc"
_PYTHON_HEADERS = Path(sysconfig.get_path("include"))

_lock = threading.Lock()
_build: Build | None = None
_module: ModuleType | None = None
_problem: str | None = None


def module_library() -> Library:
    """The extension module. Only module.cpp includes torch's headers, which are slow to parse."""
    units = {path: ["-O2"] for path in sorted(SOURCES.glob("*.cpp"))}
    units[SOURCES / "module.cpp"] = ["-O1", *torch_compile_flags(), f"-isystem{_PYTHON_HEADERS}"]
    units[SOURCES / "mailbox.cpp"] = ["-O3", "-fwrapv", *torch_compile_flags()]  # for the 16-bit types alone
    headers = [*sorted(SOURCES.glob("*.h")), SOURCES / "kernels/api.h"]
    return Library("module", units, headers, [*torch_link_flags(), "-ltorch_python", "-ldl"])


def kernel_flags(instruction_set: str) -> list[str]:
    """The compiler's flags for the vector kernels. They allow no fused multiply-add but the source's own."""
    own = _instruction_sets.INSTRUCTION_SETS[instruction_set].flags.split()
    return ["-O2", "-ffp-contract=off", "-fno-math-errno", *own]


def kernels_library(instruction_set: str) -> Library:
    """The vector kernels for one instruction set."""
    folder = SOURCES / "kernels"
    units = {folder / "kernels.cpp": kernel_flags(instruction_set)}
    return Library(f"kernels-{instruction_set}", units, sorted(folder.glob("*.h")))


def _start() -> None:
    global _build, _problem
    if _build is None and _module is None and _problem is None:
        no_headers = f"Python's headers are not in {_PYTHON_HEADERS}: install python3-dev"
        try:
            libraries = [module_library(), kernels_library(_instruction_sets.chosen())]
            _build = Build("the native pack", libraries, needs={_PYTHON_HEADERS / "Python.h": no_headers})
        except BuildError as error:
            _problem = str(error)


def _import(path: Path, kernels: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("_dtorch_native", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.use_kernels(os.fsencode(kernels))
    return module


def start() -> None:
    """Begin the build in the background, unless the cache has its result. Returns at once."""
    if _lock.acquire(blocking=False):  # whoever holds the lock has begun it
        try:
            _start()
        finally:
            _lock.release()


def load() -> ModuleType | None:
    """Wait for the extension module. None if it cannot be built or loaded. `problem` then says why."""
    global _build, _module, _problem
    if _module is None:
        with _lock:
            _start()
            if _build is not None:
                try:
                    _module = _import(*_build.wait())
                except BuildError as error:
                    _problem = str(error)
                except ImportError as error:
                    _problem = f"the built library cannot be loaded: {error}"
                _build = None
    return _module


def problem() -> str | None:
    """Why the extension module cannot be built or loaded, or None if it can. Waits for the build."""
    load()
    return _problem


def _after_fork() -> None:
    """A child cannot wait for its parent's build, so it starts its own, which waits for the file lock."""
    global _lock, _build
    _lock, _build = threading.Lock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
