"""Mixtures of experts on meshes with `ep`, against plain torch. `make test-models` runs them all."""

import copy
import io
import math
import os

import pytest
import torch
import transformers
from transformers.integrations.moe import use_experts_implementation

import dtorch_core as dt
import dtorch_models as dm
from models.architectures import build
from pipelined import assert_same, named_mesh

IDS = torch.randint(3, 96, (4, 6), generator=torch.Generator().manual_seed(0))
LONG = pytest.mark.skipif(os.environ.get("DTORCH_TEST_MODELS") != "all", reason="in make test-models")


def long(*values):
    return [pytest.param(value, marks=LONG) for value in values]


def mixtral(experts=4, **options):
    sizes = {"hidden_size": 16, "head_dim": 4, "intermediate_size": 24, "num_local_experts": experts}
    return build("MixtralForCausalLM", **sizes | {"num_hidden_layers": 1} | options)[0]


def spread(plain, micro_batches=1, **sizes):
    return dm.parallelize(copy.deepcopy(plain), named_mesh(**sizes), micro_batches=micro_batches)


def assert_trains_alike(model, plain, ids=IDS, **options):
    outputs = [each(ids, labels=ids, **options) for each in (model, plain)]
    for output in outputs:
        output.loss.backward()
    assert_same(*[[output.loss, output.logits] for output in outputs])
    assert_same(*[[weight.grad for weight in each.parameters()] for each in (model, plain)])


@use_experts_implementation(has_gate=False, has_post_expert_norm=True)
class Experts(torch.nn.Module):
    """A user's own, with no gate, a scale for each expert, and widths that no grouped kernel takes."""

    def __init__(self, config, experts=5):
        super().__init__()
        self.up_proj = torch.nn.Parameter(torch.randn(experts, 7, 6))
        self.down_proj = torch.nn.Parameter(torch.randn(experts, 6, 7))
        self.act_fn, self.scales = torch.nn.Tanh(), torch.nn.Embedding(experts, 1)

    def _apply_post_expert_norm(self, rows, ids):
        return rows * self.scales.weight[ids]

    def forward(self, tokens, chosen, weights):
        hidden = self.act_fn(torch.einsum("tkoi,ti->tko", self.up_proj[chosen], tokens))
        rows = torch.einsum("tkoi,tki->tko", self.down_proj[chosen], hidden)
        return (self._apply_post_expert_norm(rows, chosen) * weights[..., None]).sum(1)


def own_experts():
    return Experts(transformers.PreTrainedConfig(experts_implementation="eager"))


@pytest.mark.parametrize("name", ["DeepseekV3", "GptOss", *long("Mixtral", "Qwen2Moe", "Qwen3Moe")])
def test_each_family_trains_with_whole_experts_and_nothing_implicit(name):
    plain = build(f"{name}ForCausalLM")[0]
    model = spread(plain, ep=2)
    stacks = [weight for key, weight in model.named_parameters() if ".experts." in key]
    assert stacks and all(x.local_shapes == [(2, *x.shape[1:])] * 2 for x in stacks)
    with dt.trace() as trace:
        assert_trains_alike(model, plain)
    assert not trace.fallbacks and not [x for x in trace.collectives if x.implicit and x.kind != "scatter"]


@pytest.mark.parametrize(
    "sizes",
    [
        {"fsdp": 2, "ep": 2, "tp": 2},
        *long({"ep": 3}, {"dp": 2}, {"dp": 2, "ep": 2}, {"ep": 2, "dp": 3}, {"dp": 2, "ep": 2, "fsdp": 2}),
        *long({"ep": 2, "ulysses": 2}, {"pp": 2, "ep": 2, "micro_batches": 2}),
    ],
    ids=str,
)
def test_ep_combines_with_other_dims_and_the_auxiliary_loss(sizes):
    plain = mixtral(5, router_aux_loss_coef=1.0, num_hidden_layers=sizes.get("pp", 1))
    model = spread(plain, **sizes)
    with dt.trace() as trace:
        assert_trains_alike(model, plain, output_router_logits="pp" not in sizes)
    assert "models::expert_linear" in [record.op_type for record in trace.operators] and not trace.fallbacks


@pytest.mark.parametrize("sizes", [{"dp": 2, "ep": 2}, {"ep": 2, "dp": 2}], ids=str)
def test_tokens_cross_only_ep(sizes):
    model = spread(mixtral(), **sizes)
    with torch.no_grad(), dt.trace() as trace:
        model.model(IDS)
    moved = [(x.kind, x.mesh_dims) for x in trace.collectives if x.operator]
    assert moved == [("all_to_all", (list(sizes).index("ep"),))] * 3


@pytest.mark.parametrize("captured", [False, True])
def test_no_token_is_dropped_however_the_router_chooses(captured):
    plain = own_experts()
    model = spread(plain, ep=3)
    run = dt.capture(model) if captured else model
    tokens, weights = torch.randn(7, 6), torch.rand(7, 2)
    for chosen in [*torch.randint(0, 5, (3, 7, 2)), torch.full((7, 2), 4), torch.tensor([[0, 1]] * 7)]:
        with torch.no_grad():
            assert_same(run(tokens, chosen, weights=weights), plain(tokens, chosen, weights))
    assert not captured or run.replays


