"""Fusing and dropping calls. Below the size for a kernel, a rewritten program gives the very same bits."""

import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import dtorch_core as dt
from dtorch_core import Partial, Shard, extend
from dtorch_core._runtime.runtime import runtime
from fused import spellings as eager
from fused.spellings import noise, ran, spread, whole
from toys import elementwise

HEADS = [(2, 3, 5, 8), (5, 8), (5, 8)]
CASES = {
    **{
        name: ("apply_rotary_emb", getattr(eager, f"rotary_{name}"), HEADS)
        for name in ("pairs", "strided", "halves", "chunks", "unbound")
    },
    "llama": ("rms_norm", eager.rms_norm, [(2, 5, 24), (24,)]),
    "bare": ("rms_norm", eager.rms_norm, [(2, 5, 24)]),
    "torch": ("rms_norm", lambda x, weight: F.rms_norm(x, [8], weight, 1e-5), [(2, 5, 8), (8,)]),
    "modulate": ("layer_norm_mul_add", eager.layer_norm_mul_add, [(2, 5, 8), (2, 8), (2, 8), (8,), (8,)]),
    "gate": ("silu_mul", eager.silu_mul, [(2, 5, 8), (2, 5, 8)]),
    "chunk": ("silu_linear_chunk", eager.silu_linear_chunk, [(2, 4), (6, 4), (6,)]),
}
each_case = pytest.mark.parametrize(("name", "function", "shapes"), CASES.values(), ids=CASES)


@pytest.fixture(autouse=True)
def threads():
    dt.init("threads")


@pytest.fixture
def submitted(monkeypatch):
    """The name of each operator that reaches the executor."""
    names, executor = [], runtime().executor
    submit = executor.submit

    def spy(batch):
        names.extend(node.operator.describe() for node in batch.nodes)
        submit(batch)

    monkeypatch.setattr(executor, "submit", spy)
    return names


def outcome(function, *inputs, rewrites=True, batch=8192):
    dt.init("threads", rewrites=rewrites)
    runtime().executor.batch_weight = batch
    with dt.trace() as trace:
        result = function(*inputs)
    return whole(result), [fusion.name for fusion in trace.fusions]


def assert_same(got, wanted):
    assert_close(got, wanted, atol=0, rtol=0, equal_nan=True)


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_spelling_is_fused_on_each_layout_and_at_each_cut(name, function, shapes, dtype):
    mesh, inputs = (
        dt.init_device_mesh("cpu", (3,)),
        [noise(*s, dtype=dtype, seed=k) for k, s in enumerate(shapes)],
    )
    for dim in range(len(shapes[0]) - 1):
        given = spread(mesh, inputs, Shard(dim))
        wanted, none = outcome(function, *given, rewrites=False)
        assert none == []
        for batch in (2, 3, 5, 8192):
            got, names = outcome(function, *given, batch=batch)
            assert names == [name]
            assert_same(got, wanted)


def test_a_fuse_op_holds_its_subgraph_and_pickles(mesh, submitted):
    x, weight = spread(mesh, [noise(4, 6), noise(6)], Shard(0))
    dt.synchronize()
    submitted.clear()
    with dt.trace() as trace:
        y = eager.rms_norm(x, weight)
    assert ran(trace) == [("rms_norm", "composite")] and submitted == ["rms_norm"]
    assert "spellings.py" in trace.fusions[0].location
    fuse_op = pickle.loads(pickle.dumps(extend.InferredOp(trace.fusions[0].operator))).operator
    calls = [node.operator.describe().split(".")[1] for node in fuse_op.subgraph]
    assert calls == ["pow", "mean", "add", "rsqrt", "mul", "mul"]
    assert isinstance(fuse_op, extend.FuseOp) and fuse_op.dominant == fuse_op.operators[1].op_type
    shard = extend.InferredOp(fuse_op).shard_info(0, torch.device("cpu"))
    assert_same(fuse_op.compute([noise(4, 6)[:2], noise(6)], shard)[0], y.local_tensors()[0])


