"""Training on `fsdp`, and on the other dims that split the batch, against plain torch."""

import copy
import functools

import pytest
import torch
from torch.testing import assert_close

import dtorch_core as dt
import dtorch_models as dm
from dtorch_core import extend

transformers = pytest.importorskip("transformers")
BATCHES = torch.randint(3, 96, (20, 4, 6), generator=torch.Generator().manual_seed(0))


def mesh_of(**dims):
    return dt.init_device_mesh("cpu", tuple(dims.values()), mesh_dim_names=tuple(dims))


def llama(**changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes | changes, num_attention_heads=4, initializer_range=0.2)
    return transformers.LlamaForCausalLM(config)


def train(model, batches, accumulate=1, optimizer=None):
    optimizer, losses = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4), []
    for group in batches.split(accumulate):
        optimizer.zero_grad()
        for ids in group:
            (loss := model(ids, labels=ids).loss).backward()
            losses.append(loss.detach())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return [loss.item() for loss in losses]


def assert_same_weights(model, plain):
    assert_close(dm.full_state_dict(model), plain.state_dict(), rtol=1e-3, atol=1e-4)


def share(tensors):
    held = torch.tensor([[torch.Size(shape).numel() for shape in x.local_shapes] for x in tensors]).sum(0)
    return held.max() / sum(x.numel() for x in tensors)


@pytest.mark.parametrize("executor", ["threads", "processes"], indirect=True)
def test_twenty_steps_follow_plain_torch(executor):
    plain = llama()
    model = dm.parallelize(copy.deepcopy(plain), mesh_of(fsdp=2, tp=2))
    with dt.strict(fallbacks=False):
        assert train(model, BATCHES) == pytest.approx(train(plain, BATCHES), rel=1e-3)


@pytest.mark.parametrize(
    "dims",
    [
        {"fsdp": 3},
        {"dp": 2, "fsdp": 2},
        {"tp": 2, "fsdp": 2},
        {"pp": 2, "fsdp": 2},
        {"fsdp": 2, "ulysses": 2},
        {"ring": 2, "fsdp": 2},
    ],
    ids=str,
)
def test_it_combines_with_other_dims_and_accumulates(dims):
    plain = llama(tie_word_embeddings=True)
    model = dm.parallelize(copy.deepcopy(plain), mesh_of(**dims), micro_batches=dims.get("pp", 1))
    with dt.strict():
        assert train(model, BATCHES[:4], 2) == pytest.approx(train(plain, BATCHES[:4], 2), rel=1e-4)
    assert_same_weights(model, plain)
    assert all(weight.grad.placements == weight.placements for weight in model.parameters())


def test_a_device_holds_its_share_of_weights_gradients_and_state():
    model = dm.parallelize(llama(), mesh_of(fsdp=4))
    train(model, BATCHES[:1], optimizer=(optimizer := torch.optim.AdamW(model.parameters(), fused=True)))
    state = [each[key] for each in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    weights = list(model.parameters())
    assert share([*weights, *(weight.grad for weight in weights), *state]) < 0.26


def test_no_gathered_weight_outlives_the_use_after_its_own():
    """So a step's peak is the shards and gradients, and a few layers."""
    dtorch_ops_system = pytest.importorskip("dtorch_ops_system")
    mesh, layer = mesh_of(fsdp=4), 4 << 20
    model = dm.parallelize(torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(16)]), mesh)
    dtorch_ops_system.memory_stats(mesh, reset_peak=True)
    model(torch.randn(4, 1024)).sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())
    assert (
        max(each.peak_allocated for each in dtorch_ops_system.memory_stats(mesh)) < (2 * 16 / 4 + 4) * layer
    )


def test_each_gather_starts_before_the_product_ahead_of_it(monkeypatch):
    model = dm.parallelize(torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(4)]), mesh_of(fsdp=2))
    order, flush = [], extend.EagerGraphExecutor._submit

    def submit(self, entries, *rest):
        nodes = [x.operator for x in entries if type(x) is extend.Node]
        order.extend(x.describe() for x in nodes if "all_gather" in x.describe() or "addmm" in x.describe())
        flush(self, entries, *rest)

    monkeypatch.setattr(extend.EagerGraphExecutor, "_submit", submit)
    output = model(torch.randn(2, 8))
    dt.synchronize()
    assert output.placements == (dt.Shard(0),)
    assert "".join("g" if "gather" in name else "p" for name in order) == "ggpgpgpp"


