import asyncio
import inspect
import subprocess
import sys
import textwrap
import threading
import time
import weakref

import pytest
import torch

import dtorch_core as dt
from dtorch_core import Partial, Replicate, Shard, extend
from dtorch_core._execution import streams
from dtorch_core._execution.communicator import Signal
from dtorch_core._runtime.runtime import runtime
from toys import elementwise

LARGE = 400_000  # elements: its collectives run on the communicate streams
PATIENCE = 30  # seconds before a wait counts as a hang


def fail_on_second_device(x, shard):
    if shard.coordinate == (1,):
        raise KeyError("boom")
    return x.clone()


def gated():
    """An operator that waits on each device until the event is set."""
    gate = threading.Event()
    return elementwise(lambda x, shard: x + gate.wait(PATIENCE), side_effects=True), gate


@pytest.mark.parametrize("length", [4, LARGE])
@pytest.mark.parametrize("padding", [0, 40])
def test_an_error_in_one_kernel_reaches_only_what_depends_on_it(executor, mesh, length, padding):
    x = dt.ones(length, device_mesh=mesh, placements=[Shard(0)])
    for _ in range(padding):
        x = x * 1
    bad = elementwise(fail_on_second_device)(x)
    dependents = [bad, bad.redistribute(placements=[Replicate()])[:1], bad.sum().exp()]
    for dependent in dependents:
        with pytest.raises(
            dt.WorkerError, match=r"toy::\w+ failed on cpu:1, called at .*toys.py:\d+: KeyError"
        ) as caught:
            dependent.full_tensor()
        assert isinstance(caught.value.__cause__, KeyError)
    assert x.sum().item() == length
    dt.synchronize()


def test_an_unread_error_is_raised_once_by_synchronize(executor, mesh):
    table = dt.ones(4, 2, device_mesh=mesh, placements=[Shard(0)])
    torch.nn.functional.embedding(torch.tensor([9]), table)
    line = inspect.currentframe().f_lineno - 1
    with pytest.raises(IndexError, match=f"aten.embedding.default failed .*test_executor.py:{line}"):
        dt.synchronize()
    dt.synchronize()


