"""Kernels: the native pack's on CPUs, and those that torch compiles for CUDA."""

import math
import os
import random
import shutil
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import dtorch_core as dt
import dtorch_ops_fused as fused
from dtorch_ops_fused._kernels import native as _native
from dtorch_ops_fused._kernels import selection, store, triton
from dtorch_ops_fused._kernels import toolchain as _compiler
from dtorch_ops_fused._kernels.build import evaluate
from dtorch_ops_fused._kernels.formulas import FORMULAS
from dtorch_ops_fused._kernels.spec import KernelSpec
from fused import spellings as eager
from fused.spellings import noise, ran, spread, whole
from on_cuda import ON_STANDIN

WIDTH = 40  # not a whole number of vectors


@pytest.fixture
def native():
    if not _native.available():
        pytest.skip("needs the native pack's kernels")


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(selection, "SMALLEST", 10)
    monkeypatch.setattr(selection, "SMALLEST_ELEMENTWISE", 10)


@pytest.fixture
def nothing_compiled(monkeypatch, tmp_path):
    monkeypatch.setenv("DTORCH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(store, "_loaded", {})
    monkeypatch.setattr(store, "_failed", set())
    _compiler.available.cache_clear()
    yield
    _compiler.available.cache_clear()
    store._stop_builder()


def halves(*inputs):
    return fused.apply_rotary_emb(*inputs, interleaved=False)


def modulate(x, scale, shift, weight, bias):
    return fused.layer_norm_mul_add(x, scale, shift, weight=weight, bias=bias)


def scrambled(draw, shape, device, dtype):
    """Dims in any order in memory, with gaps, offsets and broadcasts."""
    order, step = draw.sample(range(len(shape)), len(shape)), draw.choice([1, 1, 2])
    base = noise(*[shape[dim] * step + 1 for dim in order], dtype=dtype, seed=draw.randrange(99)).to(device)
    x = base.permute([order.index(dim) for dim in range(len(shape))])[(slice(1, None, step),) * len(shape)]
    return draw.choice(
        [x, x, x.contiguous(), x[:1].expand(shape), x.contiguous().mT.contiguous().mT if x.ndim > 1 else x]
    )


def cases(draw, device):
    b, h, s = (draw.choice([1, 2, 5]) for _ in range(3))
    heads, rows = [(b, h, s, WIDTH), (s, WIDTH), (s, WIDTH)], [(b, s, WIDTH), (b, WIDTH), (b, WIDTH)]
    for ours, theirs, shapes, dtype in [
        (fused.apply_rotary_emb, eager.rotary_pairs, heads, torch.float32),
        (halves, eager.rotary_halves, heads, torch.float32),
        (modulate, eager.layer_norm_mul_add, [*rows, (WIDTH,), (WIDTH,)], torch.float32),
        (fused.rms_norm, eager.rms_norm, [(2, b, h, s, WIDTH), (WIDTH,)], torch.bfloat16),
        (fused.silu_mul, eager.silu_mul, [(b, h, s, 64 + s // 2)] * 2, torch.float32),
    ]:
        yield ours, theirs, [scrambled(draw, shape, device, dtype) for shape in shapes]


def check_against_eager(draw, mesh):
    for ours, theirs, inputs in cases(draw, mesh.device_type):
        wanted = theirs(*inputs)
        close = {"atol": 1e-5, "rtol": 1e-5} if wanted.dtype == torch.float32 else {}
        given = spread(mesh, inputs, dt.Shard(draw.randrange(inputs[0].ndim - 1)))
        with dt.trace() as trace:
            results = [ours(*inputs), ours(*given), theirs(*given)]
        assert ran(trace)[0][1] == "kernel"
        for result in whole(results):
            assert_close(result, wanted, **close)


def check_gates(mesh):
    """A rewrite runs the kernel too, with the same bits whether or not an inner value is kept."""
    a, b = spread(mesh, [noise(9, 64), noise(9, 64, seed=1)], dt.Shard(1), dt.Shard(1))
    with dt.trace() as trace:
        gate = F.silu(a)
        results = [gate * b, eager.silu_mul(a, b), fused.silu_mul(a, b)]
    assert ran(trace) == [("silu_mul", "kernel")] * 3
    assert all(torch.equal(whole(results[0]), y) for y in whole(results[1:]))
    assert_close(whole(gate).cpu(), F.silu(noise(9, 64)))
    odd = torch.tensor([[-torch.inf, torch.inf, torch.nan, -200.0, 200.0, 0.0]] * 9, device=mesh.device_type)
    assert_close(fused.silu_mul(odd, odd), eager.silu_mul(odd, odd), equal_nan=True)


def test_cpu_kernels_give_the_composite_on_any_length_and_layout(native, small, monkeypatch):
    monkeypatch.setattr(store, "kernel_for", lambda *_: pytest.fail("torch's compiler was asked"))
    dt.init("threads")
    mesh, draw = dt.init_device_mesh("cpu", (2,)), random.Random(0)
    for _ in range(15):
        check_against_eager(draw, mesh)
    check_gates(mesh)


@pytest.mark.parametrize(("devices", "expected"), [(1, "composite"), (2, "kernel")])
def test_one_token_takes_kernels_except_on_one_device(native, devices, expected):
    def step(x, weight, q, cos, sin):
        return eager.rms_norm(x, weight), eager.silu_mul(x, x), eager.rotary_halves(q, cos, sin)

    dt.init("threads")
    shapes = [(1, 1, 96), (96,), (1, 3, 1, 32), (1, 32), (1, 32)]
    inputs = [noise(*shape, seed=k) for k, shape in enumerate(shapes)]
    with dt.trace() as trace:
        results = step(*spread(dt.init_device_mesh("cpu", (devices,)), inputs))
    assert [how for _, how in ran(trace)] == [expected] * 3
    assert all(fusion.operator.traceable for fusion in trace.fusions)
    assert_close(
        whole(list(results)), list(step(*inputs)), **({"atol": 0, "rtol": 0} if devices == 1 else {})
    )


@pytest.mark.timeout(900)
@pytest.mark.cuda
@pytest.mark.skipif(ON_STANDIN, reason="the stand-in gives no values for Triton's kernels")
def test_triton_kernels_compile_once_and_give_the_composite(small, nothing_compiled, tmp_path, capfd):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if _compiler._missing():
        pytest.skip(_compiler._missing())
    dt.init("threads", fold=True)
    mesh, draw = dt.init_device_mesh("cuda", (2,)), random.Random(0)
    for _ in range(15):
        check_against_eager(draw, mesh)
    compiled = len(list(tmp_path.glob("kernels/*/kernel.json")))
    assert capfd.readouterr().err.count("DTorch is compiling") == compiled == len(store._loaded)
    assert len({order for order, _ in store._loaded}) == 5
    check_gates(mesh)


NORM = KernelSpec(
    "rms_norm", "cpu", ("float32", "float32"), "float32", WIDTH, (1e-6,), unit=math.gcd(WIDTH, 16)
)


@pytest.mark.timeout(900)
@pytest.mark.skipif(not shutil.which("g++"), reason="torch's compiler needs g++")
def test_the_way_to_a_triton_kernel_with_the_cpu_standing_in(nothing_compiled, capfd, monkeypatch):
    def check(draw):
        shape = [draw.choice([1, 2, 5]) for _ in range(4)] + [WIDTH]
        inputs = [scrambled(draw, each, "cpu", torch.float32) for each in (shape, [WIDTH])]
        dims = selection.memory_order(NORM.formula, inputs[0].stride())
        assert_close(triton.launch(NORM, inputs, dims), eager.rms_norm(*inputs))

    # The user's thread goes on drawing numbers while another waits for the compiler.
    waiting, drawn = threading.Thread(target=store.kernel_for, args=(NORM, torch.device("cpu"))), []
    torch.manual_seed(1)
    waiting.start()
    while waiting.is_alive():
        drawn.append(torch.rand(()))
        assert not torch.compiler.is_compiling()
        waiting.join(0.05)
    torch.manual_seed(1)
    assert len(drawn) > 1 and drawn == [torch.rand(()) for _ in drawn]
    for seed in range(30):
        check(random.Random(seed))

    # As a new process would, find it on disk.
    store._stop_builder()
    monkeypatch.setattr(store, "_loaded", {})
    check(random.Random(0))
    assert store._builder is None and capfd.readouterr().err.count("DTorch is compiling") == 1

    record = store._folder(NORM) / "kernel.json"
    for damaged in (record.read_text()[:100], record.read_text().replace("def call", "def ca11")):
        record.write_text(damaged)
        monkeypatch.setattr(store, "_loaded", {})
        check(random.Random(0))
        assert capfd.readouterr().err.count("DTorch is compiling") == 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("formula", FORMULAS)
def test_what_is_compiled_for_cuda_is_what_the_cpu_kernels_compute(native, formula, dtype):
    count = {"layer_norm_mul_add": 5, "rms_norm": 2, "silu_mul": 2}.get(formula, 3)
    inputs, constants = [noise(3, WIDTH, seed=k) for k in range(count)], (1e-3,) * ("norm" in formula)
    inputs = [x.to(getattr(torch, dtype)) for x in inputs]
    order = KernelSpec(formula, "cpu", (dtype,) * count, dtype, WIDTH, constants)
    found = evaluate(formula, inputs, constants, inputs[0].dtype).view(3, WIDTH)
    assert_close(found, _native.launch(order, inputs, (0, 1)))


@pytest.mark.parametrize("weight_first", [True, False])
def test_a_cast_that_is_both_input_and_weight_of_a_norm_is_read_as_both(native, weight_first):
    def program(x):
        wide = x.float()
        return wide * eager.rms_norm(wide) if weight_first else eager.rms_norm(wide) * wide

    dt.init("threads")
    x = noise(4, WIDTH, dtype=torch.bfloat16)
    with dt.trace() as trace:
        y = program(*spread(dt.init_device_mesh("cpu", (2,)), [x], dt.Shard(0)))
    assert_close(whole(y), program(x))
    assert ran(trace) == [("rms_norm", "kernel")]


@pytest.mark.parametrize("variable", [{"CXX": "no-such-compiler"}, {"DTORCH_DISABLE_PLUGINS": "native"}])
def test_without_the_native_kernels_the_composite_runs(variable):
    program = """
import torch, dtorch_core as dt, dtorch_ops_fused as fused
whole = torch.randn(4, 40_000)
x = dt.distribute_tensor(whole, dt.init_device_mesh("cpu", (2,)), [dt.Shard(0)])
with dt.trace() as trace:
    results = [fused.rms_norm(x), x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()]
for y in [fused.rms_norm(whole), *[y.full_tensor() for y in results]]:
    torch.testing.assert_close(y, torch.rms_norm(whole, [40_000], None, 1e-6))
assert [fusion.ran for fusion in trace.fusions] == ["composite"] * 2
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | variable, check=True)


@pytest.mark.parametrize("fault", ["Not a directory", "process died: broken"])
def test_a_kernel_that_does_not_compile_is_warned_of_once(fault, nothing_compiled, monkeypatch, tmp_path):
    if fault == "Not a directory":
        (tmp_path / "file").touch()
        monkeypatch.setenv("DTORCH_CACHE_DIR", str(tmp_path / "file"))
    dying = [sys.executable, "-c", "input(); raise SystemExit('broken')"]
    monkeypatch.setattr(store, "python_command", lambda module: (dying, None))
    with pytest.warns(UserWarning, match=fault) as caught:
        for _ in range(2):
            assert triton.launch(NORM, [noise(4, WIDTH), noise(WIDTH)], (0, 1)) is None
    assert len(caught) == 1 and store.has_failed(NORM)


def test_missing_tools_for_triton_are_warned_of_once(nothing_compiled, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.warns(UserWarning, match="Triton is not installed|no compiler") as caught:
        assert not _compiler.available() and not _compiler.available()
    assert len(caught) == 1


def test_what_torch_has_to_see_runs_as_the_composite(small, monkeypatch):
    monkeypatch.setattr(_native, "launch", lambda *_: pytest.fail("a kernel was asked for"))
    x = noise(4, WIDTH)
    assert fused.rms_norm(x.clone().requires_grad_()).grad_fn is not None
    assert fused.rms_norm(x.double()).dtype == torch.float64
    assert fused.rms_norm(x.to("meta")).is_meta
    assert_close(torch.vmap(fused.silu_mul, (None, 0))(x, x[None]), eager.silu_mul(x, x)[None])
    with FlopCounterMode(display=False):
        assert_close(fused.rms_norm(x), eager.rms_norm(x))
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(fused.rms_norm(forward_ad.make_dual(x, x))).tangent is not None
    with pytest.raises(RuntimeError, match="device"):
        fused.rms_norm(x, torch.ones(WIDTH, device="meta"))


@pytest.mark.parametrize(("variable", "below"), [("DTORCH_CACHE_DIR", ""), ("XDG_CACHE_HOME", "dtorch")])
def test_the_cache_folder_may_start_with_a_tilde(monkeypatch, tmp_path, variable, below):
    monkeypatch.delenv("DTORCH_CACHE_DIR", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(variable, "~/cache")
    assert store._folder(NORM).parent == tmp_path / "cache" / below / "kernels"
