import asyncio
import gc
import os
import pickle
import random
import subprocess
import sys
import threading

import pytest
import torch

import dtorch_core as dt
from dtorch_core import Replicate, Shard, extend
from dtorch_core._execution.memory import CpuMemory
from dtorch_core._runtime.runtime import runtime
from dtorch_ops_system import empty_cache, memory_stats, sync
from toys import elementwise

PATIENCE = 30
EXECUTORS = ["threads", "inline", "meta"]


def figures(mesh, reset_peak=False):
    return [(each.allocated, each["peak_allocated"]) for each in memory_stats(mesh, reset_peak)]


@pytest.mark.parametrize("name", EXECUTORS)
def test_a_storage_counts_once_and_lives_as_long_as_its_last_view(name):
    dt.init(name)
    mesh = dt.init_device_mesh("cpu", (3,))
    assert figures(mesh, reset_peak=True) == [(0, 0)] * 3
    x = dt.ones(4, 10, device_mesh=mesh, placements=[Shard(0)])
    views = [x.T, x[:, :1], x.add_(1)[:, 2:]]
    del x
    whole = views[0].redistribute(placements=[Replicate()])
    del whole
    assert figures(mesh, reset_peak=True) == [(80, 240), (80, 240), (0, 160)]
    del views
    assert figures(mesh) == [(0, 80), (0, 80), (0, 0)]
    stats = memory_stats(mesh)[0]
    assert pickle.loads(pickle.dumps(stats)) == dt.MemoryStats(0, 80, 0, 80)


@pytest.mark.parametrize("name", EXECUTORS)
def test_resetting_some_devices_leaves_the_others_peaks(name):
    dt.init(name)
    mesh = dt.init_device_mesh("cpu", (2, 2))
    dt.ones(100_000, device_mesh=mesh).exp_()
    figures(mesh.unbind(1)[1], reset_peak=True)
    assert figures(mesh) == [(0, 400_000), (0, 0)] * 2


def test_a_large_collective_counts_its_input_and_output_together(mesh):
    for _ in range(5):
        memory_stats(mesh, reset_peak=True)
        dt.ones(400_000, device_mesh=mesh, placements=[Shard(0)]).redistribute().add_(1)
        assert figures(mesh) == [(0, 2_400_000)] * 2


def test_small_results_on_the_fast_path_count_after_a_reset(mesh):
    x = dt.ones(8, device_mesh=mesh)
    for _ in range(3):
        memory_stats(mesh, reset_peak=True)
        kept = [x.exp() for _ in range(100)]
        dt.synchronize()  # or a rewrite would drop them, unread
        del kept
        assert figures(mesh) == [(32, 101 * 32)] * 2


def test_small_results_are_not_counted_while_nobody_asks(mesh, monkeypatch):
    memory_stats(mesh, reset_peak=True)
    x = dt.ones(8, device_mesh=mesh, placements=[Shard(0)])
    for counting in (True, False):
        for _ in range(50):
            total = x.exp().sum().sqrt()
        assert total.item() > 4
        if counting:
            memory_stats(mesh)
            monkeypatch.delattr(CpuMemory, "count")


