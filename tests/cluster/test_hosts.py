"""Two torchrun nodes on loopback. Every test is one more controller that the same workers serve."""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import torch
import zmq

import dtorch_core as dt
from dtorch_cluster import worker
from dtorch_cluster._executors import cluster as cluster_executor
from dtorch_cluster._protocol import sockets
from dtorch_cluster._workers import pool, supervisor
from dtorch_core import Replicate, Shard
from dtorch_core._runtime.runtime import runtime
from dtorch_testing import executor_checks
from random_programs import run_programs
from workers import PATIENCE, alive, churn, generate, kill_at_random, pids, torchrun, until

GPT2 = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with torchrun(tmp_path_factory.mktemp("nodes"), per_node=2) as started:
        yield started


@pytest.fixture
def cluster(nodes, monkeypatch):
    monkeypatch.delenv("DTORCH_SECRET_FILE", raising=False)
    for name, value in nodes.environ.items():
        monkeypatch.setenv(name, value)
    return nodes


def works():
    dt.init("cluster")
    return dt.ones(4, device_mesh=dt.init_device_mesh("cpu", (4,)), placements=[Shard(0)]).sum().item() == 4


@pytest.mark.parametrize("check", executor_checks("cluster"), ids=str)
def test_the_contract(cluster, check):
    check()


def test_random_programs_match_plain_torch(cluster):
    assert run_programs("cluster", 10, 3, devices=4)["steps"] > 300


def test_generate_gives_the_same_tokens_everywhere(cluster, capfd):
    wanted = generate(capfd, GPT2, "threads")
    assert wanted.strip()
    assert [generate(capfd, GPT2, name) for name in ("processes", "cluster")] == [wanted] * 2


def test_tensors_pass_between_workers_that_listen_on_loopback_alone(cluster, monkeypatch):
    dt.init("cluster")
    mesh, received, take = dt.init_device_mesh("cpu", (4,)), [], sockets.FrameJoiner.add
    monkeypatch.setattr(
        sockets.FrameJoiner, "add", lambda *args: received.append(len(args[1])) or take(*args)
    )
    x = dt.ones(1_000_000, device_mesh=mesh, placements=[Shard(0)])
    assert x.redistribute(placements=[Replicate()]).sum().item() == 1_000_000
    assert sum(received) < 10_000
    ours = [*cluster.supervisors(), *map(psutil.Process, pids(mesh))]
    listening = [each for process in ours for each in process.net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}


def test_a_killed_worker_is_named(cluster):
    kill_at_random("cluster", 0)
    assert works()


def test_a_frozen_supervisor_is_named(cluster):
    dt.init("cluster", timeout=2)
    mesh, frozen = dt.init_device_mesh("cpu", (3,)), cluster.supervisors()[2]
    frozen.suspend()
    try:
        with pytest.raises(dt.WorkerError, match=r"the worker cpu:2 .* froze"):
            churn(mesh)
    finally:
        frozen.resume()
    dt.shutdown()
    assert works()


def test_workers_free_all_when_their_controller_is_killed(cluster):
    script = """if True:
        import dtorch_core as dt
        dt.init("cluster")
        x = dt.ones(400_000, device_mesh=dt.init_device_mesh("cpu", (4,)), placements=[dt.Shard(0)])
        print(x.sum().item(), flush=True)
        while True:
            x.redistribute(placements=[dt.Replicate()]).sum()
    """
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as controller:
        try:
            assert controller.stdout.readline() == "400000.0\n"
            workers = [child.pid for each in cluster.supervisors() for child in each.children()]
            with pytest.raises(dt.DeviceError, match="serves another controller"):
                dt.init("cluster", connect_timeout=0.3)
        finally:
            controller.send_signal(signal.SIGKILL)
    assert len(workers) == 4
    until(lambda: not any(map(alive, workers)))
    assert works()


def test_a_wrong_secret_is_refused(cluster, tmp_path):
    (secret := tmp_path / "secret").write_text("a guess that is long enough")
    with pytest.raises(dt.DeviceError, match="refused this controller: either the secret is not"):
        dt.init("cluster", secret_file=secret)
    secret.write_text(cluster.secret + "\n")
    dt.init("cluster", secret_file=secret)
    assert dt.ones(1, device_mesh=dt.DeviceMesh("cpu", [3])).item() == 1


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def dropped(port, kind, message, secret=None, own_key=False):
    """Send a message to one of our sockets, and see whether it hangs up."""
    with zmq.Context() as context, context.socket(kind) as peer:
        peer.linger, peer.reconnect_ivl = 0, -1
        if secret:
            peer.curve_serverkey = sockets._key_pair(secret.encode(), b"worker")[0]
            ours = zmq.curve_keypair() if own_key else sockets._key_pair(secret.encode(), b"controller")
            peer.curve_publickey, peer.curve_secretkey = ours
        with peer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as ended:
            peer.connect(f"tcp://127.0.0.1:{port}")
            if peer.poll(0, zmq.POLLOUT):
                peer.send(message)
            return bool(ended.poll(PATIENCE * 1000))


