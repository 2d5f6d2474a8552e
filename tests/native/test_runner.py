"""The native runner. An InferredOp's first call runs in Python, so these tests make each call again."""

import inspect
import itertools
import subprocess
import sys
import threading
import warnings
from functools import reduce

import pytest
import torch
from torch.testing import assert_close

import dtorch_core as dt
import dtorch_native
from dtorch_core import Partial, Replicate, Shard
from dtorch_core._execution.device_context import DeviceContext
from dtorch_ops_system import memory_stats
from toys import elementwise

pytestmark = pytest.mark.skipif(not dtorch_native.available(), reason="the native pack is not in use")


@pytest.fixture
def in_python(monkeypatch):
    """The names of the steps that runners hand back to Python, other than uploads and reads."""
    names, run_step = [], DeviceContext.run_step

    def spy(self, node, *rest):
        if node.operator.op_type not in ("dtorch::upload", "dtorch::read"):
            names.append(node.operator.describe())
        return run_step(self, node, *rest)

    monkeypatch.setattr(DeviceContext, "run_step", spy)
    return names


@pytest.fixture
def one():
    return dt.DeviceMesh("cpu", [0])


def test_a_training_step_repeats_without_python(mesh, in_python):
    torch.manual_seed(0)
    x, plain = torch.randn(6, 8), torch.randn(4, 8).requires_grad_()
    weight = dt.distribute_tensor(plain, mesh, [Shard(1)])
    optimizers = [torch.optim.SGD([each], lr=0.1, foreach=True) for each in (weight, plain)]
    for _ in range(3):
        dt.synchronize()
        in_python.clear()
        for each, optimizer in zip((weight, plain), optimizers, strict=True):
            optimizer.zero_grad()
            torch.nn.functional.linear(x, each).softmax(-1).square().sum().backward()
            optimizer.step()
    assert_close(weight.full_tensor(), plain)
    assert in_python == []


