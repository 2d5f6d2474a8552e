"""The base of both executors: sending batches, receiving results, and noticing a lost worker."""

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

import zmq

import dtorch_core as dt
from dtorch_cluster._protocol import settings
from dtorch_cluster._protocol.batches import MAX_QUEUED_BATCHES, BatchMessage, EncodedBatch, Encoder
from dtorch_cluster._protocol.error_reports import ErrorLog
from dtorch_cluster._protocol.pickling import dump_value, load_value
from dtorch_cluster._protocol.sockets import FrameJoiner, Socket, Sockets, send
from dtorch_cluster._transport.shared_memory import BulkBuffer
from dtorch_cluster._workers.pool import WorkerAddress
from dtorch_core import extend

_WEIGHT_PER_WORKER = 64  # each gets a message for each batch, so batches grow with their number
_MAX_BATCH_WEIGHT = 2048


@dataclass(eq=False)
class RemoteWorker:
    """The controller's record of one worker process.

    Attributes:
        clock_offset: How far its `perf_counter_ns` is ahead of the controller's.
        queued: The numbers of the batches that it has not yet reported as done.
        done: The number of the last batch that it has reported as done.
        futures: Those that wait for its answer, by the number of their payload.
        spans: The list that each traced batch's spans go to.
    """

    device: dt.Device
    host: str
    pid: int
    clock_offset: int = 0
    commands: Socket = field(init=False)
    frames: FrameJoiner = field(default_factory=FrameJoiner)
    queued: deque[int] = field(default_factory=deque)
    done: int = 0
    futures: dict[int, dt.Future[object]] = field(default_factory=dict)
    spans: dict[int, list[dt.Span]] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"the worker {self.device} (process {self.pid} on {self.host})"


