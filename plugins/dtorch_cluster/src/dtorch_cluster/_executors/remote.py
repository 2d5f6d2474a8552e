"""The controller's side of both executors: sending batches, taking answers, and noticing a lost worker."""

from __future__ import annotations

import itertools
import os
import pickle
import select
import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import zmq

import dtorch_core as dt
from dtorch_cluster._protocol import settings as _settings
from dtorch_cluster._protocol.batches import MAX_QUEUED_BATCHES, Encoded, Encoder, Run
from dtorch_cluster._protocol.error_reports import ErrorLog
from dtorch_cluster._protocol.pickling import dump_value, load_value
from dtorch_cluster._protocol.sockets import Endpoints, Inbox, send
from dtorch_cluster._transport.shared_memory import Spill
from dtorch_core import extend

_WEIGHT_PER_WORKER = 64  # each gets a message for each batch, so batches grow with their number
_HEAVIEST = 2048


@dataclass(eq=False)
class Peer:
    """A worker. `clock` is how far its `perf_counter_ns` is ahead of ours."""

    device: dt.Device
    host: str
    pid: int
    clock: int = 0
    commands: Any = None
    inbox: Inbox = field(default_factory=Inbox)
    queued: deque[int] = field(default_factory=deque)
    done: int = 0
    futures: dict[int, dt.Future[Any]] = field(default_factory=dict)
    spans: dict[int, list[dt.Span]] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"the worker {self.device} (process {self.pid} on {self.host})"


