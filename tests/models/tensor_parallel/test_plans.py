"""Deriving, printing and overriding tensor-parallel plans."""

import copy
import itertools
import pickle
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn

import dtorch_core as dt
import dtorch_models as dm
from models.architectures import build
from pipelined import named_mesh

COLUMN, ROW, GATHERED = dm.ColumnParallel(), dm.RowParallel(), dm.ColumnParallel(gather=True)


class Block(nn.Module):
    """Nothing in its names says what a layer does."""

    def __init__(self, heads=3):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(24)
        self.a, self.b, self.c, self.d = (
            nn.Linear(24, 72),
            nn.Linear(24, 24),
            nn.Linear(24, 80),
            nn.Linear(40, 24),
        )

    def forward(self, x):
        q, k, v = self.a(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = torch.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1)
        x = x + self.b((scores @ v).transpose(1, 2).flatten(2))
        gate, up = self.c(self.norm(x)).chunk(2, -1)
        return x + self.d(gate.sigmoid() * up)


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.blocks = nn.Embedding(50, 24), nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(24, 50, bias=False)
        self.head.weight = self.words.weight

    def forward(self, tokens):
        x = self.words(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Awkward(nn.Module):
    """Its inputs cannot be guessed, and it alone joins its two layers."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.block = nn.Linear(24, 48), nn.Linear(48, 24), Block()

    def forward(self, batch, scale):
        return self.block(self.down(self.up(batch["x"]).relu())) * scale


def agree(plain, *inputs, devices=2, **options):
    """Returns the distributed copy, and the kinds of its collectives."""
    model = dm.parallelize(copy.deepcopy(plain), named_mesh(tp=devices), **options)
    with torch.no_grad(), dt.strict(), dt.trace() as trace:
        output = model(*inputs)
    torch.testing.assert_close(output.full_tensor(), plain(*inputs), rtol=1e-4, atol=1e-4)
    return model, [collective.kind for collective in trace.collectives]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("devices", [2, 5])
def test_a_users_own_model_gets_heads_fused_weights_and_vocabulary(devices):
    model, collectives = agree(Own(), torch.randint(50, (2, 4)), devices=devices)
    assert collectives == ["all_reduce"] * 5 + ["all_gather"]
    assert [line.split(None, 2) for line in str(dm.tensor_parallel_plan(model)).splitlines()[2:]] == [
        ["words", "1", "EmbeddingParallel()                derived"],
        ["blocks.*.a", "2", "ColumnParallel(units=3, groups=3)  derived"],
        ["blocks.*.b", "2", "RowParallel(units=3)               derived"],
        ["blocks.*.c", "2", "ColumnParallel(groups=2)           derived"],
        ["blocks.*.d", "2", "RowParallel()                      derived"],
        ["head", "1", "ColumnParallel(gather=True)        derived"],
    ]
    assert model.blocks[0].a.bias.local_shapes[0] == (48 if devices == 2 else 24,)


def test_a_chain_is_paired_across_its_widest_features():
    widths = [8, 8, 64, 8, 32, 8]
    layers = [nn.Sequential(nn.Linear(a, b), nn.GELU()) for a, b in itertools.pairwise(widths)]
    model, _ = agree(nn.Sequential(*layers), torch.randn(3, 8))
    assert list(dm.tensor_parallel_plan(model).values()) == [GATHERED, COLUMN, ROW, COLUMN, ROW]


@pytest.mark.parametrize(
    "between", [nn.LayerNorm(16), nn.Softmax(-1), nn.MaxPool1d(3, 1, 1)], ids=lambda x: type(x).__name__
)
def test_features_that_are_mixed_are_gathered(between):
    model, _ = agree(nn.Sequential(nn.Linear(8, 16), between, nn.Linear(16, 8)), torch.randn(2, 3, 8))
    assert list(dm.tensor_parallel_plan(model).values()) == [GATHERED, GATHERED]


def test_convolutions_pair_by_channel():
    layers = [nn.Conv2d(3, 12, 3), nn.BatchNorm2d(12), nn.ReLU(), nn.MaxPool2d(2), nn.GroupNorm(3, 12)]
    plain = nn.Sequential(*layers, nn.ConvTranspose2d(12, 4, 2)).eval()
    model, collectives = agree(plain, torch.randn(2, 3, 8, 8))
    assert model[0].weight.local_shapes == [(8, 3, 3, 3), (4, 3, 3, 3)]
    assert collectives == ["all_reduce"]


def test_torchs_own_transformer_layers():
    plain = nn.TransformerDecoderLayer(16, 4, 32, batch_first=True).eval()
    model, collectives = agree(plain, torch.randn(2, 3, 16), torch.randn(2, 5, 16))
    assert dm.tensor_parallel_plan(model)["multihead_attn.in_proj_weight"] == dm.ColumnParallel(
        units=4, groups=3
    )
    assert collectives == ["all_reduce"] * 3
    _, collectives = agree(
        nn.TransformerEncoderLayer(16, 4, 32, batch_first=True).eval(), torch.randn(2, 3, 16)
    )
    assert collectives == ["all_reduce"] * 2


def test_without_inputs_the_parts_are_planned_and_a_warning_says_so():
    plain, inputs = Awkward(), ({"x": torch.randn(2, 3, 24)}, 2.0)
    with pytest.warns(UserWarning, match="could not be dry-run as a whole.*example_inputs"):
        plan = dm.tensor_parallel_plan(agree(plain, *inputs)[0])
    assert (plan["up.weight"], plan["down.weight"], plan["block.d.weight"]) == (GATHERED, GATHERED, ROW)
    plan = dm.tensor_parallel_plan(agree(plain, *inputs, example_inputs=inputs)[0])
    assert (plan["up.weight"], plan["down.weight"]) == (COLUMN, ROW)
    with pytest.raises(dt.InputError, match="on example_inputs failed with KeyError"):
        dm.tensor_parallel_plan(plain, 2, example_inputs={"batch": {}, "scale": 1})


def test_a_model_that_cannot_be_copied_is_still_planned():
    model = Block()
    model.lock = threading.Lock()
    assert dm.tensor_parallel_plan(model, 2)["d.weight"] == ROW


def test_the_dry_run_leaves_no_trace():
    class Restless(Block):
        def forward(self, x):
            self.calls.append(random.random() + np.random.rand() + torch.rand(()).item())
            self.steps += 1
            self.totals.add_(x.sum())
            return super().forward(nn.functional.dropout(x)) if x.isfinite().all() else None

    def streams():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    model, seen = Restless(), []
    model.calls, model.steps, model.totals = [], torch.tensor(0), nn.Buffer(torch.zeros(()))
    model.a.register_forward_hook(lambda *call: seen.append(call))
    before = streams(), pickle.dumps({name: x.tolist() for name, x in model.state_dict().items()})
    assert dm.tensor_parallel_plan(model, 2)["d.weight"] == ROW
    assert before == (streams(), pickle.dumps({name: x.tolist() for name, x in model.state_dict().items()}))
    assert model.training and not seen and not model.calls and model.steps == 0


@pytest.mark.parametrize("name", ["Phi3ForCausalLM", "MixtralForCausalLM", "WhisperForConditionalGeneration"])
def test_a_model_with_no_weights_gets_the_same_plan(name):
    model, _ = build(name)
    expected = dm.tensor_parallel_plan(model, 2)
    with torch.device("meta"), torch.inference_mode():
        assert dm.tensor_parallel_plan(type(model)(model.config), 2) == expected


def test_a_configs_plan_is_followed(monkeypatch):
    plain, inputs = build("LlamaForCausalLM")
    plain.config.base_model_tp_plan = {"layers.*.mlp.up_proj": "rowwise"}
    plan = dm.tensor_parallel_plan(plain, 2)
    assert plan["model.layers.1.mlp.up_proj.weight"] == ROW and "config" in str(plan)

    plain, inputs = build("LlamaForCausalLM")  # now with no dry run to find the heads
    monkeypatch.setattr("dtorch_models._tensor_parallel.derive.search.guess_inputs", lambda module: [])
    model = dm.parallelize(copy.deepcopy(plain), named_mesh(tp=3))
    assert model.model.layers[0].self_attn.q_proj.weight.local_shapes == [(32, 64), (32, 64), (0, 64)]
    with dt.strict():
        torch.testing.assert_close(model(**inputs).logits.full_tensor(), plain(**inputs).logits)


def test_overrides_by_pattern():
    plan = {"blocks.*.[cd]": dm.Replicated(), "1.c": dm.ColumnParallel(gather=True), "words": dm.Replicated()}
    model, collectives = agree(Own(), torch.randint(50, (2, 4)), plan=plan | {"a": COLUMN})
    assert collectives == ["all_reduce", "all_reduce", "all_gather"]
    assert model.head.weight.placements == model.blocks[0].c.weight.placements == (dt.Replicate(),)
    used = dm.tensor_parallel_plan(model)
    assert used["blocks.0.a.weight"] == dm.ColumnParallel(units=3, groups=3) and "override" in str(used)
    assert dm.tensor_parallel_plan(Own(), 2, plan=used) == used == pickle.loads(pickle.dumps(used))


def test_a_whole_part_can_be_replicated():
    _, collectives = agree(Own(), torch.randint(50, (2, 4)), plan={"blocks": dm.Replicated()})
    assert collectives == ["all_reduce", "all_gather"]


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"block.*.a": COLUMN}, r"'block\.\*\.a' matches no layer.*blocks\.\d\.a"),
        ({"norm": COLUMN}, "matches no layer"),
        ({"a": "colwise"}, "maps module patterns to ColumnParallel"),
        ({"a": dm.ColumnParallel}, "maps module patterns to ColumnParallel"),
        (["a"], "is not a list"),
        ({"a": dm.ColumnParallel(units=5)}, "does not fit blocks.0.a.weight: its units do not divide 72"),
        ({"a": dm.ColumnParallel(groups=(8, 8))}, "do not make up 72"),
        ({"a": dm.RowParallel(dim=2)}, "has no dim 2"),
    ],
)
@pytest.mark.parametrize("sizes", [{"tp": 2}, {"dp": 2}])
def test_a_bad_override_is_an_error_and_changes_nothing(plan, message, sizes):
    model = Own()
    with pytest.raises(dt.InputError, match=message):
        dm.parallelize(model, named_mesh(**sizes), plan=plan)
    assert not any(isinstance(p, dt.Tensor) for p in model.parameters())


@pytest.mark.parametrize("options", [{"units": 0}, {"groups": ()}, {"groups": 1.5}])
def test_a_style_checks_its_counts(options):
    with pytest.raises(dt.InputError, match="positive integer"):
        dm.RowParallel(**options)
