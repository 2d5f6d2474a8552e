"""What the `threads` and `inline` executors share: the devices of this process."""

from __future__ import annotations

from itertools import count

import torch

from dtorch_core._environment import switch
from dtorch_core._errors import DeviceError
from dtorch_core._execution.communicator import Communicator
from dtorch_core._execution.executor import MAX_HOST_DEVICES, Executor
from dtorch_core._layout.mesh import Device, DeviceMesh


class InProcessExecutor(Executor):
    """Runs on this process's devices. With `fold`, CUDA device n is GPU n modulo the number present."""

    def __init__(self, *, fold: bool | None = None) -> None:
        self._fold = switch("DTORCH_FOLD", False) if fold is None else fold
        self._communicator = Communicator()
        self._numbers = count()  # of the batches

    def check_mesh(self, mesh: DeviceMesh) -> None:
        if mesh.size() > MAX_HOST_DEVICES:
            raise DeviceError(
                f"the mesh has {mesh.size():,} devices, and the most on one host is {MAX_HOST_DEVICES}. "
                "To infer on more without running, call dt.init(executor='meta')."
            )
        if mesh.device_type != "cuda":
            return
        present, highest = torch.cuda.device_count(), max(mesh.devices)
        if not present:
            raise DeviceError(
                f"the mesh asks for {highest}, but torch sees no GPU. "
                "Use a 'cpu' mesh, or dt.init(executor='meta') to infer without running."
            )
        if highest.id >= present and not self._fold:
            raise DeviceError(
                f"the mesh asks for {highest}, but torch sees {present} GPU(s). "
                "To put several devices on one GPU, call dt.init(fold=True) or set DTORCH_FOLD=1."
            )

    def controller_device(self, mesh: DeviceMesh) -> torch.device:
        return self._torch_device(mesh.devices[0])

    def _torch_device(self, device: Device) -> torch.device:
        if device.type == "cpu":
            return torch.device("cpu")
        return torch.device("cuda", device.id % torch.cuda.device_count())
