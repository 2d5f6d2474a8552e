"""Each vector kernel against plain torch, on every instruction set that this CPU runs."""

import math
import os
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import dtorch_native
from dtorch_native import _instruction_sets, _loader
from dtorch_native._cache import Build

ops = torch.ops.dtorch_native
varied = settings(max_examples=int(os.environ.get("DTORCH_TEST_EXAMPLES", "25")))
HALVES = [torch.bfloat16, torch.float16]
dtypes = st.sampled_from([torch.float32, *HALVES])
widths = st.integers(0, 70) | st.sampled_from([64, 96, 129])
ODD = [math.nan, math.inf, -math.inf]


def use(instruction_set):
    (path,) = Build("kernels", [_loader.kernels_library(instruction_set)]).wait()
    _loader.load().use_kernels(os.fsencode(path))


@pytest.fixture(scope="module", autouse=True, params=_instruction_sets.supported())
def instruction_set(request):
    if not dtorch_native.available():
        pytest.skip(_loader.problem() or "the native pack is disabled")
    use(request.param)
    yield
    use(_instruction_sets.chosen())


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@st.composite
def tensors(draw, shape, dtype=None, odd=()):
    """Any order of dims, with gaps, offsets and broadcasts, and perhaps some of the values `odd`."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    x = torch.randn(tuple(shape), generator=generator).to(dtype or draw(dtypes))
    for value in draw(st.lists(st.sampled_from(odd), max_size=2)) if odd and x.numel() else ():
        x.view(-1)[draw(st.integers(0, x.numel() - 1))] = value
    layout = draw(st.sampled_from(["dense", "dense", "permuted", "padded", "gaps", "broadcast"]))
    if layout == "dense" or not x.numel() or not shape:
        return x
    if layout == "broadcast":
        return x.narrow(draw(st.integers(0, x.ndim - 1)), 0, 1).expand(shape)
    order = list(range(x.ndim)) if layout == "padded" else draw(st.permutations(range(x.ndim)))
    step, start = 2 if layout == "gaps" else 1, int(layout != "permuted")
    base = x.new_full([shape[dim] * step + start for dim in order], math.nan)
    view = base.permute([order.index(dim) for dim in range(x.ndim)])[(slice(start, None, step),) * x.ndim]
    return view.copy_(x)


def wide(*inputs):
    return [x if x is None or x.dtype == torch.bool else x.double() for x in inputs]


def assert_rounds(got, exact, dtype, size=1.0):
    """`got` is `exact` up to float32's error on terms of this size, and one rounding to `dtype`."""
    assert got.dtype == dtype
    assert_close(
        got.double(), exact, rtol=max(torch.finfo(dtype).eps, 1e-6), atol=3e-6 * size, equal_nan=True
    )


def assert_same(a, b):
    assert_close(a, b, rtol=0, atol=0, equal_nan=True)