class RemoteExecutor(extend.Executor):
    """Batches are sent by the caller's thread. One other thread reads all that comes back."""

    shares_cores = False
    spill: Spill | None = None

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.silence = f"was killed, froze or was cut off (the timeout is {timeout:g} seconds)"
        self.endpoints = Endpoints(timeout)
        self.peers: dict[dt.Device, Peer] = {}
        self._encoder = Encoder()
        self._errors = ErrorLog()
        self._numbers = itertools.count(1)
        self._sending = threading.RLock()
        self._changed = extend.Monitor()
        self._closed = False
        self._watched: dict[int, tuple[Any, Callable[[], None]]] = {}
        self._bell = os.eventfd(0)
        self._poller = select.epoll()
        self._poller.register(self._bell, select.EPOLLIN)
        self._reader = threading.Thread(target=self._read, name="dtorch-answers", daemon=True)
        self._reader.start()

    @abstractmethod
    def start(self, device: dt.Device) -> None:
        """Start this device's worker, and `connect` to it."""

    def explain(self, peer: Peer) -> str:
        """Why a connection has ended."""
        return self.silence

    def connect(self, peer: Peer, address: str, contact: dict[str, Any]) -> None:
        secret, ports = contact["secret"].encode(), contact["ports"]
        peer.commands, commands_ended = self.endpoints.dial(zmq.PUSH, secret, address, ports[0])
        events, events_ended = self.endpoints.dial(zmq.PULL, secret, address, ports[1])
        self.peers[peer.device] = peer
        self.watch(events, partial(self._take, peer, events))
        for ended in (commands_ended, events_ended):
            self.watch(ended, lambda: self.break_down(f"{peer} {self.explain(peer)}"))

    def watch(self, socket: Any, on_input: Callable[[], None]) -> None:
        """Hand a socket over to the reading thread."""
        file = socket.get(zmq.FD)
        self._watched[file] = socket, on_input
        self._poller.register(file, select.EPOLLIN)
        os.eventfd_write(self._bell, 1)

    def ensure(self, devices: Iterable[dt.Device]) -> None:
        """Start the workers that these devices lack, the highest first, in case it is absent."""
        with extend.uninterrupted(), self._sending:
            for device in sorted(set(devices) - self.peers.keys(), reverse=True):
                if not self.failure:
                    self.start(device)

    def adopt(self, inferred: extend.InferredOp) -> None:
        self._encoder.pickler.watch(inferred)

    def wait_for_room(self) -> None:
        def has_room() -> bool:
            return all(len(peer.queued) < MAX_QUEUED_BATCHES for peer in list(self.peers.values()))

        self._changed.wait_for(lambda: self.failure or has_room())

    def submit(self, batch: extend.Batch) -> None:
        with self._sending:
            if not self.peers.keys() >= batch.devices:  # its mesh is older than this runtime
                self.ensure(batch.devices)
            try:
                encoded = self._encoder.encode(batch)
                if self._expect_answers(encoded):
                    self._send_runs(batch, encoded)
            except BaseException as error:  # those that got the batch would wait for the others for ever
                self.break_down(f"a batch could not be sent: {type(error).__name__}: {error}")
                raise

    def _expect_answers(self, encoded: Encoded) -> bool:
        """False if none can come."""
        with self._changed.lock:
            for token, node in encoded.payloads.items():
                if isinstance(node.payload, dt.Future) and self.failure:
                    node.payload.abort(self.failure)
                elif isinstance(node.payload, dt.Future):
                    for device in node.inferred.mesh.devices:
                        self.peers[device].futures[token] = node.payload
            return not self.failure

    def _send_runs(self, batch: extend.Batch, encoded: Encoded) -> None:
        number, settings, uploads = next(self._numbers), _settings.read(), self._uploads(encoded)
        # Only nodes count. Which frees a batch holds can depend on timing, and results must not.
        groups = {
            inferred.devices
            for inferred in encoded.inferred_ops.values()
            if inferred.inputs or inferred.outputs
        }
        busy, pickles = sorted(frozenset[dt.Device]().union(*groups)), dict[int, bytes]()
        if busy:
            self.batch_weight = min(
                max(extend.Executor.batch_weight, _WEIGHT_PER_WORKER * len(busy)), _HEAVIEST
            )
        shares = {device: (at, len(busy)) for at, device in enumerate(busy) if device.type == "cpu"}
        for device in batch.devices:
            peer = self.peers[device]
            if batch.spans is not None:
                peer.spans[number] = batch.spans
            news = self._encoder.news(device, encoded, settings, pickles)
            share = shares.get(device) if self.shares_cores else None
            run = Run(number, encoded.entries, uploads.get(device, {}), batch.spans is not None, share, *news)
            self._send(peer, number, tuple(run))

    def _uploads(self, encoded: Encoded) -> dict[dt.Device, dict[int, bytes]]:
        uploads: dict[dt.Device, dict[int, bytes]] = {}
        for token, node in encoded.payloads.items():
            if not isinstance(node.payload, dt.Future):
                for index, piece in enumerate(node.payload):
                    own = uploads.setdefault(node.inferred.mesh.devices[index], {})
                    own[token] = dump_value({index: piece}, self.spill)
        return uploads

    def _send(self, peer: Peer, number: int, message: Any) -> None:
        peer.queued.append(number)
        with suppress(zmq.Again):  # the worker is gone, as the reading thread will find
            send(peer.commands, pickle.dumps(message), zmq.DONTWAIT)

    def synchronize(self) -> None:
        with extend.uninterrupted(), self._sending:
            number, peers = next(self._numbers), list(self.peers.values())
            for peer in () if self.failure else peers:
                self._send(peer, number, number)
        self._changed.wait_for(lambda: self.failure or all(peer.done >= number for peer in peers))
        if self.failure:
            self.failure.reported = True
            raise dt.WorkerError(str(self.failure)) from self.failure.__cause__
        self._errors.raise_unseen()

    def _read(self) -> None:
        """ZeroMQ's own poll would ask every socket at every turn."""
        try:
            while not (self._closed or self.failure):
                for file, _ in self._poller.poll():
                    if file == self._bell:
                        os.eventfd_read(self._bell)
                    # A socket's file signals changes alone, so a new socket may have input already.
                    for each in list(self._watched) if file == self._bell else [file]:
                        socket, on_input = self._watched[each]
                        while not self.failure and socket.get(zmq.EVENTS) & zmq.POLLIN.value:
                            on_input()
        except BaseException as error:
            self.break_down(f"a worker's message could not be read: {type(error).__name__}: {error}")

    def _take(self, peer: Peer, events: Any) -> None:
        if (data := peer.inbox.take(events.recv())) is None:
            return
        match pickle.loads(data):
            case ("done", number, spans):
                for batch, found in spans.items():
                    ahead = peer.clock
                    peer.spans.pop(batch).extend(
                        [span._replace(start=span.start - ahead, end=span.end - ahead) for span in found]
                    )
                with self._changed.lock:
                    while peer.queued and peer.queued[0] <= number:
                        peer.queued.popleft()
                    peer.done = number
                    self._changed.notify()
            case ("answer", token, index, value, report):
                self._deliver(peer, peer.futures[token], index, value, report)
                del peer.futures[token]
            case ("error", report):
                self._errors.add(report)
            case ("died", summary, trace):
                self.break_down(f"{peer} died: {summary}", RuntimeError(f"In the worker:\n{trace}"))
            case _:
                raise ValueError(f"{peer} sent one of no known kind")

    def _deliver(self, peer: Peer, future: dt.Future[Any], index: int, value: Any, report: Any) -> None:
        if report is not None:
            return future.deliver(index, error=self._errors.decode(report))
        try:
            if isinstance(value, str):
                raise TypeError(value)
            value = load_value(value, self.spill)
        except Exception as error:
            failure = dt.WorkerError(f"the value that {peer} gave cannot be sent to the controller: {error}")
            return future.deliver(index, error=failure)
        future.deliver(index, value)

    def break_down(self, message: str, cause: BaseException | None = None) -> None:
        """The other workers may wait for ever for one that is lost, so end every wait of the client's."""
        error = dt.WorkerError(f"{message}. Its tensors are lost: call dt.shutdown() to start anew.")
        error.__cause__ = cause
        self._fail(error)

    def _fail(self, error: dt.WorkerError) -> None:
        with self._changed.lock:
            self.failure = self.failure or error
            for peer in list(self.peers.values()):
                for future in list(peer.futures.values()):
                    future.abort(self.failure)
            self._changed.notify()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        os.eventfd_write(self._bell, 1)
        self._reader.join()
        self._fail(dt.WorkerError("the runtime was shut down before this value was computed"))
        with self._sending:
            self.endpoints.close()
            self._poller.close()
            os.close(self._bell)
            self._encoder = Encoder()