def test_a_kernel_that_fails_after_many_good_calls(executor, mesh):
    x, good, zero = (dt.full((4,), value, device_mesh=mesh, placements=[Shard(0)]) for value in (6, 3, 0))
    results = [x // divisor for divisor in [good] * 40 + [zero, good]]
    with pytest.raises(dt.WorkerError, match="ZeroDivisionError"):
        results[-2].full_tensor()
    assert results[-1].tolist() == [2] * 4


def test_a_failed_write_spoils_the_views_of_its_storage(executor, mesh):
    x = dt.ones(4, device_mesh=mesh, placements=[Shard(0)])
    view = x[1:]
    x[:].add_(elementwise(fail_on_second_device)(x))
    for alias in (x, view):
        with pytest.raises(dt.WorkerError, match="boom"):
            alias.full_tensor()


def test_each_device_has_a_worker_of_its_own():
    barrier = threading.Barrier(3)
    op = elementwise(lambda x, shard: x + barrier.wait(PATIENCE))
    y = op(dt.zeros(3, device_mesh=dt.init_device_mesh("cpu", (3,)), placements=[Shard(0)]))
    assert sorted(y.tolist()) == [0, 1, 2]


def test_a_call_returns_before_its_kernel_has_run(mesh):
    op, gate = gated()
    future = op(dt.zeros(2, device_mesh=mesh)).full_tensor_async()
    with pytest.raises(TimeoutError):
        future.result(0.01)
    assert dt.ones(1, device_mesh=dt.DeviceMesh("cpu", [5])).item() == 1
    assert not future.done()
    gate.set()

    async def read():
        return await future

    assert asyncio.run(read()).tolist() == [1, 1]
    assert future.done()


@pytest.mark.parametrize("length", [4, LARGE])
def test_a_write_waits_for_a_slow_reader_on_another_device(length):
    op, gate = gated()
    here, there = dt.DeviceMesh("cpu", [0]), dt.DeviceMesh("cpu", [1])
    x = dt.ones(length, device_mesh=here)
    op(dt.zeros(1, device_mesh=there)).full_tensor_async()
    sent = x.redistribute(there)
    written = x[1:].zero_().full_tensor_async()
    time.sleep(0.1)  # long enough for a write that does not wait to do its harm
    gate.set()
    assert sent.full_tensor().all()
    assert not written.result(PATIENCE).any()


def test_an_operator_can_choose_the_communicate_stream(mesh):
    names = set()

    def kernel(x, shard):
        names.add(threading.current_thread().name)
        time.sleep(0.02)
        return x * 2

    op = elementwise(
        kernel, infer_assign_info=lambda self: dt.OperatorAssignInfo.on(self.device_mesh, "communicate")
    )
    x = dt.ones(4, device_mesh=mesh, placements=[Shard(0)])
    y = op(x)
    x.zero_()
    assert (y + x).tolist() == [2] * 4
    assert names == {"dtorch-cpu:0-communicate", "dtorch-cpu:1-communicate"}


def test_the_queue_is_bounded(mesh):
    op, gate = gated()
    x, submitted = op(dt.zeros(2, device_mesh=mesh)), []
    client = threading.Thread(target=lambda: [submitted.append(x.full_tensor_async()) for _ in range(100)])
    client.start()
    client.join(0.5)
    stalled_at = len(submitted)
    gate.set()
    client.join(PATIENCE)
    assert stalled_at < 20
    assert len(submitted) == 100


def test_intermediates_are_freed_after_their_last_use(executor):
    made, most = [], []

    def kernel(x, shard):
        most.append(sum(ref() is not None for ref in made))
        made.append(weakref.ref(result := x + 1))
        return result

    op, x = elementwise(kernel), dt.zeros(4, device_mesh=dt.DeviceMesh("cpu", [0]))
    for _ in range(200):
        x = op(x)
    assert x.tolist() == [200] * 4
    assert max(most) == 1


def test_a_large_tensor_is_freed_while_the_program_is_idle(mesh):
    freed = threading.Semaphore(0)

    def kernel(x, shard):
        weakref.finalize(result := x + 1, freed.release)
        return result

    y = elementwise(kernel)(dt.zeros(LARGE, device_mesh=mesh))
    dt.synchronize()
    pending = dt.ones(1, device_mesh=mesh)
    del y
    assert freed.acquire(timeout=PATIENCE) and freed.acquire(timeout=PATIENCE)
    assert pending.item() == 1


def test_the_graph_links_operands_until_they_are_submitted(mesh):
    x = dt.ones(2, device_mesh=mesh)
    y = x.exp()
    first, second = runtime().eager.graph
    assert (x._ref.operand.producer, x._ref.operand.consumers, y._ref.operand.producer) == (
        first,
        [second],
        second,
    )
    dt.synchronize()
    assert (len(runtime().eager.graph), y._ref.operand.producer) == (0, None)


def test_workers_leave_the_users_thread_count_alone(mesh):
    before, seen = torch.get_num_threads(), []
    dt.ones(2, device_mesh=mesh).full_tensor()
    thread = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert [torch.get_num_threads(), *seen] == [before, before]


def test_meta_infers_on_absent_devices_and_has_no_values():
    dt.init("meta")
    mesh = dt.init_device_mesh("cuda", (8, 8))
    x = dt.empty(2**20, 2**20, device_mesh=mesh, placements=[Shard(0), Shard(1)])
    w = dt.distribute_tensor(torch.empty(16, 2**20, device="meta"), mesh, [Replicate(), Shard(1)])
    y = torch.nn.functional.linear(x, w)
    assert (y.shape, y.placements, y.device.type) == ((2**20, 16), (Shard(0), Partial()), "cpu")
    assert "size=(1048576, 16)" in repr(y)
    with pytest.raises(dt.DTorchError, match="no values"):
        y.full_tensor()


def test_absent_devices_are_a_clear_error():
    with pytest.raises(dt.DeviceError, match="torch sees"):
        dt.init_device_mesh("cuda", (torch.cuda.device_count() + 1,))


def test_choosing_an_executor(monkeypatch):
    with pytest.raises(dt.InputError, match=r"auto, .*inline, meta, .*threads"):
        dt.init("thread")
    with pytest.raises(dt.InputError, match="options"):
        dt.init("meta", fold=True)
    monkeypatch.setenv("DTORCH_EXECUTOR", "inline")
    x = dt.ones(1, device_mesh=dt.DeviceMesh("cpu", [0]))
    with pytest.raises(dt.DTorchError, match="still live on the executor 'inline'"):
        dt.init("threads")
    assert x.item() == 1
    del x
    dt.init("threads")
    assert runtime().name == "threads"


def test_after_shutdown_old_tensors_raise_and_new_ones_work(mesh):
    old = dt.ones(2, device_mesh=mesh)
    future = (old + 1).full_tensor_async()
    dt.shutdown()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("dtorch-cpu")]
    assert future.result().tolist() == (dt.ones(2, device_mesh=mesh) + 1).tolist() == [2, 2]
    for use in (lambda: old + 1, old.full_tensor, lambda: old.redistribute(placements=[Shard(0)])):
        with pytest.raises(dt.DTorchError, match=r"before dt\.shutdown"):
            use()