class RemoteExecutor(extend.Executor):
    """An executor whose devices are processes. The caller's thread sends, and one other thread receives."""

    shares_cores = False
    bulk: BulkBuffer | None = None

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.timed_out = f"was killed, froze or was cut off (the timeout is {timeout:g} seconds)"
        self.sockets = Sockets(timeout)
        self.workers: dict[dt.Device, RemoteWorker] = {}
        self._encoder = Encoder()
        self._errors = ErrorLog()
        self._numbers = itertools.count(1)
        self._send_lock = threading.RLock()
        self._monitor = extend.Monitor()
        self._closed = False
        self._watched: dict[int, tuple[Socket, Callable[[], None]]] = {}
        self._wakeup = os.eventfd(0)
        self._poller = select.epoll()
        self._poller.register(self._wakeup, select.EPOLLIN)
        self._reader = threading.Thread(target=self._read_loop, name="dtorch-answers", daemon=True)
        self._reader.start()

    @abstractmethod
    def start_worker(self, device: dt.Device) -> None:
        """Start this device's worker, and `connect` to it."""

    def describe_loss(self, worker: RemoteWorker) -> str:
        """Why the connection to a worker has ended, as the rest of a sentence about it."""
        return self.timed_out

    def connect(self, worker: RemoteWorker, host: str, address: WorkerAddress) -> None:
        """Connect to a worker that has just started, and watch for its loss."""
        secret, ports = address["secret"].encode(), address["ports"]
        worker.commands, commands_monitor = self.sockets.connect(zmq.PUSH, secret, host, ports[0])
        events, events_monitor = self.sockets.connect(zmq.PULL, secret, host, ports[1])
        self.workers[worker.device] = worker
        self.watch(events, partial(self._receive, worker, events))
        for monitor in (commands_monitor, events_monitor):
            self.watch(monitor, lambda: self.abort_all(f"{worker} {self.describe_loss(worker)}"))

    def watch(self, socket: Socket, on_input: Callable[[], None]) -> None:
        """Hand a socket over to the receiving thread, which calls `on_input` while it is readable."""
        file = socket.fileno()
        self._watched[file] = socket, on_input
        self._poller.register(file, select.EPOLLIN)
        os.eventfd_write(self._wakeup, 1)

    def start_workers(self, devices: Iterable[dt.Device]) -> None:
        """Start the workers that these devices lack, the highest first, in case it is absent."""
        with extend.uninterrupted(), self._send_lock:
            for device in sorted(set(devices) - self.workers.keys(), reverse=True):
                if not self.failure:
                    self.start_worker(device)

    def adopt(self, inferred: extend.InferredOp) -> None:
        self._encoder.pickler.watch(inferred)

    def wait_for_room(self) -> None:
        def has_room() -> bool:
            return all(len(worker.queued) < MAX_QUEUED_BATCHES for worker in list(self.workers.values()))

        self._monitor.wait_for(lambda: self.failure or has_room())

    def submit(self, batch: extend.Batch) -> None:
        with self._send_lock:
            if not self.workers.keys() >= batch.devices:  # its mesh is older than this runtime
                self.start_workers(batch.devices)
            try:
                encoded = self._encoder.encode(batch)
                if self._register_futures(encoded):
                    self._send_batch(batch, encoded)
            except BaseException as error:  # those that got the batch would wait for the others for ever
                self.abort_all(f"a batch could not be sent: {type(error).__name__}: {error}")
                raise

    def _register_futures(self, encoded: EncodedBatch) -> bool:
        """Note which workers each future waits for. After a failure, abort the futures and return False."""
        with self._monitor.lock:
            for payload_id, node in encoded.payloads.items():
                if isinstance(node.payload, dt.Future) and self.failure:
                    node.payload.abort(self.failure)
                elif isinstance(node.payload, dt.Future):
                    for device in node.inferred.mesh.devices:
                        self.workers[device].futures[payload_id] = node.payload
            return not self.failure

    def _send_batch(self, batch: extend.Batch, encoded: EncodedBatch) -> None:
        number, current, uploads = next(self._numbers), settings.read(), self._uploads(encoded)
        # Only nodes count. Which frees a batch holds can depend on timing, and results must not.
        groups = {
            inferred.devices
            for inferred in encoded.inferred_ops.values()
            if inferred.inputs or inferred.outputs
        }
        busy, pickles = sorted(frozenset[dt.Device]().union(*groups)), dict[int, bytes]()
        if busy:
            self.batch_weight = min(
                max(extend.Executor.batch_weight, _WEIGHT_PER_WORKER * len(busy)), _MAX_BATCH_WEIGHT
            )
        shares = {device: (at, len(busy)) for at, device in enumerate(busy) if device.type == "cpu"}
        for device in batch.devices:
            worker = self.workers[device]
            if batch.spans is not None:
                worker.spans[number] = batch.spans
            updates = self._encoder.updates(device, encoded, current, pickles)
            share = shares.get(device) if self.shares_cores else None
            message = BatchMessage(
                number, encoded.entries, uploads.get(device, {}), batch.spans is not None, share, *updates
            )
            self._send(worker, number, tuple(message))

    def _uploads(self, encoded: EncodedBatch) -> dict[dt.Device, dict[int, bytes]]:
        """For each device, its pickled part of each upload in the batch."""
        uploads: dict[dt.Device, dict[int, bytes]] = {}
        for payload_id, node in encoded.payloads.items():
            if not isinstance(node.payload, dt.Future):
                pieces = extend.DeviceWorker.pieces(node.payload)
                on_cpu = {piece: piece.cpu() for piece in set(pieces)}  # replicas share one
                for index, piece in enumerate(map(on_cpu.__getitem__, pieces)):
                    own = uploads.setdefault(node.inferred.mesh.devices[index], {})
                    own[payload_id] = dump_value((index, piece), self.bulk)
        return uploads

    def _send(self, worker: RemoteWorker, number: int, message: object) -> None:
        worker.queued.append(number)
        with suppress(zmq.Again):  # the worker is gone, as the receiving thread will find
            send(worker.commands, pickle.dumps(message), zmq.DONTWAIT)

    def synchronize(self) -> None:
        with extend.uninterrupted(), self._send_lock:
            number, workers = next(self._numbers), list(self.workers.values())
            for worker in () if self.failure else workers:
                self._send(worker, number, number)
        self._monitor.wait_for(lambda: self.failure or all(worker.done >= number for worker in workers))
        if self.failure:
            self.failure.reported = True
            raise dt.WorkerError(str(self.failure)) from self.failure.__cause__
        self._errors.raise_unseen()

    def _read_loop(self) -> None:
        """Receive from all workers. It uses epoll, since ZeroMQ's own poll asks every socket each time."""
        try:
            while not (self._closed or self.failure):
                for file, _ in self._poller.poll():
                    if file == self._wakeup:
                        os.eventfd_read(self._wakeup)
                    # A socket's file signals changes alone, so a new socket may have input already.
                    for each in list(self._watched) if file == self._wakeup else [file]:
                        socket, on_input = self._watched[each]
                        while not self.failure and int(socket.get(zmq.EVENTS)) & zmq.POLLIN.value:
                            on_input()
        except BaseException as error:
            self.abort_all(f"a worker's message could not be read: {type(error).__name__}: {error}")

    def _receive(self, worker: RemoteWorker, events: Socket) -> None:
        if (data := worker.frames.add(events.recv())) is None:
            return
        match pickle.loads(data):
            case ("done", number, spans):
                for batch, found in spans.items():
                    ahead = worker.clock_offset
                    worker.spans.pop(batch).extend(
                        [span._replace(start=span.start - ahead, end=span.end - ahead) for span in found]
                    )
                with self._monitor.lock:
                    while worker.queued and worker.queued[0] <= number:
                        worker.queued.popleft()
                    worker.done = number
                    self._monitor.notify()
            case ("answer", payload_id, index, value, report):
                self._deliver(worker, worker.futures[payload_id], index, value, report)
                del worker.futures[payload_id]
            case ("error", report):
                self._errors.add(report)
            case ("died", summary, trace):
                self.abort_all(f"{worker} died: {summary}", RuntimeError(f"In the worker:\n{trace}"))
            case _:
                raise ValueError(f"{worker} sent one of no known kind")

    def _deliver(
        self,
        worker: RemoteWorker,
        future: dt.Future[object],
        index: int,
        data: bytes | str,
        report: bytes | None,
    ) -> None:
        if report is not None:
            return future.deliver(index, error=self._errors.decode(report))
        try:
            if isinstance(data, str):  # why the worker could not pickle the value
                raise TypeError(data)
            value = load_value(data, self.bulk)
        except Exception as error:
            failure = dt.WorkerError(
                f"the value that {worker} gave cannot be sent to the controller: {error}"
            )
            return future.deliver(index, error=failure)
        future.deliver(index, value)

    def abort_all(self, message: str, cause: BaseException | None = None) -> None:
        """Fail this executor for good, and end all waits. The other workers may be stuck on a lost one."""
        error = dt.WorkerError(f"{message}. Its tensors are lost: call dt.shutdown() to start anew.")
        error.__cause__ = cause
        self._fail(error)

    def _fail(self, error: dt.WorkerError) -> None:
        with self._monitor.lock:
            self.failure = self.failure or error
            for worker in list(self.workers.values()):
                for future in list(worker.futures.values()):
                    future.abort(self.failure)
            self._monitor.notify()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        os.eventfd_write(self._wakeup, 1)
        self._reader.join()
        self._fail(dt.WorkerError("the runtime was shut down before this value was computed"))
        with self._send_lock:
            self.sockets.close()
            self._poller.close()
            os.close(self._wakeup)
            self._encoder = Encoder()
