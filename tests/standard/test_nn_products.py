import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import dtorch_core as dt
from nn_oracle import S0, S1, S2, P, R, assert_same, compare, distribute_module, largest_move, randn

attention = F.scaled_dot_product_attention


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("letter", "bhqkd")
def test_einsum_splits_any_letter(letter, grad):
    q, k = (dt.Shard(term.index(letter)) if letter in term else R for term in ("bqhd", "bkhd"))
    run = compare(
        partial(torch.einsum, "bqhd,bkhd->bhqk"), (randn(2, 5, 3, 4), q), (randn(2, 6, 3, 4), k), grad=grad
    )
    assert not run.forward.collectives
    assert run.result.placements == (P if letter == "d" else dt.Shard("bhqk".index(letter)),)


@pytest.mark.parametrize("equation", ["ii,ij->j", "ij,jk", "...j,...j", "Ab,bA->", "ij , kl -> lj"])
def test_einsum_equations(equation):
    compare(
        partial(torch.einsum, equation),
        (randn(4, 4), S0),
        (randn(4, 4, seed=1), S1),
        grad=False,
        fallbacks=True,
    )


@pytest.mark.parametrize(
    ("function", "placed", "flops"),
    [
        (torch.outer, [(randn(4), S0), (randn(6), R)], 24),
        (torch.addr, [(randn(6), S0), (randn(4), R), (randn(6), S0)], 48),
        (torch.addbmm, [(randn(4, 5), R), (randn(3, 4, 6), S0), (randn(3, 6, 5), S0)], 720),
        (partial(torch.einsum, "ij,jk->ik"), [(randn(4, 6), S1), (randn(6, 5), S0)], 240),
    ],
)
def test_contractions_move_nothing_and_count_their_flops(function, placed, flops):
    trace = compare(function, *placed, devices=(4,), grad=False).forward
    assert not trace.collectives and [record.operator.cost().flops for record in trace.operators] == [flops]
    compare(function, *placed)


@pytest.mark.parametrize("function", [torch.mm, F.linear, partial(torch.einsum, "ij,jk")])
def test_mixed_dtypes_are_refused_at_the_call(mesh, function):
    with pytest.raises(dt.InputError):
        function(dt.ones(4, 4, device_mesh=mesh, placements=[S0]), torch.ones(4, 4).double())


@pytest.mark.parametrize("grad", [False, True])
def test_causal_attention_on_a_sharded_sequence(grad):
    compare(
        partial(attention, is_causal=True), *[(randn(1, 2, 4, 4, seed=k), S2) for k in range(3)], grad=grad
    )


@pytest.mark.parametrize(("queries", "keys"), [(S0, S0), (dt.Shard(1, block=2), S1), (S2, R)], ids=str)
def test_attention_and_its_gradients_stay_in_place(queries, keys):
    run = compare(
        lambda q, k, v, mask: attention(q, k, v, mask, enable_gqa=True),
        (randn(2, 6, 5, 4), queries),
        (randn(2, 3, 7, 4), keys),
        (randn(2, 3, 7, 4, seed=1), keys),
        (randn(2, 1, 5, 7) > -1,),
        devices=(3,),
    )
    assert not run.forward.collectives and len(run.backward.collectives) == (2 if keys == R else 0)


@pytest.mark.parametrize("grad", [False, True])
def test_attention_keeps_the_layout_of_its_queries(grad):
    x = randn(2, 5, 4, 8).transpose(1, 2)
    assert (
        compare(lambda x: attention(x, x, x), (x, S1), grad=grad).result.stride()
        == attention(x, x, x).stride()
    )


@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"scale_grad_by_freq": True}], ids=str)
@pytest.mark.parametrize("table", [R, S0, S1], ids=str)
def test_embedding_gradients(table, options):
    ids = torch.tensor([[0, 2, 6], [6, 6, 3]])
    compare(partial(F.embedding, **options), (ids, S0, R), (randn(7, 4), R, table), devices=(2, 2))


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this torch has no grouped_mm")
@pytest.mark.parametrize(("tokens", "experts", "result"), [(R, S0, P), (R, S2, S1), (S1, S1, P)], ids=str)
def test_a_mixture_of_experts_in_float32(tokens, experts, result):
    ends = torch.tensor([4, 4, 12], dtype=torch.int32)
    run = compare(partial(F.grouped_mm, offs=ends), (randn(12, 8), tokens), (randn(3, 8, 16), experts))
    assert not run.forward.collectives and run.result.placements == (result,)


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this torch has no grouped_mm")
@pytest.mark.parametrize("interleaved", [False, True])
def test_experts_with_fused_gate_and_up_weights_move_nothing(interleaved):
    def experts(x, gate_up, down):
        ends = torch.tensor([4, 4, 12], dtype=torch.int32)
        both = F.grouped_mm(x, gate_up, offs=ends)
        gate, up = (both[:, ::2], both[:, 1::2]) if interleaved else both.chunk(2, -1)
        return F.grouped_mm(gate * up, down, offs=ends)

    fused = dt.Shard(2, groups=1 if interleaved else 2)
    run = compare(experts, (randn(12, 8), R), (randn(3, 8, 16), fused), (randn(3, 8, 4), S1))
    assert not run.forward.collectives and run.result.placements == (P,)


TENSOR_PARALLEL = {
    "self_attn.in_proj_weight": [dt.Shard(0, groups=3)],
    "self_attn.in_proj_bias": [dt.Shard(0, groups=3)],
    "self_attn.out_proj.weight": [S1],
    "linear1.weight": [S0],
    "linear1.bias": [S0],
    "linear2.weight": [S1],
}
PADDING, CAUSAL = torch.arange(5) >= torch.tensor([[5], [3], [1]]), torch.ones(5, 5).triu(1) > 0


