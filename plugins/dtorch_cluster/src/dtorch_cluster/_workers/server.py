"""The process of one device: it runs one controller's batches until it is killed."""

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
from typing import Any

import torch
import zmq

import dtorch_core as dt
from dtorch_cluster import _compat
from dtorch_cluster._compat import dist
from dtorch_cluster._protocol import settings
from dtorch_cluster._protocol.batches import MAX_QUEUED_BATCHES, Decoder, Run
from dtorch_cluster._protocol.error_reports import report_of
from dtorch_cluster._protocol.pickling import dump_value, load_value
from dtorch_cluster._protocol.sockets import Endpoints, Inbox, send
from dtorch_cluster._transport.base import Transport
from dtorch_cluster._transport.process_groups import FOREVER, GpuTransport, Groups
from dtorch_cluster._transport.shared_memory import Spill
from dtorch_cluster._workers.communicator import ProcessCommunicator
from dtorch_core import extend

_MOST_TRACED = 64  # batches whose spans may wait for a synchronize
_GRACE_SECONDS = 1.0


@dataclass
class Duty:
    """What a worker is. `host` carries CPU collectives, and `store` connects to c10d's store for NCCL.

    NCCL takes each GPU once, so `direct` says if a device has one to itself.
    """

    device: dt.Device
    gpu: int
    threads: int
    host: Transport
    store: Callable[[], Any]
    direct: Callable[[dt.Device], bool]
    spill: Spill | None = None


def serve(duty: Duty, secret: bytes, commands: socket.socket, events: socket.socket) -> None:
    server = _Server(duty, *Endpoints().serve(secret, {zmq.PULL: commands, zmq.PUSH: events}))
    try:
        server.loop()
    except BaseException as error:
        server.die(error)


class _Server:
    def __init__(self, duty: Duty, commands: Any, events: Any) -> None:
        self._duty = duty
        self._commands = commands
        self._events = events
        self._inbox = Inbox()
        self._sending = threading.RLock()  # both streams answer
        self._decoder = Decoder()
        self._traced: dict[int, list[dt.Span]] = {}

    def _start(self) -> extend.DeviceWorker:
        duty, transport = self._duty, self._duty.host
        threading.current_thread().name = f"dtorch-{duty.device}-compute"
        os.environ.pop("DTORCH_EXECUTOR", None)  # a module that a kernel imports must start no workers
        torch.set_num_threads(duty.threads)
        place = torch.device("cuda", duty.gpu) if duty.device.type == "cuda" else torch.device("cpu")
        if place.type == "cuda" and dist.is_available() and dist.is_nccl_available():
            groups = Groups(duty.device, duty.store, partial(_compat.nccl_group, timeout=FOREVER))
            transport = GpuTransport(transport, groups, place, duty.direct)
        self._communicator = ProcessCommunicator(transport, partial(self._send, "error"))
        return extend.DeviceWorker(duty.device, place, self._communicator, self.die)

    def loop(self) -> None:
        """A message is a Run, or a number that asks for both streams to be idle."""
        worker, untold = self._start(), 0
        while True:
            number, drains = self._obey(worker)
            spans, untold = {}, untold + 1
            if drains := drains or len(self._traced) > _MOST_TRACED:
                if fault := worker.drain():
                    self._communicator.keep(f"{number} {fault}", fault)
                spans, self._traced = self._traced, {}
            if drains or untold >= MAX_QUEUED_BATCHES // 2:  # each message costs the controller
                self._send("done", number, spans)
                untold = 0

    def _obey(self, worker: extend.DeviceWorker) -> tuple[int, bool]:
        while (data := self._inbox.take(self._commands.recv())) is None:
            pass
        message = pickle.loads(data)
        del data
        if type(message) is int:
            return message, True
        self._run(worker, run := Run(*message))
        return run.number, False

    def _run(self, worker: extend.DeviceWorker, run: Run) -> None:
        def payload(token: int) -> Any:
            if token in run.uploads:
                return load_value(run.uploads.pop(token), self._duty.spill)
            return SimpleNamespace(deliver=partial(self._answer, token))

        if run.settings is not None:
            settings.apply(run.settings)
        if run.share is not None:
            worker.share_cores(*run.share)
        spans = self._traced.setdefault(run.number, []) if run.traced else None
        worker.run(run.number, self._decoder.decode(run, payload), spans)

    def _answer(self, token: int, index: int, value: Any = None, error: dt.WorkerError | None = None) -> None:
        with self._sending:
            try:
                data: bytes | str = dump_value(value, self._duty.spill)
            except Exception as cause:
                data = f"{type(cause).__name__}: {cause}"
            self._send("answer", token, index, data, error and report_of(error))

    def _send(self, *message: Any) -> None:
        with self._sending:
            send(self._events, pickle.dumps(message))

    def die(self, error: BaseException) -> None:
        """Often the cause is a peer's death, which the controller should hear of first."""
        time.sleep(_GRACE_SECONDS)
        self._send("died", f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))
        time.sleep(_GRACE_SECONDS)
        os._exit(1)
