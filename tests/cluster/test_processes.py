import inspect
import os
import pickletools
import resource
import signal
import stat
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from dataclasses import dataclass
from itertools import islice

import psutil
import pytest
import torch

import dtorch_core as dt
from dtorch_cluster._executors import remote
from dtorch_cluster._protocol import pickling
from dtorch_cluster._protocol import settings as _settings
from dtorch_cluster._workers import pool
from dtorch_core import Replicate, Shard
from dtorch_core._runtime.runtime import runtime
from dtorch_testing import executor_checks
from random_programs import run_programs
from toys import elementwise
from workers import (
    PATIENCE,
    alive,
    churn,
    kill_at_random,
    memory_growth,
    on_workers,
    pids,
    shared_files,
    until,
)


@pytest.fixture
def mesh():
    dt.init("processes")
    return dt.init_device_mesh("cpu", (2,))


@pytest.fixture
def sent(monkeypatch):
    """The messages to the first worker."""
    messages, send = [], remote.RemoteExecutor._send

    def spy(self, peer, number, message):
        messages.append(peer.device.id == 0 and message)
        send(self, peer, number, message)

    monkeypatch.setattr(remote.RemoteExecutor, "_send", spy)
    return lambda: [remote.BatchMessage(*message) for message in messages if isinstance(message, tuple)]


@pytest.mark.parametrize("check", executor_checks("processes"), ids=str)
def test_the_contract(check):
    check()


@pytest.mark.cuda
@pytest.mark.parametrize("check", executor_checks("processes", device="cuda", fold=True), ids=str)
def test_the_contract_on_gpus(check):
    check()


def test_random_programs_match_plain_torch():
    assert run_programs("processes", 15, 2)["steps"] > 500


def test_every_shipped_operator_runs_as_it_does_under_threads():
    factory = dt.OperatorFactory.default()
    classes = [cls for cls in factory.operators() if factory.plugin_of(cls) != "dt.register"]
    examples = [(cls, *example) for cls in classes for example in islice(cls.examples(), 0, None, 3)]

    def results(executor):
        dt.init(executor)
        mesh, found = dt.DeviceMesh("cpu", [0]), {}
        for number, (cls, param, inputs) in enumerate(examples):
            torch.manual_seed(0)
            given = [
                x if x is None else dt.distribute_tensor(x.detach(), mesh, [Replicate()]) for x in inputs
            ]
            outputs = dt.call(param, *given, device_mesh=mesh)
            tensors = [*given, *(outputs if isinstance(outputs, tuple) else [outputs])]
            if not cls.check_hints(param).uninitialized:
                found[cls.op_type, number] = [x.full_tensor() for x in tensors if isinstance(x, dt.Tensor)]
        dt.shutdown()
        return found

    wanted = results("threads")
    assert len(wanted) > 100
    torch.testing.assert_close(results("processes"), wanted, rtol=0, atol=0, equal_nan=True)