def program(seed):
    draw, whole = random.Random(seed), dt.init_device_mesh("cpu", (2, 3))
    meshes = [whole, *whole.unbind(0)]
    held, seen = [dt.ones(7, 5, device_mesh=whole)], [figures(whole, reset_peak=True)]
    for _ in range(60):
        x, mesh = draw.choice(held), draw.choice(meshes)
        placements = [draw.choice([Shard(0), Shard(1), Replicate()]) for _ in range(mesh.ndim)]
        moved = x.redistribute(mesh, placements)
        held.append(draw.choice([moved, moved.T, moved.exp_(), moved.double()]))
        del x, moved, held[: draw.randrange(len(held)) // 2]
        if draw.random() < 0.3:
            seen.append([now for now, _ in figures(draw.choice(meshes), reset_peak=True)])
    return seen


@pytest.mark.parametrize("seed", range(4))
def test_the_meta_executor_agrees_with_a_real_run(seed):
    found = []
    for name in ("inline", "meta"):
        with extend.scratch_runtime(name, rewrites=False):
            found.append(program(seed))
    assert found[0] == found[1]


def test_the_meta_executor_keeps_one_sum_for_like_devices():
    dt.init("meta")
    mesh = dt.init_device_mesh("cuda", (64,))
    memory_stats(mesh, reset_peak=True)
    x = dt.empty(2**20, 2**10, device_mesh=mesh, placements=[Shard(0)]).exp_()
    assert figures(mesh) == [(x.nbytes // 64,) * 2] * 64
    assert len(set(runtime().executor._simulator._groups.values())) == 1


CHAIN = """
import resource, torch, dtorch_core as dt
from dtorch_ops_system import memory_stats
mesh = dt.init_device_mesh("cpu", (2,))

def chain(length, count):
    x = dt.zeros(length, device_mesh=mesh, placements=[dt.Shard(0)])
    for _ in range(count):
        x = x + 1
    assert x[-1].item() == count

chain(2**16, 3)
before = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
chain(2**24, 1000)
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
resident = int(status["VmHWM"].split()[0]) * 1024 - before
print(sum(each.peak_allocated for each in memory_stats(mesh)) / 2**26, resident / 2**26)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads resident memory from /proc")
def test_a_chain_of_1000_operators_peaks_at_three_tensors_or_fewer():
    env = os.environ | {"THP_MEM_ALLOC_ENABLE": "1"}  # torch then asks for huge pages, which fault less often
    result = subprocess.run([sys.executable, "-c", CHAIN], capture_output=True, text=True, env=env)
    assert result.returncode == 0, result.stderr
    counted, resident = map(float, result.stdout.split())
    print(f"peak in tensors of 64 MB: {counted:.2f} counted, {resident:.2f} resident")
    assert 2 <= counted <= 3 and resident <= 3 and abs(counted - resident) < 0.5


def test_sync_waits_for_one_mesh_only():
    gate = threading.Event()
    slow, quick = dt.DeviceMesh("cpu", [0]), dt.DeviceMesh("cpu", [1])
    on_side = {"infer_assign_info": lambda self: dt.OperatorAssignInfo.on(self.device_mesh, "communicate")}
    wait = elementwise(lambda x, shard: x + gate.wait(PATIENCE), side_effects=True, **on_side)
    wait(dt.ones(1, device_mesh=slow))
    waiting = sync(slow)
    sync(quick).result(PATIENCE)
    with pytest.raises(TimeoutError):
        waiting.result(0.05)
    gate.set()

    async def main():
        await waiting

    asyncio.run(main())
    assert waiting.done()


@pytest.mark.parametrize("name", EXECUTORS)
def test_empty_cache_keeps_live_tensors(name):
    dt.init(name)
    mesh = dt.init_device_mesh("cpu", (2,))
    x = dt.ones(4, device_mesh=mesh)
    assert empty_cache(mesh) is None
    assert [now for now, _ in figures(mesh)] == [x.nbytes] * 2


@pytest.mark.parametrize("function", [memory_stats, empty_cache, sync])
def test_a_mesh_is_needed(function):
    for wrong in (None, "cpu", torch.device("cpu")):
        with pytest.raises(dt.InputError, match=r"expected a dt\.DeviceMesh"):
            function(wrong)


def test_a_first_call_keeps_no_tensor_for_the_garbage_collector(mesh):
    calls = [torch.exp_, torch.nonzero, torch.linalg.eigvals, torch.rand_like, torch.ones(4, 4).copy_]
    gc.disable()
    try:
        for call in calls:
            call(dt.ones(4, 4, device_mesh=mesh, placements=[Shard(0)]))
            assert memory_stats(mesh)[0].allocated == 0, call
    finally:
        gc.enable()
