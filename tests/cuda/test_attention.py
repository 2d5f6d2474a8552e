"""Attention with gradients, masks and dropout on CUDA meshes, against plain torch on one GPU."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.utils.checkpoint import checkpoint

import dtorch_core as dt
from dtorch_ops_standard import _compat
from on_cuda import FLOATS, NEEDS_GPU, ON_STANDIN, assert_close, cuda_mesh

pytestmark = NEEDS_GPU

R, S0, S1, S2 = dt.Replicate(), *map(dt.Shard, range(3))
LAYOUTS = {"one device": ({"tp": 1}, [R]), "batch and heads": ({"dp": 2, "tp": 2}, [S0, S1])}
MASKS = {
    "none": lambda dtype: None,
    "padding": lambda dtype: (torch.rand(3, 1, 1, 13) > 0.3).index_fill(3, torch.tensor(0), True),
    "additive": lambda dtype: torch.randn(13, 13, dtype=dtype),
    "learned": lambda dtype: torch.randn(1, 6, 13, 13, dtype=dtype, requires_grad=True),
}


def qkv(dtype=torch.float32, kv_heads=6, width=16):
    torch.manual_seed(0)
    return [torch.randn(3, n, 13, width).to("cuda", dtype).requires_grad_() for n in (6, kv_heads, kv_heads)]


def compare(function, plain, spread):
    """Values, gradients and the generator's state afterwards. Returns the trace of both passes."""

    def run(inputs):
        torch.manual_seed(1)
        output = function(*inputs)
        torch.rand(5, device="cuda")
        wanted = [x for x in inputs if x is not None and x.requires_grad]
        return output, torch.autograd.grad(output.float().square().sum(), wanted), torch.cuda.get_rng_state()

    # On several devices dropout does not use cuDNN, which torch may choose on one.
    several = any(isinstance(x, dt.Tensor) and x.device_mesh.size() > 1 for x in spread)
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(others) if several else nullcontext():
        expected = run(plain)
        with dt.trace() as trace:
            output, gradients, state = run(spread)
    assert isinstance(output, dt.Tensor) and torch.equal(state, expected[2])
    for ours, theirs in zip([output, *gradients], [expected[0], *expected[1]], strict=True):
        assert_close(ours, theirs)
    return trace


def moves(trace):
    return [each.kind for each in trace.collectives if each.kind != "all_reduce"]


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_trains_in_place_and_drops_what_one_gpu_drops(layout, dtype, mask, dropout):
    dims, placements = LAYOUTS[layout]
    mesh, plain, mask = cuda_mesh(**dims), qkv(dtype), MASKS[mask](dtype)
    mask = None if mask is None else mask.detach().cuda().requires_grad_(mask.requires_grad)
    spread = [dt.distribute_tensor(x, mesh, placements) for x in plain]
    on = [S1 if p == S1 and mask is not None and mask.requires_grad else R for p in placements]
    spread.append(None if mask is None else dt.distribute_tensor(mask, mesh, on))
    trace = compare(lambda *inputs: attention(*inputs, dropout, mask is None), [*plain, mask], spread)
    assert not trace.fallbacks and not moves(trace)
    assert {"standard::fused_attention", "standard::attention_backward"} <= {
        x.op_type for x in trace.operators
    }


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize(
    ("kv_heads", "width", "queries", "keys"),
    [(2, 16, S0, S0), (2, 16, S1, S1), (1, 16, S1, R), (3, 16, S1, R), (6, 12, S1, S1), (6, 16, S2, R)],
    ids=str,
)
def test_grouped_heads_odd_head_sizes_and_sharded_queries(kv_heads, width, queries, keys, dropout):
    mesh, plain = cuda_mesh(tp=2), qkv(torch.bfloat16, kv_heads, width)
    spread = [dt.distribute_tensor(x, mesh, [p]) for x, p in zip(plain, (queries, keys, keys), strict=True)]
    assert not compare(lambda *x: attention(*x, None, dropout, enable_gqa=True), plain, spread).fallbacks


def test_a_device_that_holds_no_query():
    mesh, plain = cuda_mesh(dp=4), qkv()
    compare(lambda *x: attention(*x, None, 0.3), plain, [dt.distribute_tensor(x, mesh, [S0]) for x in plain])


@pytest.mark.parametrize("dim", ["ring", "ulysses"])
def test_a_sharded_sequence_trains(dim):
    mesh, plain = cuda_mesh(**{dim: 2}), qkv()
    spread = [dt.distribute_tensor(x, mesh, [S2]) for x in plain]
    assert not compare(lambda *x: attention(*x, is_causal=True, scale=0.3), plain, spread).fallbacks


