"""The main loop of a worker process: it runs one controller's batches until it is killed."""

from __future__ import annotations

import os
import pickle
import socket
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
import zmq

import dtorch_core as dt
from dtorch_cluster import _compat
from dtorch_cluster._protocol import settings
from dtorch_cluster._protocol.batches import MAX_QUEUED_BATCHES, BatchMessage, Decoder
from dtorch_cluster._protocol.error_reports import report_of
from dtorch_cluster._protocol.pickling import dump_value, load_value
from dtorch_cluster._protocol.sockets import FrameJoiner, Socket, Sockets, send
from dtorch_cluster._transport.base import Transport
from dtorch_cluster._transport.shared_memory import BulkBuffer
from dtorch_cluster._workers.communicator import ProcessCommunicator
from dtorch_core import extend

_MAX_TRACED_BATCHES = 64  # batches whose spans may wait for a synchronize
_GRACE_SECONDS = 1.0


@dataclass
class WorkerConfig:
    """How a worker process is set up.

    Attributes:
        device: The device of the mesh that it serves.
        gpu: The index of its GPU on this host, if the device is a GPU.
        threads: Its number of intra-op threads.
        host: Carries the collectives that pass through the host's memory.
        store: Connects to the c10d store that NCCL's groups meet in.
        owns_gpu: Whether a device has a GPU to itself, as NCCL requires.
        bulk: Carries large uploads and results, if the controller is on this host.
    """

    device: dt.Device
    gpu: int
    threads: int
    host: Transport
    store: Callable[[], _compat.Store]
    owns_gpu: Callable[[dt.Device], bool]
    bulk: BulkBuffer | None = None


def serve(config: WorkerConfig, secret: bytes, commands: socket.socket, events: socket.socket) -> None:
    """Run the batches that arrive on `commands`, and send results on `events`. It never returns."""
    server = _Server(config, *Sockets().serve(secret, {zmq.PULL: commands, zmq.PUSH: events}))
    try:
        server.loop()
    except BaseException as error:
        server.die(error)


class _Server:
    def __init__(self, config: WorkerConfig, commands: Socket, events: Socket) -> None:
        self._config = config
        self._commands = commands
        self._events = events
        self._frames = FrameJoiner()
        self._sending = threading.RLock()  # both streams answer
        self._decoder = Decoder()
        self._traced: dict[int, list[dt.Span]] = {}

    def _start(self) -> extend.DeviceWorker:
        config = self._config
        threading.current_thread().name = f"dtorch-{config.device}-compute"
        os.environ.pop("DTORCH_EXECUTOR", None)  # a module that a kernel imports must start no workers
        torch.set_num_threads(config.threads)
        torch_device = (
            torch.device("cuda", config.gpu) if config.device.type == "cuda" else torch.device("cpu")
        )
        self._communicator = ProcessCommunicator(
            config.device, config.host, config.store, config.owns_gpu, partial(self._send, "error"), self.die
        )
        return extend.DeviceWorker(config.device, torch_device, self._communicator, self.die)

    def loop(self) -> None:
        """Handle messages for ever, and tell the controller of the progress every few batches."""
        worker, unreported = self._start(), 0
        while True:
            number, drains = self._handle_message(worker)
            spans, unreported = {}, unreported + 1
            if drains := drains or len(self._traced) > _MAX_TRACED_BATCHES:
                if fault := worker.drain():
                    self._communicator.keep(f"{number} {fault}", fault)
                spans, self._traced = self._traced, {}
            if drains or unreported >= MAX_QUEUED_BATCHES // 2:  # each message costs the controller
                self._send("done", number, spans)
                unreported = 0

    def _handle_message(self, worker: extend.DeviceWorker) -> tuple[int, bool]:
        """Run the next batch. Returns its number, and whether it is a bare number, which asks to drain."""
        while (data := self._frames.add(self._commands.recv())) is None:
            pass
        message = pickle.loads(data)
        del data
        if type(message) is int:
            return message, True
        self._run(worker, batch := BatchMessage(*message))
        return batch.number, False

    def _run(self, worker: extend.DeviceWorker, batch: BatchMessage) -> None:
        def payload(payload_id: int) -> object:
            if payload_id in batch.uploads:
                return worker.upload(*load_value(batch.uploads.pop(payload_id), self._config.bulk))
            return SimpleNamespace(deliver=partial(self._answer, payload_id))

        if batch.settings is not None:
            settings.apply(batch.settings)
        if batch.share is not None:
            worker.share_cores(*batch.share)
        spans = self._traced.setdefault(batch.number, []) if batch.traced else None
        worker.run(batch.number, self._decoder.decode(batch, payload), spans)

    def _answer(
        self, payload_id: int, index: int, value: object = None, error: dt.WorkerError | None = None
    ) -> None:
        with self._sending:
            try:
                data: bytes | str = dump_value(value, self._config.bulk)
            except Exception as cause:
                data = f"{type(cause).__name__}: {cause}"
            self._send("answer", payload_id, index, data, error and report_of(error))

    def _send(self, *message: object) -> None:
        with self._sending:
            send(self._events, pickle.dumps(message))

    def die(self, error: BaseException) -> None:
        """Report a fatal error and exit. It waits first, so that a peer's death is reported as the cause."""
        time.sleep(_GRACE_SECONDS)
        self._send("died", f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))
        time.sleep(_GRACE_SECONDS)
        os._exit(1)