@pytest.mark.parametrize("masks", [(None, None), (CAUSAL, None), (None, PADDING), (CAUSAL, PADDING)])
@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}], ids=str)
@pytest.mark.parametrize("split", ["batch", "weights"])
def test_an_encoder_layer_in_evaluation_mode(mesh, split, options, masks):
    torch.manual_seed(0)
    plain = nn.TransformerEncoderLayer(8, 4, 12, batch_first=True, **options).eval()
    layer = distribute_module(copy.deepcopy(plain), mesh, TENSOR_PARALLEL if split == "weights" else {})
    x = dt.distribute_tensor(randn(3, 5, 8), mesh, [R if split == "weights" else S0])
    with torch.no_grad():
        with dt.strict(fallbacks=False), dt.trace() as trace:
            got = layer(x, *masks)
        assert_same(got, plain(randn(3, 5, 8), *masks))
    assert [c.kind for c in trace.collectives] == ["all_reduce"] * 2 * (split == "weights")


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("split", ["batch", "weights"])
def test_multihead_attention_in_evaluation_mode(mesh, split, need_weights):
    torch.manual_seed(0)
    plain = nn.MultiheadAttention(8, 4, batch_first=True).eval()
    placements = {name.removeprefix("self_attn."): on for name, on in TENSOR_PARALLEL.items()}
    layer = distribute_module(copy.deepcopy(plain), mesh, placements if split == "weights" else {})
    x = randn(3, 5, 8)
    spread = dt.distribute_tensor(x, mesh, [R if split == "weights" else S0])
    with torch.no_grad(), dt.trace() as trace:
        got, wanted = (
            layer(spread, spread, spread, PADDING, need_weights),
            plain(x, x, x, PADDING, need_weights),
        )
    assert not trace.fallbacks and (split == "weights" or not largest_move(trace))
    assert_same(got[0], wanted[0])
    if need_weights:
        assert_same(got[1], wanted[1])
    else:
        assert got[1] is None


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_that_would_nest_its_batch(mesh):
    torch.manual_seed(0)
    plain = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 4, 12, batch_first=True), 2).eval()
    encoder = distribute_module(copy.deepcopy(plain), mesh)
    x = dt.distribute_tensor(randn(3, 5, 8), mesh, [S0])
    with torch.no_grad():
        with pytest.raises(dt.InputError, match="enable_nested_tensor=False"):
            encoder(x, src_key_padding_mask=PADDING)
        plain.use_nested_tensor = encoder.use_nested_tensor = False
        assert_same(
            encoder(x, src_key_padding_mask=PADDING), plain(randn(3, 5, 8), src_key_padding_mask=PADDING)
        )


def test_the_math_backend_trains_on_sharded_heads():
    with sdpa_kernel(SDPBackend.MATH):
        run = compare(
            partial(attention, is_causal=True), *[(randn(2, 4, 5, 3, seed=k), S1) for k in range(3)]
        )
    assert not largest_move(run.forward, run.backward)


def test_a_write_to_an_expanded_tensor_is_refused_at_the_call(mesh):
    x = dt.ones(4, 6, device_mesh=mesh, placements=[S0])
    statistics = dt.ones(1, device_mesh=mesh).expand(6)
    with pytest.raises(dt.InputError, match="single memory location"):
        F.batch_norm(x, statistics, statistics, training=True)


def test_addmv_where_a_device_holds_none_of_the_sum():
    compare(torch.addmv, (randn(3),), (randn(3, 1), S1), (randn(1), S0), grad=False)


@pytest.mark.parametrize("placements", [(S0, R, R), (R, S0, S0), (S2, S1, R)])
def test_large_products_which_may_take_another_library(placements):
    mesh = dt.init_device_mesh("cpu", (2,))
    inputs = randn(300, 2, 256).transpose(0, 1), randn(256, 256).T / 16, randn(256)
    placed = [dt.distribute_tensor(x.float(), mesh, [p]) for x, p in zip(inputs, placements, strict=True)]
    torch.testing.assert_close(F.linear(*placed).full_tensor(), F.linear(*[x.float() for x in inputs]))


@pytest.mark.parametrize("placement", [S0, S1])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_split_product_takes_strided_shards(placement, rows):
    whole = torch.randn(rows, 1024), torch.randn(800, 1024) / 32, torch.randn(1600)
    mesh = dt.init_device_mesh("cpu", (2,))

    def product(x, weight, bias):
        return F.linear(x[:, ::2], weight[:, ::2], bias[::2])

    placed = [dt.distribute_tensor(x, mesh, [p]) for x, p in zip(whole, (R, placement, R), strict=True)]
    torch.testing.assert_close(product(*placed).full_tensor(), product(*whole), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("value", [0, 0.0, 2.0, torch.tensor(0.0), torch.tensor(2.0)])
@pytest.mark.parametrize("name", ["masked_fill", "masked_fill_"])
def test_masking_a_product_with_zero_keeps_its_sum_pending(mesh, name, value):
    a, b, mask = torch.randn(3, 4), torch.randn(4, 5), torch.tensor([[True], [False], [True]])
    product = dt.distribute_tensor(a, mesh, [S1]) @ dt.distribute_tensor(b, mesh, [S0])
    result = getattr(product, name)(mask, value)
    assert (result.placements == (P,)) == (not torch.is_tensor(value) and value == 0)
    torch.testing.assert_close(result.full_tensor(), (a @ b).masked_fill(mask, value))