KERNELS = {
    "a literal": (True, lambda x: x + torch.tensor([1.0, 2.0, 3.0]).mul_(2)),
    "a list of indices": (True, lambda x: x[:, [2, 0, 1]]),
    "a write to a temporary": (True, lambda x: x.clone().index_put_((torch.tensor([0]),), x[1]).t_().t()),
    "lists of tensors": (True, lambda x: torch.cat(x.split(1)[::-1])),
    "its input": (True, lambda x: x),
    "a view as another type": (True, lambda x: (x.view(torch.int32) + 1).view(torch.float32)),
    "item": (False, lambda x: x * x[0, 0].item()),
    "bool": (False, lambda x: x + 1 if x[0, 0] > 0 else x - 1),
    "tolist": (False, lambda x: x * x.tolist()[0][0]),
    "numpy": (False, lambda x: torch.from_numpy(x.numpy() * 2)),
    "data": (False, lambda x: x.data * 2),
    "a shape that follows values": (False, lambda x: x * len(torch.nonzero(x > 0))),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_is_lowered_only_if_its_calls_say_all(one, in_python, name):
    lowered, kernel = KERNELS[name]
    op = elementwise(lambda x, shard: kernel(x), traceable=True)
    for shift in (0.5, -1.5, 9.0, -9.0):
        x = torch.arange(6.0).view(2, 3) + shift
        assert torch.equal(op(dt.distribute_tensor(x, one)).full_tensor(), kernel(x))
    assert (len(in_python) == 1) == lowered


def test_an_operator_that_is_not_traceable_is_called_every_time(one):
    counter = itertools.count()
    op, x = elementwise(lambda x, shard: x + next(counter)), dt.zeros(1, device_mesh=one)
    assert [op(x).item() for _ in range(3)] == [0, 1, 2]


def test_a_replay_runs_in_python_only_without_compile(mesh, monkeypatch):
    x, calls, finish = dt.ones(4, device_mesh=mesh, placements=[Shard(0)]), [], DeviceContext.finish
    monkeypatch.setattr(
        DeviceContext, "finish", lambda *args: calls.append(args[1].operator) or finish(*args)
    )
    for compile in (True, False):
        step = dt.capture(lambda x: (x * 2).sum().sqrt(), compile=compile)
        for _ in range(4):
            dt.synchronize()
            calls.clear()
            assert step(x).item() == torch.tensor(8.0).sqrt().item()
        assert any("sqrt" in operator.describe() for operator in calls) != compile


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_a_write_to_one_place_goes_there_or_raises(one, dim, dtype):
    plain = torch.zeros(3, 3, 3, dtype=dtype)
    x, source = dt.distribute_tensor(plain, one), torch.arange(27).view(3, 3, 3).narrow(dim, 0, 1).to(dtype)
    for place in torch.tensor([[1], [2], [0]]):
        assert torch.equal(
            x.index_copy_(dim, place, source).full_tensor(), plain.index_copy_(dim, place, source)
        )
        source = source + 1
    for place in torch.tensor([[3], [-1]]):
        with pytest.raises(IndexError, match="out of bounds"):
            x.clone().index_copy_(dim, place, source).tolist()


def test_inputs_that_were_one_tensor_may_differ_later(mesh):
    a, b = (dt.full((2,), value, device_mesh=mesh) for value in (5.0, 3.0))
    assert [(x - y).tolist() for x, y in ((a, a), (a, b), (b, a))] == [[0, 0], [2, 2], [-2, -2]]


def test_views_follow_the_offset_of_their_base(mesh):
    plain = torch.arange(48.0).view(8, 2, 3)
    x = dt.distribute_tensor(plain, mesh, [Shard(1)])
    for view in (lambda row: row.T[1:] * 1, lambda row: row.as_strided((2, 2), (3, 1)) * 1):
        assert_close([view(row).full_tensor() for row in x], [view(row) for row in plain])


@torch.library.custom_op("dtorch_tests::picky", mutates_args=())
def picky(x: torch.Tensor) -> torch.Tensor:
    if x.min() < 0:
        raise KeyError("negative")
    return x * 2


picky.register_fake(torch.empty_like)


def test_a_library_operator_raises_its_own_exception(mesh, in_python):
    good, bad = (dt.full((2,), value, device_mesh=mesh) for value in (1.0, -1.0))
    assert picky(good).tolist() == picky(good).tolist() == [2, 2]
    in_python.clear()
    with pytest.raises(dt.WorkerError, match="negative") as caught:
        picky(bad).tolist()
    assert type(caught.value.__cause__) is KeyError and in_python == []


@pytest.mark.parametrize("name", ["threads", "processes"])
@pytest.mark.parametrize("width", [4, 100_000])
def test_a_bad_index_on_one_device_reaches_all_and_names_its_line(name, width):
    dt.init(name)
    mesh = dt.init_device_mesh("cpu", (3,))
    table = dt.ones(5, width, device_mesh=mesh)

    def total(*ids):
        rows = table[dt.distribute_tensor(torch.tensor(ids), mesh, [Shard(0)])]
        return rows.sum(0).redistribute()

    line = inspect.getsourcelines(total)[1] + 1
    for _ in range(2):
        assert total(0, 1, 2).full_tensor().eq(3).all()
        with pytest.raises(IndexError, match=rf"failed on cpu:1, called at .*test_runner.py:{line}"):
            total(0, 7, 2).local_tensors()
    dt.synchronize()


def test_a_warning_goes_through_pythons_filters(one, capfd):
    op = elementwise(lambda x, shard: x + x[:1].var().nan_to_num(), traceable=True)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(3):
            op(dt.ones(2, device_mesh=one)).tolist()
        dt.synchronize()
    assert sum("degrees of freedom" in str(each.message) for each in seen) == 3
    assert "degrees of freedom" not in capfd.readouterr().err


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64])
@pytest.mark.parametrize("shape", [(3,), (7, 30_001), (1, 2, 105_003)])
def test_a_reduction_has_the_references_bits_in_one_phase_or_two(in_python, dtype, shape):
    mesh = dt.init_device_mesh("cpu", (3,))
    parts = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)).mul(9).to(dtype)
    if dtype.is_floating_point:
        parts[1].view(-1)[0] = torch.nan
    wide = [part.float() if dtype.itemsize < 4 else part for part in parts]
    for name, combine in (("sum", torch.add), ("max", torch.maximum), ("min", torch.minimum)):
        for shard in dt.from_local_tensors(list(parts), mesh, [Partial(name)]).redistribute().local_tensors():
            assert_close(shard, reduce(combine, wide).to(dtype), rtol=0, atol=0, equal_nan=True)
    assert in_python == []


