"""Reducing many small tensors by one collective: pack them into a flat one, reduce that, and unpack it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import torch

from dtorch_core._layout.layout import Layout
from dtorch_core._layout.placement import Partial, Placement, Replicate, Shard
from dtorch_core._layout.ranges import take
from dtorch_core._layout.spec import ShardInfo, Spec, allocate
from dtorch_core._layout.tensor_meta import TensorMeta
from dtorch_core._operators.inferred import InferredOp
from dtorch_core._operators.movement_ops import BuiltinOperator, redistribution_ops

Roles = tuple[tuple[bool, bool], ...]
"""For each mesh dim: whether a tensor is summed along it, and whether it is sharded there afterwards."""


def roles(source: Spec, target: Spec) -> Roles:
    """Tensors of one mesh and dtype can share a bucket if these are equal."""
    kinds = zip(source.layout.kinds, target.layout.kinds, strict=True)
    return tuple([(before == "sum", isinstance(after, int)) for before, after in kinds])


class Pack(BuiltinOperator):
    """Gives a row for each device that this one sums for. It holds that device's parts of the inputs.

    The param is the spec that each input is to get.
    """

    op_type = "dtorch::pack"
    traceable = True

    def compute(self, inputs: Sequence[torch.Tensor], shard: ShardInfo) -> Sequence[torch.Tensor]:
        flat, (*held, _) = inputs[0].new_empty(shard.output_shapes[0]), shard.output_ranges[0]
        receivers = [
            index
            for index, coordinate in enumerate(self.device_mesh.coordinates)
            if all(
                at == own or rows.size > 1
                for at, own, rows in zip(coordinate, shard.coordinate, held, strict=True)
            )
        ]
        for row, index in zip(flat.flatten(0, -2), receivers, strict=True):
            start = 0
            for local, own, target in zip(inputs, shard.input_ranges, self.param, strict=True):
                part = take(
                    local, tuple([a.locate(b) for a, b in zip(own, target.region(index), strict=True)])
                )
                row.narrow(0, start, part.numel()).view(part.shape).copy_(part)
                start += part.numel()
            row[start:].zero_()
        return [flat]


class Unpack(BuiltinOperator):
    """Cuts a device's row into tensors, each with memory of its own."""

    op_type = "dtorch::unpack"
    traceable = True

    def compute(self, inputs: Sequence[torch.Tensor], shard: ShardInfo) -> Sequence[torch.Tensor]:
        index, row = self.device_mesh.coordinates.index(shard.coordinate), inputs[0].flatten()
        metas = [output.spec.local_meta(index) for output in self.outputs]
        counts = [math.prod(meta.shape) for meta in metas]
        parts = zip(metas, row[: sum(counts)].split(counts), strict=True)
        return [allocate(meta, shard.device).copy_(part.view(meta.shape)) for meta, part in parts]


@lru_cache(maxsize=512)
def bucket_ops(
    sources: tuple[Spec, ...], targets: tuple[Spec, ...]
) -> tuple[tuple[InferredOp, ...], InferredOp | None]:
    """The calls that turn `sources`, of equal `roles`, into `targets`: up to the collective, and after it."""
    if len(sources) == 1:
        return redistribution_ops(sources[0], targets[0]), None
    mesh, found = sources[0].mesh, roles(sources[0], targets[0])
    # The flat tensor has a dim for each mesh dim, so that devices may hold different things.
    length = max(map(sum, zip(*(target.local_counts for target in targets), strict=True)))
    shape = (
        *(count if sharded else 1 for count, (_, sharded) in zip(mesh.shape, found, strict=True)),
        length,
    )
    after: list[Placement] = [
        Shard(dim) if sharded else Replicate() for dim, (_, sharded) in enumerate(found)
    ]
    before = [Partial() if summed else then for then, (summed, _) in zip(after, found, strict=True)]
    meta = TensorMeta.contiguous(shape, sources[0].meta.dtype)
    packed, reduced = (Spec.of(meta, mesh, Layout.of(each, mesh, shape)) for each in (before, after))
    start = Pack.inferred(sources, [packed], targets), *redistribution_ops(packed, reduced)
    return start, Unpack.inferred([reduced], targets)
