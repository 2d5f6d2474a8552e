"""The `inline` executor, which needs no worker threads."""

from __future__ import annotations

import torch

from dtorch_core import _compat
from dtorch_core._execution.device_context import DeviceContext
from dtorch_core._execution.executor import Batch
from dtorch_core._execution.in_process import InProcessExecutor
from dtorch_core._execution.invocation import invocations
from dtorch_core._execution.reference_runner import run_program
from dtorch_core._layout.mesh import Device


class InlineExecutor(InProcessExecutor):
    """Runs each call at once on the caller's thread, one device after another. For debugging."""

    batch_weight = 1

    def __init__(self, *, fold: bool | None = None) -> None:
        super().__init__(fold=fold)
        self._contexts: dict[Device, DeviceContext] = {}

    def submit(self, batch: Batch) -> None:
        for device in batch.devices - self._contexts.keys():
            self._contexts[device] = DeviceContext(device, self._torch_device(device), self._communicator)
        contexts, number = [self._contexts[device] for device in sorted(batch.devices)], next(self._numbers)
        try:
            with _compat.plain_torch(), torch.inference_mode():
                for position, invocation in enumerate(invocations(batch.entries)):
                    inputs = [each.begin(number, position, invocation, batch.spans) for each in contexts]
                    results = run_program(invocation.program, contexts, inputs)
                    for each in reversed(contexts):
                        each.end(invocation, results.pop())
        except BaseException:  # a repeated Ctrl-C: the halves of a collective must not meet those of the next
            self._communicator.reset_channels()
            for each in contexts:
                each.forget_readers()
            raise

    def synchronize(self) -> None:
        for context in list(self._contexts.values()):
            context.drain()
        self._communicator.raise_unseen()

    def close(self) -> None:
        for context in self._contexts.values():
            context.clear()
