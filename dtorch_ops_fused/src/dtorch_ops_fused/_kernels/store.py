"""Triton kernels: finding them on disk, having them built, and loading them."""

from __future__ import annotations

import atexit
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dtorch_ops_fused import _compat
from dtorch_ops_fused._kernels.spec import KernelSpec, digest_of

_DAMAGED = (OSError, ValueError, KeyError, TypeError)  # what an absent or damaged record raises
_IDLE_SECONDS = 20  # the compiler's process stays this long for the next kernel, which then takes a fraction


class Compiled(NamedTuple):
    """A loaded kernel. `call` takes a list that has, for each of `arguments`, a tensor, length or stride."""

    call: Callable[[list[Any]], Any]
    arguments: list[tuple[str, int, int]]


def python_command(module: str) -> tuple[list[str], dict[str, str]]:
    """The command and environment that run a module on this process's packages."""
    path = os.pathsep.join(filter(os.path.isabs, map(str, sys.path)))
    return [sys.executable, "-P", "-m", module], os.environ | {"PYTHONPATH": path}


class _Builder:
    """The compiler's process. It ends when its input does, so it cannot outlive this one for long."""

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        command, environment = python_command("dtorch_ops_fused._kernels.build")
        self._process: Any = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            text=True,
            start_new_session=True,  # Ctrl-C must not turn a kernel into its composite
        )
        self.idle: threading.Timer | None = None

    def build(self, spec: KernelSpec, folder: Path) -> None:
        print(json.dumps([spec, str(folder)]), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            self._log.seek(0)
            raise RuntimeError(f"the compiler's process died: {self._log.read()[-1000:]}")
        if problem := json.loads(answer):
            raise RuntimeError(f"compiling it failed with {problem[:2000]}")

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError), self._process, self._log:
            pass


_lock = threading.RLock()
_builder: _Builder | None = None
_loaded: dict[tuple[KernelSpec, torch.device], Compiled] = {}
_failed: set[KernelSpec] = set()


def _stop_builder(wait: bool = True) -> None:
    global _builder
    if _lock.acquire(blocking=wait):
        try:
            ending, _builder = _builder, None
            if ending is not None:
                ending.close()
        finally:
            _lock.release()


def _forget_builder() -> None:
    global _builder, _lock
    _builder, _lock = None, threading.RLock()


atexit.register(_stop_builder, wait=False)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_builder)


def _build(spec: KernelSpec, folder: Path) -> None:
    global _builder
    print(f"DTorch is compiling the kernel {spec}, once, into {folder.parent}", file=sys.stderr, flush=True)
    _builder = _builder or _Builder()
    if _builder.idle:
        _builder.idle.cancel()
    try:
        _builder.build(spec, folder)
    except BaseException:  # after Ctrl-C, its answer would be taken for that of the next kernel
        _stop_builder()
        raise
    _builder.idle = threading.Timer(_IDLE_SECONDS, _stop_builder)
    _builder.idle.daemon = True
    _builder.idle.start()


@cache
def _fingerprint() -> str:
    """All that a kernel depends on besides its spec. Hosts of several kinds may share a home folder."""
    facts = [sys.version, platform.platform(), torch.__version__, str(Path(torch.__file__).parent)]
    facts += [Path(__file__).with_name(name).read_text("utf-8") for name in ("formulas.py", "build.py")]
    facts += [str(torch.cuda.get_device_capability(k)) for k in range(torch.cuda.device_count())]
    return "\n".join(facts)


def _folder(spec: KernelSpec) -> Path:
    chosen = os.environ.get("DTORCH_CACHE_DIR") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/dtorch"
    root = Path(os.path.expanduser(chosen)).absolute()
    digest = hashlib.sha256(f"{spec!r}\n{_fingerprint()}".encode()).hexdigest()
    return root / "kernels" / f"{spec.formula}-{digest[:24]}"


def _load(folder: Path) -> Compiled:
    record = json.loads((folder / "kernel.json").read_text("utf-8"))
    if record["digest"] != digest_of(record["source"], record["arguments"]):
        raise ValueError(f"{folder} is damaged")
    return Compiled(_compat.load_module(record["source"]).call, record["arguments"])


def has_failed(spec: KernelSpec) -> bool:
    return spec._replace(unit=1) in _failed


def kernel_for(spec: KernelSpec, device: torch.device) -> Compiled | None:
    """Load a kernel, and wait for its build if need be, so that what runs never depends on timing.

    If that fails, it warns once and gives None.
    """
    if (spec, device) not in _loaded and not has_failed(spec):
        with _lock:
            if (spec, device) not in _loaded and not has_failed(spec):
                try:
                    _loaded[spec, device] = _fetch(spec._replace(device=str(device)))
                except Exception as error:
                    _failed.add(spec._replace(unit=1))
                    warnings.warn(f"DTorch runs {spec} as separate torch calls: {error}", stacklevel=2)
    return _loaded.get((spec, device))


def _fetch(spec: KernelSpec) -> Compiled:
    """Load a kernel from the cache folder, where it is first built if it is absent or damaged."""
    folder = _folder(spec)
    with suppress(*_DAMAGED):
        return _load(folder)
    from filelock import FileLock  # slow to import

    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):  # or each worker process would start a compiler for it
        with suppress(*_DAMAGED):
            return _load(folder)
        shutil.rmtree(folder, ignore_errors=True)
        _build(spec, folder)
        return _load(folder)