def test_values_needed_outside_stay_right(mesh):
    def program(x, weight):
        variance = x.pow(2).mean(-1, keepdim=True)
        scale = (variance + 1e-6).rsqrt()
        early = scale * 3
        gate = F.silu(x)
        return x * scale * weight, variance, early, gate * gate

    inputs = [noise(4, 6), noise(6)]
    got, names = outcome(program, *spread(mesh, inputs, Shard(0)))
    assert names == ["rms_norm", "silu_mul"]
    assert_close(got, list(program(*inputs)))


@pytest.mark.parametrize("target", ["input", "alias", "inner"])
def test_a_write_in_the_middle_is_respected(target, mesh):
    def program(a, b):
        alias, gate = a[:, 1:], F.silu(a)
        {"input": a, "alias": alias, "inner": gate[:, :2]}[target].add_(1)
        return gate * b

    got, names = outcome(program, *spread(mesh, [noise(4, 6), noise(4, 6, seed=1)], Shard(0)))
    assert names == []
    assert_close(got, program(noise(4, 6), noise(4, 6, seed=1)))


@pytest.mark.parametrize(
    "program",
    [
        lambda x, y: x * (y.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt(),
        lambda x, y: x * (x.pow(4).mean(-1, keepdim=True) + 1e-6).rsqrt(),
        lambda x, y: x * (x.pow(2).mean(-2, keepdim=True) + 1e-6).rsqrt(),
        lambda x, y: x * x.pow(2).mean(-1, keepdim=True).add(1e-6, alpha=2).rsqrt(),
        lambda x, y: x * y + torch.cat([-x[..., 3:], x[..., :3]], -1) * y,
        lambda x, y: x * y + torch.cat([-x[..., :4], x[..., 4:]], -1) * y,
        lambda x, y: x * y + torch.cat([-x[..., 4:], y[..., :4]], -1) * y,
        lambda x, y: (
            x * y + torch.stack([-(p := x.unflatten(-1, (4, 2)).unbind(-1))[0], p[1]], -1).flatten(2) * y
        ),
        lambda x, y: F.layer_norm(x, x.shape[1:]) * y + y,
        lambda x, y: F.silu(x[:1]) * y,
        lambda x, y: x.sum().view(1),
    ],
)
def test_a_near_miss_is_left_alone(program, mesh):
    x, y = spread(mesh, [noise(2, 4, 8), noise(2, 4, 8, seed=1)])
    outcome(eager.rms_norm, x)  # what is remembered of a match must not serve a near miss
    outcome(lambda: x * y + torch.cat([-x[..., 4:], x[..., :4]], -1) * y)
    got, names = outcome(program, x, y)
    assert names == []
    assert_close(got, program(*whole([x, y])))


def test_pending_sums_and_sharded_rows_stay_right(mesh):
    inputs = [noise(*shape, seed=k) for k, shape in enumerate(HEADS)]
    for placement in (Partial(), Shard(3)):
        x, cos, sin = spread(mesh, inputs, placement)
        assert_close(whole(eager.rotary_halves(x, cos, sin)), eager.rotary_halves(*inputs))
        assert_close(whole(eager.rms_norm(x)), eager.rms_norm(inputs[0]))


def random_program(seed, x, table):
    """Composites and stray calls in threads that interleave, sharing, keeping and writing to their values."""
    draw, pool = random.Random(seed), [x.clone(), x + 1]

    def steps(kind):
        a, b = draw.choice(pool), draw.choice(pool)
        if kind == 0:
            yield (square := a.pow(2))
            yield (scale := (square.mean(-1, keepdim=True) + 1e-3).rsqrt()).expand_as(a).clone()
            yield (unit := a * scale)
            yield unit * table
        elif kind == 1:
            yield (gate := F.silu(a))
            yield gate * b
        elif kind == 2:
            yield (straight := a * table)
            yield (turned := torch.cat([-a[..., 2:], a[..., :2]], -1))
            yield straight + turned * b
        elif kind == 3:
            yield (unit := F.layer_norm(a, [4]))
            yield unit * b + table
            yield unit * table + b
        else:
            yield a[:, 1:].mul_(0.5).sum() + b if draw.random() < 0.3 else a.tanh()

    running = []
    for _ in range(60):
        if len(running) < 2:
            running.append(steps(draw.randrange(5)))
        if (value := next(thread := draw.choice(running), None)) is None:
            running.remove(thread)
        elif draw.random() < 0.4:
            pool.append(value)
            if len(pool) > 5:
                del pool[draw.randrange(len(pool))]
    return pool


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_keep_their_bits_and_fuse_alike_wherever_batches_end(seed, mesh):
    inputs = spread(mesh, [noise(3, 2, 4), noise(4)], Shard(0))
    wanted, _ = outcome(random_program, seed, *inputs, rewrites=False)
    runs = [outcome(random_program, seed, *inputs, batch=batch) for batch in (8192, 8192, 2, 7, 40)]
    for got, names in runs:
        assert_same(got, wanted)
        assert names == runs[0][1] != []
    del inputs
    dt.synchronize()
    assert all(not workers.context._values for workers in runtime().executor._workers.values())


def test_a_long_kernel_starts_at_once_unless_a_gate_waits_for_it(submitted):
    mesh = dt.init_device_mesh("cpu", (1,))
    x = dt.ones(600, 600, device_mesh=mesh)
    kept = x[None, :2] * x[0]
    product = x @ x
    assert "aten.matmul.default" in submitted
    with dt.trace() as trace:
        gated = F.silu(x[:100]) * (x @ x)[:100]
    assert ran(trace) == [("silu_mul", "composite")]
    assert [y.flatten()[0].item() for y in (kept, product, gated)] == pytest.approx([1, 600, 438.635])


def test_what_is_fused_does_not_depend_on_when_a_tensor_is_freed():
    mesh = dt.init_device_mesh("cpu", (1,))
    big, x, weight = (dt.ones(shape, device_mesh=mesh) for shape in [(600, 600), (2, 8), (8,)])

    def fused_calls(free):
        with dt.trace() as trace:
            gate, unit = F.silu(x), eager.rms_norm(x)
            if free:
                del gate
            results = big @ big, weight * unit
        assert results[1].full_tensor().allclose(torch.ones(2, 8))
        return trace.fusions

    assert fused_calls(free=True) == fused_calls(free=False) != []


def test_an_option_or_a_variable_turns_rewrites_off(monkeypatch):
    dt.shutdown()
    monkeypatch.setenv("DTORCH_REWRITES", "0")
    (x,) = spread(dt.init_device_mesh("cpu", (2,)), [noise(4)])
    with dt.trace() as trace:
        y = eager.silu_mul(x, x)
    assert trace.fusions == [] and y.shape == (4,)
    assert outcome(eager.silu_mul, x, x, rewrites=True)[1] == ["silu_mul"]
    with pytest.raises(dt.InputError, match="True or False"):
        dt.init("threads", rewrites="no")


def test_a_rewrite_that_raises_is_turned_off(mesh):
    def broken(graph):
        graph.entries.clear()
        raise KeyError("oops")

    runtime().eager._rewrites.insert(0, broken)
    with pytest.warns(UserWarning, match="turned off the rewrite .*oops"):
        assert (dt.ones(2, device_mesh=mesh) + 1).tolist() == [2, 2]
    assert broken not in runtime().eager._rewrites


def test_dead_calls_are_dropped_with_those_that_only_they_read(mesh, submitted):
    (x,) = spread(mesh, [noise(4, 4)], Shard(0))
    kept = x.cos()
    (kept.tanh().t() * 2).exp()
    first, _ = x.sin().chunk(2, 1)
    del _
    assert_close(whole([kept, first]), [noise(4, 4).cos(), noise(4, 4).sin()[:, :2]])
    assert [name.split(".")[1] for name in submitted if "aten" in name] == ["cos", "sin", "split"]


def test_a_dead_call_that_can_fail_still_does(mesh):
    def refuse(x, shard):
        raise ValueError("refused")

    x = dt.arange(4, device_mesh=mesh)
    for program in (lambda: x // (x - x), lambda: x[x + 9], lambda: elementwise(refuse)(x).neg()):
        program()
        with pytest.raises(dt.WorkerError):
            dt.synchronize()


def test_a_write_through_a_dead_view_is_kept(mesh):
    x = dt.zeros(4, 2, device_mesh=mesh, placements=[Shard(0)])
    x.t()[1].add_(1)
    assert x.tolist() == [[0, 1]] * 4
