"""The cost model, and the choices that the core makes with it."""

import pytest
import torch

import dtorch_core as dt
from dtorch_core import extend


def test_a_kernel_is_bound_by_arithmetic_or_by_memory():
    model = extend.CostModel(flop_rate=100, memory_bandwidth=10)
    assert (model.compute_seconds(400, 10), model.compute_seconds(400, 50)) == (4, 5)


def test_a_collective_pays_its_latency_and_then_its_bytes():
    assert extend.CostModel(link_bandwidth=8, latency=3).collective_seconds(16) == 5
    usual = extend.CostModel()
    assert usual.collective_seconds(256 * 1024) == 2 * usual.latency


@pytest.mark.parametrize(
    ("devices", "kibibytes", "phases"), [(2, 4096, 1), (3, 383, 1), (3, 385, 2), (8, 48, 1), (8, 49, 2)]
)
def test_an_all_reduce_has_two_phases_where_that_is_quicker(devices, kibibytes, phases):
    mesh = dt.init_device_mesh("cpu", (devices,))
    x = dt.from_local_tensors([torch.ones(kibibytes * 256)] * devices, mesh, [dt.Partial()])
    with dt.trace() as trace:
        total = x.redistribute(mesh, [dt.Replicate()])
    assert len(trace.collectives[0].operator.param.phases) == phases
    assert torch.equal(total.full_tensor(), torch.full(x.shape, float(devices)))
