import asyncio

import pytest
import torch

import dtorch_core as dt
from dtorch_core._runtime import runtime
from dtorch_ops_system import _operators, memory_stats, nvtx
from timelines import inside, one, saved


def ranges(trace, device):
    """What one device did, with a pop as a closing bracket."""
    dt.synchronize()
    own = [span for span in trace.spans if span.stream and span.stream.device.id == device]
    return [")" if s.op_type == "system::range_pop" else s.name for s in own if "system" in s.op_type]


def test_calls_make_no_future_and_start_no_batch(mesh):
    dt.ones(2, device_mesh=mesh)
    eager = runtime.runtime().eager
    flushes = eager.flushes
    with nvtx.range("a"):
        assert (nvtx.push("b"), nvtx.mark("c"), nvtx.pop()) == (None, None, None)
    assert eager.flushes == flushes
    assert [node.payload for node in eager.graph][1:] == [None] * 5


def test_each_used_device_gets_a_range_once_unless_a_mesh_is_given(executor):
    left, right = dt.DeviceMesh("cpu", [0, 1]), dt.DeviceMesh("cpu", [1, 2])
    with dt.trace() as trace, nvtx.range("too early"):
        dt.ones(1, device_mesh=left), dt.ones(1, device_mesh=right)
        with nvtx.range("all"), nvtx.range("right", right):
            nvtx.mark("left", left)
    assert ranges(trace, 0) == ["all", "left", ")"]
    assert ranges(trace, 1) == ["all", "right", "left", ")", ")"]
    assert ranges(trace, 2) == ["all", "right", ")", ")"]


def test_the_decorator_takes_recursion_errors_and_coroutines(mesh):
    @nvtx.range("f", mesh)
    def descend(depth):
        """Kept."""
        nvtx.push("forgotten", mesh)
        return descend(depth - 1) if depth else 1 / 0

    @nvtx.range("g", mesh)
    async def later():
        await asyncio.sleep(0)
        nvtx.mark("resumed", mesh)
        return 7

    with dt.trace() as trace:
        with pytest.raises(ZeroDivisionError):
            descend(1)
        assert asyncio.run(later()) == 7
    assert ranges(trace, 0) == ["f", "forgotten"] * 2 + [")"] * 4 + ["g", "resumed", ")"]
    assert descend.__doc__ == "Kept."


def test_submodules_have_ranges_where_their_weights_are(tmp_path):
    class Stage(torch.nn.Module):
        def __init__(self, mesh):
            super().__init__()
            self.weight, self.act = torch.nn.Parameter(dt.ones(2, device_mesh=mesh)), torch.nn.ReLU()

        def forward(self, x):
            return self.act(x.redistribute(self.weight.device_mesh) * self.weight)

    first, second = dt.init_device_mesh("cpu", (2,)).unbind()
    model, x = torch.nn.Sequential(Stage(first), Stage(second)), dt.ones(2, device_mesh=first)
    with dt.trace() as trace, torch.no_grad():
        with nvtx.modules(model):
            assert model(x).tolist() == [1, 1]
        assert model(x[:1]).tolist() == [1, 1]
    for k in (0, 1):
        assert ranges(trace, k) == ["Sequential", f"{k}", f"{k}.act", ")", ")", ")"]
    lane = saved(trace, tmp_path)["cpu:1 compute"]
    assert [inside(e, one(lane, "1.act")) for e in lane if "relu" in e["name"]] == [True, False]

    with dt.trace() as trace, nvtx.modules(model), pytest.raises(RuntimeError):
        model(dt.ones(3, device_mesh=first))
    assert ranges(trace, 0) == ["Sequential", "0", ")", ")"]


def test_ending_a_range_after_shutdown_starts_no_runtime(mesh):
    dt.ones(1, device_mesh=mesh)
    with nvtx.range("all"):
        dt.shutdown()
    assert runtime.active is None


def test_bad_input():
    for call, message in [
        (nvtx.pop, "no range to end"),
        (lambda: nvtx.range(len), "needs a name"),
        (lambda: nvtx.mark("x", "cpu"), "dt.DeviceMesh"),
        (lambda: nvtx.modules(len), "torch.nn.Module"),
    ]:
        with pytest.raises(dt.InputError, match=message):
            call()


def record_nvtx(monkeypatch):
    calls = []
    for name in ("range_push", "range_pop", "mark"):
        monkeypatch.setattr(torch.cuda.nvtx, name, lambda *text, name=name: calls.append((name, *text)))
    return calls


def test_kernels_call_nvtx_only_on_cuda(monkeypatch):
    calls, factory = record_nvtx(monkeypatch), dt.OperatorFactory.default()
    for device in ("cpu", "cuda"):
        for param in (_operators.PushParam, _operators.MarkParam, _operators.PopParam):
            shard = dt.ShardInfo(torch.device(device), (0,), (), ())
            factory.new_operator(param("a"), []).compute([], shard)
    assert calls == [("range_push", "a"), ("mark", "a"), ("range_pop",)]


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(tmp_path):
    dt.init("threads", fold=True)
    mesh = dt.init_device_mesh("cuda", (2,))
    x = dt.ones(2048, 2048, device_mesh=mesh)
    with dt.trace() as trace, nvtx.range("product"):
        x = x @ x
    lane = saved(trace, tmp_path)["cuda:1 compute"]
    assert inside(one(lane, "matmul"), one(lane, "product")) and one(lane, "matmul")["dur"] > 0
    for stats in memory_stats(mesh):
        assert stats.peak_reserved >= stats.peak_allocated >= 2 * x.nbytes
