"""The long checks, and those that need network namespaces. `make test-cluster` runs this file."""

import os
import secrets
import shutil
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

import dtorch_core as dt
from dtorch_core import Shard
from random_programs import run_programs
from workers import PATIENCE, alive, churn, generate, kill_at_random, memory_growth, torchrun, until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOSTS = ("192.0.2.1", "192.0.2.2", "192.0.2.3")  # only inside the namespaces: two nodes and the controller


def use(cluster, monkeypatch):
    monkeypatch.delenv("DTORCH_SECRET_FILE", raising=False)
    for name, value in cluster.environ.items():
        monkeypatch.setenv(name, value)


def test_100_killed_workers_give_100_clear_errors():
    files = set(os.listdir("/dev/shm"))
    taken = [kill_at_random("processes", seed) for seed in range(100)]
    print(f"\n100 errors, the slowest {max(taken):.2f} s after its kill")
    assert max(taken) < 10
    assert len(psutil.Process().children(recursive=True)) == 1  # the fork server, which these tests keep warm
    assert set(os.listdir("/dev/shm")) <= files


def test_memory_stays_flat_over_a_million_operators():
    growth = memory_growth("processes", 400_000, 1_000_000)
    print(f"\nresident memory of controller and workers changed by {[f'{each - 1:.2%}' for each in growth]}")
    assert max(growth) < 1.05


def test_many_random_programs_and_smollm2(tmp_path, monkeypatch, capfd):
    with torchrun(tmp_path, per_node=3) as cluster:
        use(cluster, monkeypatch)
        for seed, executor in enumerate(["processes", "cluster"] * 5):
            assert run_programs(executor, 20, seed)["steps"] > 500
        texts = [generate(capfd, MODEL, executor) for executor in ("threads", "processes", "cluster")]
        assert texts[0].strip() and len(set(texts)) == 1


def test_a_missing_pack_is_named(tmp_path, monkeypatch):
    with torchrun(
        tmp_path, per_node=1, environs=({}, {"DTORCH_DISABLE_PLUGINS": "dtorch-ops-standard"})
    ) as cluster:
        use(cluster, monkeypatch)
        with pytest.raises(dt.PluginError, match=r"\(rank 1 at .*\) have no working dtorch-ops-standard"):
            dt.init("cluster")


def test_torchrun_restarts_a_killed_worker(tmp_path, monkeypatch):
    with torchrun(tmp_path, per_node=1, options=("--max-restarts", "2")) as cluster:
        use(cluster, monkeypatch)
        for rank in (1, 0):
            dt.init("cluster", connect_timeout=PATIENCE)
            mesh = dt.init_device_mesh("cpu", (2,))
            assert dt.ones(2, device_mesh=mesh, placements=[Shard(0)]).sum().item() == 2
            cluster.supervisors()[rank].kill()
            with pytest.raises(dt.WorkerError, match=f"the worker cpu:{rank} .* killed"):
                churn(mesh)
            dt.shutdown()
        dt.init("cluster", connect_timeout=PATIENCE)
        assert dt.ones(2, device_mesh=mesh, placements=[Shard(0)]).sum().item() == 2
        dt.shutdown()


def ip(namespace, command):
    subprocess.run(["ip", "-n", namespace, *command.split()], check=True)


@pytest.fixture(scope="module")
def namespaces():
    """Three hosts, joined by a bridge in the last. None has a route to anywhere else."""
    names, made = [f"dtorch-{secrets.token_hex(4)}" for _ in HOSTS], []
    try:
        for name in names:
            result = shutil.which("ip") and subprocess.run(["ip", "netns", "add", name], capture_output=True)
            if not result or result.returncode:
                pytest.skip(f"cannot make network namespaces: {result.stderr if result else 'ip is missing'}")
            made.append(name)
            ip(name, "link set lo up")
        ip(names[2], "link add hub up type bridge")
        ip(names[2], f"address add {HOSTS[2]}/24 dev hub")
        for number, name in enumerate(names[:2]):
            ip(names[2], f"link add port{number} up master hub type veth peer name wire netns {name}")
            ip(name, f"address add {HOSTS[number]}/24 dev wire")
            ip(name, "link set wire up")
        yield names
    finally:
        for name in made:
            subprocess.run(["ip", "netns", "delete", name], check=True)


@pytest.fixture(scope="module")
def hosts(namespaces, tmp_path_factory):
    prefixes = [("ip", "netns", "exec", name) for name in namespaces[:2]]
    with torchrun(tmp_path_factory.mktemp("hosts"), 1, HOSTS[:2], prefixes) as cluster:
        yield cluster


def controller(namespaces, cluster, *arguments):
    """The model is in the cache by now, and the namespace could not reach its hub."""
    environ = os.environ | cluster.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = ["ip", "netns", "exec", namespaces[2], sys.executable, *arguments]
    return subprocess.Popen(command, env=environ, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_generate_gives_the_same_tokens_across_namespaces(namespaces, hosts, capfd):
    wanted = generate(capfd, MODEL, "threads")
    script = f"import workers; workers.main(workers.generate_arguments({MODEL!r}, 'cluster'))"
    with controller(namespaces, hosts, "-c", script) as process:
        assert process.communicate()[0] == wanted


CUT_OFF = """
    import dtorch_core as dt, workers
    dt.init("cluster")
    mesh = dt.init_device_mesh("cpu", (2,))
    print(*workers.pids(mesh), flush=True)
    try:
        workers.churn(mesh)
    except dt.WorkerError as error:
        print(error, flush=True)
    dt.shutdown()
    input()
    dt.init("cluster")
    print(dt.ones(2, device_mesh=mesh, placements=[dt.Shard(0)]).sum().item())
"""


@pytest.mark.parametrize("between", ["a node and all others", "the nodes alone"])
def test_a_cut_link_is_an_error_within_10_seconds(namespaces, hosts, between):
    def cut(on):
        if between == "the nodes alone":
            for number in range(2):
                ip(namespaces[2], f"link set port{number} type bridge_slave isolated {'on' if on else 'off'}")
        else:
            ip(namespaces[2], f"link set port1 {'nomaster' if on else 'master hub'}")

    with controller(namespaces, hosts, "-c", textwrap.dedent(CUT_OFF)) as process:
        workers = list(map(int, process.stdout.readline().split()))
        time.sleep(1)
        cut(True)
        started = time.monotonic()
        error = process.stdout.readline()
        taken = time.monotonic() - started
        print(f"\nafter {taken:.1f} s: {error}")
        until(lambda: not any(map(alive, workers)))
        cut(False)
        assert process.communicate("\n")[0] == "2.0\n"
    assert "the worker cpu:1 (process" in error and "cut off" in error
    assert taken < 10
