"""The process that the workers of `processes` are forked from, and the controller's hold on it.

It is a new interpreter, so the user's `__main__` is never imported again. The two talk over a socket pair.
"""

from __future__ import annotations

import atexit
import itertools
import os
import pickle
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import dtorch_core as dt
from dtorch_cluster._compat import dist
from dtorch_cluster._protocol.sockets import LOOPBACK
from dtorch_cluster._transport.process_groups import FOREVER
from dtorch_cluster._transport.rings import RingTransport
from dtorch_cluster._transport.shared_memory import Spill
from dtorch_cluster._workers.pool import Forks
from dtorch_cluster._workers.server import Duty

_MESSAGE_BYTES = 1 << 22
_POLL_SECONDS = 0.25
_EXIT_SECONDS = 10.0


class Template:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _MESSAGE_BYTES)
        self._owner = os.getpid()
        self._numbers = itertools.count()
        self._answering = False
        self._lock = threading.Lock()
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__, str(theirs.fileno()), str(self._owner)],
                env=os.environ | {"PYTHONPATH": path},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C at the terminal is for the controller alone
            )
        atexit.register(self.close)

    @property
    def alive(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def ask(self, *request: Any, files: Sequence[int] = (), timeout: float) -> Any:
        """Requests are numbered, since an earlier answer may have come too late."""
        deadline = time.monotonic() + timeout
        with self._lock, suppress(OSError, EOFError):
            asked, self._answering = next(self._numbers), False
            self._socket.settimeout(timeout)
            socket.send_fds(self._socket, [pickle.dumps((asked, *request))], files)
            while time.monotonic() < deadline:
                number, answer, failure = pickle.loads(self._socket.recv(1 << 16))
                self._answering = number == asked
                if number == asked and failure:
                    raise dt.DeviceError(f"cannot start a worker: {failure}")
                if number == asked:
                    return answer
        raise dt.WorkerError(f"process {self._process.pid}, which starts the workers, has ended or is frozen")

    def close(self) -> None:
        """If it is killed its workers die too, but only when it ends by itself does it wait for them."""
        atexit.unregister(self.close)
        if self._owner == os.getpid():
            with suppress(OSError, subprocess.TimeoutExpired):
                self._socket.shutdown(socket.SHUT_RDWR)
                self._process.wait(_EXIT_SECONDS if self._answering else 0)
            self._process.kill()
            self._process.wait()
        self._socket.close()


def _duty(files: list[int], device: dt.Device, gpus: int, threads: int, environ: Any, cores: Any) -> Duty:
    memory, rendezvous = files
    os.environ.clear()
    os.environ.update({"NCCL_SOCKET_IFNAME": "lo", **environ})
    with suppress(OSError):
        os.sched_setaffinity(0, cores)

    def store() -> Any:
        made = dist.FileStore(f"/proc/self/fd/{rendezvous}")
        made.set_timeout(FOREVER)
        return made

    return Duty(
        device,
        gpu=device.id % max(gpus, 1),
        threads=threads,
        host=RingTransport(memory, device),
        store=store,
        direct=lambda member: member.type == "cuda" and member.id < gpus,
        spill=Spill(memory, device),
    )


def _serve(controller: socket.socket, owner: int, forks: Forks) -> None:
    # A child of the controller may hold the socket open, so its end is not the only sign of death.
    poller = select.poll()
    poller.register(controller, select.POLLIN)
    while os.getppid() == owner:
        if not poller.poll(_POLL_SECONDS * 1000):
            continue
        data, files, _, _ = socket.recv_fds(controller, _MESSAGE_BYTES, 2)
        if not data:
            return
        (number, kind, *arguments), failure = pickle.loads(data), None
        answer: Any = forks.software
        try:
            if kind == "start":
                answer = forks.start(LOOPBACK, partial(_duty, files, *arguments))
            elif kind != "software":
                answer = getattr(forks, kind)(*arguments)
        except OSError as error:
            failure = str(error)
        for file in files:
            os.close(file)
        controller.send(pickle.dumps((number, answer, failure)))


if __name__ == "__main__":
    workers = Forks()
    with suppress(ConnectionError):
        _serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), workers)
    workers.stop()
    os._exit(0)
