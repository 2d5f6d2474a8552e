"""NCCL's collectives between worker processes: values, bytes, order, errors and the timeout."""

import subprocess
import sys
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dtorch_core as dt
from dtorch_core import Partial, Replicate, Shard
from dtorch_cuda import _nccl
from gpu_probes import COLLECTIVES
from layouts import placements, shards_of
from on_cuda import NEEDS_GPU
from toys import elementwise

pytestmark = NEEDS_GPU
LARGE = 2**18  # elements, which go on the communicate stream
MESHES = [[0, 1], [3, 2], [2, 0, 1], [0, 1, 2, 3], [[0, 1], [2, 3]], [[3, 0], [1, 2]], [1]]
DTYPES = [torch.int64, torch.float32, torch.bfloat16, torch.int16]


def parts_of(whole, mesh, layout):
    spelt = dt.zeros(whole.shape, device_mesh=mesh, placements=layout).placements
    return dt.from_local_tensors(shards_of(whole, mesh, layout), mesh, spelt)


def test_any_layout_to_any_other_keeps_the_value(watched):
    gpus = watched("processes", x=4)

    @settings(max_examples=60)
    @given(st.data())
    def check(data):
        shape = data.draw(st.lists(st.sampled_from([4, 4, 12, 3, 1, 0]), max_size=3))
        whole = (torch.arange(torch.Size(shape).numel()).view(shape) % 61).to(
            data.draw(st.sampled_from(DTYPES))
        )
        meshes = st.sampled_from(MESHES).map(lambda ids: dt.DeviceMesh("cuda", ids))
        mesh = data.draw(meshes)
        x = parts_of(whole, mesh, data.draw(placements(mesh, shape)))
        if len(shape) > 1 and data.draw(st.booleans()):
            x, whole = x.mT, whole.mT
        target = data.draw(st.just(mesh) | meshes)
        after = data.draw(placements(target, whole.shape))
        y = x.redistribute(target, after)
        if not any(p.is_partial() for p in after):
            for local, expected in zip(y.local_tensors(), shards_of(whole, target, after), strict=True):
                assert torch.equal(local.cpu(), expected)
        assert torch.equal(y.cpu(), whole)

    check()
    assert set(COLLECTIVES) & set(gpus.calls()[0])  # which of them are drawn is left to chance


