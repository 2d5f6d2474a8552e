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
    """An operator with the specs that it runs on.

    `outputs` are the operator's, then a new version of each mutated input that it does not return.
    `weight` is a device's work, in units of about one tiny call.
    """

    # An executor may set this, with `slow_path`. It gets the InferredOp, and a function that submits earlier calls.
    before_call: Callable[[InferredOp, Callable[[], None]], None] | None = None

    def __init__(self, operator: Operator, transfer: Transfer | None = None) -> None:
        self.operator = operator
        self.transfer = transfer
        self.mesh = operator.device_mesh
        self.inputs: tuple[Spec | None, ...] = tuple([x and x.spec for x in operator.inputs])
        self.devices = frozenset(self.mesh.devices + (transfer.source.mesh.devices if transfer else ()))
        self.kernels: dict[Any, Any] = {}  # the executor's own, by device
        self.memo: dict[Any, Any] = {}  # what each rewrite has found out about it, under a key of its own

        streams = operator.assign_info.streams
        if (
            tuple([stream.device for stream in streams]) != self.mesh.devices
            or len({s.kind for s in streams}) != 1
        ):
            raise PluginError(f"{operator.op_type} must be assigned one stream, of one kind, on each device")
        self.stream_kind = streams[0].kind

        outputs = [y.spec for y in operator.outputs]
        aliases = dict(operator.aliases)
        self.written: dict[int, int] = {}  # the output that is each mutated input's new version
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
        # Recording it takes more than adding a node: it is logged, starts a batch, or is watched.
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
        """What the mesh's device number `index` is told."""
        inputs = tuple([spec and spec.region(index) for spec in self.inputs])
        outputs = tuple([y.spec.region(index) for y in self.operator.outputs])
        return ShardInfo(device, self.mesh.coordinates[index], inputs, outputs)
