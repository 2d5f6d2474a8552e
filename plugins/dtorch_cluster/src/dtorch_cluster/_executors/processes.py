"""The executor `processes`: a worker process on this host for each device."""

from __future__ import annotations

import os
import socket
import time
from contextlib import suppress

import torch

import dtorch_core as dt
from dtorch_cluster._executors.remote import Peer, RemoteExecutor
from dtorch_cluster._protocol.sockets import LOOPBACK, seconds
from dtorch_cluster._transport import shared_memory
from dtorch_cluster._workers.fork_server import Template
from dtorch_cluster._workers.pool import check_software
from dtorch_core import extend

_IMPORT_SECONDS = 600.0  # torch may lie on a slow network file system
_warm: list[Template] = []


def _switch(name: str, value: bool | None) -> bool:
    text = os.environ.get(f"DTORCH_{name.upper()}", "").strip().lower()
    return text not in ("", "0", "false", "off", "no") if value is None else value


class ProcessesExecutor(RemoteExecutor):
    shares_cores = True

    def __init__(self, timeout: float | None, fold: bool | None, keep_warm: bool | None) -> None:
        timeout = seconds("timeout", timeout, 10.0)
        shared_memory.check_limit()
        self._fold, self._keep_warm = _switch("fold", fold), _switch("keep_warm", keep_warm)
        self._template = _warm.pop() if _warm else Template()
        if not self._template.alive:
            self._template.close()
            self._template = Template()
        try:
            check_software(socket.gethostname(), self._template.ask("software", timeout=_IMPORT_SECONDS))
        except BaseException:
            self._template.close()
            raise
        super().__init__(timeout)
        self._threads, self._cores = torch.get_num_threads(), os.sched_getaffinity(0)
        self._files = [shared_memory.create(), shared_memory.create(0)]  # the second is NCCL's store
        self.spill = shared_memory.Spill(self._files[0], None)

    def check_mesh(self, mesh: dt.DeviceMesh) -> None:
        if mesh.size() > extend.MAX_HOST_DEVICES:
            raise dt.DeviceError(
                f"the mesh has {mesh.size():,} devices, and the most on one host is {extend.MAX_HOST_DEVICES}"
            )
        highest = max(mesh.devices)
        if highest.id >= shared_memory.MOST_DEVICES:
            raise dt.DeviceError(
                f"the mesh asks for {highest}, but ids end at {shared_memory.MOST_DEVICES - 1}"
            )
        if mesh.device_type == "cuda":
            present = torch.cuda.device_count()
            if not present:
                raise dt.DeviceError(
                    f"the mesh asks for {highest}, but torch sees no GPU. "
                    "Use a 'cpu' mesh, or dt.init(executor='meta') to infer without running."
                )
            if highest.id >= present and not self._fold:
                raise dt.DeviceError(
                    f"the mesh asks for {highest}, but torch sees {present} GPU(s). "
                    "To put several devices on one GPU, call dt.init(fold=True) or set DTORCH_FOLD=1."
                )
        self.ensure(mesh.devices)

    def controller_device(self, mesh: dt.DeviceMesh) -> torch.device:
        if mesh.device_type == "cpu":
            return torch.device("cpu")
        return torch.device("cuda", mesh.devices[0].id % torch.cuda.device_count())

    def start(self, device: dt.Device) -> None:
        shared_memory.add_rings(self._files[0], device, self.peers)
        duty = device, torch.cuda.device_count(), self._threads, dict(os.environ), self._cores
        try:
            contact = self._template.ask("start", *duty, files=self._files, timeout=self.timeout)
        except dt.WorkerError as error:
            return self.break_down(str(error))
        self.connect(Peer(device, socket.gethostname(), contact["pid"]), LOOPBACK, contact)

    def explain(self, peer: Peer) -> str:
        with suppress(dt.WorkerError):
            for _ in range(10):  # its sockets close a moment before it is gone
                if fate := self._template.ask("fate", peer.pid, timeout=self.timeout / 10):
                    return str(fate)
                time.sleep(self.timeout / 200)
        return super().explain(peer)

    def close(self) -> None:
        if not self._files:
            return
        files, self._files, stopped = self._files, [], False
        try:
            super().close()
            with suppress(dt.WorkerError):
                self._template.ask("stop", timeout=self.timeout)
                stopped = True
        finally:
            for file in files:
                os.close(file)
            if stopped and self._keep_warm and not _warm:
                _warm.append(self._template)
            else:
                self._template.close()
