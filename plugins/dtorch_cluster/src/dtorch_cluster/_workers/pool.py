"""Workers are forked from a process that has imported torch and the packs, and has run nothing.

So one starts in milliseconds, and killing it frees all that it held and ends any wait that it was in.
"""

from __future__ import annotations

import gc
import os
import platform
import secrets
import signal
import stat
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TypedDict

import torch

import dtorch_core as dt
from dtorch_cluster import _libc
from dtorch_cluster._protocol.sockets import listen
from dtorch_cluster._workers import server
from dtorch_core import extend


class WorkerAddress(TypedDict):
    """How a controller reaches a new worker: its ports for commands and for events, and its own secret."""

    pid: int
    ports: list[int]
    secret: str


def versions() -> dict[str, str]:
    """The versions that a controller and its workers must share. The build of torch may differ."""
    python = ".".join(platform.python_version_tuple()[:2])
    return {"Python": python, "torch": torch.__version__.partition("+")[0], **extend.loaded_packs()}


def check_versions(host: str, theirs: dict[str, str]) -> None:
    """Raise `dt.PluginError` if the workers on a host lack one of this process's `versions`."""
    mismatches = [
        f"{name} {theirs[name]}, not {version}"
        if name in theirs
        else f"no working {name} ({version} is needed)"
        for name, version in versions().items()
        if theirs.get(name) != version
    ]
    if mismatches:
        raise dt.PluginError(
            f"the workers on {host} have {'; '.join(mismatches)}. Install the controller's versions there, "
            "or name the packs that they lack in the controller's DTORCH_DISABLE_PLUGINS."
        )


class WorkerPool:
    """Forks and kills worker processes. They also die with the thread that forked them."""

    def __init__(self) -> None:
        self.threads = torch.get_num_threads()
        torch.set_num_threads(1)  # a pool of threads would not survive a fork
        self.versions = versions()
        self._running: set[int] = set()
        gc.freeze()  # or each worker's collector would copy the pages of all these objects

    def start(self, host: str, config: Callable[[], server.WorkerConfig]) -> WorkerAddress:
        """Fork a worker that listens on `host`, and say how to reach it. `config` is called in the worker."""
        secret, parent = secrets.token_hex(), os.getpid()
        with listen(host) as commands, listen(host) as events:
            ports = [commands.getsockname()[1], events.getsockname()[1]]
            if not (pid := os.fork()):
                try:
                    _libc.die_with_parent()
                    if os.getppid() == parent:
                        _detach_from_parent([commands.fileno(), events.fileno()])
                        server.serve(config(), secret.encode(), commands, events)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)
        self._running.add(pid)
        with suppress(OSError):
            os.setpgid(pid, pid)
        return {"pid": pid, "ports": ports, "secret": secret}

    def exit_reason(self, pid: int) -> str | None:
        """How a worker ended, or None if it still runs. It is not reaped, so its pid stays reserved."""
        if pid not in self._running:
            return None
        ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None:
            return None
        if ended.si_code == os.CLD_EXITED:
            return f"exited with status {ended.si_status}"
        hint = ", perhaps for lack of memory" if ended.si_status == signal.SIGKILL else ""
        return f"was killed by signal {ended.si_status} ({signal.strsignal(ended.si_status)}){hint}"

    def stop(self) -> None:
        """Kill the workers, with whatever they started, and wait until they are gone."""
        for pid in self._running:
            for kill in (os.killpg, os.kill):
                with suppress(OSError):
                    kill(pid, signal.SIGKILL)
        while self._running:
            os.waitpid(self._running.pop(), 0)


def _detach_from_parent(keep: Collection[int]) -> None:
    """Reset the parent's signal handlers, and drop its sockets, or their peers would never see them close."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # its own process group may still print to the terminal
    with open(os.devnull, "rb") as nothing:
        for file in set(map(int, os.listdir("/proc/self/fd"))) - {1, 2, *keep}:
            with suppress(OSError):
                if file == 0 or stat.S_ISSOCK(os.fstat(file).st_mode):
                    os.dup2(nothing.fileno(), file)