@varied
@given(st.data())
def test_products(data):
    rows = data.draw(st.lists(st.integers(0, 6), max_size=3) | st.tuples(st.integers(1, 40)))
    depth, columns = data.draw(widths | st.just(800)), data.draw(widths)
    x, weight = data.draw(tensors([*rows, depth], odd=ODD)), data.draw(tensors([columns, depth], odd=ODD))
    bias = data.draw(st.none() | tensors([columns]))
    exact = (x.double().unsqueeze(-2) * weight.double()).sum(-1) + (0 if bias is None else bias.double())
    for got in (ops.linear(x, weight, bias), ops.addmm(bias, x, weight.T)):
        assert got.is_contiguous()
        assert_rounds(got, exact, x.dtype, 1 + depth / 8)


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 7, 16, 17, 600])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_has_the_same_bits_for_a_narrow_weight_and_any_threads(rows, transposed):
    torch.manual_seed(rows)
    x, bias = torch.randn(rows, 803), torch.randn(150)
    for dtype in HALVES:
        weight = (torch.randn(803, 150).T if transposed else torch.randn(150, 803)).to(dtype)
        with threads(1):
            wanted = ops.linear(x, weight.float(), bias)
        assert_rounds(wanted, F.linear(*wide(x, weight, bias)), torch.float32, 100)
        for count in (1, 3):
            with threads(count):
                assert_same(ops.linear(x, weight, bias), wanted)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_16_bit_value_is_widened_and_rounded_as_torch_does(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    widened = ops.embedding(values.view(1, -1), torch.tensor(0), dtype=torch.float32)
    assert_same(widened, values.float())
    ties = (widened + widened.roll(1)) / 2
    x = torch.cat([widened, ties, ties.nextafter(widened), ties.nextafter(widened.roll(1)), widened * 1.0004])
    ones = torch.ones(())
    assert_same(ops.silu_mul(ones.expand_as(x) * 128, x / 128, dtype=dtype), (x / 128 * 128).to(dtype))


def attention_by_torch(q, k, v, mask, is_causal, scale=None):
    if is_causal:  # torch takes only one of the two
        future = torch.full((q.shape[2], k.shape[2]), -math.inf).triu(1)
        mask = (
            future if mask is None else future + (mask.double().log() if mask.dtype == torch.bool else mask)
        )
    if mask is not None:
        mask = mask.expand(*q.shape[:3], k.shape[2])
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(*wide(q, k, v, mask), scale=scale, enable_gqa=True)


@st.composite
def attentions(draw):
    batch, kv_heads, group = (draw(st.integers(1, 3)) for _ in range(3))
    queries = draw(st.sampled_from([1, 1, 2, 5, 17, 70]))
    keys = draw(st.integers(1, 70) | st.sampled_from([257, 600]))
    depth, value_depth = (draw(st.sampled_from([1, 7, 16, 64, 80])) for _ in range(2))
    q = draw(tensors([batch, kv_heads * group, queries, depth]))
    k, v = (draw(tensors([batch, kv_heads, keys, width])) for width in (depth, value_depth))
    shape = [draw(st.sampled_from([1, n, n])) for n in (*q.shape[:3], keys)][draw(st.integers(0, 2)) :]
    noise = draw(tensors(shape))
    hidden = noise < draw(st.sampled_from([-9, -1, 1.5, 9]))
    if draw(st.booleans()):  # as in a cache with left padding that is partly filled
        hidden[..., : draw(st.integers(0, keys))] = hidden[..., draw(st.integers(0, keys)) :] = True
    return q, k, v, draw(st.sampled_from([None, ~hidden, noise.masked_fill(hidden, -math.inf)]))


@varied
@given(attentions(), st.booleans(), st.sampled_from([None, 0.3, -0.1]), st.booleans())
def test_attention(inputs, is_causal, scale, skip_masked):
    got = ops.attention(*inputs, is_causal, scale, skip_masked)
    assert_rounds(got, attention_by_torch(*inputs, is_causal, scale), inputs[0].dtype, 5)


@varied
@given(attentions())
def test_attention_can_skip_what_the_mask_hides(inputs):
    q, k, v, mask = inputs
    mask = torch.arange(k.shape[2]) % 5 < 3 if mask is None else mask
    seen = (mask if mask.dtype == torch.bool else mask > -math.inf).expand(*q.shape[:3], k.shape[2])
    unseen = ~seen.reshape(*k.shape[:2], -1, k.shape[2]).any(2).unsqueeze(-1)
    spoiled = [x.masked_fill(unseen, math.nan) for x in (k, v)]
    got = ops.attention(q, *spoiled, mask, skip_masked=True)
    assert_rounds(got, attention_by_torch(q, k, v, mask, False), q.dtype, 5)


@pytest.mark.parametrize(("queries", "window"), [(1, None), (1, 40), (3, None), (70, None), (70, 20)])
def test_paged_attention_reads_only_a_rows_own_keys(queries, window):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(4, 6, queries, 24), torch.randn(2, 4, 2, 608, 24)
    positions = torch.tensor([[0], [15], [250], [530]]) + torch.arange(queries)
    age = positions[:, None, :, None] - torch.arange(608)
    expected = attention_by_torch(q, k, v, (age >= 0) & (age < (window or 608)), False, 0.3)

    def paged(positions):
        table = torch.cat([torch.randperm(76), torch.randperm(76)]).view(4, 38)
        slots = (table[:, :, None] * 16 + torch.arange(16)).flatten(1)
        pools = torch.full((2, 2, 2, 76 * 16, 24), math.nan)
        for row, end in enumerate(positions.amax(1) + 1):
            pools[:, row // 2, :, slots[row, :end]] = torch.stack([k, v])[:, row, :, :end]
        return ops.paged_attention(q, *pools, table, positions, 16, 0.3, window)

    got = paged(positions)
    assert_rounds(got, expected, q.dtype, 5)
    # Elsewhere in memory, and beside other queries, the first half gets the same bits.
    half = queries // 2 + 1
    assert torch.equal(paged(positions.minimum(positions[:, half - 1 : half]))[:, :, :half], got[:, :, :half])
    for table, at in ((torch.zeros(4, 2).long(), 32), (torch.full((4, 2), 38), 0), (-positions, 0)):
        with pytest.raises(IndexError):
            ops.paged_attention(q, k, v, table, torch.full((4, 1), at), 16, 0.3)


@pytest.mark.parametrize("queries", [2, 30])
@pytest.mark.parametrize("value", ODD)
@pytest.mark.parametrize("key", [1, 3, 290])
def test_values_that_are_not_finite_spread_through_attention_as_in_torch(queries, value, key):
    torch.manual_seed(0)
    mask = torch.ones(queries, 300, dtype=torch.bool)
    mask[:, 3] = mask[0] = False
    for spoiled in range(3):
        qkv = [torch.randn(1, 2, queries, 8), torch.randn(1, 1, 300, 8), torch.randn(1, 1, 300, 8)]
        qkv[spoiled][0, 0, key if spoiled else 1, 2] = value
        assert_rounds(ops.attention(*qkv, mask), attention_by_torch(*qkv, mask, False), torch.float32, 5)


def test_attention_without_keys_gives_zeros_that_lie_as_the_queries_do():
    q, none = torch.randn(2, 20, 4, 8).transpose(1, 2), torch.empty(2, 2, 0, 8)
    for queries in (q, q[:, :, :2].clone()):
        got = ops.attention(queries, none, none)
        assert got.stride() == queries.stride() and not got.any()
    assert ops.attention(q, none, none, order=[0, 1, 2, 3]).is_contiguous()


def turned(x, interleaved):
    if interleaved:
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    half = x.shape[-1] // 2
    return torch.cat([-x[..., half:], x[..., :half]], -1)


def layer_norm(x, weight, bias, gain, shift, eps):
    y = F.layer_norm(x, x.shape[-1:], eps=eps)
    for factor, term in ((weight, bias), (gain, shift)):
        y = y * (1 if factor is None else factor) + (0 if term is None else term)
    return y


def rms_norm(x, weight, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (1 if weight is None else weight)


def rotary(x, cos, sin, interleaved):
    return x * cos + turned(x, interleaved) * sin


# The operator, plain torch's way, its other tensors, whether they may be absent, and its constants.
FORMULAS = {
    "rms_norm": ("rms_norm", rms_norm, 1, True, [1e-3]),
    "layer_norm": ("layer_norm", layer_norm, 4, True, [1e-3]),
    "rotary_halves": ("rotary", rotary, 2, False, [False]),
    "rotary_pairs": ("rotary", rotary, 2, False, [True]),
    "silu_mul": ("silu_mul", lambda a, b: F.silu(a) * b, 1, False, []),
    "gelu_tanh": ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"), 0, False, []),
}


@pytest.mark.parametrize("formula", FORMULAS)
@varied
@given(st.data())
def test_formulas_of_rows(formula, data):
    name, plain, count, optional, constants = FORMULAS[formula]
    width = data.draw(widths | st.just(1100)) * (2 if name == "rotary" else 1)
    shape = [*data.draw(st.lists(st.integers(0, 4), max_size=3)), width]
    inputs = [data.draw(tensors(shape, odd=ODD))]
    for _ in range(count):
        own = [data.draw(st.sampled_from([n, n, 1])) for n in shape][data.draw(st.integers(0, len(shape))) :]
        inputs.append(None if optional and data.draw(st.booleans()) else data.draw(tensors(own)))
    dtype = data.draw(st.none() | dtypes)
    order = data.draw(st.none() | st.permutations(range(len(shape) - 1)).map(lambda p: [*p, len(p)]))
    got = getattr(ops, name)(*inputs, *constants, dtype, order)
    assert_rounds(got, plain(*wide(*inputs), *constants), dtype or inputs[0].dtype, 10)
    assert order is None or got.permute(order).is_contiguous()


def test_activations_are_accurate_over_the_whole_range():
    a = torch.cat([torch.linspace(-85, 100, 20_001), torch.tensor([*ODD, -1e30, -200, 1e30, 0, 1e-30])])
    assert_close(ops.silu_mul(a, torch.ones(())), F.silu(a), rtol=5e-7, atol=0, equal_nan=True)
    assert_close(ops.gelu_tanh(a), F.gelu(a, approximate="tanh"), rtol=1e-6, atol=5e-7, equal_nan=True)
    assert_close(ops.silu_mul(a[7], a[9]), F.silu(a[7]) * a[9])


def test_a_layer_norm_keeps_its_precision_under_a_large_offset():
    x = torch.stack([torch.full([100], 12345.678), torch.arange(100) / 8 + 1e5])
    assert_rounds(ops.layer_norm(x, *[None] * 4, 1e-5), F.layer_norm(x.double(), [100]), torch.float32)


def test_threads_do_not_change_the_bits_of_rows_or_of_attention():
    torch.manual_seed(0)
    x, cos, kv = torch.randn(3, 8, 131, 40), torch.randn(131, 40), torch.randn(3, 2, 300, 40)

    def results(count):
        with threads(count):
            return [
                ops.rms_norm(x, cos, 1e-6),
                ops.layer_norm(x.bfloat16(), cos[0], cos[1], cos, None, 1e-6),
                ops.rotary(x, cos, cos, False),
                ops.silu_mul(x, x),
                ops.attention(x, kv, kv, None, True),
                ops.attention(x[:, :, :1], kv, kv),
            ]

    assert_same(results(3), results(1))


@varied
@given(st.data())
def test_embedding(data):
    table = data.draw(tensors([data.draw(st.integers(1, 9)), data.draw(widths)], odd=ODD))
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, len(table))] * 2)))
    noise = data.draw(tensors(data.draw(st.lists(st.integers(0, 4), max_size=2))))
    index = (noise.abs() * 9).to(data.draw(st.sampled_from([torch.int32, torch.int64]))) % len(table)
    dtype = data.draw(st.sampled_from([table.dtype, torch.float32]))
    held = ((index >= start) & (index < stop)).unsqueeze(-1)
    got = ops.embedding(table[start:stop], index, start, len(table), dtype)
    assert_same(got, F.embedding(index, table).to(dtype).masked_fill(~held, 0))
    for outside in (-1, len(table)):
        with pytest.raises(IndexError, match="index out of range"):
            ops.embedding(table[start:stop], torch.tensor([0, outside]), start, len(table), dtype)