def test_plain_inputs_get_plain_gradients():
    plain = [*qkv(), torch.randn(13, 13, device="cuda", requires_grad=True)]
    spread = [dt.distribute_tensor(plain[0], cuda_mesh(tp=2), [S1]), *plain[1:]]
    compare(attention, plain, spread)


def under_autocast(*inputs):
    with torch.autocast("cuda", torch.bfloat16):
        return attention(*inputs, None, 0.3).bfloat16()


@pytest.mark.parametrize(
    "function",
    [
        lambda *x: checkpoint(attention, *x, None, 0.3, use_reentrant=False),
        lambda *x: attention(*x, None, 0.3) + attention(*x, None, 0.3),
        lambda q, k, v: attention(q, k, v[..., :8], None, 0.3),
        lambda q, k, v: attention(q[:, :, :5], k, v, is_causal=True),
    ],
    ids=["checkpointed", "twice", "narrow values", "few queries"],
)
def test_other_ways_to_call_it(function):
    mesh, plain = cuda_mesh(tp=2), qkv()
    assert not compare(function, plain, [dt.distribute_tensor(x, mesh, [S1]) for x in plain]).fallbacks


def test_autocast_casts_its_inputs():
    mesh, plain = cuda_mesh(tp=1), qkv()
    assert not compare(under_autocast, plain, [dt.distribute_tensor(x, mesh) for x in plain]).fallbacks


def test_the_backward_pass_keeps_the_kernel_that_was_asked_for():
    def efficient(*inputs):
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return attention(*inputs, None, 0.3)

    mesh, plain = cuda_mesh(tp=2), qkv(torch.float16)
    compare(efficient, plain, [dt.distribute_tensor(x, mesh, [S1]) for x in plain])


def test_the_math_kernel_drops_what_one_gpu_drops():
    mesh, plain = cuda_mesh(tp=2), qkv(torch.float64)
    compare(lambda *x: attention(*x, None, 0.3), plain, [dt.distribute_tensor(x, mesh, [S1]) for x in plain])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_dropout_with_no_gradient(mode):
    mesh, plain, results = cuda_mesh(tp=1), qkv(torch.float16), []
    with mode(), dt.trace() as trace:
        for inputs in plain, [dt.distribute_tensor(x, mesh, [S1]) for x in plain]:
            torch.manual_seed(0)
            results.append(attention(*inputs, dropout_p=0.5))
    assert not trace.fallbacks
    assert_close(*results)


def test_a_capture_never_repeats_its_dropout():
    mesh = cuda_mesh(tp=1)
    x = dt.distribute_tensor(qkv()[0].detach(), mesh)
    with pytest.raises(dt.CaptureError):
        dt.capture(lambda x: attention(x, x, x, dropout_p=0.5))(x)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_result_has_torchs_strides(dtype, grad):
    mesh, plain = cuda_mesh(tp=2), qkv(dtype)
    with torch.set_grad_enabled(grad):
        spread = [dt.distribute_tensor(x, mesh, [S1]) for x in plain]
        assert attention(*spread).stride() == attention(*plain).stride()


@pytest.mark.skipif(not ON_STANDIN, reason="the stand-in counts the kernels")
@torch.no_grad()
def test_a_broadcast_mask_keeps_the_fused_kernel():
    import dtorch_standin

    plain, mask = qkv(torch.bfloat16), (torch.rand(1, 1, 13, 13) > 0.3).cuda().expand(3, 1, 13, 13)
    expected, spread = attention(*plain, mask), [dt.distribute_tensor(x, cuda_mesh(tp=1)) for x in plain]
    dtorch_standin.calls.clear()
    assert_close(attention(*spread, mask), expected)
    assert dtorch_standin.calls["_scaled_dot_product_efficient_attention"] == 1


def test_a_direct_call_of_a_cuda_overload_is_reported_and_stays_on_the_mesh():
    mesh, plain = cuda_mesh(tp=2), qkv(torch.bfloat16)
    spread = [dt.distribute_tensor(x, mesh, [S1]) for x in plain]
    for kernel, rest in (("flash", (0.3,)), ("efficient", (None, True, 0.3))):

        def call(*inputs, kernel=kernel, rest=rest):
            return _compat.ATTENTION_KERNELS[kernel](*inputs, *rest)[0]

        assert compare(call, plain, spread).fallbacks
        with dt.strict(), pytest.raises(dt.PlacementError):
            call(*spread)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_one_head_of_tensors_whose_heads_lie_innermost(dtype):
    plain = [torch.randn(2, 5, 8, 2).to("cuda", dtype).permute(0, 3, 1, 2) for _ in range(3)]
    mesh, mask = cuda_mesh(tp=2), torch.randn(5, 5).to("cuda", dtype)
    spread = [dt.distribute_tensor(x, mesh, [dt.Shard(1)]) for x in plain]
    assert_close(attention(*spread, mask), attention(*plain, mask))
