"""ZeroMQ sockets on which nothing passes until both ends have proved that they know the secret."""

from __future__ import annotations

import hashlib
import hmac
import itertools
import os
import resource
import socket
from typing import NamedTuple

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

Socket = zmq.Socket[bytes]

_CHUNK_BYTES = 1 << 20
_FRAME_BYTES = _CHUNK_BYTES + 1024  # a peer that announces a longer frame is dropped
_MAX_FILES = 1 << 16
_MORE, _LAST = b"+", b"."
_ZAP_DOMAIN = "dtorch"


class Connection(NamedTuple):
    """A socket that connects once. `monitor` becomes readable when that connection fails or ends."""

    socket: Socket
    monitor: Socket


def listen(host: str, port: int = 0) -> socket.socket:
    """A listening socket for `Sockets.serve`. Peers may connect to it before that is called."""
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setblocking(False)
    return listener


def join_address(host: str, port: int) -> str:
    """`host:port`, with brackets around an IPv6 address."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _key_pair(secret: bytes, role: bytes) -> tuple[bytes, bytes]:
    """The public and the private CURVE key of a role, derived from the secret."""
    private = z85.encode(hmac.digest(secret, b"dtorch control " + role, hashlib.sha256))
    return zmq.curve_public(private), private


class _ControllerKey:
    """A credentials provider for pyzmq's authenticator, which admits only the controller's key."""

    def __init__(self, secret: bytes) -> None:
        self._key = _key_pair(secret, b"controller")[0]

    def callback(self, domain: str, key: bytes) -> bool:
        return hmac.compare_digest(key, self._key)


def _raise_file_limit() -> None:
    """Raise the soft limit on open files once half is used. A controller holds 12 for each worker."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (limit := min(hard, _MAX_FILES)) and len(os.listdir("/proc/self/fd")) > soft // 2:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))


class Sockets:
    """Makes and owns the sockets of one process. A peer that is silent is dropped within `timeout` seconds.

    ZeroMQ's own thread sends and answers the heartbeats, so a kernel that holds the GIL delays none.
    """

    def __init__(self, timeout: float | None = None) -> None:
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, min(1 << 15, int(self._context.get(zmq.SOCKET_LIMIT))))
        self._timeout = timeout
        self._open: set[Socket] = set()
        self._numbers = itertools.count()

    def _socket(self, kind: int, host: str) -> Socket:
        made = self._context.socket(kind)
        made.linger, made.maxmsgsize, made.ipv6 = 0, _FRAME_BYTES, ":" in host
        made.sndhwm = made.rcvhwm = 0  # the executor bounds its queues, and a full one would stop heartbeats
        if self._timeout is not None:
            made.heartbeat_ivl = round(self._timeout * 100)
            made.heartbeat_timeout = made.handshake_ivl = made.connect_timeout = round(self._timeout * 700)
        self._open.add(made)
        return made

    def serve(self, secret: bytes, listeners: dict[int, socket.socket]) -> list[Socket]:
        """Bind a socket of each kind to its listener, for holders of the secret, until the process ends."""
        self._authenticator = ThreadAuthenticator(self._context)
        self._authenticator.configure_curve_callback(_ZAP_DOMAIN, _ControllerKey(secret))
        self._authenticator.start()
        served = []
        for kind, listener in listeners.items():
            host, port = listener.getsockname()[:2]
            made = self._socket(kind, host)
            made.curve_server, made.curve_secretkey = True, _key_pair(secret, b"worker")[1]
            made.zap_domain, made.use_fd = _ZAP_DOMAIN.encode(), listener.detach()
            made.bind(f"tcp://{join_address(host, port)}")
            served.append(made)
        return served

    def connect(self, kind: int, secret: bytes, host: str, port: int) -> Connection:
        """Start to connect to a socket that `serve` bound with the same secret."""
        _raise_file_limit()
        made = self._socket(kind, host)
        made.curve_serverkey = _key_pair(secret, b"worker")[0]
        made.curve_publickey, made.curve_secretkey = _key_pair(secret, b"controller")
        made.reconnect_ivl = -1
        events = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
        monitor = made.get_monitor_socket(events, f"inproc://monitor-{next(self._numbers)}")
        self._open.add(monitor)
        made.connect(f"tcp://{join_address(host, port)}")
        return Connection(made, monitor)

    def disconnect(self, connection: Connection) -> None:
        connection.socket.monitor(None)
        for each in connection:
            self._open.remove(each)
            each.close()

    def close(self) -> None:
        """Close all connections. No other thread may be using one."""
        for each in self._open:
            each.monitor(None)  # or ZeroMQ's thread could wait for ever to tell a closed socket of an event
        for each in self._open:
            each.close()
        self._context.term()


def send(target: Socket, message: bytes, flags: int = 0) -> None:
    """Send a message in frames, whose first byte says whether more follow.

    ZeroMQ sends no heartbeat within a message, so one long message would look like a silent peer.
    """
    view = memoryview(message)
    for start in range(0, len(view), _CHUNK_BYTES):
        mark = _LAST if start + _CHUNK_BYTES >= len(view) else _MORE
        target.send(mark + view[start : start + _CHUNK_BYTES], flags)


class FrameJoiner:
    """Joins the frames that `send` wrote to one connection."""

    def __init__(self) -> None:
        self._chunks: list[memoryview] = []

    def add(self, frame: bytes) -> bytes | None:
        """Add a frame, and return the message if that completes it."""
        self._chunks.append(memoryview(frame)[1:])
        if frame.startswith(_MORE):
            return None
        if not frame.startswith(_LAST):
            raise ValueError("a frame is malformed")
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)