def test_an_expert_with_no_token_gets_a_zero_gradient():
    plain, chosen = own_experts(), torch.tensor([[0, 3]] * 4)
    model, tokens = spread(plain, ep=2), torch.randn(4, 6)
    for each in model, plain:
        each(tokens, chosen, torch.ones(4, 2)).square().sum().backward()
    assert_same(*[[weight.grad for weight in each.parameters()] for each in (model, plain)])


def test_the_bytes_and_the_work_follow_the_routing():
    model, tokens = spread(own_experts(), ep=4), torch.randn(64, 6)
    evenly = torch.tensor([0, 2, 3, 4]).repeat(16)[:, None]
    for chosen, rows in [(evenly, 4), (torch.zeros_like(evenly), 16)]:
        with torch.no_grad(), dt.trace() as trace:
            model(tokens, chosen, torch.ones(64, 1))
        moved = [x.bytes for x in trace.collectives if x.kind == "all_to_all"]
        assert moved == [4 * 3 * rows * width * 4 for width in (6, 2, 6)]
        products = [x for x in trace.operators if x.op_type == "models::expert_linear"]
        assert [x.flops for x in products] == [2 * 64 * 6 * 7] * 2


@pytest.mark.parametrize("executor", ["threads", *long("processes")])
def test_twenty_steps_follow_plain_torch(executor):
    dt.init(executor)
    plain, losses = mixtral().train(), []
    for model in spread(plain, ep=2), plain:
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4)
        for ids in torch.randint(3, 96, (20, 4, 6), generator=torch.Generator().manual_seed(1)):
            optimizer.zero_grad()
            (loss := model(ids, labels=ids).loss).backward()
            optimizer.step()
            losses.append(loss.item())
    assert losses[:20] == pytest.approx(losses[20:], rel=1e-4)


@LONG
def test_a_captured_step_on_a_model_built_without_memory():
    def step(model, optimizer, ids):
        optimizer.zero_grad()
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        return loss.detach()

    plain, losses = mixtral().train(), []
    with torch.device("meta"):
        model = type(plain)(plain.config)
    dm.parallelize(model, named_mesh(ep=2)).to_empty(device="cpu").apply(model._init_weights)
    model.load_state_dict(plain.state_dict())
    for each, run in (model, captured := dt.capture(step)), (plain, step):
        optimizer = torch.optim.AdamW(each.parameters(), 1e-2, eps=1e-4)
        losses += [run(each, optimizer, (IDS + k) % 96).item() for k in range(6)]
    assert losses[:6] == pytest.approx(losses[6:], rel=1e-4) and captured.replays


@LONG
def test_the_auxiliary_loss_leaves_out_padding():
    plain, mask = (
        mixtral(router_aux_loss_coef=1.0),
        (torch.arange(6) < torch.tensor([[6], [4], [6], [2]])).long(),
    )
    assert_trains_alike(spread(plain, ep=2), plain, attention_mask=mask, output_router_logits=True)


@LONG
def test_checkpointing_and_lora_on_the_experts():
    peft = pytest.importorskip("peft")
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj"], target_parameters=stacks, init_lora_weights=False
    )
    plain = peft.get_peft_model(mixtral(), config).train()
    plain.gradient_checkpointing_enable()
    assert_trains_alike(spread(plain, ep=2), plain)


@pytest.mark.parametrize("rows", [1, *long(3)])
def test_generate_replays_its_step(rows):
    plain, options = mixtral(), {"min_new_tokens": 7, "max_new_tokens": 7}
    with dt.trace() as trace:
        tokens = spread(plain, ep=2).generate(IDS[:rows], **options)
    assert tokens.tolist() == plain.generate(IDS[:rows], **options).tolist()
    assert "dtorch::subgraph" in [record.op_type for record in trace.operators] and not trace.fallbacks


def test_each_device_reads_its_experts_and_the_model_saves_as_a_plain_one(tmp_path):
    plain = mixtral(5)
    plain.save_pretrained(tmp_path / "plain")
    with dt.trace() as trace:
        model = dm.from_pretrained(tmp_path / "plain", named_mesh(ep=2))
    stack = model.model.layers[0].mlp.experts.down_proj
    assert [shape[0] for shape in stack.local_shapes] == [3, 2]
    assert sum(x.bytes for x in trace.collectives) < math.prod(stack.shape[1:])
    model.save_pretrained(tmp_path / "saved")
    torch.save(model, file := io.BytesIO())
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in type(plain).from_pretrained(tmp_path / "saved"), copy.deepcopy(model), pickled:
        assert_same(other(IDS).logits, plain(IDS).logits)


def test_an_impossible_mesh_is_refused_and_changes_nothing():
    class Doubled(Experts):
        def forward(self, *args):
            return 2 * super().forward(*args)

    for model, size, cause in [
        (build("LlamaForCausalLM")[0], 2, "LlamaForCausalLM has no experts"),
        (Doubled(transformers.PreTrainedConfig()), 2, "Doubled has no experts"),
        (mixtral(3), 4, r"ep=4, but model.layers.0.mlp.experts has only 3 experts"),
    ]:
        with pytest.raises(dt.InputError, match=cause):
            dm.parallelize(model, named_mesh(ep=size))
        assert not any(isinstance(weight, dt.Tensor) for weight in model.parameters())
