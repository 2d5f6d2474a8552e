import threading

import pytest
import torch

import dtorch_core as dt
from dtorch_core import Partial, Replicate, Shard
from dtorch_core._execution.collective import Collective
from dtorch_core._tracing.spans import Stopwatch
from dtorch_ops_system import memory_stats, nvtx, save_timeline
from timelines import end, inside, one, read_lanes, saved
from toys import elementwise

LARGE = 400_000  # elements: its collectives run on the communicate streams
PATIENCE = 30


@pytest.mark.parametrize("placement", [Shard(0), Partial()])
def test_a_collective_and_an_independent_operator_are_in_flight_together(
    python_runner, mesh, monkeypatch, tmp_path, placement
):
    """Neither can end, on either device, before all four have begun."""
    barrier, build = threading.Barrier(4), Collective.build
    x = dt.from_local_tensors([torch.ones(LARGE)] * 2, mesh, [placement])
    y = dt.zeros(2, device_mesh=mesh, placements=[Shard(0)])
    independent = elementwise(lambda local, shard: local + (barrier.wait(PATIENCE) >= 0))
    monkeypatch.setattr(Collective, "build", lambda *args: (barrier.wait(PATIENCE), build(*args))[1])
    with dt.trace() as trace:
        whole = x.redistribute(placements=[Replicate()])
        y = independent(y)
    lanes = saved(trace, tmp_path)
    assert (y.tolist(), whole.sum().item()) == ([1, 1], 2 * LARGE)
    for device in ("cpu:0", "cpu:1"):
        moving, working = one(lanes[f"{device} communicate"], "all_"), one(lanes[f"{device} compute"], "toy")
        assert max(moving["ts"], working["ts"]) < min(end(moving), end(working))


def test_lanes_hold_the_calls_in_their_ranges(executor, mesh, tmp_path):
    x = dt.ones(4, 4, device_mesh=mesh, placements=[Shard(0)])
    x = x.cos()
    with dt.trace() as trace, nvtx.range("outer"):
        with nvtx.range("inner"):
            y = x.exp()
        nvtx.mark("here")
        y.sum().item()
    x = x.sin()
    lanes = saved(trace, tmp_path)
    assert sorted(lanes) == ["client MainThread", "cpu:0 compute", "cpu:1 compute"]
    for lane in lanes.values():
        outer, inner, exp, total = (one(lane, name) for name in ("outer", "inner", "exp", "aten.sum"))
        assert inside(exp, inner) and inside(inner, outer) and inside(total, outer)
        assert end(inner) <= one(lane, "here")["ts"] <= total["ts"]
        assert "test_timeline.py:" in exp["args"]["location"]
        assert not [event for event in lane if "cos" in event["name"] or "sin" in event["name"]]


def test_ranges_that_cross_each_other_or_the_trace_still_nest(mesh, tmp_path):
    x, steps = dt.ones(2, device_mesh=mesh), threading.Barrier(2)

    def other():
        with nvtx.range("second"):
            steps.wait(PATIENCE)
            steps.wait(PATIENCE)

    nvtx.push("before")
    with dt.trace() as trace:
        x = x.exp()
        nvtx.pop()
        with nvtx.range("first"):
            thread = threading.Thread(target=other, name="other")
            thread.start()
            steps.wait(PATIENCE)
        steps.wait(PATIENCE)
        thread.join()
        nvtx.push("after")
        x = x.sin()
    nvtx.pop()
    lanes = saved(trace, tmp_path)
    lane = lanes["cpu:1 compute"]
    assert inside(one(lane, "exp"), one(lane, "before")) and inside(one(lane, "sin"), one(lane, "after"))
    assert [event["name"] for event in lane].count("second") == 2
    assert [event["name"] for event in lanes["client other"]] == ["second"]


def test_names_stay_text(mesh, tmp_path):
    name = '"}]</script>\n\x1b[2J\\ \u2603 \ud800'
    with dt.trace() as trace, nvtx.range(name, mesh):
        pass
    assert one(saved(trace, tmp_path)["cpu:0 compute"], name)["name"] == name


def test_a_run_that_failed_is_still_saved(mesh, tmp_path):
    with pytest.raises(KeyError), dt.trace() as trace:
        elementwise(lambda local, shard: 1 / 0, side_effects=True)(dt.ones(2, device_mesh=mesh))
        raise KeyError
    with pytest.raises(dt.WorkerError, match="ZeroDivisionError"):
        save_timeline(trace, tmp_path / "run.json")
    assert one(read_lanes(tmp_path / "run.json")["cpu:1 compute"], "toy")


def test_empty_open_and_meta_traces(tmp_path):
    with dt.trace() as trace:
        assert list(saved(trace, tmp_path)) == ["client MainThread"]
        dt.init("meta")
        dt.ones(2, device_mesh=dt.init_device_mesh("cuda", (8,))).exp()
    assert one(saved(trace, tmp_path)["client MainThread"], "exp")["ph"] == "i"
    with pytest.raises(dt.InputError, match="not a str"):
        save_timeline("run.json", trace)


def test_nothing_is_timed_outside_a_trace(executor, mesh, monkeypatch):
    x = dt.ones(2, device_mesh=mesh, placements=[Shard(0)])
    with dt.trace():
        x.exp().sum().item()
    monkeypatch.delattr(Stopwatch, "time")
    assert x.exp().sum().item() > 5


def test_a_captured_step_keeps_its_ranges_and_its_memory(mesh, tmp_path):
    @dt.capture
    def step(x):
        with nvtx.range("inside"):
            return (x.exp() @ x.T).sum()

    x = dt.ones(4, 4, device_mesh=mesh, placements=[Shard(0)])
    for _ in range(3):
        step(x).item()
    before = memory_stats(mesh, reset_peak=True)[0].allocated
    with dt.trace() as trace:
        step(x).item()
    lane = saved(trace, tmp_path)["cpu:1 compute"]
    assert inside(one(lane, "exp"), one(lane, "inside"))
    assert "all_gather" in str(trace) and trace.flops == 128
    assert memory_stats(mesh)[0].peak_allocated >= before + 64
