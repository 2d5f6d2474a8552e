"""Shared libraries that are built from C++ sources once, and kept in the user's cache."""

from __future__ import annotations

import hashlib
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from dtorch_native import _compile

_FLAGS = ("-std=c++20", "-fPIC", "-pthread", "-fvisibility=hidden", "-pipe", "-DNDEBUG")
_TORCH = Path(torch.__file__).parent


class BuildError(RuntimeError):
    """Raised when C++ code cannot be built or loaded. The message says why."""


def torch_compile_flags() -> list[str]:
    """The flags that a translation unit needs to include torch's headers."""
    folders = (_TORCH / "include", _TORCH / "include/torch/csrc/api/include")
    return [f"-isystem{folder}" for folder in folders]


def torch_link_flags() -> list[str]:
    """The flags that a library needs to call torch. Torch is loaded first, so there is no rpath."""
    return [f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-lc10"]


def compiler() -> list[str]:
    """The command of the C++ compiler."""
    return _shell_words("CXX") or ["c++"]


def _shell_words(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise BuildError(f"{variable} cannot be split into words: {error}") from None


def _cache_folder() -> Path:
    chosen = os.environ.get("DTORCH_CACHE_DIR") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/dtorch"
    return Path(os.path.expanduser(chosen)).absolute() / "native"


@dataclass(frozen=True)
class Library:
    """A shared library: its translation units with the flags of each, and the headers that they include."""

    name: str
    units: Mapping[Path, Sequence[str]]
    headers: Sequence[Path] = ()
    link_flags: Sequence[str] = ()

    def job(self) -> _compile.Job:
        """The commands that build the library, and its path, which has a hash of all that affects it."""
        command, extra = compiler(), _shell_words("DTORCH_NATIVE_FLAGS")
        inputs = (
            (command, _FLAGS, extra, [list(flags) for flags in self.units.values()], list(self.link_flags)),
            (
                torch.__version__,
                torch.version.git_version,
                sysconfig.get_config_var("SOABI"),
                platform.libc_ver(),
            ),
            [hashlib.sha256(path.read_bytes()).hexdigest() for path in (*self.units, *self.headers)],
        )
        # Without these folders in the key, environments with the same torch share a build.
        text = repr(inputs).replace(str(_TORCH), "").replace(str(Path(__file__).parent), "")
        key = hashlib.sha256(text.encode()).hexdigest()[:20]
        return {
            "library": str(_cache_folder() / f"{self.name}-{key}.so"),
            "units": [
                [*command, *_FLAGS, *flags, *extra, "-c", str(path)] for path, flags in self.units.items()
            ],
            "linker": [*command, "-shared", "-pthread", *extra],
            "link_flags": list(self.link_flags),
        }


class Build:
    """A background build of the libraries that the cache lacks. Raises BuildError if it cannot start."""

    def __init__(
        self, what: str, libraries: Sequence[Library], *, needs: Mapping[Path, str] | None = None
    ) -> None:
        """`needs` maps files that only the compiler reads to the reason to give when one is missing."""
        if sys.platform != "linux":
            raise BuildError(f"native code is built only on Linux, and this is {sys.platform}")
        self._process: subprocess.Popen[bytes] | None = None
        try:
            jobs = [library.job() for library in libraries]
        except OSError as error:
            raise BuildError(f"a source file cannot be read: {error}") from None
        self._paths = [Path(job["library"]) for job in jobs]
        missing = [job for job in jobs if not _compile.is_intact(Path(job["library"]))]
        if not missing:
            return
        if shutil.which(compiler()[0]) is None:
            raise BuildError(
                f"there is no C++ compiler {compiler()[0]!r}: install g++ or clang++, or set CXX"
            )
        for path, reason in (needs or {}).items():
            if not path.exists():
                raise BuildError(reason)
        try:
            _cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            self._errors = tempfile.TemporaryFile(dir=_cache_folder())  # noqa: SIM115 - `wait` closes it
        except OSError as error:
            raise BuildError(f"the cache cannot be written ({error}): set DTORCH_CACHE_DIR") from None
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", _compile.__file__, json.dumps(missing)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                # A preloaded sanitizer is meant for this process, and slows a compiler down.
                env={name: value for name, value in os.environ.items() if name != "LD_PRELOAD"},
                start_new_session=True,  # Ctrl-C in a notebook must not turn into a failed build
            )
        except OSError as error:
            self._errors.close()
            raise BuildError(f"the build cannot be started: {error}") from None
        print(f"dtorch: building {what}, once, in {_cache_folder()}", file=sys.stderr, flush=True)

    def wait(self) -> list[Path]:
        """The paths of the libraries, once they are built. Raises BuildError if the compiler failed."""
        if self._process is not None:
            status = self._process.wait()
            with self._errors:
                self._errors.seek(0)
                stderr = self._errors.read().decode(errors="replace").strip()
            self._process = None
            if not all(map(_compile.is_intact, self._paths)):
                raise BuildError(f"the build failed: {stderr or f'exit status {status}'}")
        return self._paths
