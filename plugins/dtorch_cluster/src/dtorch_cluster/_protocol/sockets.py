"""The control channel: ZeroMQ sockets on which nothing passes until both ends have proved the secret."""

from __future__ import annotations

import codecs
import hashlib
import hmac
import itertools
import math
import os
import re
import resource
import socket
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import zmq
from zmq.utils import z85

import dtorch_core as dt

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 29600
_SHORTEST_SECRET = 16
_CHUNK_BYTES = 1 << 20
_FRAME_BYTES = _CHUNK_BYTES + 1024  # a peer that announces a longer frame is dropped
_MOST_FILES = 1 << 16
_MORE, _LAST = b"+", b"."


def find_secret(path: str | os.PathLike[str] | None) -> bytes:
    """The secret in the file `path`, or else in the file DTORCH_SECRET_FILE, or else in DTORCH_SECRET."""
    advice = "Make one with: (umask 077; python -c 'import secrets; print(secrets.token_hex())' > FILE)"
    if path := path or os.environ.get("DTORCH_SECRET_FILE"):
        try:
            secret = Path(path).expanduser().read_bytes().removeprefix(codecs.BOM_UTF8).strip()
        except OSError as error:
            raise dt.InputError(f"cannot read the secret file {path}: {error.strerror}") from None
    elif not (secret := os.environb.get(b"DTORCH_SECRET", b"").strip()):
        raise dt.InputError(f"a cluster needs a secret: set DTORCH_SECRET_FILE or DTORCH_SECRET. {advice}")
    if len(secret) < _SHORTEST_SECRET:
        raise dt.InputError(f"the secret must have at least {_SHORTEST_SECRET} characters. {advice}")
    return secret


def seconds(name: str, value: Any, default: float) -> float:
    """The option `name`, or else the variable DTORCH_NAME, or else the default."""
    given = os.environ.get(f"DTORCH_{name.upper()}") or default if value is None else value
    number = re.sub(r"(?i)(?<=[0-9.])\s*s(ec(onds?)?)?\s*$", "", given) if isinstance(given, str) else given
    with suppress(TypeError, ValueError):
        if math.isfinite(found := float(number)) and 0.1 <= found <= 6000:
            return found
    raise dt.InputError(f"{name} must be from 0.1 to 6000 seconds, not {given!r}")


def listen(host: str, port: int = 0) -> socket.socket:
    """A listening socket for `Endpoints.serve`. Peers may connect to it before that is called."""
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setblocking(False)
    return listener


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _key_pair(secret: bytes, role: bytes) -> tuple[bytes, bytes]:
    private = z85.encode(hmac.digest(secret, b"dtorch control " + role, hashlib.sha256))
    return zmq.curve_public(private), private


def _make_room_for_files() -> None:
    """A controller holds 12 files for each worker of a cluster, and the usual soft limit is 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (most := min(hard, _MOST_FILES)) and len(os.listdir("/proc/self/fd")) > soft // 2:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


class Endpoints:
    """Makes the sockets of one process. A peer that is silent for `timeout` seconds is dropped by then.

    ZeroMQ's own thread sends and answers the heartbeats, so a kernel that holds the GIL delays none.
    """

    def __init__(self, timeout: float | None = None) -> None:
        self._context: Any = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, min(1 << 15, self._context.get(zmq.SOCKET_LIMIT)))
        self._timeout = timeout
        self._sockets: set[Any] = set()
        self._numbers = itertools.count()

    def _socket(self, kind: int, host: str) -> Any:
        made = self._context.socket(kind)
        made.linger, made.maxmsgsize, made.ipv6 = 0, _FRAME_BYTES, ":" in host
        made.sndhwm = made.rcvhwm = 0  # the executor bounds its queues, and a full one would stop heartbeats
        if self._timeout is not None:
            made.heartbeat_ivl = round(self._timeout * 100)
            made.heartbeat_timeout = made.handshake_ivl = made.connect_timeout = round(self._timeout * 700)
        self._sockets.add(made)
        return made

    def serve(self, secret: bytes, listeners: dict[int, socket.socket]) -> list[Any]:
        """A socket of each kind on its listener, for holders of the secret. Call it once."""
        gate = self._context.socket(zmq.REP)
        gate.bind("inproc://zeromq.zap.01")
        allowed = z85.decode(_key_pair(secret, b"controller")[0])
        threading.Thread(target=_admit, args=(gate, allowed), name="dtorch-admit", daemon=True).start()
        served = []
        for kind, listener in listeners.items():
            host, port = listener.getsockname()[:2]
            made = self._socket(kind, host)
            made.curve_server, made.curve_secretkey = True, _key_pair(secret, b"worker")[1]
            made.zap_domain, made.use_fd = b"dtorch", listener.detach()
            made.bind(f"tcp://{join_address(host, port)}")
            served.append(made)
        return served

    def dial(self, kind: int, secret: bytes, host: str, port: int) -> tuple[Any, Any]:
        """A socket that connects once, and one that becomes readable when that connection fails or ends."""
        _make_room_for_files()
        made = self._socket(kind, host)
        made.curve_serverkey = _key_pair(secret, b"worker")[0]
        made.curve_publickey, made.curve_secretkey = _key_pair(secret, b"controller")
        made.reconnect_ivl = -1
        events = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
        ended = made.get_monitor_socket(events, f"inproc://ended-{next(self._numbers)}")
        self._sockets.add(ended)
        made.connect(f"tcp://{join_address(host, port)}")
        return made, ended

    def drop(self, made: Any, ended: Any) -> None:
        """Close what `dial` gave."""
        made.monitor(None)
        for each in (made, ended):
            self._sockets.remove(each)
            each.close()

    def close(self) -> None:
        """No other thread may be using a socket."""
        for each in self._sockets:
            each.monitor(None)  # or ZeroMQ's thread could wait for ever to tell a closed socket of an event
        for each in self._sockets:
            each.close()
        self._context.term()


def _admit(gate: Any, allowed: bytes) -> None:
    """Answer ZeroMQ's question, after each handshake, whether to let that key in."""
    with gate, suppress(zmq.ContextTerminated):
        while True:
            version, number, _, _, _, mechanism, *keys = gate.recv_multipart()
            known = mechanism == b"CURVE" and hmac.compare_digest(keys[0], allowed)
            gate.send_multipart([version, number, b"200" if known else b"400", b"", b"", b""])


def send(connection: Any, message: bytes, flags: int = 0) -> None:
    """In frames that each begin by saying if they are the last. Heartbeats can pass between them."""
    view = memoryview(message)
    for start in range(0, len(view), _CHUNK_BYTES):
        mark = _LAST if start + _CHUNK_BYTES >= len(view) else _MORE
        connection.send(mark + view[start : start + _CHUNK_BYTES], flags)


class Inbox:
    """Puts the frames of one connection together."""

    def __init__(self) -> None:
        self._chunks: list[memoryview] = []

    def take(self, frame: bytes) -> bytes | None:
        """The message that this frame completes, if it does."""
        self._chunks.append(memoryview(frame)[1:])
        if frame.startswith(_MORE):
            return None
        if not frame.startswith(_LAST):
            raise ValueError("a frame is malformed")
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)
