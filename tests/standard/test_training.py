import copy
import gc
import weakref
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import dtorch_core as dt
import dtorch_models as dm
from dtorch_core._compat import has_gradient_hooks
from dtorch_ops_standard import _compat
from nn_oracle import S0, S1, P, R, assert_same, distribute_module, largest_move, randn

CONFIGS = {
    "llama": partial(
        transformers.LlamaConfig,
        hidden_size=48,
        intermediate_size=40,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=3,
    ),
    "gpt2": partial(
        transformers.GPT2Config,
        n_embd=32,
        n_layer=2,
        n_head=4,
        n_positions=8,
        attn_pdrop=0,
        resid_pdrop=0,
        embd_pdrop=0,
    ),
}


def models(name, **options):
    torch.manual_seed(0)
    config = CONFIGS[name](vocab_size=51, bos_token_id=0, eos_token_id=0, **options)
    plain = transformers.AutoModelForCausalLM.from_config(config)
    mesh = dt.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    return plain, dm.parallelize(copy.deepcopy(plain), mesh)


def batch(size=4, seed=0):
    """The last sequence is padded, so that the two halves of the batch count unequal numbers of tokens."""
    ids = torch.randint(0, 51, (size, 6), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    mask[-1, 3:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def assert_same_gradients(model, plain):
    for weight, wanted in zip(model.parameters(), plain.parameters(), strict=True):
        assert_same(weight.grad, wanted.grad, atol=1e-6)
        assert weight.grad.placements == weight.placements


def assert_same_step(optimizer, plain):
    for weight, wanted in zip(
        optimizer.param_groups[0]["params"], plain.param_groups[0]["params"], strict=True
    ):
        assert_same(weight, wanted)
        assert optimizer.state[weight].keys() == plain.state[wanted].keys()
        for name, state in optimizer.state[weight].items():
            assert_same(state, plain.state[wanted][name])
            assert state.ndim == 0 or state.placements == weight.placements


@pytest.mark.parametrize("name", CONFIGS)
def test_one_adamw_step_matches_plain_torch(name):
    plain, model = models(name)
    # Adam divides a gradient by its own size, which with a tiny eps would magnify the rounding of a zero.
    wanted, optimizer = (torch.optim.AdamW(m.parameters(), lr=1e-2, eps=1e-5) for m in (plain, model))
    expected_loss = plain(**batch()).loss
    expected_loss.backward()
    wanted.step()

    with dt.strict(fallbacks=False), dt.trace() as whole:
        loss = model(**batch()).loss
        loss.backward()
        with dt.trace() as step:
            optimizer.step()

    assert not whole.fallbacks and not step.collectives
    assert any(weight.placements[1].is_shard() for weight in model.parameters())
    assert_same(loss, expected_loss)
    assert_same_gradients(model, plain)
    assert_same_step(optimizer, wanted)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_gradients_are_reduced_over_dp_in_two_buckets(name):
    _, model = models(name, tie_word_embeddings=True)
    loss = model(**batch()).loss
    with dt.trace() as trace:
        loss.backward()
    assert {c.kind for c in trace.collectives} == {"all_reduce"}
    assert sum(0 in c.mesh_dims for c in trace.collectives) == 2  # of those that tp shards, and of the rest


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_accumulation_and_clipping(attention):
    plain, model = models("llama", attn_implementation=attention)
    norms = []
    with dt.trace() as trace:
        for each in (plain, model):
            for size in (3, 1):  # uneven, and then one device with no sample
                each(**batch(size, seed=size)).loss.backward()
            with dt.trace() as clipping:
                norms.append(nn.utils.clip_grad_norm_(each.parameters(), 0.1))
    assert norms[0] > 0.1 and not trace.fallbacks and largest_move(clipping) <= 256
    assert_same(norms[1], norms[0])
    assert_same_gradients(model, plain)


def test_gradient_checkpointing():
    plain, model = models("llama", use_cache=False)
    for layer in model.model.layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    for each in (plain, model):
        each(**batch()).loss.backward()
    assert_same_gradients(model, plain)


def test_autocast():
    plain, model = models("llama")
    for each in (plain, model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = each(**batch()).loss
        loss.backward()
    for weight, wanted in zip(model.parameters(), plain.parameters(), strict=True):
        assert_same(weight.grad, wanted.grad, atol=0.03 * wanted.grad.abs().max().item())


def test_a_convolutional_network_on_a_sharded_batch():
    torch.manual_seed(0)
    features = [nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    plain = nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5))
    model = dm.parallelize(copy.deepcopy(plain), dt.init_device_mesh("cpu", (3,), mesh_dim_names=("dp",)))
    with dt.strict(fallbacks=False):
        for each in (plain, model):
            nn.functional.cross_entropy(each(randn(5, 3, 6, 6)), torch.arange(5)).backward()
    assert_same_gradients(model, plain)
    assert_same(model[1].running_var, plain[1].running_var)


def perceptrons(mesh):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 1))
    placements = {"0.weight": [S0], "0.bias": [S0], "2.weight": [S1], "2.bias": [S0]}
    return plain, distribute_module(copy.deepcopy(plain), mesh, placements)


