"""The executor `cluster`: workers that torchrun has started, on any number of hosts. Device n is rank n."""

from __future__ import annotations

import json
import os
import secrets
import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast
from urllib.parse import urlsplit

import torch
import zmq
from zmq.utils.monitor import parse_monitor_message

import dtorch_core as dt
from dtorch_cluster._executors.remote import RemoteExecutor, RemoteWorker
from dtorch_cluster._options import DEFAULT_PORT, LOOPBACK, find_secret, seconds
from dtorch_cluster._protocol.sockets import Connection, Socket, join_address
from dtorch_cluster._workers.pool import WorkerAddress, check_versions

_RETRY_SECONDS = 0.2
_REFUSALS = 3  # fewer may come from a worker that is just being restarted


class _NotReady(Exception):
    """A request to a supervisor failed, and may succeed later."""


class _Refused(_NotReady):
    """The other end hung up at once, as it does on a wrong secret."""


@dataclass
class _Rank:
    """The supervisor of one rank, as it described itself when its session was opened."""

    number: int
    address: str
    port: int
    host: str
    pid: int
    has_gpu: bool
    clock_offset: int


def _parse_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address.strip().lower().removeprefix('tcp://')}")
        if parts.hostname and parts.port != 0 and not (parts.path or parts.username or parts.query):
            return parts.hostname, parts.port or DEFAULT_PORT
    except (AttributeError, TypeError, ValueError):
        pass
    raise dt.InputError(
        f"address must be 'host' or 'host:port', such as 'node0:{DEFAULT_PORT}', not {address!r}"
    )


