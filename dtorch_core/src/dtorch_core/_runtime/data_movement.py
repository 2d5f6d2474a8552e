"""Recording data movement: between layouts, in from plain tensors, and out to them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._call_site import Site
from dtorch_core._errors import InputError
from dtorch_core._execution import streams
from dtorch_core._execution.future import Future
from dtorch_core._layout.ranges import Region, put, take
from dtorch_core._layout.spec import Spec, allocate
from dtorch_core._operators.inferred import InferredOp
from dtorch_core._operators.movement_ops import Upload, read_op, redistribution_ops, upload_op
from dtorch_core._operators.operand import Operand
from dtorch_core._runtime.runtime import Runtime
from dtorch_core._tracing.trace import note_collective

_CPU = torch.device("cpu")


def copy_to(rt: Runtime, operand: Operand, spec: Spec, site: Site, cause: str | None = None) -> Operand:
    """A new operand, with memory of its own, that has the same value and the given spec."""
    if operand.reduced is not None and not spec.partial:
        operand = operand.reduced
    for inferred in redistribution_ops(operand.spec, spec):
        (operand,) = rt.emit(inferred, (operand,), site, cause=cause)
    return operand


def convert(rt: Runtime, operand: Operand, spec: Spec, site: Site, cause: str | None) -> Operand:
    """The operand in another layout, for reading only. A Partial remembers its reduced copy."""
    if operand.spec is spec:
        return operand
    if operand.reduced is not None and operand.reduced.spec is spec:
        return operand.reduced
    result = copy_to(rt, operand, spec, site, cause)
    if operand.spec.partial and not spec.partial and operand.reduced is None:
        operand.reduced = result
    return result


def reduce(rt: Runtime, operand: Operand, site: Site, cause: str | None) -> Operand:
    """The operand with no pending reduction."""
    spec = operand.spec
    if not spec.partial:
        return operand
    return operand.reduced or convert(rt, operand, spec.moved(spec.layout.reduced()), site, cause)


def _snapshot(tensor: torch.Tensor, spec: Spec, index: int) -> streams.Message:
    if tensor.is_meta:
        raise InputError(
            "a tensor on torch's meta device has no values to distribute, except under the 'meta' executor"
        )
    return streams.pack(allocate(spec.local_meta(index), tensor.device).copy_(tensor))


def upload(rt: Runtime, tensor: torch.Tensor, spec: Spec, site: Site) -> Operand:
    """Distribute a plain tensor, with the value that it has now."""
    if spec.partial:
        return copy_to(rt, upload(rt, tensor, spec.moved(spec.layout.reduced()), site), spec, site)
    pieces: dict[Region, streams.Message] = {}
    payload = []
    if rt.executor.holds_values:
        with _compat.plain_torch():
            for index in range(spec.mesh.size()):
                region = spec.region(index)
                if region not in pieces:
                    pieces[region] = _snapshot(take(tensor, region), spec, index)
                payload.append(pieces[region])
        rt.eager.uploaded += spec.meta.nbytes
    (operand,) = rt.emit(upload_op(spec), (), site, payload)
    if rt.recorders and (recorder := rt.recorder()):
        recorder.note_upload(tensor, operand)
    return operand


def upload_shards(rt: Runtime, shards: Sequence[torch.Tensor], spec: Spec, site: Site) -> Operand:
    """Distribute plain tensors that are already each device's shard."""
    with _compat.plain_torch():
        payload = [_snapshot(shard, spec, k) for k, shard in enumerate(shards) if rt.executor.holds_values]
    rt.eager.uploaded += sum(message.tensor.nbytes for message in payload)
    (operand,) = rt.emit(Upload.inferred([], [spec], False), (), site, payload)
    return operand


def note_shards(kind: str, spec: Spec, cause: str | None, site: Site) -> None:
    """Record a scatter or gather between the controller and a tensor that no device holds whole."""
    counts = spec.mesh.shape
    dims = tuple(
        [dim for dim, held in enumerate(spec.layout.kinds) if isinstance(held, int) and counts[dim] > 1]
    )
    if dims:
        note_collective(kind, spec.meta.nbytes, dims, cause, site)


def query(
    rt: Runtime,
    inferred: InferredOp,
    inputs: Sequence[Operand | None],
    site: Site,
    finish: Callable[[list[Any]], Any],
) -> tuple[Future[Any], Sequence[Operand]]:
    """Record an operator with no output tensor, and start it. `finish` makes the result of the answers."""
    future: Future[Any] = Future(inferred.mesh.size(), finish)
    if not inputs:  # it asks about the device, whose shards are all in its store only between Programs
        rt.eager.flush()
    outputs = rt.emit(inferred, inputs, site, future)
    rt.eager.flush()
    return future, outputs


def read(
    rt: Runtime, operand: Operand, site: Site, cause: str | None = None, on_cpu: bool = False
) -> Future[torch.Tensor]:
    """Start reading the global value as a plain tensor, on the mesh's `controller_device` or the CPU."""
    operand.spec.check_live()
    operand = reduce(rt, operand, site, cause)
    spec = operand.spec
    device = _CPU if on_cpu else spec.mesh.controller_device

    def assemble(shards: list[torch.Tensor | None]) -> torch.Tensor:
        with _compat.plain_torch():
            whole = allocate(spec.meta.compact(), device)
            for index, shard in enumerate(shards):
                if shard is not None:
                    put(whole, spec.region(index), streams.unpack(streams.Message(shard, None)))
        return whole

    future, _ = query(rt, read_op(spec, False), (operand,), site, assemble)
    note_shards("gather", spec, cause, site)
    return future


def read_shards(rt: Runtime, operand: Operand, site: Site) -> Future[list[torch.Tensor]]:
    """Start reading a copy of each device's shard."""

    def copy(shards: list[torch.Tensor]) -> list[torch.Tensor]:
        with _compat.plain_torch():  # the workers' tensors are inference tensors, which refuse writes
            return [streams.unpack(streams.Message(shard, None)).clone() for shard in shards]

    operand.spec.check_live()
    return query(rt, read_op(operand.spec, True), (operand,), site, copy)[0]