@pytest.mark.parametrize("form", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize(
    "make",
    [
        partial(torch.optim.SGD),
        partial(torch.optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
        partial(torch.optim.AdamW),
        partial(torch.optim.Adam, amsgrad=True, maximize=True, weight_decay=0.1),
        partial(torch.optim.Adagrad),
    ],
    ids=lambda make: make.func.__name__,
)
def test_optimizers_step_shards_in_place(mesh, make, form):
    pair = perceptrons(mesh)
    optimizers = [make(each.parameters(), lr=0.05, **form) for each in pair]
    for seed in range(3):
        for each, optimizer in zip(pair, optimizers, strict=True):
            optimizer.zero_grad(set_to_none=seed == 1)
            each(randn(4, 6, seed=seed)).square().mean().backward()
            with dt.trace() as trace:
                optimizer.step()
        assert not trace.collectives and not trace.fallbacks
    assert_same_step(*optimizers[::-1])


@pytest.mark.parametrize("form", [{}, {"fused": True}], ids=str)
def test_a_gradient_scaler_skips_the_step_that_overflows(mesh, form):
    pair = perceptrons(mesh)
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.05, **form) for each in pair]
    for each, optimizer in zip(pair, optimizers, strict=True):
        scaler = torch.amp.GradScaler("cpu", init_scale=8)
        for factor in (1, torch.inf, 1):
            optimizer.zero_grad()
            scaler.scale(each(randn(4, 6)).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 4
    assert_same_step(*optimizers[::-1])


def test_foreach_keeps_each_tensors_placement(mesh):
    plain = [randn(4, 6), randn(5), randn(3, 2)]
    spread = [
        dt.distribute_tensor(plain[0], mesh, [S1]),
        dt.distribute_tensor(plain[1], mesh, [S0]),
        plain[2].clone(),
    ]
    factors = torch.tensor([1.0, 2.0, 3.0])
    torch._foreach_addcmul_(plain, plain, plain, factors)
    torch._foreach_addcmul_(spread, spread, spread, dt.distribute_tensor(factors, mesh))
    results = torch._foreach_pow(2.0, spread)
    assert [results[0].placements, results[1].placements] == [(S1,), (S0,)]
    for got, wanted in zip(results, torch._foreach_pow(2.0, plain), strict=True):
        assert_same(got, wanted)
    with pytest.raises(RuntimeError, match="same number"):
        torch._foreach_add(spread, spread[:1])


def test_torch_has_a_generic_loop_for_foreach():
    op = torch.ops.aten._foreach_neg.default
    assert _compat.has_generic_kernel(op) and not _compat.has_generic_kernel(torch.ops.aten.linear.default)
    assert _compat.run_generic(op, ([torch.ones(())],), {}) == [-1]


def test_a_leaf_is_hooked_once(mesh):
    leaf = dt.ones(4, device_mesh=mesh)
    assert not has_gradient_hooks(leaf)
    assert has_gradient_hooks(leaf.requires_grad_().requires_grad_()) and len(leaf._backward_hooks) == 1


def test_a_fused_step_refuses_a_gradient_that_lies_differently(mesh):
    weight = nn.Parameter(dt.ones(4, 4, device_mesh=mesh))
    weight.grad = dt.ones(4, 4, device_mesh=mesh).T
    with pytest.raises(dt.InputError, match="memory layout"):
        torch.optim.SGD([weight], fused=True).step()


def set_attribute(x):
    x.requires_grad = True
    return x


@pytest.mark.parametrize("placement", [R, S0, dt.Shard(1, sizes=[1, 5]), P], ids=str)
@pytest.mark.parametrize(
    "make_leaf",
    [nn.Parameter, set_attribute, lambda x: x.requires_grad_(), lambda x: copy.deepcopy(nn.Parameter(x))],
    ids=["parameter", "attribute", "method", "deepcopy"],
)
def test_any_leaf_gets_a_gradient_placed_like_itself(mesh, make_leaf, placement):
    leaf = make_leaf(dt.distribute_tensor(randn(4, 6), mesh, [placement]))
    x = dt.distribute_tensor(randn(5, 4), mesh, [S0])
    (x @ leaf).sum().backward()
    assert leaf.grad.placements == (R if placement == P else placement,)
    assert_same(leaf.grad, randn(5, 4).T @ torch.ones(5, 6))


def test_the_gradient_follows_a_leaf_that_is_given_new_data(mesh):
    leaf = dt.ones(4, 6, device_mesh=mesh, placements=[S0], requires_grad=True)
    leaf.data = leaf.data.redistribute(placements=[S1]).double()
    leaf.backward(torch.ones(4, 6, dtype=torch.float64))
    assert leaf.grad.placements == (S1,)


def test_a_leaf_is_freed_without_the_cycle_collector(mesh):
    gc.disable()
    try:
        alive = weakref.ref(dt.ones(4, device_mesh=mesh, requires_grad=True))
        assert alive() is None
    finally:
        gc.enable()


def test_second_derivatives(mesh):
    plain = randn(4, 6).requires_grad_()
    spread = dt.distribute_tensor(plain, mesh, [S1])
    for x in (plain, spread):
        (grad,) = torch.autograd.grad(
            nn.functional.layer_norm(x, [6]).softmax(1)[:, 0].sum(), x, create_graph=True
        )
        grad.square().sum().backward()
    assert_same(spread.grad, plain.grad)
