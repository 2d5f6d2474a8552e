"""The runner for CPU devices. This module decides how each step runs, and csrc/runner.h runs it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from types import ModuleType
from typing import Any

import dtorch_core as dt
from dtorch_core import extend
from dtorch_native import _loader
from dtorch_native._collectives import Mailboxes, is_native

# Not a WeakKeyDictionary, whose callback is Python code that would swallow a Ctrl-C.
_mailboxes: dict[weakref.ref[extend.DeviceContext], Mailboxes] = {}


class _Kind(IntEnum):
    """How a device runs an InferredOp. The values are those of `Operation::Kind` in runner.h."""

    ELSEWHERE = 0
    PYTHON = 1
    KERNEL = 2
    COLLECTIVE = 3


def runner(
    program: extend.Program, device: extend.DeviceContext
) -> Callable[[list[Any]], Sequence[Any]] | None:
    """The function that runs a Program on a CPU device. None for a GPU, or if the module cannot load."""
    if device.torch_device.type != "cpu":
        return None
    mailboxes = _mailboxes.get(weakref.ref(device))
    if mailboxes is None:
        mailboxes = _mailboxes[weakref.ref(device, _mailboxes.pop)] = Mailboxes(device)
    module = _loader.load()
    if module is None:
        _mark_absent(program, device, mailboxes)
        return None
    return partial(
        _run, module, module.executable(program, partial(_operation, module, device, mailboxes)), device
    )


def _mark_absent(program: extend.Program, device: extend.DeviceContext, mailboxes: Mailboxes) -> None:
    """Tell the peers that this device has no native runner. One in another process may have, and wait."""
    for inferred in filter(is_native, program.inferred_ops):
        if device.device in inferred.devices and mailboxes.exist_for(inferred):
            mailboxes.mark_absent(inferred)


def _operation(
    module: ModuleType, device: extend.DeviceContext, mailboxes: Mailboxes, inferred: extend.InferredOp
) -> object:
    """The device's `Operation` of runner.h for an InferredOp, which is made once."""
    operation = inferred.kernels.get(mailboxes)
    if operation is None:
        operator = inferred.operator
        phases: Sequence[object] = ()
        if device.device not in inferred.devices:
            kind = _Kind.ELSEWHERE
        elif is_native(inferred) and mailboxes.exist_for(inferred):
            kind, phases = _Kind.COLLECTIVE, mailboxes.phases(inferred)
        elif (
            inferred.transfer
            or inferred.stream_kind != "compute"
            or (operator.answers and not operator.outputs)
        ):
            kind = _Kind.PYTHON
        else:
            kind = _Kind.KERNEL
        operation = inferred.kernels[mailboxes] = module.operation(kind, list(inferred.written), phases)
    return operation


def _run(
    module: ModuleType, executable: object, device: extend.DeviceContext, inputs: list[Any]
) -> list[Any]:
    memory, spans = device.counter, device.spans
    assert memory is not None
    allocated = memory.allocated()
    results, peak, times = module.run(executable, device, inputs, memory.threshold, spans is not None)
    memory.reached(allocated + peak)
    if spans is not None:
        stream = dt.Stream(device.device, "compute")
        spans += [
            dt.Span(node.operator.describe(), stream, start, end, node.operator.op_type, node.location)
            for node, start, end in times
        ]
    return list(results)