def test_each_device_has_a_process_that_listens_on_loopback_alone(mesh):
    workers = pids(mesh)
    assert len({os.getpid(), *workers}) == 3
    for pid in workers:
        listening = [each for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"]
        assert {each.laddr.ip for each in listening} == {"127.0.0.1"}


def test_shared_memory_is_private_and_given_back(mesh):
    x = dt.distribute_tensor(torch.ones(4_000_000), mesh, [Shard(0)])
    assert x.full_tensor().all()
    found = [os.stat(path) for path in shared_files()]
    assert {stat.S_IMODE(each.st_mode) for each in found} == {0o600}
    assert sum(each.st_blocks * 512 for each in found) < x.nbytes / 100


def test_an_inferred_op_is_sent_once_and_dropped_with_the_controllers(mesh, sent):
    x = dt.ones(2, device_mesh=mesh)
    for _ in range(3):
        [x.sin().cos() for _ in range(20)][-1].tolist()
    first, _, last = sent()
    assert first.inferred_ops and not last.inferred_ops and not last.locations[1] and not last.settings
    assert len(last.entries) < 40 * 40
    runtime().bindings.clear()
    runtime().strategies.clear()
    runtime().eager.recent.clear()
    for _ in range(2):
        dt.ones(3, device_mesh=mesh).tolist()
    assert {number for run in sent() for number in run.dropped} & first.inferred_ops.keys()


def test_a_capture_replays_with_one_small_message(mesh, sent):
    def step(x):
        for _ in range(400):
            x = x - x.mean() + 1
        return x

    x, captured = dt.distribute_tensor(torch.arange(4.0), mesh, [Shard(0)]), dt.capture(step)
    for _ in range(4):
        before = len(sent())
        assert captured(x).tolist() == step(torch.arange(4.0)).tolist()
    replay = [run for run in sent()[before:] if len(run.entries) > 40]
    assert len(sent()) - before <= 2  # the second may be the read
    assert not any(run.inferred_ops for run in replay)
    assert sum(len(run.entries) for run in replay) < 200


@dataclass(frozen=True)
class ShiftParam(dt.OpParam):
    pass


def shift():
    return 3


def test_an_operator_may_use_a_module_that_pytest_loaded(mesh):
    op = elementwise(lambda x, shard: x + shift() + len(ShiftParam.__name__))
    assert op(dt.zeros(2, device_mesh=mesh)).tolist() == [13, 13]


def test_a_library_operator_of_the_program_reaches_the_workers(mesh):
    x = dt.ones(2, device_mesh=mesh, placements=[Shard(0)])
    for factor in (2, 3):  # as when a notebook's cell is run again

        @torch.library.custom_op("cluster_test::scale", mutates_args=())
        def scale(x: torch.Tensor) -> torch.Tensor:
            return x * 0

        scale.register_kernel("cpu", lambda x, factor=factor: x * factor)
        scale.register_fake(torch.empty_like)
        members = {"op": scale, "rule": "... -> ...", "op_type": "cluster_test::scale"}
        dt.register(type("Scale", (dt.LibraryOperator,), members))
        assert scale(x).tolist() == [factor] * 2


def test_a_memory_format_is_sent_by_its_name_in_torch():
    modules = {each for _, each, _ in pickletools.genops(pickling.dump_value(torch.channels_last, None))}
    assert {each for each in modules if isinstance(each, str) and each in sys.modules} <= {
        "builtins",
        "cloudpickle.cloudpickle",
        "torch",
    }


class Unloadable:
    def __reduce__(self):
        return int, ("only the controller has this",)


@pytest.mark.parametrize(
    ("held", "message"),
    [(threading.Lock(), "cannot be sent to a worker.*lock"), (Unloadable(), "cannot load it: ValueError")],
)
def test_an_operator_that_cannot_travel_fails_alone(mesh, held, message):
    x = dt.ones(2, device_mesh=mesh, placements=[Shard(0)])
    op = elementwise(lambda x, shard: held and x.clone())
    for function in (op, dt.capture(lambda x: op(x).redistribute(placements=[Replicate()]))):
        with pytest.raises(dt.WorkerError, match=message):
            function(x).sum().item()
    with pytest.raises(dt.WorkerError, match=r"cannot be sent to the controller.*lock"):
        on_workers(mesh, threading.Lock)
    assert x.sum().item() == 2


def test_a_huge_error_crosses_a_collective(mesh):
    def fail(x, shard):
        raise ValueError("\U0001f4a5" * 1_000_000 if shard.coordinate == (1,) else "brief")

    with pytest.raises(ValueError, match="failed on cpu"):
        elementwise(fail)(dt.ones(2, device_mesh=mesh, placements=[Shard(0)])).sum().item()


def test_workers_follow_the_programs_settings(mesh, tmp_path, monkeypatch):
    def settings():
        return torch.get_default_dtype(), torch.backends.cuda.matmul.fp32_precision, os.getcwd()

    assert on_workers(mesh, settings) == [settings()] * 2
    monkeypatch.chdir(tmp_path)
    matmul = torch.backends.cuda.matmul
    precision, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    torch.set_default_dtype(torch.float64)
    try:
        assert on_workers(mesh, settings) == [(torch.float64, "tf32", str(tmp_path))] * 2
    finally:
        torch.set_default_dtype(torch.float32)
        matmul.fp32_precision = precision


def test_workers_flush_denormals_when_the_program_does(mesh):
    tiny = torch.full((2,), 1e-30)
    x = dt.distribute_tensor(tiny, mesh, [Shard(0)])
    try:
        for flush in (True, False):
            torch.set_flush_denormal(flush)
            assert torch.equal((x * 1e-10).full_tensor().view(torch.int32), (tiny * 1e-10).view(torch.int32))
    finally:
        torch.set_flush_denormal(False)


def test_no_python_callback_that_could_swallow_ctrl_c_runs_when_an_operator_dies(mesh):
    elementwise(lambda x, shard: x + 1)(dt.ones(2, device_mesh=mesh)).full_tensor()
    sent = [reference() for reference in runtime().executor._encoder._numbers]
    assert any(inferred and inferred.before_call for inferred in sent)
    callbacks = [each.__callback__ for inferred in sent for each in weakref.getweakrefs(inferred)]
    assert callbacks and all(map(inspect.isbuiltin, filter(None, callbacks)))


def test_workers_follow_the_older_precision_flags(mesh):
    def flags():
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        older = torch.get_float32_matmul_precision(), matmul.allow_tf32, cudnn.allow_tf32
        return *older, matmul.allow_bf16_reduced_precision_reduction

    before = _settings.read()
    try:
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        assert on_workers(mesh, flags) == [("high", True, False, False)] * 2
    finally:
        _settings.apply(before)
    assert _settings.read()[:4] == before[:4]
    assert on_workers(mesh, flags) == [flags()] * 2


def test_workers_import_the_module_that_the_program_would(mesh, tmp_path, monkeypatch):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "shadowed.py").write_text(f"NAME = {name!r}")
        monkeypatch.syspath_prepend(tmp_path / name)
        pids(mesh)
    assert on_workers(mesh, lambda: __import__("shadowed").NAME) == ["second"] * 2