def test_a_negated_view_is_read_as_such():
    x = torch.randn(3, 8, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    assert_close(ops.linear(x, x.clone()), x @ x.T)


def without_storage(*shape):
    x = torch.ones(shape)
    x.untyped_storage().resize_(0)
    return x


ones, INDEX = torch.ones, torch.tensor([0])
Q = ones(1, 4, 2, 8)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ops.linear(ones(2, 3), ones(4, 5)), r"weight \[N, K\].*not Float \[2, 3\], Float \[4, 5\]"),
        (lambda: ops.linear(ones(()), ones(4, 1)), "needs x"),
        (lambda: ops.linear(ones(3), ones(3)), "needs x"),
        (lambda: ops.linear(ones(3), ones(4, 3), ones(3)), "bias"),
        (lambda: ops.addmm(None, ones(2, 3), ones(4, 3)), r"weight \[K, N\]"),
        (lambda: ops.linear(ones(3).double(), ones(4, 3)), "not Double"),
        (lambda: ops.linear(ones(3), ones(4, 3).int()), "not Int"),
        (lambda: ops.linear(ones(3), ones(4, 3, device="meta")), "Meta"),
        (lambda: ops.linear(ones(3), ones(4, 3).to_sparse()), "Sparse"),
        (lambda: ops.linear(ones(3), without_storage(4, 3)), "with data"),
        (lambda: ops.attention(Q[0], Q[0], Q[0]), r"q \[B, H, L, D\]"),
        (lambda: ops.attention(Q, Q[:, :3], Q[:, :3]), "G divides H"),
        (lambda: ops.attention(Q, Q[:, :0], Q[:, :0]), "G divides H"),
        (lambda: ops.attention(Q, Q[..., :4], Q), "needs q"),
        (lambda: ops.attention(Q, Q, Q[:, :, :1]), "needs q"),
        (lambda: ops.attention(Q, Q, Q, ones(2, 3)), "mask that broadcasts"),
        (lambda: ops.attention(Q, Q, Q, ones(1, 1, 1, 2, 2)), "mask that broadcasts"),
        (lambda: ops.attention(Q, Q, Q, ones(2, 2).long()), "not Long"),
        (lambda: ops.attention(Q, Q, Q, order=[3, 2, 1, 0]), "order"),
        (lambda: ops.rms_norm(ones(()), None, 0.1), "at least one dim"),
        (lambda: ops.rms_norm(ones(2, 3), ones(2), 0.1), "broadcast"),
        (lambda: ops.rms_norm(ones(3), ones(2, 3), 0.1), "broadcast"),
        (lambda: ops.rms_norm(ones(3), None, 0.1, torch.int8), "not Char"),
        (lambda: ops.rms_norm(ones(2, 3), None, 0.1, order=[1]), "order"),
        (lambda: ops.silu_mul(ones(2, 3), ones(3), order=[1, 1]), "order"),
        (lambda: ops.silu_mul(ones(2, 3), ones(3), order=[0, 2]), "order"),
        (lambda: ops.silu_mul(ones([1] * 65), ones(())), "64 dims"),
        (lambda: ops.rotary(ones(3), ones(3), ones(3), True), "even"),
        (lambda: ops.embedding(ones(3), INDEX), r"table \[N, D\]"),
        (lambda: ops.embedding(ones(3, 2), ones(1)), "indices"),
        (lambda: ops.embedding(ones(3, 2), INDEX, 2, 4), "within"),
        (lambda: ops.embedding(ones(3, 2), INDEX, dtype=torch.float16), "dtype"),
    ],
)
def test_a_bad_call_is_refused(call, words):
    with pytest.raises(RuntimeError, match=words):
        call()
