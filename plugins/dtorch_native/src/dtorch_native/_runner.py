"""The runner for CPU devices. This side decides what is done for each InferredOp, and csrc/runner.h does it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import dtorch_core as dt
from dtorch_core import extend
from dtorch_native import _build
from dtorch_native._collectives import Mailboxes, is_native

_mailboxes: WeakKeyDictionary[extend.DeviceContext, Mailboxes] = WeakKeyDictionary()


class _Kind(IntEnum):
    """As Operation::Kind in runner.h."""

    ELSEWHERE = 0
    PYTHON = 1
    KERNEL = 2
    COLLECTIVE = 3


def runner(
    program: extend.Program, device: extend.DeviceContext
) -> Callable[[list[Any]], Sequence[Any]] | None:
    if device.torch_device.type != "cpu":
        return None
    mailboxes = _mailboxes.get(device) or _mailboxes.setdefault(device, Mailboxes(device))
    module = _build.load()
    if module is None:
        _tell_peers(program, device, mailboxes)
        return None
    return partial(
        _run, module, module.listing(program, partial(_operation, module, device, mailboxes)), device
    )


def _tell_peers(program: extend.Program, device: extend.DeviceContext, mailboxes: Mailboxes) -> None:
    """A peer in another process may have loaded the module after all, and must not wait for this one."""
    for inferred in filter(is_native, program.inferred_ops):
        if device.device in inferred.devices and mailboxes.reach(inferred):
            mailboxes.mark_absent(inferred)


def _operation(
    module: ModuleType, device: extend.DeviceContext, mailboxes: Mailboxes, inferred: extend.InferredOp
) -> object:
    operation = inferred.kernels.get(mailboxes)
    if operation is None:
        operator, phases = inferred.operator, []
        if device.device not in inferred.devices:
            kind = _Kind.ELSEWHERE
        elif is_native(inferred) and mailboxes.reach(inferred):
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


def _run(module: ModuleType, listing: object, device: extend.DeviceContext, inputs: list[Any]) -> list[Any]:
    memory, spans = device.counter, device.spans
    assert memory is not None
    allocated = memory.allocated()
    results, risen, times = module.run(listing, device, inputs, memory.threshold, spans is not None)
    memory.reached(allocated + risen)
    if spans is not None:
        stream = dt.Stream(device.device, "compute")
        spans += [
            dt.Span(node.operator.describe(), stream, start, end, node.operator.op_type, node.location)
            for node, start, end in times
        ]
    return list(results)
