"""The executor `processes`: a worker process on this host for each device."""

from __future__ import annotations

import os
import socket
import time
from contextlib import suppress

import torch

import dtorch_core as dt
from dtorch_cluster._executors.remote import RemoteExecutor, RemoteWorker
from dtorch_cluster._options import LOOPBACK, seconds, switch
from dtorch_cluster._transport import shared_memory
from dtorch_cluster._workers.fork_server import ForkServer
from dtorch_cluster._workers.pool import check_versions
from dtorch_core import extend

_IMPORT_SECONDS = 600.0  # torch may lie on a slow network file system
_warm: list[ForkServer] = []  # at most one, which `keep_warm` has left for the next runtime


class ProcessesExecutor(RemoteExecutor):
    """Has a fork server start each device's worker when a mesh first names that device."""

    shares_cores = True

    def __init__(self, timeout: float | None, fold: bool | None, keep_warm: bool | None) -> None:
        timeout = seconds("timeout", timeout, 10.0)
        shared_memory.check_limit()
        self._fold, self._keep_warm = switch("fold", fold), switch("keep_warm", keep_warm)
        self._fork_server = _warm.pop() if _warm else ForkServer()
        if not self._fork_server.alive:
            self._fork_server.close()
            self._fork_server = ForkServer()
        try:
            check_versions(
                socket.gethostname(), self._fork_server.request("versions", timeout=_IMPORT_SECONDS)
            )
        except BaseException:
            self._fork_server.close()
            raise
        super().__init__(timeout)
        self._threads, self._cores = torch.get_num_threads(), os.sched_getaffinity(0)
        self._files = [shared_memory.create(), shared_memory.create(0)]  # the second is NCCL's store
        self.bulk = shared_memory.BulkBuffer(self._files[0], None)

    def check_mesh(self, mesh: dt.DeviceMesh) -> None:
        if mesh.size() > extend.MAX_HOST_DEVICES:
            raise dt.DeviceError(
                f"the mesh has {mesh.size():,} devices, and the most on one host is {extend.MAX_HOST_DEVICES}"
            )
        highest = max(mesh.devices)
        if highest.id >= shared_memory.MAX_DEVICE_IDS:
            raise dt.DeviceError(
                f"the mesh asks for {highest}, but ids end at {shared_memory.MAX_DEVICE_IDS - 1}"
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
        self.start_workers(mesh.devices)

    def controller_device(self, mesh: dt.DeviceMesh) -> torch.device:
        if mesh.device_type == "cpu":
            return torch.device("cpu")
        return torch.device("cuda", mesh.devices[0].id % torch.cuda.device_count())

    def owns_gpus(self, mesh: dt.DeviceMesh) -> bool:
        return max(mesh.devices).id < torch.cuda.device_count()

    def start_worker(self, device: dt.Device) -> None:
        shared_memory.add_rings(self._files[0], device, self.workers)
        config = device, torch.cuda.device_count(), self._threads, dict(os.environ), self._cores
        try:
            address = self._fork_server.request("start", *config, files=self._files, timeout=self.timeout)
        except dt.WorkerError as error:
            return self.abort_all(str(error))
        self.connect(RemoteWorker(device, socket.gethostname(), address["pid"]), LOOPBACK, address)

    def describe_loss(self, worker: RemoteWorker) -> str:
        with suppress(dt.WorkerError):
            for _ in range(10):  # its sockets close a moment before it is gone
                if reason := self._fork_server.request("exit_reason", worker.pid, timeout=self.timeout / 10):
                    return str(reason)
                time.sleep(self.timeout / 200)
        return super().describe_loss(worker)

    def close(self) -> None:
        if not self._files:
            return
        files, self._files, stopped = self._files, [], False
        try:
            super().close()
            with suppress(dt.WorkerError):
                self._fork_server.request("stop", timeout=self.timeout)
                stopped = True
        finally:
            for file in files:
                os.close(file)
            if stopped and self._keep_warm and not _warm:
                _warm.append(self._fork_server)
            else:
                self._fork_server.close()
