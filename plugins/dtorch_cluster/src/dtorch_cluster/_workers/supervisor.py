"""The process that torchrun starts. It outlives controllers, and forks a worker for each device of each.

It serves one controller at a time, for as long as the connection that opened the session lasts.
"""

from __future__ import annotations

import ipaddress
import json
import os
import socket
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import zmq

import dtorch_core as dt
from dtorch_cluster import _compat
from dtorch_cluster._compat import dist
from dtorch_cluster._protocol.sockets import Connection, Sockets, join_address, listen
from dtorch_cluster._transport.process_groups import NO_TIMEOUT, GlooTransport, ProcessGroups
from dtorch_cluster._workers.pool import WorkerPool
from dtorch_cluster._workers.server import WorkerConfig

_POLL_MILLISECONDS = 250


@dataclass
class _Session:
    """A controller's claim on this rank. `neighbours` has a connection to one rank on each other host."""

    name: str
    connection: bytes
    neighbours: dict[int, Connection] = field(default_factory=dict)


def _advertised_address(bound: str) -> str:
    """The address to give to peers. If all interfaces are bound, that of the one towards the master."""
    if not ipaddress.ip_address(bound).is_unspecified:
        return bound
    with socket.socket(socket.AF_INET6 if ":" in bound else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        master = os.environ["MASTER_ADDR"]
        probe.connect((master, int(os.environ["MASTER_PORT"])))  # this sends nothing
        found = str(probe.getsockname()[0])
    if ipaddress.ip_address(found).is_loopback and master not in (found, "localhost"):
        raise dt.DeviceError(
            f"{master} means loopback on this host, which no other could reach. "
            "Give --listen this host's own address, or --master-addr the master's."
        )
    return found


class Supervisor:
    """One rank of the torchrun job. It answers requests in JSON: `directory`, `open` and `start`."""

    def __init__(self, host: str, port: int, secret: bytes, timeout: float) -> None:
        self._rank, self._local_rank = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
        self._secret = secret
        try:
            listener = listen(host, 0 if self._rank else port)
            self._bound, port = listener.getsockname()[:2]
            self._address = _advertised_address(self._bound)
        except OSError as error:
            raise dt.DeviceError(f"cannot listen on {join_address(host, port)}: {error}") from None
        self._pool = WorkerPool()
        self._sockets = Sockets(timeout)
        (self._router,) = self._sockets.serve(secret, {zmq.ROUTER: listener})
        self._router.router_mandatory = True
        self._session: _Session | None = None
        self._store, _, self._size = next(dist.rendezvous("env://"))
        self._store.set(f"dtorch/worker/{self._rank}", json.dumps([self._address, port]))
        where = join_address(self._address, port)
        print(f"DTorch worker {self._rank} of {self._size} listens on {where}", file=sys.stderr, flush=True)

    def serve(self) -> None:
        """Answer controllers until the process is killed."""
        while True:
            if self._router.poll(_POLL_MILLISECONDS):
                connection, *frames = self._router.recv_multipart()
                self._check_session()
                self._send(connection, self._answer(connection, frames))
            else:
                self._check_session()

    def _send(self, connection: bytes, message: Mapping[str, object]) -> bool:
        try:
            self._router.send_multipart([connection, json.dumps(message).encode()], zmq.DONTWAIT)
        except zmq.ZMQError:
            return False
        return True

    def _check_session(self) -> None:
        """Tell the controller of lost hosts. If that send fails it has left, so kill its workers."""
        if (session := self._session) is None:
            return
        lost = [rank for rank, connection in session.neighbours.items() if connection.monitor.poll(0)]
        if not self._send(session.connection, {"lost": lost}):
            self._session = None
            self._pool.stop()
            for connection in session.neighbours.values():
                self._sockets.disconnect(connection)

    def _answer(self, connection: bytes, frames: list[bytes]) -> Mapping[str, object]:
        try:
            (frame,) = frames
            match json.loads(frame):
                case ["directory"]:
                    return self._directory()
                case ["open", str(name), list(directory)]:
                    return self._open(
                        _Session(name, connection), [_parse_address(each) for each in directory]
                    )
                case ["start", str(name), "cpu" | "cuda" as kind]:
                    if self._session is None or self._session.name != name:
                        return {"error": "it has given this controller up"}
                    return self._pool.start(self._bound, partial(self._config, name, kind))
        except OSError as error:
            return {"error": str(error)}
        except (ValueError, TypeError, RecursionError):
            pass
        return {"error": "the request is malformed"}

    def _directory(self) -> Mapping[str, object]:
        """The address of each rank. Anyone can write to torchrun's store, so nothing else is kept there."""
        workers = []
        for rank in range(self._size):
            if not self._store.check([key := f"dtorch/worker/{rank}"]):
                return {"error": f"rank {rank} of {self._size} has not started"}
            try:
                workers.append(_parse_address(json.loads(self._store.get(key))))
            except (ValueError, TypeError, RecursionError):
                return {"error": f"the entry of rank {rank} in torchrun's store is malformed"}
        return {"workers": workers}

    def _open(self, session: _Session, directory: list[tuple[str, int]]) -> Mapping[str, object]:
        if self._session is not None:
            return {"error": "it serves another controller"}
        self._session = session
        # Hosts watch each other too, since a link between two may fail while the controller reaches both.
        hosts = {host: (rank, port) for rank, (host, port) in enumerate(directory) if host != self._address}
        for host, (rank, port) in () if self._local_rank else hosts.items():
            session.neighbours[rank] = self._sockets.connect(zmq.DEALER, self._secret, host, port)
        return {
            "rank": self._rank,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "software": self._pool.versions,
            "has_gpu": self._local_rank < torch.cuda.device_count(),
            "clock": time.perf_counter_ns(),
        }

    def _config(self, session: str, kind: str) -> WorkerConfig:
        if ipaddress.ip_address(self._address).is_loopback:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")

        def store(backend: str) -> _compat.Store:
            master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            made = dist.TCPStore(*master, timeout=timedelta(seconds=60), wait_for_workers=False)
            made.set_timeout(NO_TIMEOUT)
            prefixed: _compat.Store = dist.PrefixStore(f"dtorch/{session}/{backend}", made)
            return prefixed

        device = dt.Device(kind, self._rank)
        gloo = partial(_compat.gloo_group, timeout=NO_TIMEOUT, host=self._address)
        return WorkerConfig(
            device,
            gpu=self._local_rank,
            threads=self._pool.threads,
            host=GlooTransport(ProcessGroups(device, partial(store, "gloo"), gloo)),
            store=partial(store, "nccl"),
            owns_gpu=lambda member: member.type == "cuda",
        )


def _parse_address(entry: Any) -> tuple[str, int]:
    """An IP address and a port, from untrusted JSON. Raises ValueError or TypeError if it is malformed."""
    host, port = entry
    if type(host) is not str or type(port) is not int or not 0 < port < 1 << 16:
        raise ValueError(entry)
    return str(ipaddress.ip_address(host)), port
