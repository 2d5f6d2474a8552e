"""Attention on a sequence that `ulysses` and `ring` shard, against plain torch."""

import math
import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attention

import dtorch_core as dt
from dtorch_core import Replicate, Shard
from dtorch_models._context_parallel import kernels
from pipelined import named_mesh

NEEDS_GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
MESHES = [
    {"ring": 3},
    {"ulysses": 3},
    {"ulysses": 2, "ring": 2},
    {"ring": 2, "ulysses": 2},
    {"ulysses": 2, "tp": 2},
    {"dp": 2, "tp": 2, "ring": 2},
]


def spread(x, mesh, sequence=Shard(-2), heads=Shard(-3)):  # noqa: B008
    wanted = {"dp": Shard(0) if x.ndim > 3 else Replicate(), "tp": heads}
    return dt.distribute_tensor(x, mesh, [wanted.get(name, sequence) for name in mesh.mesh_dim_names])


def kinds(trace):
    return {collective.kind for collective in trace.collectives}


def draw_mask(rng, scores, dtype):
    """Some of its rows hide every key, and some every key of a device."""
    shape = [rng.choice((1, n)) for n in scores[:-2]] + [rng.choice((1, scores[-2], scores[-2])), scores[-1]]
    seen = torch.rand(rng.choice((shape, shape[-2:]))) < rng.choice((0.2, 0.7))
    hidden = rng.choice((None, -math.inf, torch.finfo(dtype).min if dtype != torch.float16 else -math.inf))
    return seen if hidden is None else torch.randn(seen.shape).to(dtype).masked_fill(~seen, hidden)