class ClusterExecutor(RemoteExecutor):
    """Opens a session with the supervisor of each rank, which forks that rank's worker on request."""

    def __init__(
        self,
        address: str | None,
        secret_file: str | os.PathLike[str] | None,
        timeout: float | None,
        connect_timeout: float | None,
    ) -> None:
        host, port = _parse_address(
            os.environ.get("DTORCH_ADDRESS") or LOOPBACK if address is None else address
        )
        limit, self._secret = seconds("connect_timeout", connect_timeout, 60.0), find_secret(secret_file)
        super().__init__(seconds("timeout", timeout, 10.0))
        self._session = secrets.token_hex(16)
        try:
            self._join(host, port, limit)
        except BaseException:
            self.close()
            raise

    def _join(self, host: str, port: int, limit: float) -> None:
        deadline, refusals = time.monotonic() + limit, 0
        while True:
            try:
                return self._open_sessions(host, port)
            except _NotReady as error:
                refusals = refusals + 1 if isinstance(error, _Refused) else 0
                if refusals == _REFUSALS:
                    raise dt.DeviceError(
                        f"{error}: either the secret is not the workers', or what listens there is no DTorch "
                        "worker. The port is the workers' --port, not torchrun's."
                    ) from None
                if not refusals and time.monotonic() > deadline:
                    raise dt.DeviceError(
                        f"cannot join the cluster at {join_address(host, port)} within {limit:g} seconds: "
                        f"{error}. Workers listen on loopback unless they are started with --listen."
                    ) from None
            time.sleep(_RETRY_SECONDS)

    def _open_sessions(self, host: str, port: int) -> None:
        """Claim all ranks or none. They are claimed in order, so that of two controllers one gets all."""
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise _NotReady(f"{host} has no address ({error})") from None
        directory = self._request_once(str(min(found)[4][0]), port, ["directory"])["workers"]
        ranks, sessions = [], []
        with ExitStack() as undo:
            for number, (address, own_port) in enumerate(directory):
                sessions.append(session := self.sockets.connect(zmq.DEALER, self._secret, address, own_port))
                undo.callback(self.sockets.disconnect, session)
                name, asked = f"rank {number} at {join_address(address, own_port)}", time.perf_counter_ns()
                answer = self._request(session, name, ["open", self._session, directory])
                offset = _clock_offset(asked, answer["clock"], time.perf_counter_ns())
                check_versions(f"{answer['host']} ({name})", answer["software"])
                if answer["rank"] != number:  # the entry is that of a process before a restart
                    raise _NotReady(f"{name} is rank {answer['rank']}")
                ranks.append(
                    _Rank(number, address, own_port, answer["host"], answer["pid"], answer["has_gpu"], offset)
                )
            undo.pop_all()
        self._ranks = ranks
        for rank, session in zip(ranks, sessions, strict=True):
            self.watch(session.socket, partial(self._on_status, rank, session.socket))
            self.watch(session.monitor, partial(self._on_lost, rank))

    def _request_once(self, address: str, port: int, request: list[object]) -> dict[str, Any]:
        connection = self.sockets.connect(zmq.DEALER, self._secret, address, port)
        try:
            return self._request(connection, join_address(address, port), request)
        finally:
            self.sockets.disconnect(connection)

    def _request(self, connection: Connection, name: str, request: list[object]) -> dict[str, Any]:
        """Send JSON to the supervisor that messages call `name`, and return its answer."""
        (peer, monitor), started = connection, time.monotonic()
        with suppress(zmq.Again):  # the connection has ended already
            peer.send(json.dumps(request).encode(), zmq.DONTWAIT)
        while ready := zmq.select([peer, monitor], [], [], self.timeout)[0]:
            if peer not in ready:
                hung_up = parse_monitor_message(monitor.recv_multipart())["event"] == zmq.EVENT_DISCONNECTED
                if hung_up and time.monotonic() - started < self.timeout / 2:
                    raise _Refused(f"{name} refused this controller")
                break
            answer: dict[str, Any] = json.loads(peer.recv())
            if "error" in answer:
                raise _NotReady(f"{name} says that {answer['error']}")
            if "lost" not in answer:
                return answer
        raise _NotReady(f"{name} does not answer")

    def _describe(self, rank: _Rank) -> str:
        """A rank's name for an error message, with its device if one is in use."""
        workers = [worker for worker in list(self.workers.values()) if worker.device.id == rank.number]
        return (
            str(workers[0])
            if workers
            else f"the worker of rank {rank.number} (process {rank.pid} on {rank.host})"
        )

    def _on_lost(self, rank: _Rank) -> None:
        self.abort_all(f"{self._describe(rank)} {self.timed_out}")

    def _on_status(self, rank: _Rank, session: Socket) -> None:
        for number in json.loads(session.recv())["lost"]:
            self.abort_all(
                f"{self._describe(self._ranks[number])} is gone, or cut off from {self._describe(rank)}"
            )

    def check_mesh(self, mesh: dt.DeviceMesh) -> None:
        self.start_workers(mesh.devices)

    def controller_device(self, mesh: dt.DeviceMesh) -> torch.device:
        return torch.device("cuda:0" if mesh.device_type == "cuda" and torch.cuda.device_count() else "cpu")

    def owns_gpus(self, mesh: dt.DeviceMesh) -> bool:
        return True

    def start_worker(self, device: dt.Device) -> None:
        if device.id >= len(self._ranks):
            raise dt.DeviceError(
                f"the mesh asks for {device}, but the cluster has {len(self._ranks)} worker(s)"
            )
        rank = self._ranks[device.id]
        if device.type == "cuda" and not rank.has_gpu:
            raise dt.DeviceError(
                f"the mesh asks for {device}, but {self._describe(rank)} has no GPU of its own"
            )
        try:
            answer = self._request_once(rank.address, rank.port, ["start", self._session, device.type])
        except _NotReady as error:
            return self.abort_all(f"the worker {device} on {rank.host} cannot start: {error}")
        self.connect(
            RemoteWorker(device, rank.host, answer["pid"], rank.clock_offset),
            rank.address,
            cast(WorkerAddress, answer),
        )


def _clock_offset(asked: int, theirs: int, answered: int) -> int:
    """How far a peer's clock is ahead, to within half a round trip. 0 if it may be the same clock."""
    return 0 if asked <= theirs <= answered else theirs - (asked + answered) // 2
