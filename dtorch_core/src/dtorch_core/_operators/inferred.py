"""An inferred operator, shared by all calls that infer alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from dtorch_core._errors import PluginError
from dtorch_core._layout.spec import ShardInfo, Spec
from dtorch_core._layout.transfer import Transfer
from dtorch_core._operators.operator import Operator

_BYTES_PER_WEIGHT = 128 * 1024
_FLOPS_PER_WEIGHT = 1024 * 1024
_LONG = 256


class InferredOp:
    """An operator after inference, with the specs that it runs on. All calls that infer alike share one.

    Attributes:
        operator: The `Operator`.
        transfer: The routes of the data, if it is a collective. Otherwise None.
        mesh: The mesh of its outputs.
        devices: All that take part, which for a send are those of two meshes.
        inputs: The spec of each input, or None for an absent one.
        outputs: The specs of the operator's outputs, then of a new version of each mutated input that it does
            not return.
        written: For each mutated input, the output that is its new version.
        views: For each output that is a view, its input.
        shared: `(output, input, is_written)` for each output in the memory of an input.
        weight: One device's work, in units of about one tiny call.
        slow_path: Whether recording it takes more than adding a node: it is logged, or starts a batch.
        kernels: A cache for executors and runners, under keys of their own.
        memo: A cache for rewrites, under keys of their own.
    """

    before_call: Callable[[InferredOp, Callable[[], None]], None] | None = None
    """An executor may set this, with `slow_path`. Each call first gives it this op and a flush function."""

    def __init__(self, operator: Operator, transfer: Transfer | None = None) -> None:
        self.operator = operator
        self.transfer = transfer
        self.mesh = operator.device_mesh
        self.inputs: tuple[Spec | None, ...] = tuple([x and x.spec for x in operator.inputs])
        self.devices = frozenset(self.mesh.devices + (transfer.source.mesh.devices if transfer else ()))
        self.kernels: dict[Any, Any] = {}
        self.memo: dict[Any, Any] = {}

        streams = operator.assign_info.streams
        if (
            tuple([stream.device for stream in streams]) != self.mesh.devices
            or len({s.kind for s in streams}) != 1
        ):
            raise PluginError(f"{operator.op_type} must be assigned one stream, of one kind, on each device")
        self.stream_kind = streams[0].kind

        outputs = [y.spec for y in operator.outputs]
        aliases = dict(operator.aliases)
        self.written: dict[int, int] = {}
        for source in operator.mutates:
            returned = [position for position, base in aliases.items() if base == source]
            self.written[source] = returned[0] if returned else len(outputs)
            if not returned:
                aliases[len(outputs)] = source
                outputs.append(operator.inputs[source].spec)
        self.outputs: Sequence[Spec] = tuple(outputs)
        self.views = {position: base for position, base in aliases.items() if base not in self.written}
        self.shared = tuple([(position, base, base in self.written) for position, base in aliases.items()])

        self.weight = 1
        if len(self.views) < len(outputs):
            flops, moved = operator.cost()
            self.weight += (moved // _BYTES_PER_WEIGHT + flops // _FLOPS_PER_WEIGHT) // self.mesh.size()
        self.slow_path = bool(
            transfer or operator.fallback or self.long or any(spec.large for spec in outputs)
        )

    @property
    def long(self) -> bool:
        """Whether it is a millisecond or more of work, and so worth waking idle devices for."""
        return self.weight > _LONG

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"kernels": {}, "memo": {}, "before_call": None}

    def shard_info(self, index: int, device: torch.device) -> ShardInfo:
        """The ShardInfo of the mesh's device number `index`."""
        inputs = tuple([spec and spec.region(index) for spec in self.inputs])
        outputs = tuple([y.spec.region(index) for y in self.operator.outputs])
        return ShardInfo(device, self.mesh.coordinates[index], inputs, outputs)
