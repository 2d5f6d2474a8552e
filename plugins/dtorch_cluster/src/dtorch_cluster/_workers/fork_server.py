"""The process that forks the workers of `processes`, and the controller's client for it.

It is a new interpreter that never imports the user's `__main__`, which multiprocessing's fork server would
do in each child. The two talk over a socket pair.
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
from dtorch_cluster import _compat
from dtorch_cluster._compat import dist
from dtorch_cluster._options import LOOPBACK
from dtorch_cluster._transport.process_groups import NO_TIMEOUT
from dtorch_cluster._transport.rings import RingTransport
from dtorch_cluster._transport.shared_memory import BulkBuffer
from dtorch_cluster._workers.pool import WorkerPool
from dtorch_cluster._workers.server import WorkerConfig

_MESSAGE_BYTES = 1 << 22
_POLL_SECONDS = 0.25
_EXIT_SECONDS = 10.0


class ForkServer:
    """Starts the fork server, and sends it requests. It ends with this process."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _MESSAGE_BYTES)
        self._owner = os.getpid()
        self._numbers = itertools.count()
        self._responsive = False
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

    def request(self, kind: str, *arguments: object, files: Sequence[int] = (), timeout: float) -> Any:
        """Ask for `versions`, `start`, `exit_reason` or `stop` of the server's WorkerPool, and wait.

        Requests are numbered, since the answer to an earlier one may arrive after its timeout.
        """
        deadline = time.monotonic() + timeout
        with self._lock, suppress(OSError, EOFError):
            asked, self._responsive = next(self._numbers), False
            self._socket.settimeout(timeout)
            socket.send_fds(self._socket, [pickle.dumps((asked, kind, *arguments))], files)
            while time.monotonic() < deadline:
                number, answer, failure = pickle.loads(self._socket.recv(1 << 16))
                self._responsive = number == asked
                if number == asked and failure:
                    raise dt.DeviceError(f"cannot start a worker: {failure}")
                if number == asked:
                    return answer
        raise dt.WorkerError(f"process {self._process.pid}, which starts the workers, has ended or is frozen")

    def close(self) -> None:
        """End the server, and so its workers. It gets time to wait for them, unless it is frozen."""
        atexit.unregister(self.close)
        if self._owner == os.getpid():
            with suppress(OSError, subprocess.TimeoutExpired):
                self._socket.shutdown(socket.SHUT_RDWR)
                self._process.wait(_EXIT_SECONDS if self._responsive else 0)
            self._process.kill()
            self._process.wait()
        self._socket.close()


def _config(
    files: list[int], device: dt.Device, gpus: int, threads: int, environ: dict[str, str], cores: set[int]
) -> WorkerConfig:
    """In a new worker: take on the controller's environment and cores, and open the shared files."""
    memory, rendezvous = files
    os.environ.clear()
    os.environ.update({"NCCL_SOCKET_IFNAME": "lo", **environ})
    with suppress(OSError):
        os.sched_setaffinity(0, cores)

    def store() -> _compat.Store:
        made: _compat.Store = dist.FileStore(f"/proc/self/fd/{rendezvous}")
        made.set_timeout(NO_TIMEOUT)
        return made

    return WorkerConfig(
        device,
        gpu=device.id % max(gpus, 1),
        threads=threads,
        host=RingTransport(memory, device),
        store=store,
        owns_gpu=lambda member: member.type == "cuda" and member.id < gpus,
        bulk=BulkBuffer(memory, device),
    )


def _serve(controller: socket.socket, owner: int, pool: WorkerPool) -> None:
    """Answer the requests of `ForkServer.request` until the controller leaves or dies."""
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
        answer: object = pool.versions
        try:
            if kind == "start":
                answer = pool.start(LOOPBACK, partial(_config, files, *arguments))
            elif kind != "versions":
                answer = getattr(pool, kind)(*arguments)
        except OSError as error:
            failure = str(error)
        for file in files:
            os.close(file)
        controller.send(pickle.dumps((number, answer, failure)))


if __name__ == "__main__":
    workers = WorkerPool()
    with suppress(ConnectionError):
        _serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), workers)
    workers.stop()
    os._exit(0)