def test_nothing_is_decoded_from_a_peer_without_the_secret(cluster, tmp_path, monkeypatch):
    contacts, connect = [], cluster_executor.ClusterExecutor.connect
    monkeypatch.setattr(
        cluster_executor.ClusterExecutor, "connect", lambda *a: contacts.append(a[3]) or connect(*a)
    )
    assert works()
    frame = sockets._LAST + pickle.dumps(Touch(tmp_path / "decoded"))
    targets = [
        (cluster.port, zmq.DEALER, cluster.secret),
        (contacts[0]["ports"][0], zmq.PUSH, contacts[0]["secret"]),
    ]
    for port, kind, secret in targets:
        assert dropped(port, kind, frame)
        assert dropped(port, kind, frame, "a guess that is long enough")
        assert dropped(port, kind, frame, secret, own_key=True)
        assert dropped(port, kind, bytes(4 << 20), secret)
        with socket.create_connection(("127.0.0.1", port)) as raw:
            raw.sendall(bytes(range(256)))
    assert works()
    assert not (tmp_path / "decoded").exists()


@pytest.mark.parametrize(
    "frames",
    [[b"\xff"], [b"{}"], [b"[" * 100_000], [b'["directory"]', b""], [b'["open", "a", [["a host", 1]]]']],
    ids=["bytes", "unknown", "deep", "two parts", "no address"],
)
def test_a_malformed_request_is_refused(cluster, frames):
    endpoints = sockets.Sockets()
    connection, _ = endpoints.connect(zmq.DEALER, cluster.secret.encode(), cluster.host, cluster.port)
    connection.send_multipart(frames)
    assert json.loads(connection.recv()) == {"error": "the request is malformed"}
    endpoints.close()


def test_another_version_of_a_pack_names_host_and_pack(cluster, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(dt.PluginError) as caught:
        patch.setattr(pool, "versions", lambda ours=pool.versions: ours() | {"dtorch-ops-standard": "9"})
        dt.init("cluster")
    caught.match(rf"on {socket.gethostname()} \(rank 0 at .*\) have dtorch-ops-standard [\d.]+, not 9")
    assert works()


def test_absent_devices_are_a_clear_error(cluster):
    dt.init("cluster")
    with pytest.raises(dt.DeviceError, match="asks for cpu:4, but the cluster has 4"):
        dt.init_device_mesh("cpu", (5,))
    assert not runtime().executor.workers
    if not torch.cuda.is_available():
        with pytest.raises(dt.DeviceError, match="has no GPU"):
            dt.init_device_mesh("cuda", (1,))
    assert works()


@pytest.mark.parametrize(
    ("options", "secret", "message"),
    [
        ({}, "", "needs a secret"),
        ({}, "short", "at least 16"),
        ({"secret_file": "/no/such/file"}, "", "cannot read the secret file"),
        *[({"address": bad}, "x" * 16, "address must be") for bad in ("", ":1", "a:b", "a:0", "a:70000", 5)],
    ],
)
def test_bad_options_are_refused(monkeypatch, options, secret, message):
    monkeypatch.delenv("DTORCH_SECRET_FILE", raising=False)
    monkeypatch.setenv("DTORCH_SECRET", secret)
    with pytest.raises(dt.InputError, match=message):
        dt.init("cluster", **options)


def test_an_address_without_workers_is_a_clear_error(monkeypatch):
    monkeypatch.setenv("DTORCH_SECRET", "x" * 16)
    with socket.socket() as unheard, pytest.raises(dt.DeviceError, match=r"cannot join .* does not answer"):
        unheard.bind(("127.0.0.1", 0))
        dt.init("cluster", address=f"127.0.0.1:{unheard.getsockname()[1]}", connect_timeout=0.3)


def test_a_master_whose_name_means_loopback_is_refused_for_all_interfaces(monkeypatch):
    monkeypatch.setenv("MASTER_PORT", "29500")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    assert supervisor._advertised_address("0.0.0.0") == "127.0.0.1"
    monkeypatch.setenv("MASTER_ADDR", "127.0.1.1")  # what Debian makes of a host's own name
    with pytest.raises(dt.DeviceError, match="means loopback on this host"):
        supervisor._advertised_address("0.0.0.0")


def test_a_worker_needs_torchrun_and_a_secret(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["worker"])
    for name in ("RANK", "DTORCH_SECRET", "DTORCH_SECRET_FILE"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(SystemExit):
        worker.main()
    assert "start it with torchrun" in capsys.readouterr().err
    for name in worker._FROM_TORCHRUN:
        monkeypatch.setenv(name, "0")
    with pytest.raises(SystemExit, match="needs a secret"):
        worker.main()
