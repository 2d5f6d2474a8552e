"""Hand-written modules, given with no example inputs."""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import dtorch_core as dt
import dtorch_models as dm
from models.architectures import build
from pipelined import named_mesh

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:The PyTorch API of nested tensors")
PAIR = {"up.weight": dm.ColumnParallel(), "down.weight": dm.RowParallel()}


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 32), nn.Linear(32, 8)

    def forward(self, x):
        return self.down(self.up(x).relu())


class KeywordOnly(Mlp):
    def forward(self, *, x):
        return super().forward(x)


class AnyKeywords(Mlp):
    def forward(self, **inputs):
        return super().forward(inputs["x"])


class WithMaskAndTime(Mlp):
    def forward(self, x, mask, time):
        return super().forward(x * mask[..., None] + time.view(len(x), 1, 1))


class Closure(Mlp):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(32)
        self.f = lambda x: self.down(self.norm(self.up(x)))

    def forward(self, x):
        return self.f(x)


class Matrices(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.randn(8, 32)), nn.Parameter(torch.randn(32, 8))

    def forward(self, x):
        return (x @ self.a).relu() @ self.b


class Grouped(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.kv_dim = nn.Linear(16, 32), nn.Linear(16, 16), 8

    def forward(self, x):
        q, *kv = self.qkv(x).split([16, self.kv_dim, self.kv_dim], -1)
        k, v = (y.unflatten(-1, (2, 4)).transpose(1, 2) for y in kv)
        q = q.unflatten(-1, (4, 4)).transpose(1, 2)
        y = nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        return self.out(y.transpose(1, 2).flatten(2))


def assert_close(actual, expected):
    torch.testing.assert_close(actual.full_tensor(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", [KeywordOnly, WithMaskAndTime, Closure])
def test_inputs_are_guessed_and_layers_paired(kind):
    assert dm.tensor_parallel_plan(kind(), 2) == PAIR


def test_bare_matrices_are_paired():
    plain, x = Matrices(), torch.randn(3, 8)
    model = dm.parallelize(copy.deepcopy(plain), named_mesh(tp=2))
    assert (model.a.placements[0].dim, model.b.placements[0].dim) == (1, 0)
    assert_close(model(x), plain(x))


@pytest.mark.parametrize("training", [True, False])
def test_torchs_attention_is_split_when_it_returns_its_weights(training):
    plain, x = nn.MultiheadAttention(12, 3, batch_first=True).train(training), torch.randn(2, 5, 12)
    model = dm.parallelize(copy.deepcopy(plain), named_mesh(tp=2))
    assert model.out_proj.weight.local_shapes == [(12, 8), (12, 4)]
    with torch.set_grad_enabled(training):
        for actual, expected in zip(model(x, x, x), plain(x, x, x), strict=True):
            assert_close(actual, expected)


def test_attention_is_cut_inside_groups_of_a_fused_weight():
    plain, x = Grouped(), torch.randn(2, 3, 16)
    model = dm.parallelize(copy.deepcopy(plain), named_mesh(tp=4))
    assert model.out.weight.local_shapes == [(16, 4)] * 4
    assert_close(model(x), plain(x))


@pytest.mark.parametrize(
    "options", [{"bias": False}, {"bidirectional": True, "batch_first": True, "dropout": 0.5}]
)
def test_an_lstm_runs_and_trains(options):
    plain, x = nn.LSTM(4, 6, 2, **options), torch.randn(3, 2, 4)
    model, results = dm.parallelize(copy.deepcopy(plain), named_mesh(dp=2)), []
    for each in (model, plain):
        torch.manual_seed(0)
        output, state = each(x)
        output.sum().backward()
        results.append([output, *state, each.weight_ih_l0.grad])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


def test_a_closure_does_not_lead_back_to_the_model():
    model = Closure()
    assert dm.find_divergence(model, named_mesh(tp=2), torch.randn(4, 8)) is None
    assert model.norm.num_batches_tracked == 0


CALLS = 0


def test_the_dry_run_leaves_nothing_in_classes_globals_or_closures():
    log, noise = [], torch.Generator().manual_seed(0)

    class Caching(Mlp):
        ones = None

        def forward(self, x):
            global CALLS
            CALLS += 1
            log.append(torch.rand(1, generator=noise))
            if Caching.ones is None:
                Caching.ones = x.new_ones(8)
            return super().forward(x) * Caching.ones

    plain, x, before = Caching(), torch.randn(2, 8), (CALLS, noise.get_state().tolist())
    with nn.modules.module.register_module_forward_hook(lambda *args: heard.append(args)):
        heard = []
        model = dm.parallelize(copy.deepcopy(plain), named_mesh(tp=2))
    assert (CALLS, noise.get_state().tolist()) == before and not log and not heard
    expected = plain(x)
    assert_close(model(x), expected)


def test_the_dry_run_leaves_nothing_in_other_objects():
    cache = SimpleNamespace(ones=None)

    class Caching(Mlp):
        def forward(self, x):
            if cache.ones is None:
                cache.ones = x.new_ones(8)
            return super().forward(x) * cache.ones

    model = dm.parallelize(Caching(), named_mesh(tp=2))
    assert cache.ones is None and model(torch.randn(2, 8)).shape == (2, 8)


def test_a_warning_names_large_weights_that_stay_whole():
    model = Mlp()
    model.unused = nn.Parameter(torch.ones(16, 16))
    with pytest.warns(UserWarning, match="tp replicates much of Mlp.*unused"):
        dm.tensor_parallel_plan(model, 2)
    dm.tensor_parallel_plan(model, 2, plan={"unused": dm.Replicated()})


def test_dp_splits_the_batch_wherever_it_is():
    class Nested(Mlp):
        def forward(self, batch):
            return super().forward(batch["x"])

    mesh, x = named_mesh(dp=2), torch.randn(4, 8)
    assert dm.parallelize(AnyKeywords(), mesh)(x=x).local_shapes == [(2, 8)] * 2
    assert dm.parallelize(nn.Embedding(4, 8), mesh)(torch.arange(4)).local_shapes == [(2, 8)] * 2
    attention, y = dm.parallelize(nn.MultiheadAttention(8, 2, batch_first=True), mesh), torch.randn(2, 3, 8)
    assert attention(y, y, value=y)[0].local_shapes == [(1, 3, 8)] * 2
    model = dm.parallelize(Nested(), mesh)
    assert model({"x": x}).local_shapes == [(2, 8)] * 2
    assert model({"x": dt.distribute_tensor(x, mesh, [dt.Shard(0)])}).local_shapes == [(2, 8)] * 2


def test_finding_a_divergence_changes_no_weight_and_takes_tensors_with_a_history():
    model = nn.Sequential(nn.Embedding(9, 8, max_norm=0.1), Mlp())
    model.kept = model[1].up.weight * 2
    before = model[0].weight.clone()
    assert dm.find_divergence(model, named_mesh(tp=2), torch.tensor([[1, 2]])) is None
    assert torch.equal(model[0].weight, before)
    with pytest.raises(dt.InputError, match="not distributed"):
        dm.find_divergence(model, model, torch.tensor([[1, 2]]))


def test_a_divergence_in_shared_heads_is_named():
    plain, inputs = build("Qwen3ForCausalLM")
    model = dm.parallelize(copy.deepcopy(plain), named_mesh(tp=4))
    model.model.layers[0].self_attn.k_norm.weight.data.mul_(2)
    assert dm.find_divergence(plain, model, inputs).module == "model.layers.0.self_attn.k_norm"


def test_a_tensor_that_the_dry_run_left_in_a_cache_is_an_error():
    @functools.cache
    def ones(width):
        return made.pop()

    class Caching(Mlp):
        def forward(self, x):
            made.append(x.new_ones(8))
            return super().forward(x) * ones(8)

    made = [None]
    ones(0)  # a cache that is in use cannot be cleared
    model = dm.parallelize(Caching(), named_mesh(tp=2))
    with pytest.raises(dt.InputError, match="Clear that cache"):
        model(torch.randn(2, 8))
