"""Long programs cost in proportion to their length."""

import threading

import psutil
import pytest
import torch
from torch.testing import assert_close

import dtorch_core as dt
from dtorch_core._execution import graph_executor
from toys import elementwise


def test_a_chain_of_views_takes_little_memory(mesh):
    x = first = dt.zeros(4, 4, device_mesh=mesh, placements=[dt.Shard(0)])
    x.view(4, 4).tolist()
    before = psutil.Process().memory_info().rss
    for _ in range(3000):
        x = x.view(4, 4)
    assert psutil.Process().memory_info().rss - before < 50e6
    x.add_(1)
    assert x._base is first and first._version == 1 and first.sum().item() == 16


@pytest.mark.parametrize("step", [1, 2], ids=["in place", "in a copy"])
def test_writes_along_a_chain_of_views_take_a_few_nodes_each(mesh, step):
    def program(x):
        view = x[::step]
        for _ in range(200):
            view = view[:, 1:]
            view.add_(1)
            if step == 1:
                x.mul_(-1)
        return x, view

    plain = torch.zeros(6, 202)
    x = dt.distribute_tensor(plain, mesh, [dt.Shard(0)])
    with dt.trace() as trace:
        results = program(x)
    assert len(trace.operators) < 200 * 8
    assert_close([y.full_tensor() for y in results], program(plain))


def test_a_long_chain_follows_a_base_that_comes_to_need_a_gradient(mesh):
    def program(x, weight):
        view = x
        for _ in range(40):
            view = view[:, 1:]
        x.add_(weight)
        return torch.autograd.grad(view.square().sum(), weight)[0]

    inputs = torch.ones(2, 44), torch.ones(2, 44, requires_grad=True)
    ours = [dt.distribute_tensor(x, mesh, [dt.Shard(0)]) for x in inputs]
    assert_close(program(*ours).full_tensor(), program(*inputs))


def test_plain_operands_in_flight_are_bounded_by_bytes(mesh, monkeypatch):
    monkeypatch.setattr(graph_executor, "_MOST_UPLOADED_BYTES", 10_000)
    gate, plain, calls = threading.Event(), torch.ones(1000), []
    y = elementwise(lambda x, shard: x * gate.wait(30))(dt.zeros(1000, device_mesh=mesh))
    client = threading.Thread(target=lambda: [calls.append(y.add_(plain)) for _ in range(100)])
    client.start()
    client.join(0.3)
    stalled_at = len(calls)
    gate.set()
    client.join()
    assert stalled_at <= 3 and y.tolist() == [100] * 1000
