"""The core's own operators. They move data and compute nothing, so their specs are given, not inferred."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Self

import torch

from dtorch_core._compat import plain_torch
from dtorch_core._errors import PluginError
from dtorch_core._layout.mesh import Device, DeviceMesh
from dtorch_core._layout.spec import ShardInfo, Spec, allocate
from dtorch_core._layout.tensor_meta import TensorMeta
from dtorch_core._layout.transfer import Transfer, transfers
from dtorch_core._operators.inferred import InferredOp
from dtorch_core._operators.operand import Operand
from dtorch_core._operators.operator import Cost, Operator, OperatorAssignInfo, OpParam, StreamKind

# A smaller collective ends sooner than another thread could be woken to run it.
_OVERLAP_BYTES = 256 * 1024


class PresetOperator(Operator):
    """An operator whose output specs are given when it is made, so that it needs no inference."""

    @classmethod
    def _preset(
        cls,
        param: object,
        inputs: Sequence[Spec],
        outputs: Sequence[Spec],
        mesh: DeviceMesh,
        stream: StreamKind = "compute",
    ) -> Self:
        operator = cls(param, [Operand(spec) for spec in inputs], mesh)
        operator.outputs = [Operand(spec) for spec in outputs]
        operator.output_metas = [spec.meta for spec in outputs]
        operator.assign_info = OperatorAssignInfo.on(mesh, stream)
        return operator

    def infer_output_meta(self) -> Sequence[TensorMeta]:
        return self.output_metas


class BuiltinOperator(PresetOperator):
    """The base of the core's own operators."""

    param_type = OpParam

    @classmethod
    def inferred(cls, inputs: Sequence[Spec], outputs: Sequence[Spec], param: object = None) -> InferredOp:
        return InferredOp(cls._preset(param, inputs, outputs, (outputs or inputs)[0].mesh))


class Redistribute(BuiltinOperator):
    """One collective or local slice. Executors run it from its Transfer, which is its param."""

    op_type = "dtorch::redistribute"

    def compute(self, inputs: Sequence[torch.Tensor], shard: ShardInfo) -> Sequence[torch.Tensor]:
        raise PluginError("an executor must run a redistribution from InferredOp.transfer")

    def describe(self) -> str:
        return f"{self.op_type} ({self.param.kind})"


class Upload(BuiltinOperator):
    """Takes each device's piece of a plain tensor from the payload. Its param says if pieces are shared."""

    op_type = "dtorch::upload"

    def compute(self, inputs: Sequence[torch.Tensor], shard: ShardInfo) -> Sequence[torch.Tensor]:
        return [inputs[0].to(shard.device, copy=self.param)]


class Read(BuiltinOperator):
    """Copies shards out for the controller. Its param says whether to copy every replica, or one of each."""

    op_type = "dtorch::read"
    narrow_inputs: Sequence[int] = (0,)

    def compute(self, inputs: Sequence[torch.Tensor], shard: ShardInfo) -> torch.Tensor | None:
        kinds = self.inputs[0].spec.layout.kinds
        spare = any(kind is None and at for kind, at in zip(kinds, shard.coordinate, strict=True))
        return None if spare and not self.param else inputs[0].to(self.inputs[0].dtype, copy=True)


class Fill(BuiltinOperator):
    """Makes a tensor of the constant that is its param, or of uninitialised memory if that is None."""

    op_type = "dtorch::fill"
    traceable = True

    def compute(self, inputs: Sequence[torch.Tensor], shard: ShardInfo) -> Sequence[torch.Tensor]:
        spec = self.outputs[0].spec
        local = allocate(spec.local_meta(spec.mesh.coordinates.index(shard.coordinate)), shard.device)
        if self.param is not None:
            spare = any(
                kind == "sum" and at for kind, at in zip(spec.layout.kinds, shard.coordinate, strict=True)
            )
            local.fill_(0 if spare else self.param)
        return [local]


class Arange(BuiltinOperator):
    """Makes a range of integers. Its param is the start and the step."""

    op_type = "dtorch::arange"
    traceable = True

    def compute(self, inputs: Sequence[torch.Tensor], shard: ShardInfo) -> Sequence[torch.Tensor]:
        start, step = self.param
        return [(shard.output_ranges[0][0].indices(shard.device) * step + start).to(self.outputs[0].dtype)]


class Assign(BuiltinOperator):
    """Overwrites its first input with its second, which has the same layout."""

    op_type = "dtorch::assign"
    traceable = True
    mutates: Sequence[int] = (0,)
    aliases: Mapping[int, int] = {0: 0}

    def compute(self, inputs: Sequence[torch.Tensor], shard: ShardInfo) -> Sequence[torch.Tensor]:
        return [inputs[0].copy_(inputs[1])]


class Touch(Assign):
    """Makes the new version of a tensor whose base or view, the second input, was written. No data moves."""

    op_type = "dtorch::touch"

    def compute(self, inputs: Sequence[torch.Tensor], shard: ShardInfo) -> Sequence[torch.Tensor]:
        return inputs[:1]

    def cost(self) -> Cost:
        return Cost(0, 0)


class Barrier(BuiltinOperator):
    """Answers once both streams of a device have run all earlier calls."""

    op_type = "dtorch::barrier"
    side_effects = True

    def compute(self, inputs: Sequence[torch.Tensor], shard: ShardInfo) -> None:
        return None


@lru_cache(maxsize=2048)
def barrier_op(device: Device) -> InferredOp:
    with plain_torch():
        return InferredOp(Barrier._preset(None, (), (), DeviceMesh(device.type, [device.id])))


@lru_cache(maxsize=2048)
def redistribution_ops(source: Spec, target: Spec) -> tuple[InferredOp, ...]:
    """The one or two collectives that turn `source` into `target`."""

    def collective(step: Transfer) -> InferredOp:
        mesh = step.target.mesh
        stream: StreamKind = "communicate" if step.bytes >= _OVERLAP_BYTES * mesh.size() else "compute"
        return InferredOp(Redistribute._preset(step, [step.source], [step.target], mesh, stream), step)

    return tuple(map(collective, transfers(source, target)))


@lru_cache(maxsize=2048)
def write_op(kind: type[Assign], target: Spec, source: Spec) -> InferredOp:
    return kind.inferred([target, source], [target])


@lru_cache(maxsize=2048)
def upload_op(spec: Spec) -> InferredOp:
    shared = len({spec.region(index) for index in range(spec.mesh.size())}) < spec.mesh.size()
    return Upload.inferred([], [spec], shared)


@lru_cache(maxsize=2048)
def read_op(spec: Spec, replicas: bool) -> InferredOp:
    return Read.inferred([spec], [], replicas)


def fill_op(spec: Spec, value: complex | None) -> InferredOp:
    if value is not None:
        # So that an overflow raises at the call.
        torch.empty((), dtype=spec.meta.dtype, device="cpu").fill_(value)
    return Fill.inferred([], [spec], value)