def test_a_low_soft_limit_on_open_files_is_raised():
    dt.init("processes")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 12, limits[1]))
    try:
        assert len(pids(dt.init_device_mesh("cpu", (4,)))) == 4
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_limit_on_file_sizes_is_a_clear_error():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 40, limits[1]))
    try:
        with pytest.raises(dt.DeviceError, match="ulimit -f"):
            dt.init("processes")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_the_queue_is_bounded(mesh, tmp_path):
    def gated(x, shard):
        while not (tmp_path / "open").exists():
            time.sleep(0.01)
        return x.clone()

    x, submitted = elementwise(gated)(dt.zeros(2, device_mesh=mesh)), []
    client = threading.Thread(target=lambda: [submitted.append(x.full_tensor_async()) for _ in range(100)])
    client.start()
    client.join(0.3)
    stalled_at = len(submitted)
    (tmp_path / "open").touch()
    client.join(PATIENCE)
    assert stalled_at < 20
    assert len(submitted) == 100


@pytest.mark.parametrize("seed", range(4))
def test_a_killed_worker_is_named(seed):
    kill_at_random("processes", seed)


def test_a_frozen_worker_ends_every_wait_and_a_new_runtime_works():
    dt.init("processes", timeout=2)
    mesh = dt.init_device_mesh("cpu", (2,))
    old, workers = dt.ones(2, device_mesh=mesh, placements=[Shard(0)]), pids(mesh)
    os.kill(workers[1], signal.SIGSTOP)
    asked = old.sum().full_tensor_async()
    for wait in (lambda: churn(mesh), asked.result, old.tolist, dt.synchronize):
        with pytest.raises(dt.WorkerError, match=r"the worker cpu:1 \(process \d+ on .*froze"):
            wait()
    dt.shutdown()
    assert not any(map(psutil.pid_exists, workers))
    dt.init("processes")
    assert dt.ones(2, device_mesh=mesh, placements=[Shard(0)]).sum().item() == 2
    with pytest.raises(dt.DTorchError, match=r"before dt\.shutdown"):
        old.tolist()


def test_a_long_kernel_that_holds_the_gil_is_not_a_fault():
    def kernel(x, shard):
        import ctypes

        ctypes.PyDLL(None).sleep(3 * shard.coordinate[0])
        return x.clone()

    dt.init("processes", timeout=2)
    x = dt.ones(2, device_mesh=dt.init_device_mesh("cpu", (2,)), placements=[Shard(0)])
    assert elementwise(kernel)(x).sum().item() == 2