def check_random_call(mesh, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = rng.choice((torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16))
    batch, kv_heads, group = rng.choice(((3,), (1,), (2,), (), (2, 2))), rng.randint(1, 3), rng.randint(1, 3)
    length = rng.choice((2, 5, 11))
    keys = rng.choice((length, length, rng.randint(1, 12)))
    q, k, v = (
        torch.randn(*batch, n, heads, width).to(dtype).transpose(-2, -3)
        for n, heads, width in (
            (length, kv_heads * group, 8),
            (keys, kv_heads, 8),
            (keys, kv_heads, rng.choice((8, 8, 3))),
        )
    )
    options = {"enable_gqa": True, "scale": rng.choice((None, 0.7))}
    way = rng.choice(("causal", "mask", "mask", "full"))
    options["is_causal"] = way == "causal"
    mask = draw_mask(rng, (*q.shape[:-1], keys), dtype) if way == "mask" else None
    wide = [x.double() if x is not None and x.is_floating_point() else x for x in (q, k, v, mask)]
    expected = attention(*wide, **options).to(dtype)

    def cut(n):  # as one sequence, as two that were concatenated, or not at all
        return rng.choice((Shard(-2), Shard(-2), Shard(-2, groups=[n // 3, n - n // 3]), Replicate()))

    def placed(x, sequence, heads):
        if len({"ulysses", "ring"} & set(mesh.mesh_dim_names)) > 1 and sequence.is_shard():
            parts = x.split(list(sequence.groups) if sequence.groups != 1 else x.shape[-2], -2)
            return torch.cat([spread(part, mesh, heads=heads) for part in parts], -2)
        return spread(x, mesh, sequence, heads)

    heads = rng.choice(((Shard(-3, block=group), Shard(-3)), (Shard(-3), Replicate())))
    queries, cut_keys = placed(q, cut(length), heads[0]), cut(keys)
    if not any(p.is_shard(q.ndim - 2) for p in queries.placements):
        cut_keys = Shard(-2)
    inputs = queries, placed(k, cut_keys, heads[1]), placed(v, cut_keys, heads[1])
    tolerance = {torch.bfloat16: 3e-2, torch.float16: 4e-3}.get(dtype, 1e-5)
    with dt.trace() as trace:
        result = attention(*inputs, mask, **options)
    torch.testing.assert_close(result.full_tensor().cpu(), expected, atol=tolerance, rtol=tolerance)
    assert not trace.fallbacks
    if cut_keys.is_shard():
        assert not [collective for collective in trace.collectives if collective.implicit]


@pytest.mark.parametrize("dims", MESHES, ids=str)
def test_random_calls(dims):
    mesh = named_mesh(**dims)
    for seed in range(12):
        check_random_call(mesh, 100 * MESHES.index(dims) + seed)


@pytest.mark.parametrize("dims", [pytest.param(dims, marks=NEEDS_GPU) for dims in MESHES], ids=str)
def test_random_calls_on_cuda(dims):
    dt.init("threads", fold=True)
    mesh = named_mesh("cuda", **dims)
    for seed in range(40):
        check_random_call(mesh, seed)


@pytest.mark.parametrize("masked", [False, True], ids=["flash", "efficient"])
def test_the_cuda_kernels_take_our_calls(monkeypatch, masked):
    """Torch's meta kernels check the arguments and give the shapes, with no GPU."""
    for name in ("can_use_flash_attention", "can_use_efficient_attention"):
        monkeypatch.setattr(torch.backends.cuda, name, lambda params: True)
    q, k, mask = (
        torch.empty(shape, dtype=torch.float16, device="meta")
        for shape in ((2, 4, 5, 8), (2, 2, 7, 8), (2, 1, 5, 7))
    )
    output, sums = kernels._on_cuda(q, k, k, mask if masked else None, False, 0.5)
    assert (output.shape, sums.shape, sums.dtype) == (q.shape, q.shape[:-1], torch.float32)


def test_a_ring_only_shifts_keys_and_values(executor):
    qkv = torch.randn(3, 1, 2, 12, 8).unbind()
    inputs = [spread(x, named_mesh(ring=4)) for x in qkv]
    with dt.trace() as trace, dt.strict():
        result = attention(*inputs, is_causal=True)
    assert [(each.kind, each.bytes) for each in trace.collectives] == [("shift", qkv[1].nbytes)] * 6
    assert result.placements == (Shard(2),)
    torch.testing.assert_close(result.full_tensor(), attention(*qkv, is_causal=True))


def test_both_ways_on_worker_processes():
    pytest.importorskip("dtorch_cluster")
    dt.init("processes")
    qkv, mask = torch.randn(3, 1, 4, 600, 64).unbind(), torch.rand(600, 600) > 0.5
    for dims in ({"ring": 2}, {"ulysses": 2}):
        result = attention(*[spread(x, named_mesh(**dims)) for x in qkv], mask)
        torch.testing.assert_close(result.full_tensor(), attention(*qkv, mask))


def test_captured_and_under_autocast():
    mesh, step = named_mesh(ulysses=2, ring=2), dt.capture(attention)
    for qkv in torch.randn(3, 3, 1, 2, 7, 8):
        inputs = [spread(x, mesh) for x in qkv]
        torch.testing.assert_close(step(*inputs).full_tensor(), attention(*qkv))
    with torch.autocast("cpu"):
        torch.testing.assert_close(attention(*inputs).full_tensor(), attention(*qkv), atol=3e-2, rtol=3e-2)


@pytest.mark.parametrize(("heads", "kv_heads", "held"), [(8, 8, 2), (8, 2, 2), (6, 1, 2), (3, 3, 1)])
def test_ulysses_spreads_any_heads(heads, kv_heads, held):
    qkv = torch.randn(1, heads, 8, 4), *torch.randn(2, 1, kv_heads, 8, 4)
    inputs = [spread(x, named_mesh(ulysses=4)) for x in qkv]
    with dt.trace() as trace, dt.strict():
        result = attention(*inputs, enable_gqa=True)
    assert [each.kind for each in trace.collectives] == ["all_to_all"] * 4
    (queries,) = [
        each.operator.inputs[0] for each in trace.operators if each.op_type == "standard::attention"
    ]
    assert max(queries.ranges(device)[1].size for device in range(4)) == held
    torch.testing.assert_close(result.full_tensor(), attention(*qkv, enable_gqa=True))


@pytest.mark.parametrize("keys", [1, 5])
def test_repeating_one_kv_head_keeps_dims_of_length_one_apart(keys):
    mesh = named_mesh(tp=2, ulysses=2, ring=2)
    q, k, v = torch.randn(1, 2, 5, 8), *torch.randn(2, 1, 1, keys, 8)
    inputs = spread(q, mesh, heads=Shard(1, block=2)), spread(k, mesh), spread(v, mesh)
    with dt.strict():
        result = attention(*inputs, enable_gqa=True)
    torch.testing.assert_close(result.full_tensor(), attention(q, k, v, enable_gqa=True))


@pytest.mark.parametrize("dims", [{"ulysses": 2, "ring": 2}, {"ring": 2, "ulysses": 2}], ids=str)
def test_each_way_keeps_to_its_own_mesh_dim(dims):
    inputs = [spread(x, named_mesh(**dims)) for x in torch.randn(3, 1, 2, 12, 8)]
    with dt.trace() as trace:
        attention(*inputs)
    found = {(each.kind, *[list(dims)[dim] for dim in each.mesh_dims]) for each in trace.collectives}
    assert found == {("all_to_all", "ulysses"), ("shift", "ring")}


@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo(torch.float32).min, -1e9])
@pytest.mark.parametrize("decoding", [False, True])
def test_rows_that_hide_every_key(hidden, decoding):
    """Torch gives zeros under -inf, and the mean of all values under a number that swallows the scores."""
    q, k, v = torch.randn(3, 1, 2, 7, 8)
    mask = torch.zeros(7, 7)
    mask[0], mask[5], mask[1, :3], mask[2, 3:] = hidden, hidden, hidden, hidden
    mesh = named_mesh(ring=3)
    queries = spread(q, mesh, Replicate() if decoding else Shard(-2))
    result = attention(queries, spread(k, mesh), spread(v, mesh), mask)
    torch.testing.assert_close(result.full_tensor(), attention(q, k, v, mask))


@pytest.mark.parametrize("dims", MESHES, ids=str)
@pytest.mark.parametrize("way", ["causal", "mask"])
def test_gradients(dims, way):
    plain = [torch.randn(2, heads, 7, 8, requires_grad=True) for heads in (4, 2, 2)]
    mask = torch.rand(2, 1, 7, 7) > 0.6 if way == "mask" else None
    mesh, grad = named_mesh(**dims), torch.randn(2, 4, 7, 8)
    inputs = [spread(x.detach(), mesh).requires_grad_() for x in plain]
    with dt.trace() as trace:
        for qkv in (plain, inputs):
            attention(*qkv, mask, is_causal=way == "causal", enable_gqa=True).backward(grad)
    for x, expected in zip(inputs, plain, strict=True):
        torch.testing.assert_close(x.grad.full_tensor(), expected.grad)
    assert not trace.fallbacks


@pytest.mark.parametrize(("devices", "limit"), [(4, 0.65), (8, 0.35)])
@pytest.mark.parametrize(("dtype", "causal"), [(torch.float32, False), (torch.bfloat16, True)])
def test_peak_memory(devices, limit, dtype, causal):
    memory_stats = pytest.importorskip("dtorch_ops_system").memory_stats
    mesh, qkv = named_mesh(ring=devices), torch.randn(3, 1, 16, 512, 128, dtype=dtype).unbind()
    inputs = [spread(x, mesh) for x in qkv]
    memory_stats(mesh, reset_peak=True)
    with dt.trace() as trace:
        result = attention(*inputs, is_causal=causal)
    share = max(stats.peak_allocated for stats in memory_stats(mesh)) / (4 * result.nbytes)
    print(f"ring={devices}, {dtype}: {share:.1%} of plain attention's peak")
    assert 1 / devices < share <= limit
    assert kinds(trace) == {"shift"}


def test_other_meshes_keep_the_standard_rules():
    inputs = [spread(x, named_mesh(sequence=2)) for x in torch.randn(3, 1, 2, 4, 8)]
    with pytest.raises(dt.PlacementError, match="would have to communicate"), dt.strict():
        attention(*inputs)
