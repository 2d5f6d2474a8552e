"""Starting, finding and harming the worker processes of a test."""

import os
import random
import re
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil
import pytest
import torch

import dtorch_core as dt
from dtorch_core import Replicate, Shard
from dtorch_core.cli import main
from toys import elementwise

PATIENCE = 120  # seconds before a wait counts as a hang


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def on_workers(mesh, function):
    """What `function()` gives in each device's worker."""
    ask = elementwise(
        None,
        infer_output_size=lambda self: 0,
        infer_output_meta=lambda self: [],
        placement_signature=lambda self: dt.PlacementSignature(),
        compute=lambda self, inputs, shard: function(),
    )
    return ask(device_mesh=mesh).result(PATIENCE)


def pids(mesh):
    return on_workers(mesh, os.getpid)


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def shared_files():
    """Shared memory that this process holds."""
    links = []
    for number in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            links.append((os.readlink(f"/proc/self/fd/{number}"), f"/proc/self/fd/{number}"))
    return [path for target, path in links if target.startswith("/memfd:dtorch")]


def churn(mesh):
    """Kernels, collectives on both streams, uploads and every kind of wait, until something raises."""
    while True:
        for length in (6, 400_000):
            x = dt.distribute_tensor(torch.ones(length), mesh, [Shard(0)])
            for _ in range(5):
                x = (x * 1).redistribute(placements=[Replicate()]).redistribute(placements=[Shard(0)])
            assert x.sum().item() == length
        dt.synchronize()


def kill_at_random(executor, seed):
    """One run: a worker is killed at some moment, the error names it, and nothing is left."""
    rng = random.Random(seed)
    dt.init(executor)
    mesh = dt.init_device_mesh("cpu", (rng.choice((2, 3)),))
    workers, victim, killed = pids(mesh), rng.randrange(mesh.size()), []

    def kill():
        killed.append(time.monotonic())
        os.kill(workers[victim], signal.SIGKILL)

    timer = threading.Timer(rng.uniform(0, 0.3), kill)
    with pytest.raises(
        dt.WorkerError, match=rf"the worker cpu:{victim} \(process {workers[victim]} on .*killed"
    ):
        timer.start()
        churn(mesh)
    taken = time.monotonic() - killed[0]
    dt.shutdown()
    if executor == "cluster":
        until(lambda: not any(map(alive, workers)))
    assert not any(map(psutil.pid_exists, workers if executor == "processes" else ()))
    assert not shared_files()
    return taken


def memory_growth(executor, warm_up, calls):
    """Of the controller and each worker. Some calls have new shapes, as with a model's growing cache."""
    dt.init(executor)
    mesh = dt.init_device_mesh("cpu", (2,))
    processes = [psutil.Process(), *map(psutil.Process, pids(mesh))]
    x, done, sizes = dt.zeros(8, device_mesh=mesh, placements=[Shard(0)]), 0, []
    for end in (warm_up, warm_up + calls):
        while done < end:
            for _ in range(8):
                x = (x + 1) * 0
            x = (x.sum() + done) * torch.zeros(8)
            x = x.redistribute(placements=[Shard(0)])
            done += 20
            if not done % 1000:
                assert x.tolist() == [0] * 8
        dt.synchronize()
        sizes.append([process.memory_info().rss for process in processes])
    return [after / before for before, after in zip(*sizes, strict=True)]


def generate_arguments(model, executor):
    options = f"--mesh tp=2 --device cpu --max-new-tokens 12 --executor {executor}"
    return ["generate", model, "--prompt", "The sky is blue because", *options.split()]


def generate(capfd, model, executor):
    capfd.readouterr()
    with pytest.raises(SystemExit) as caught:
        main(generate_arguments(model, executor))
    out, err = capfd.readouterr()
    assert not caught.value.code, err
    dt.shutdown()
    return out


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@dataclass
class Cluster:
    host: str
    port: int
    secret: str
    nodes: list
    logs: list

    @property
    def environ(self):
        return {"DTORCH_ADDRESS": f"{self.host}:{self.port}", "DTORCH_SECRET": self.secret}

    def supervisors(self):
        """The processes that torchrun has started, by rank."""
        found = [child for node in self.nodes for child in psutil.Process(node.pid).children()]
        return sorted(found, key=lambda child: int(child.environ()["RANK"]))

    def wait_for(self, count):
        def started():
            text = "".join(log.read_text() for log in self.logs)
            assert all(node.poll() is None for node in self.nodes), text
            return len(re.findall("listens on", text)) >= count

        until(started)


@contextmanager
def torchrun(
    folder, per_node, hosts=("127.0.0.1", "127.0.0.1"), prefixes=((), ()), options=(), environs=({}, {})
):
    """Two nodes. torchrun's own store listens on every interface, and cannot be told otherwise."""
    cluster, master = Cluster(hosts[0], free_port(), secrets.token_hex(), [], []), free_port()
    # With no attempts the resolver keeps to /etc/hosts, where c10d would ask DNS for its peers' names.
    environ = os.environ | {
        "DTORCH_SECRET": cluster.secret,
        "OMP_NUM_THREADS": "1",
        "RES_OPTIONS": "attempts:0",
    }
    try:
        for rank, (host, prefix, own) in enumerate(zip(hosts, prefixes, environs, strict=True)):
            launch = f"--nnodes 2 --node-rank {rank} --nproc-per-node {per_node} --local-addr {host}"
            launch += f" --master-addr {hosts[0]} --master-port {master}"
            worker = f"-m dtorch_cluster.worker --port {cluster.port} --listen {host}"
            command = [
                sys.executable,
                "-m",
                "torch.distributed.run",
                *launch.split(),
                *options,
                *worker.split(),
            ]
            cluster.logs.append(folder / f"node{rank}.log")
            with cluster.logs[-1].open("w") as log:
                node = subprocess.Popen(
                    [*prefix, *command], env=environ | own, stdout=log, stderr=log, cwd=folder
                )
            cluster.nodes.append(node)
        cluster.wait_for(2 * per_node)
        yield cluster
    finally:
        for node in cluster.nodes:
            with suppress(psutil.NoSuchProcess):
                for process in [psutil.Process(node.pid), *psutil.Process(node.pid).children()]:
                    process.kill()
            node.wait()
