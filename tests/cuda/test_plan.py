"""Which NCCL call a transfer becomes, and the bytes that are counted for it. It needs no GPU."""

import pytest
import torch

import dtorch_core as dt
from dtorch_core import Partial, Replicate, Shard
from dtorch_cuda._plan import plan_for

R = Replicate()


@pytest.mark.parametrize(
    ("rows", "dtype", "before", "after", "kind", "members", "tensors"),
    [
        (8, torch.float32, [R, Partial()], [R, R], "all_reduce", 4, 2 * 2 * 3),
        (8, torch.float32, [Shard(1), Partial()], [Shard(1), R], "all_reduce", 4, 2 * 3),
        (8, torch.bfloat16, [Partial(), Partial()], [R, R], "all_reduce", 8, 2 * 7),
        (8, torch.float32, [R, Partial()], [R, Shard(0)], "reduce_scatter", 4, 2 * 3),
        (7, torch.float32, [R, Partial()], [R, Shard(0)], "all_to_all", 4, 2 * 3),
        (8, torch.float32, [R, Partial("max")], [R, R], "all_gather", 4, 2 * 4 * 3),
        (8, torch.int16, [R, Partial()], [R, R], "all_gather", 4, 2 * 4 * 3),
        # Replicas of a reduce-scatter's parts would be summed in different orders.
        (8, torch.float32, [Partial(), Partial()], [R, Shard(0)], "all_to_all", 8, 2 * 7),
        (8, torch.float32, [Shard(0), R], [R, R], "all_gather", 2, 4),
    ],
)
def test_kind_members_and_bytes(rows, dtype, before, after, kind, members, tensors):
    dt.init("meta")
    mesh = dt.init_device_mesh("cuda", (2, 4))
    x = dt.zeros(rows, 4, dtype=dtype, device_mesh=mesh, placements=before)
    with dt.trace() as trace:
        x.redistribute(placements=after)
    (record,) = trace.collectives
    assert record.bytes == tensors * x.numel() * dtype.itemsize
    plans = [plan_for(record.operator.param, device) for device in mesh.devices]
    assert {(plan.kind, len(plan.members)) for plan in plans} == {(kind, members)}
