"""The pool of huge pages that holds the large tensors of CPU devices."""

import random

import psutil
import pytest
import torch

import dtorch_core as dt
import dtorch_native

pytestmark = pytest.mark.skipif(not dtorch_native.available(), reason="the native pack is not in use")


def test_tensors_of_many_sizes_never_overlap(mesh):
    draw, held = random.Random(0), {}
    for value in range(120):
        length = draw.choice([60_000, 66_000, 300_000, 700_000, 3_000_000]) + draw.randrange(99)
        held[value] = dt.full((length,), value, dtype=torch.int32, device_mesh=mesh)
        if len(held) > 8:
            gone = draw.choice(list(held))
            assert [x.item() for x in held.pop(gone).aminmax()] == [gone, gone]


def test_freed_pages_go_back_to_the_system(mesh):
    def resident():
        dt.synchronize()
        return psutil.Process().memory_info().rss

    kept, before = [dt.ones(1 << 18, device_mesh=mesh)], resident()
    tensors = [dt.ones(1 << 20, device_mesh=mesh) for _ in range(24)]
    kept.append(dt.ones(1 << 18, device_mesh=mesh))
    assert resident() - before > 150e6
    del tensors
    assert resident() - before < 40e6
    assert [x.sum().item() for x in kept] == [1 << 18] * 2