def test_a_kernel_that_ends_its_process_is_named(mesh):
    op = elementwise(lambda x, shard: os._exit(3) if shard.coordinate == (1,) else x.clone())
    op(dt.ones(2, device_mesh=mesh))
    with pytest.raises(dt.WorkerError, match=r"cpu:1 .* exited with status 3"):
        dt.shutdown()  # nothing has raised it yet


def test_ctrl_c_while_a_batch_is_sent_loses_nothing(mesh, monkeypatch):
    x, send = dt.ones(2, device_mesh=mesh, placements=[Shard(0)]).add_(1), remote.send
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(remote, "send", lambda *args: signal.raise_signal(signal.SIGINT) or send(*args))
        x.sum().item()
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert x.sum().item() == 4


def test_a_batch_that_is_sent_in_part_is_an_error_not_a_hang(mesh, monkeypatch):
    x, sends = dt.ones(2, device_mesh=mesh, placements=[Shard(0)]), [remote.send]
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        patch.setattr(remote, "send", lambda *args: sends.pop()(*args))
        x.sum().item()
    with pytest.raises(dt.WorkerError, match="a batch could not be sent: IndexError"):
        x.tolist()


def test_memory_stays_flat():
    assert max(memory_growth("processes", 2000, 20_000)) < 1.05


@pytest.mark.parametrize("timeout", [0, -1, "soon", float("nan")])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(dt.InputError, match="timeout must be from"):
        dt.init("processes", timeout=timeout)


def test_absent_devices_are_a_clear_error(mesh):
    with pytest.raises(dt.DeviceError, match="torch sees"):
        dt.init_device_mesh("cuda", (torch.cuda.device_count() + 1,))
    with pytest.raises(dt.DeviceError, match="ids end at 1023"):
        dt.DeviceMesh("cpu", [5000])


def test_auto_picks_it_for_several_gpus(monkeypatch):
    monkeypatch.delenv("DTORCH_EXECUTOR", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    dt.init()
    assert runtime().name == "processes"


def test_other_packs_are_an_error_at_start(monkeypatch):
    change = {"dtorch-core": "9", "acme": "1.0"}
    monkeypatch.setattr(pool, "versions", lambda ours=pool.versions: ours() | change)
    message = rf"on {os.uname().nodename} have dtorch-core [\d.]+, not 9; no working acme \(1.0 is needed"
    with pytest.raises(dt.PluginError, match=message):
        dt.init("processes")


SCRIPT = """
import os, signal, sys, threading, time, psutil, torch, dtorch_core as dt
print("imported once", flush=True)
dt.init("processes", keep_warm=False)
mesh = dt.init_device_mesh("cpu", (2,))
x = dt.ones(300, 300, device_mesh=mesh, placements=[dt.Shard(0)])
x.sum().item()
print(*[child.pid for child in psutil.Process().children(recursive=True)], flush=True)
"""


def start_script(folder, body):
    (folder / "script.py").write_text(SCRIPT + textwrap.dedent(body))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    script = subprocess.Popen([sys.executable, folder / "script.py"], **pipes)
    assert script.stdout.readline() == "imported once\n"
    children = list(map(int, script.stdout.readline().split()))
    assert len(children) == 3, script.communicate()
    return script, children


def test_a_script_survives_ctrl_c_and_a_fork_and_leaves_nothing_at_exit(tmp_path):
    body = """
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        for k in range(40):
            timer = threading.Timer(0.005 + k * 0.001, os.killpg, (0, signal.SIGINT))
            try:
                timer.start()
                while True:
                    y = (x[: k + 2] + torch.ones(300)).sum().exp()
                    k % 3 and (y.item() if k % 2 else dt.synchronize())
            except KeyboardInterrupt:
                assert x.sum().item() == 90000
        if not os.fork():
            sys.exit()
        os.wait()
        print(x.sum().item())
        for _ in range(20):
            x = x @ x
    """
    script, children = start_script(tmp_path, body)
    assert (*script.communicate(timeout=PATIENCE), script.returncode) == ("90000.0\n", "", 0)
    assert not any(map(psutil.pid_exists, children))


def test_a_killed_controller_leaves_nothing(tmp_path):
    script, children = start_script(tmp_path, "while True: (x @ x).sum().item()")
    os.kill(children[-1], signal.SIGSTOP)
    script.kill()
    assert script.communicate(timeout=PATIENCE) == ("", "")
    until(lambda: not any(map(alive, children)))