@pytest.mark.parametrize("cls", dt.OperatorFactory.default().operators(), ids=lambda cls: cls.op_type)
def test_a_shipped_operator_repeats_what_python_would_compute(mesh, cls):
    def run(param, inputs, placement, scale):
        placed = [
            x
            if x is None
            else dt.distribute_tensor(
                x * scale if x.is_floating_point() else x, mesh, [placement if x.ndim else Replicate()]
            )
            for x in inputs
        ]
        torch.manual_seed(0)
        outputs = dt.call(param, *placed, device_mesh=mesh)
        tensors = (*placed, *(outputs if isinstance(outputs, tuple) else [outputs]))
        return [y.full_tensor() for y in tensors if isinstance(y, dt.Tensor)]

    torch.manual_seed(0)
    examples = [each for each in cls.examples() if not cls.check_hints(each[0]).uninitialized]
    cases = list(itertools.product(examples[:: 1 + len(examples) // 8], (Shard(0), Shard(-1))))
    expected = [run(*example, placement, 0.5) for example, placement in cases]
    dt.shutdown()
    for (example, placement), wanted in zip(cases, expected, strict=True):
        run(*example, placement, 1.0)
        assert_close(run(*example, placement, 0.5), wanted, rtol=0, atol=0, equal_nan=True)


def test_peak_memory_counts_what_python_never_sees(mesh):
    step = dt.capture(lambda x: (x.exp() * x.sin()).sum(1))
    x = dt.ones(2, 50_000, device_mesh=mesh, placements=[Shard(0)])
    for _ in range(4):
        step(x).tolist()
    memory_stats(mesh, reset_peak=True)
    step(x).tolist()
    assert [each.peak_allocated for each in memory_stats(mesh)] == [4 * 200_000] * 2


def test_a_trace_times_the_native_steps(mesh, in_python):
    x = dt.ones(4, device_mesh=mesh, placements=[Shard(0)])
    x.exp().sum().item()
    in_python.clear()
    with dt.trace() as trace:
        x.exp().sum().item()
    dt.synchronize()
    spans = [span for span in trace.spans if span.stream == dt.Stream(mesh.devices[1], "compute")]
    assert [span.op_type.partition("::")[2] for span in spans] == [
        "pointwise",
        "reduce",
        "redistribute",
        "read",
    ]
    assert all(trace.start < a.start <= a.end <= b.start for a, b in itertools.pairwise(spans))
    assert in_python == []


def test_a_device_without_the_module_ends_its_peers_wait(mesh, monkeypatch):
    from dtorch_native import _runner

    runner = _runner.runner

    def unequal(program, device):
        if device.device.id == 0:
            return runner(program, device)
        return _runner._mark_absent(program, device, _runner.Mailboxes(device))

    monkeypatch.setattr(_runner, "runner", unequal)
    with pytest.raises(dt.WorkerError, match="a peer could not load the native pack"):
        dt.ones(4, device_mesh=mesh, placements=[Shard(0)]).sum().item()
    dt.shutdown()
    for thread in threading.enumerate():
        if thread.name.startswith("dtorch-cpu"):
            thread.join(10)
            assert not thread.is_alive()


def test_with_no_compiler_everything_runs_and_the_command_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("DTORCH_CACHE_DIR", str(tmp_path))
    script = """
import dtorch_core as dt, dtorch_core.cli
print(dt.ones(4, device_mesh=dt.init_device_mesh("cpu", (2,)), placements=[dt.Shard(0)]).sum().item())
dtorch_core.cli.main(["plugins"])
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    (native,) = [line for line in lines if line.startswith("native")]
    assert lines[0] == "4.0" and "not in use" in native and "no-such-compiler" in native