def run_script(body):
    start = "import torch, dtorch_core as dt\nmesh = dt.init_device_mesh('cpu', (2,))\n"
    script = start + textwrap.dedent(body)
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)


def test_ctrl_c_and_exit_never_hang():
    result = run_script("""
        import os, signal, threading
        kept = dt.ones(300, 300, device_mesh=mesh, placements=[dt.Shard(0)])
        kept.sum().item()  # torch imports more of itself at the first call, which an interrupt would break
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        for k in range(20):
            timer = threading.Timer(0.01 + k * 0.004, os.kill, (os.getpid(), signal.SIGINT))
            try:
                timer.start()
                while True:
                    (kept @ kept + 1).sum().exp()
                    k % 2 and dt.synchronize()
            except KeyboardInterrupt:
                assert kept.sum().item() == 90000
        big = dt.ones(1000, 1000, device_mesh=mesh, placements=[dt.Shard(0)])
        for _ in range(20):
            big = big @ big
        print("left with work in flight")
    """)
    assert (result.returncode, result.stdout, result.stderr) == (0, "left with work in flight\n", "")


def test_a_forked_child_gets_an_error_not_a_hang():
    result = run_script("""
        import os
        x = dt.ones(2, device_mesh=mesh)
        x.tolist()
        if not os.fork():
            try:
                x.tolist()
            except dt.DTorchError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        print(x.tolist())
    """)
    assert "forked from" in result.stdout and result.stdout.endswith("\n[1.0, 1.0]\n")


def test_a_kernel_cannot_end_its_worker(executor, mesh):
    x = dt.ones(2, device_mesh=mesh)
    with pytest.raises(dt.WorkerError, match="SystemExit"):
        elementwise(lambda x, shard: sys.exit())(x).full_tensor_async().result(PATIENCE)
    assert x.tolist() == [1, 1]


def test_a_dead_worker_is_an_error_on_every_wait(python_runner, mesh, monkeypatch):
    x = dt.ones(LARGE, device_mesh=mesh, placements=[Shard(0)])
    x.redistribute().full_tensor()
    monkeypatch.setattr(streams, "has_fired", lambda event: 1 / 0)  # as a broken CUDA context would
    for wait in (lambda: x.redistribute().full_tensor_async().result(PATIENCE), x.tolist, dt.synchronize):
        with pytest.raises(dt.WorkerError, match=r"the worker dtorch-cpu:\d-compute died: ZeroDivisionError"):
            wait()


@pytest.mark.parametrize("length", [16_000, LARGE], ids=["compute", "communicate"])
def test_a_write_stops_waiting_for_a_reader_that_has_died(python_runner, length, monkeypatch):
    waiting, wait = threading.Event(), Signal.wait

    def die(*args):
        waiting.wait(PATIENCE)
        raise ZeroDivisionError

    def announce(signal):
        if threading.current_thread().name == "dtorch-cpu:0-compute":
            waiting.set()
        wait(signal)

    x = dt.ones(length, device_mesh=dt.DeviceMesh("cpu", [0]))
    monkeypatch.setattr(extend.DeviceContext, "_receive", die)
    monkeypatch.setattr(Signal, "wait", announce)
    sent = x.redistribute(dt.DeviceMesh("cpu", [1]))
    x.zero_()
    with pytest.raises(dt.WorkerError, match=r"the worker dtorch-cpu:1-\w+ died"):
        sent.full_tensor()
    workers = [worker.compute.thread for worker in runtime().executor._workers.values()]
    dt.shutdown()
    for thread in workers:
        thread.join(PATIENCE)
    assert waiting.is_set() and not any(thread.is_alive() for thread in workers)


def test_a_kernel_that_waits_for_a_tensor_fails(mesh):
    x = dt.ones(1, device_mesh=mesh)
    with pytest.raises(dt.WorkerError, match="wait for itself"):
        elementwise(lambda local, shard: local * x.item())(x).full_tensor_async().result(PATIENCE)


def test_an_error_keeps_no_shard_alive(executor, mesh):
    shards = []
    y = elementwise(lambda x, shard: shards.append(weakref.ref(x)) or 1 / 0)(dt.ones(2, device_mesh=mesh))
    with pytest.raises(dt.WorkerError):
        y.full_tensor()
    dt.ones(1, device_mesh=mesh).item()  # the batch that frees the input
    assert [shard() for shard in shards] == [None, None]
