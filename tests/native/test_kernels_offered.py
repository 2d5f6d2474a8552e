"""Which calls get a vector kernel through the hook `dtorch_kernel`, and the kit's check of them."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import dtorch_core as dt
import dtorch_native
import dtorch_testing
from dtorch_core import Replicate, Shard
from dtorch_native import _compat, _kernels, _loader

R = Replicate()


@pytest.fixture(autouse=True)
def called(monkeypatch):
    """The native operators that offered kernels have called, each with the dtypes of its tensors."""
    if not dtorch_native.available():
        pytest.skip(_loader.problem() or "the native pack is disabled")
    calls = []

    class Spy:
        def __init__(self, name=None):
            self.name = name

        def __getattr__(self, name):
            return Spy(name)

        def default(self, *args):
            calls.append((self.name, [x.dtype for x in args if torch.is_tensor(x)]))
            return getattr(torch.ops.dtorch_native, self.name)(*args)

    monkeypatch.setattr(_kernels, "_ops", Spy())
    return calls


def operator_of(op):
    return dt.OperatorFactory.default().for_torch(op.default)


aten = torch.ops.aten


@pytest.mark.parametrize(
    ("op", "names", "narrow"),
    [
        (aten.linear, {"linear"}, True),
        (aten.addmm, {"addmm"}, True),
        (aten.scaled_dot_product_attention, {"attention"}, False),
        (aten.layer_norm, {"layer_norm", "rms_norm"}, False),
        (aten.embedding, {"embedding"}, False),
    ],
    ids=["linear", "matmul", "attention", "norm", "embedding"],
)
def test_the_kit_reaches_each_kernel_and_passes_it(called, op, names, narrow):
    report = dtorch_testing.check_operator(operator_of(op), examples=15)
    assert report.status == "passed", str(report)
    assert {name for name, _ in called} == names
    assert not narrow or any(len(set(dtypes)) > 1 for _, dtypes in called)


def test_the_kit_reaches_gelu(called, monkeypatch):
    cls = operator_of(aten.gelu)
    example = cls.example(aten.gelu.default, torch.randn(4, 6), approximate="tanh")
    assert any(param == example[0] for param, _ in cls.examples())
    monkeypatch.setattr(cls, "examples", lambda: [example])
    report = dtorch_testing.check_operator(cls, examples=15)
    assert report.status == "passed", str(report)
    assert {name for name, _ in called} == {"gelu_tanh"}


@pytest.mark.parametrize("fault", ["wide", "narrow"])
def test_the_kit_catches_a_wrong_offer(monkeypatch, fault):
    def wrong(call):
        def kernel(x, weight, *bias):
            right = call.operator.compute([x, weight.to(x.dtype), *bias], call.shard)[0]
            return right + 1 if fault == "wide" or weight.dtype != x.dtype else right

        kernel.narrow_inputs = (1,)
        return kernel

    monkeypatch.setitem(_kernels._OFFERS, aten.linear.default, wrong)
    failure = dtorch_testing.check_operator(operator_of(aten.linear), examples=0, shrink=False).failures[0]
    assert "the output of dtorch_kernel" in failure.problem
    assert ("narrow" in failure.problem) == (fault == "narrow")


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


CALLS = {
    "columns": ("linear", F.linear, [(3, 70), (40, 70), (40,)], [R, Shard(0), Shard(0)]),
    "rows": ("linear", F.linear, [(2, 30, 70), (40, 70), (40,)], [Shard(2), Shard(1), R]),
    "addmm": ("addmm", torch.addmm, [(40,), (3, 70), (70, 40)], [R, Shard(1), Shard(0)]),
    "matmul": ("addmm", torch.matmul, [(2, 3, 70), (70, 40)], [R, Shard(1)]),
    "heads": ("attention", attend, [(1, 4, 9, 16), (1, 2, 9, 16), (1, 2, 9, 16)], [Shard(1)] * 3),
    "gelu": ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh").T, [(4, 70)], [Shard(1)]),
    "norm": ("layer_norm", lambda x, w: F.layer_norm(x, [70], w), [(4, 70), (70,)], [Shard(0), R]),
}


@pytest.mark.parametrize(("name", "function", "shapes", "placements"), CALLS.values(), ids=CALLS)
def test_only_a_split_call_leaves_the_bits_of_torch(called, name, function, shapes, placements):
    def on(devices, placements):
        mesh = dt.init_device_mesh("cpu", (devices,))
        given = [dt.distribute_tensor(x, mesh, [p]) for x, p in zip(inputs, placements, strict=True)]
        return function(*given).full_tensor()

    torch.manual_seed(0)
    inputs = [torch.randn(shape) for shape in shapes]
    wanted = function(*inputs)
    assert torch.equal(on(1, placements), wanted)
    assert_close(on(2, [R] * len(shapes)), wanted)  # torch's own bits depend on its number of threads
    assert not called
    assert_close(on(2, placements), wanted, rtol=1e-5, atol=2e-5)
    assert {each for each, _ in called} == {name}


def test_a_bad_index_into_a_sharded_table_names_the_line(mesh):
    table = dt.randn(9, 4, device_mesh=mesh, placements=[Shard(0)])
    with pytest.raises(dt.WorkerError, match=r"(?s)test_kernels_offered.*index out of range"):
        F.embedding(torch.tensor([3, 9]), table).full_tensor()


def test_the_defaults_of_an_overload():
    assert _compat.defaults(aten.addmm.default) == dict.fromkeys(["self", "mat1", "mat2"]) | {
        "beta": 1,
        "alpha": 1,
    }