def test_mixed_precision_gathers_half_the_bytes_and_keeps_float32_shards():
    plain, ids = llama(), BATCHES[0]
    model, gathered = dm.parallelize(copy.deepcopy(plain), mesh_of(fsdp=2)), []
    for enabled in (False, True):
        model.zero_grad()
        with dt.strict(), dt.trace() as trace, torch.autocast("cpu", torch.bfloat16, enabled):
            loss = model(ids, labels=ids).loss
        with dt.strict():
            loss.backward()
        gathered.append(sum(each.bytes for each in trace.collectives))
    with torch.autocast("cpu", torch.bfloat16):
        expected = plain(ids, labels=ids).loss
    expected.backward()
    assert gathered[1] < 0.6 * gathered[0] and loss.item() == pytest.approx(expected.item(), rel=1e-2)
    for weight, whole in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(weight.grad.full_tensor(), whole.grad, rtol=0.05, atol=0.02)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    plain = llama()
    model = dm.parallelize(copy.deepcopy(plain), mesh_of(fsdp=2))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with dt.strict():
        assert train(model, BATCHES[:2]) == pytest.approx(train(plain, BATCHES[:2]), rel=1e-4)


@pytest.mark.parametrize("rows", [1, 3])
def test_it_generates(rows):
    plain, options = llama().eval(), {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    model = dm.parallelize(copy.deepcopy(plain), mesh_of(fsdp=2))
    with dt.trace() as trace:
        assert (
            model.generate(BATCHES[0, :rows], **options).tolist()
            == plain.generate(BATCHES[0, :rows], **options).tolist()
        )
    assert not trace.fallbacks and share(list(model.parameters())) < 0.51


def test_layers_that_use_a_weight_in_other_ways():
    class Odd(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution = torch.nn.utils.parametrizations.weight_norm(
                torch.nn.Conv1d(4, 4, 3, padding=1)
            )
            self.positions = torch.nn.Parameter(torch.randn(1, 6, 4))
            self.attention = torch.nn.MultiheadAttention(4, 2, batch_first=True)
            self.square = torch.nn.Linear(4, 4)

        def forward(self, x):
            x = self.convolution(x) + self.positions[:, :4]
            return self.square(self.attention(x, x, x)[0].mean(1)) @ self.square.weight

    plain, x = Odd(), torch.randn(4, 4, 4)
    model = dm.parallelize(copy.deepcopy(plain), mesh_of(fsdp=2))
    for each in (model, plain):
        each(x).square().sum().backward()
    assert model(x).placements == (dt.Shard(0),)
    assert_close([p.grad.full_tensor() for p in model.parameters()], [p.grad for p in plain.parameters()])


def test_what_is_added_later_is_sharded_too():
    model = dm.parallelize(llama(), mesh_of(fsdp=2))
    model.resize_token_embeddings(100, mean_resizing=False)
    model.extra = torch.nn.Linear(8, 8)
    assert all(p.placements[0].stored for p in model.parameters() if p.ndim > 1)


@pytest.mark.parametrize("dims", [{"dp": 2, "tp": 2}, {"fsdp": 2}, {"fsdp": 2, "tp": 2}], ids=str)
@pytest.mark.parametrize("vocabulary", [20, 96])
def test_neither_the_logits_nor_a_tables_gradient_are_whole(dims, vocabulary):
    plain, ids = llama(vocab_size=vocabulary, pad_token_id=3), BATCHES[0] % vocabulary
    model = dm.parallelize(copy.deepcopy(plain), mesh := mesh_of(**dims))
    with dt.strict(), dt.trace() as trace:
        (output := model(ids, labels=ids)).loss.backward()
    plain(ids, labels=ids).loss.backward()
    assert share([output.logits]) == 1 / mesh.size()
    assert "standard::embedding_backward" not in [each.op_type for each in trace.operators]
    table = functools.partial(torch.nn.Module.get_parameter, target="model.embed_tokens.weight")
    assert_close(table(model).grad.full_tensor(), table(plain).grad)
