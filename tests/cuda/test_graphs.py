"""Replays as CUDA graphs: one launch each, on any inputs, and without harm to the user's own calls."""

import logging
import threading

import pytest
import torch
from torch.testing import assert_close

import dtorch_core as dt
from dtorch_core import Replicate, Shard
from on_cuda import NEEDS_GPU
from toys import elementwise

pytestmark = NEEDS_GPU
SETUPS = [("threads", 1), ("processes", 2)]


@pytest.mark.parametrize(("executor", "size"), SETUPS)
def test_a_replay_is_one_launch_whatever_becomes_of_its_inputs(watched, executor, size):
    gpus = watched(executor, x=size)

    def spread(x, placement=None):
        return dt.distribute_tensor(x, gpus.mesh, [placement or Replicate()])

    def function(x, total, weight):
        y = (x @ weight).tanh()
        total.add_(y)
        return y.T * 2

    weight = torch.randn(6, 4)
    held, step = spread(weight, Shard(0)), dt.capture(function)

    def check(count, expanded=False):
        """Returns the graph launches of the last call. Earlier results must survive later launches."""
        pairs = []
        for _ in range(count):
            x, total = torch.randn(1 if expanded else 4, 6), torch.randn(4, 4)
            ours = spread(x, Shard(1)).expand(4, 6), spread(total)
            gpus.calls()
            pairs += [(step(*ours, held), function(x.expand(4, 6), total, weight)), (ours[1], total)]
        calls = gpus.calls()
        for ours, expected in pairs:
            assert_close(ours.cpu(), expected)
        assert not any(each["all_reduce"] for each in calls if each["graph"])
        return [each["graph"] for each in calls]

    assert check(6) == [1] * size
    held.mul_(2), weight.mul_(2)
    assert check(1) == [1] * size
    weight = torch.randn(6, 4)
    held, _old = spread(weight, Shard(0)), held
    assert check(1) == [0] * size
    assert check(4) == [1] * size
    assert check(6, expanded=True) == [1] * size


@pytest.mark.parametrize(("executor", "size"), SETUPS)
def test_an_error_in_an_input_passes_through_a_replay(watched, executor, size):
    def fail(x, shard):
        if shard.coordinate == (size - 1,):
            raise ValueError("only here")
        return x.clone()

    gpus = watched(executor, x=size)
    step = dt.capture(lambda x: (x + 1).redistribute(placements=[Replicate()]).sum())
    x = dt.ones(4, device_mesh=gpus.mesh, placements=[Shard(0)])
    for _ in range(6):
        assert step(x).item() == 8
    with pytest.raises(ValueError, match="only here"):
        step(elementwise(fail)(x)).item()
    gpus.calls()
    assert step(x).item() == 8 and all(each["graph"] == 1 for each in gpus.calls())


@pytest.mark.parametrize(("executor", "size"), SETUPS)
def test_a_failed_capture_leaves_everything_usable(watched, executor, size, caplog):
    def wait(x, shard):
        if shard.coordinate == (size - 1,):
            torch.cuda.current_stream().synchronize()  # which CUDA refuses to capture
        return x.clone()

    def function(kernel):
        return dt.capture(lambda x: (kernel(x.sin()).sum() * x).sum())

    gpus = watched(executor, x=size)
    x = dt.arange(4.0, device_mesh=gpus.mesh, placements=[Shard(0)])
    expected = torch.arange(4.0).sin().sum() * 6
    torch.manual_seed(0)
    noise = torch.randn(8, device="cuda")
    torch.manual_seed(0)
    steps = [function(torch.clone), function(elementwise(wait, traceable=True)), function(torch.clone)]
    with caplog.at_level(logging.WARNING, "dtorch"):
        for step, launches in zip(steps + steps, [1, 0, 1] * 2, strict=True):
            for _ in range(6):
                gpus.calls()
                assert_close(step(x).cpu(), expected)
            assert [each["graph"] for each in gpus.calls()] == [launches] * size
    assert len(caplog.records) == (executor == "threads")
    assert torch.equal(torch.randn(8, device="cuda"), noise)
    torch.cuda.empty_cache()
    dt.synchronize()


def test_a_step_that_needs_most_of_the_memory_is_captured(watched):
    gpus, megabytes = watched("threads", x=1), 128
    step = dt.capture(lambda x: x.repeat(megabytes << 18).sum())
    x = dt.zeros(1, device_mesh=gpus.mesh)
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + (megabytes << 20) * 3 // 2
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        assert [step(x).item() for _ in range(7)] == [0] * 7
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert gpus.calls()[0]["graph"]


def test_a_kernel_that_is_not_traceable_runs_at_every_replay(watched):
    gpus, seen = watched("threads", x=1), []
    step = dt.capture(elementwise(lambda x, shard: seen.append(1) or x + 1))
    x = dt.ones(3, device_mesh=gpus.mesh)
    for _ in range(8):
        x = step(x)
    assert x.tolist() == [9] * 3 and len(seen) == 8


def test_the_user_may_draw_and_synchronize_at_any_time(watched):
    def draw_elsewhere(x, shard):
        if torch.cuda.is_current_stream_capturing():
            thread = threading.Thread(target=lambda: drawn.append(torch.randn(2, device="cuda")))
            thread.start()
            thread.join()
        return x + 1

    gpus, drawn = watched("threads", x=1), []
    step = dt.capture(elementwise(draw_elsewhere, traceable=True))
    x = dt.zeros(3, device_mesh=gpus.mesh)
    for _ in range(8):
        x = step(x)
        result = x.full_tensor_async()
        while not result.done():
            torch.cuda.synchronize()
    assert x.tolist() == [8] * 3 and len(drawn) == 1 and gpus.calls()[0]["graph"]
