"""Streams, events and copies on real GPUs. Meshes are folded onto the GPUs present."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dtorch_core as dt
from dtorch_core import Replicate, Shard
from layouts import check_redistribution
from on_cuda import ON_STANDIN
from toys import elementwise

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(params=["threads", "inline"])
def mesh(request):
    dt.init(request.param, fold=True)
    return dt.init_device_mesh("cuda", (2,))


def slow_copy(x, shard):
    """Returns to the host long before the GPU is done, so that a missing event shows as a wrong value."""
    busy = torch.ones([4 if ON_STANDIN else 4096] * 2, device=shard.device)  # which is never late
    for _ in range(10):
        busy = busy @ busy * 0
    return x + busy[0, 0]


@settings(max_examples=100)
@given(st.data())
def test_any_layout_to_any_other_keeps_the_value(mesh, data):
    check_redistribution(data, "cuda")


@pytest.mark.parametrize("length", [8, 4_000_000])
def test_collectives_and_writes_are_ordered_by_events(mesh, length):
    whole = torch.arange(float(length), device="cuda")
    x = elementwise(slow_copy)(dt.distribute_tensor(whole, mesh, [Shard(0)]))
    gathered = x.redistribute(placements=[Replicate()])
    x.zero_()
    assert torch.equal((gathered + x).full_tensor(), whole)


def test_each_worker_has_a_stream_of_its_own():
    dt.init("threads", fold=True)
    seen = set()
    op = elementwise(lambda x, shard: seen.add(torch.cuda.current_stream(shard.device)) or x.clone())
    op(dt.ones(3, device_mesh=dt.init_device_mesh("cuda", (3,)))).full_tensor()
    assert len(seen - {torch.cuda.default_stream()}) == 3


def test_tensors_cross_between_cpu_and_cuda(mesh):
    whole = torch.randn(5, 3)
    x = dt.distribute_tensor(whole, dt.init_device_mesh("cpu", (3,)), [Shard(0)]).redistribute(
        mesh, [Shard(1)]
    )
    assert x.device.type == "cuda"
    assert torch.equal(x.cpu(), whole)
    assert torch.equal(x.redistribute(dt.DeviceMesh("cpu", [0])).full_tensor(), whole)


def test_copies_between_distinct_gpus():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    dt.init("threads")  # worker processes send their shards through the host
    x = dt.arange(6, device_mesh=dt.init_device_mesh("cuda", (2,)), placements=[Shard(0)])
    shards = x.redistribute(placements=[Replicate()]).local_tensors()
    assert [(shard.device.index, shard.tolist()) for shard in shards] == [
        (k, list(range(6))) for k in range(2)
    ]
