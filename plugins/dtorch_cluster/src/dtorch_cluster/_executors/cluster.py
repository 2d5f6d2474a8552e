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
from typing import Any
from urllib.parse import urlsplit

import torch
import zmq
from zmq.utils.monitor import parse_monitor_message

import dtorch_core as dt
from dtorch_cluster._executors.remote import Peer, RemoteExecutor
from dtorch_cluster._protocol.sockets import DEFAULT_PORT, LOOPBACK, find_secret, join_address, seconds
from dtorch_cluster._workers.pool import check_software

_RETRY_SECONDS = 0.2
_REFUSALS = 3  # fewer may come from a worker that is just being restarted


class _Unready(Exception):
    """A request came to nothing, and may succeed later."""


class _Refused(_Unready):
    """The other end hung up at once, as it does on a wrong secret."""


@dataclass
class _Rank:
    number: int
    address: str
    port: int
    host: str
    pid: int
    has_gpu: bool
    clock: int


def _split(address: Any) -> tuple[str, int]:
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
    def __init__(
        self,
        address: str | None,
        secret_file: str | os.PathLike[str] | None,
        timeout: float | None,
        connect_timeout: float | None,
    ) -> None:
        host, port = _split(os.environ.get("DTORCH_ADDRESS") or LOOPBACK if address is None else address)
        patience, self._secret = seconds("connect_timeout", connect_timeout, 60.0), find_secret(secret_file)
        super().__init__(seconds("timeout", timeout, 10.0))
        self._session = secrets.token_hex(16)
        try:
            self._join(host, port, patience)
        except BaseException:
            self.close()
            raise

    def _join(self, host: str, port: int, patience: float) -> None:
        deadline, refusals = time.monotonic() + patience, 0
        while True:
            try:
                return self._open_all(host, port)
            except _Unready as error:
                refusals = refusals + 1 if isinstance(error, _Refused) else 0
                if refusals == _REFUSALS:
                    raise dt.DeviceError(
                        f"{error}: either the secret is not the workers', or what listens there is no DTorch "
                        "worker. The port is the workers' --port, not torchrun's."
                    ) from None
                if not refusals and time.monotonic() > deadline:
                    raise dt.DeviceError(
                        f"cannot join the cluster at {join_address(host, port)} within {patience:g} seconds: "
                        f"{error}. Workers listen on loopback unless they are started with --listen."
                    ) from None
            time.sleep(_RETRY_SECONDS)

    def _open_all(self, host: str, port: int) -> None:
        """Ranks are taken in order, so that of two controllers one gets them all."""
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise _Unready(f"{host} has no address ({error})") from None
        directory = self._ask(str(min(found)[4][0]), port, ["directory"])["workers"]
        ranks, leases = [], []
        with ExitStack() as undo:
            for number, (address, own_port) in enumerate(directory):
                leases.append(lease := self.endpoints.dial(zmq.DEALER, self._secret, address, own_port))
                undo.callback(self.endpoints.drop, *lease)
                name, asked = f"rank {number} at {join_address(address, own_port)}", time.perf_counter_ns()
                hello = self._exchange(*lease, name, ["open", self._session, directory])
                ahead = _clock_offset(asked, hello["clock"], time.perf_counter_ns())
                check_software(f"{hello['host']} ({name})", hello["software"])
                if hello["rank"] != number:  # the entry is that of a process before a restart
                    raise _Unready(f"{name} is rank {hello['rank']}")
                ranks.append(
                    _Rank(number, address, own_port, hello["host"], hello["pid"], hello["has_gpu"], ahead)
                )
            undo.pop_all()
        self._ranks = ranks
        for rank, (lease_socket, ended) in zip(ranks, leases, strict=True):
            self.watch(lease_socket, partial(self._heard, rank, lease_socket))
            self.watch(ended, partial(self._lost, rank))

    def _ask(self, address: str, port: int, request: list[Any]) -> dict[str, Any]:
        connection = self.endpoints.dial(zmq.DEALER, self._secret, address, port)
        try:
            return self._exchange(*connection, join_address(address, port), request)
        finally:
            self.endpoints.drop(*connection)

    def _exchange(self, connection: Any, ended: Any, name: str, request: list[Any]) -> dict[str, Any]:
        started = time.monotonic()
        with suppress(zmq.Again):  # the connection has ended already
            connection.send(json.dumps(request).encode(), zmq.DONTWAIT)
        while ready := zmq.select([connection, ended], [], [], self.timeout)[0]:
            if connection not in ready:
                hung_up = parse_monitor_message(ended.recv_multipart())["event"] == zmq.EVENT_DISCONNECTED
                if hung_up and time.monotonic() - started < self.timeout / 2:
                    raise _Refused(f"{name} refused this controller")
                break
            answer: dict[str, Any] = json.loads(connection.recv())
            if "error" in answer:
                raise _Unready(f"{name} says that {answer['error']}")
            if "lost" not in answer:
                return answer
        raise _Unready(f"{name} does not answer")

    def _name(self, rank: _Rank) -> str:
        """By its device, if one is in use."""
        peers = [peer for peer in list(self.peers.values()) if peer.device.id == rank.number]
        return (
            str(peers[0])
            if peers
            else f"the worker of rank {rank.number} (process {rank.pid} on {rank.host})"
        )

    def _lost(self, rank: _Rank) -> None:
        self.break_down(f"{self._name(rank)} {self.silence}")

    def _heard(self, rank: _Rank, lease: Any) -> None:
        for number in json.loads(lease.recv())["lost"]:
            self.break_down(f"{self._name(self._ranks[number])} is gone, or cut off from {self._name(rank)}")

    def check_mesh(self, mesh: dt.DeviceMesh) -> None:
        self.ensure(mesh.devices)

    def controller_device(self, mesh: dt.DeviceMesh) -> torch.device:
        return torch.device("cuda:0" if mesh.device_type == "cuda" and torch.cuda.device_count() else "cpu")

    def start(self, device: dt.Device) -> None:
        if device.id >= len(self._ranks):
            raise dt.DeviceError(
                f"the mesh asks for {device}, but the cluster has {len(self._ranks)} worker(s)"
            )
        rank = self._ranks[device.id]
        if device.type == "cuda" and not rank.has_gpu:
            raise dt.DeviceError(f"the mesh asks for {device}, but {self._name(rank)} has no GPU of its own")
        try:
            contact = self._ask(rank.address, rank.port, ["start", self._session, device.type])
        except _Unready as error:
            return self.break_down(f"the worker {device} on {rank.host} cannot start: {error}")
        self.connect(Peer(device, rank.host, contact["pid"], rank.clock), rank.address, contact)


def _clock_offset(asked: int, theirs: int, answered: int) -> int:
    """Right to within half the wait. A reading that fits our own clock most likely is from it."""
    return 0 if asked <= theirs <= answered else theirs - (asked + answered) // 2