def test_each_usual_collective_is_one_call_of_its_name(watched):
    gpus = watched("processes", x=4)
    for rows in (8, LARGE // 16):
        whole = (torch.arange(rows * 32.0) % 251).view(rows, 32)
        for kind, before, after, sent in [
            ("all_reduce", Partial(), Replicate(), 2 * 3),
            ("reduce_scatter", Partial(), Shard(0), 3),
            ("reduce_scatter", Partial(), Shard(1), 3),
            ("all_gather", Shard(0), Replicate(), 3),
            ("all_gather", Shard(1), Replicate(), 3),
            ("all_to_all", Shard(0), Shard(1), 3 / 4),
        ]:
            x = parts_of(whole, gpus.mesh, [before])
            gpus.calls()
            with dt.trace() as trace:
                y = x.redistribute(placements=[after])
            assert [(c.kind, c.bytes) for c in trace.collectives] == [(kind, sent * whole.nbytes)]
            for calls in gpus.calls():
                assert calls.pop("copy") <= 2 and calls == {kind: 1}
            x.zero_()
            assert torch.equal(y.cpu(), whole)

    # NCCL's own maximum would drop the NaN.
    parts = [torch.tensor([float(k), torch.nan if k == 1 else 0]) for k in range(4)]
    highest = dt.from_local_tensors(parts, gpus.mesh, [Partial("max")]).cpu()
    torch.testing.assert_close(highest, torch.tensor([3, torch.nan]), equal_nan=True)


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_an_all_reduce_without_nccl_is_counted_as_whole_parts(executor):
    if executor == "processes":
        pytest.importorskip("zmq")
    dt.init(executor, fold=True, **{"keep_warm": True} if executor == "processes" else {})
    mesh = dt.DeviceMesh("cuda", [0, 1, max(2, torch.cuda.device_count())])  # the last is folded
    x = dt.from_local_tensors([torch.ones(6)] * 3, mesh, [Partial()])
    with dt.trace() as trace:
        assert x.redistribute().tolist() == [3] * 6
    assert [each.bytes for each in trace.collectives] == [3 * 2 * 6 * 4]


def mixed_collectives(mesh):
    """Large and small ones on two communicators, with some results unused and some sources overwritten."""
    ones = [dt.ones(n, device_mesh=mesh, placements=[Partial(), Partial()]) for n in (2 * LARGE, 8)]
    results = []
    for after in ([Replicate(), Partial()], [Partial(), Replicate()]):
        for x in ones:
            source = x.clone()
            source.redistribute(placements=after)
            results.append(source.redistribute(placements=after))
            source.zero_()
            dt.ones(2 * LARGE, device_mesh=mesh).sum()
    return sum(x.mean() for x in results)


@pytest.mark.parametrize("fault", [None, "wait", "join", "record_stream"])
def test_streams_are_ordered_and_the_checker_sees_when_they_are_not(watched, fault):
    def sabotage():
        if fault == "wait":
            _nccl.Nccl._wait = lambda self, event: None
        elif fault == "join":
            _nccl.Nccl._unjoined = property(lambda self: None, lambda self, value: None)
        elif fault == "record_stream":
            torch.Tensor.record_stream = lambda self, stream: None

    gpus = watched("processes", dp=2, tp=2)
    dt.init("processes", keep_warm=True, rewrites=False)  # which would drop the unused results
    gpus.on_workers(sabotage)
    step = dt.capture(lambda: mixed_collectives(gpus.mesh))
    found = [step().item() for _ in range(1 if fault else 5)]
    calls, races, overlapped = gpus.reports()[0]
    assert bool(races) == bool(fault), races
    assert fault or (found == [4] * 5 and overlapped and calls["graph"])


def test_a_kernels_error_reaches_the_peers_and_the_next_collective_works(watched):
    def fail(x, shard):
        if shard.coordinate == (1,):
            raise ValueError("only here")
        return x.clone()

    mesh = watched("processes", x=2).mesh
    for length in (4, 2 * LARGE):
        x = dt.ones(length, device_mesh=mesh, placements=[Shard(0)])
        gathered = elementwise(fail)(x).redistribute(placements=[Replicate()])
        with pytest.raises(ValueError, match=r"cuda:1.*only here"):
            gathered.redistribute(dt.DeviceMesh("cuda", [0])).cpu()
        assert x.sum().item() == length


def test_the_timeout_names_the_device_that_did_not_come(watched, monkeypatch):
    monkeypatch.setenv("DTORCH_COLLECTIVE_TIMEOUT", "4")
    mesh = watched("processes", x=3).mesh
    stall = elementwise(lambda x, shard: time.sleep(600) if shard.coordinate == (2,) else x.clone())
    with pytest.raises(
        dt.WorkerError, match=r"4 seconds.*all_reduce.*test_collectives.*: cuda:2 did not reach"
    ):
        stall(dt.ones(6, device_mesh=mesh, placements=[Shard(0)])).sum().item()


def test_the_controller_makes_no_context_unless_it_is_asked_for_a_tensor_on_a_gpu():
    pytest.importorskip("zmq")
    program = """
import torch, dtorch_core as dt
dt.init("processes", fold=True)
x = dt.distribute_tensor(torch.arange(4.0), dt.init_device_mesh("cuda", (2,)), [dt.Shard(0)])
step = dt.capture(lambda x: x * x.sum())
for _ in range(5):
    y = step(x)
    assert y.tolist() == y.cpu().tolist() == [0, 6, 12, 18] and y.max().item() == 18
assert not torch._C._cuda_hasPrimaryContext(0)
assert y.full_tensor().is_cuda and torch._C._cuda_hasPrimaryContext(0)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_workers_of_a_cluster_launch_graphs_with_collectives(watched, tmp_path, monkeypatch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    pytest.importorskip("zmq")
    with pytest.importorskip("workers").torchrun(tmp_path, per_node=2) as cluster:
        monkeypatch.delenv("DTORCH_SECRET_FILE", raising=False)
        for name, value in (cluster.environ | {"DTORCH_TIMEOUT": "120"}).items():
            monkeypatch.setenv(name, value)
        gpus, step = watched("cluster", x=2), dt.capture(lambda x: x * x.sum())
        x = dt.arange(4.0, device_mesh=gpus.mesh, placements=[Shard(0)])
        for _ in range(6):
            gpus.calls()
            assert step(x).tolist() == [0, 6, 12, 18]
        assert [(each["graph"], each["all_reduce"]) for each in gpus.calls()] == [(1, 0)] * 2
        dt.shutdown()
