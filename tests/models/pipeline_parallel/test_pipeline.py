"""`pp`, with and without micro-batches, against the plain model."""

import copy

import pytest
import torch
import transformers
from torch import nn

import diffusion
import dtorch_core as dt
import dtorch_models as dm
from dtorch_core import extend
from dtorch_models._pipeline_parallel import schedule
from dtorch_models._pipeline_parallel.stages import balance
from pipelined import (
    DECODER,
    IDS,
    MODELS,
    SIZES,
    TEXT,
    TOKENS,
    assert_same,
    llama,
    named_mesh,
    noise,
    pair,
    sequential,
    whole,
)
from timelines import end, saved

pytestmark = pytest.mark.filterwarnings("error:.* runs without micro-batches")
GREEDY = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


def stage(tensor):
    return tensor.device_mesh.stage


def sends(model, **inputs):
    with torch.no_grad(), dt.trace() as trace:
        model(**inputs)
    return sum(record.kind == "send" for record in trace.collectives)


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_match_with_batches_that_do_not_divide(name):
    build, inputs = MODELS[name]
    plain, model = pair(build, 2)
    assert {stage(p) for p in model.parameters()} == {0, 1}
    with dt.strict():
        outputs = [each(**inputs) for each in (model, plain)]
    assert_same(*outputs)
    for output in outputs:
        whole(output)[0].square().mean().backward()
    assert_same(*[[p.grad for p in each.parameters()] for each in (model, plain)])
    assert all(p.grad.device_mesh == p.device_mesh for p in model.parameters() if p.grad is not None)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("tied", {"num_beams": 2}),
        ("mistral", {}),
        ("llama", {"cache_implementation": "static"}),
        ("t5", {}),
    ],
)
def test_generation_matches(name, options):
    found, wanted = (each.generate(**TEXT, **GREEDY, **options) for each in pair(MODELS[name][0], 3)[::-1])
    assert_same([found.sequences, found.logits], [wanted.sequences, wanted.logits])


def test_with_dp_and_tp_every_replica_works_on_every_micro_batch():
    plain, model = pair(lambda: llama(num_hidden_layers=2), 2, dp=2, tp=2, pp=2)
    inputs = {name: value[:4] for name, value in TEXT.items()}
    with dt.strict(), dt.trace() as trace, torch.no_grad():
        output = model(**inputs)
    assert_same(output, plain(**inputs))
    attentions = [r.operator for r in trace.operators if "attention" in r.name]
    assert [each.outputs[0].spec.local_shape(k)[0] for each in attentions for k in (0, 3)] == [1] * 8
    assert_same(model.generate(**TEXT, **GREEDY).logits, plain.generate(**TEXT, **GREEDY).logits)


def test_both_stages_compute_at_once_and_hold_only_their_own(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1024}
    plain, model = pair(lambda: llama(**sizes), 4)
    ids = torch.randint(37, (8, 128))
    with torch.no_grad(), dt.trace() as trace:
        output = model(ids)
    dt.synchronize()
    lanes = saved(trace, tmp_path)
    first, second = ([e for e in lanes[f"cpu:{k} compute"] if "linear" in e["name"]] for k in (0, 1))
    assert any(a["ts"] < end(b) and b["ts"] < end(a) for a in first for b in second)

    for number, (layer, cache) in enumerate(
        zip(model.model.layers, output.past_key_values.layers, strict=True)
    ):
        held = [*layer.parameters(), cache.keys, cache.values]
        assert {device.id for x in held for device in x.device_mesh.devices} == {number // 2}
    wanted = plain(ids).logits
    torch.testing.assert_close(output.logits.full_tensor(), wanted, rtol=1e-3, atol=1e-2)


def test_each_activation_is_sent_once_for_each_micro_batch():
    assert sends(pair(llama)[1], **TEXT) == 3  # the hidden states, and the rotary cosines and sines
    assert sends(pair(llama, 4)[1], **TEXT) == 4 * 3
    assert sends(pair(llama, 9)[1], **TEXT) == 5 * 3


def test_a_tied_weight_exists_once_and_never_travels():
    _, model = pair(MODELS["tied"][0])
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert sends(model, **TEXT) == 3 + 1


def test_stages_are_balanced_by_cost():
    assert balance([4, 1, 1, 1, 1], [0, 0]) == [0, 1, 1, 1, 1]
    assert balance([1] * 4, [0, 2]) == [0, 0, 0, 1]
    _, model = pair(lambda: llama(num_hidden_layers=6, vocab_size=240, tie_word_embeddings=True))
    assert [stage(layer.mlp.up_proj.weight) for layer in model.model.layers] == [0, 0, 1, 1, 1, 1]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_training_matches():
    losses = []
    for model in pair(lambda: llama(num_hidden_layers=2, tie_word_embeddings=True), 2):
        model.train().gradient_checkpointing_enable()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=True)
        for _ in range(2):
            loss = model(**TEXT, labels=IDS.masked_fill(IDS == 0, -100), use_cache=False).loss
            loss.backward()
            losses.append([loss, nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)])
            optimizer.step()
            optimizer.zero_grad()
    assert_same(losses[2:], losses[:2])


def test_what_layers_report_to_an_outer_model_is_joined():
    config = transformers.RobertaConfig(**TOKENS, **SIZES, attn_implementation="eager")
    plain, model = pair(lambda: transformers.RobertaModel(config), 2)
    options = {"output_hidden_states": True, "output_attentions": True}
    with torch.no_grad():
        assert_same(model(**TEXT, **options), plain(**TEXT, **options))


def test_hidden_states_stay_in_the_graph():
    with pytest.warns(UserWarning, match="a gradient could not pass through hidden_states|a call changes"):
        models = pair(lambda: llama(num_hidden_layers=2), 2)
        outputs = [each(IDS, labels=IDS, output_hidden_states=True) for each in models * 2]
    grads = [torch.autograd.grad(output.loss, output.hidden_states[1]) for output in outputs]
    assert_same(grads[1::2], grads[::2])


def test_diffusers_transformers_match():
    for build, inputs in (
        (diffusion.sd3_transformer, diffusion.sd3_inputs(batch=3, side=2)),
        (diffusion.flux_transformer, diffusion.flux_inputs(batch=4, side=2, text=4)),
    ):
        plain, model = pair(build, 2)
        assert {stage(p) for p in model.parameters()} == {0, 1}
        with torch.no_grad():
            assert_same(model(**inputs), plain(**inputs))


def test_a_model_that_keeps_its_cache_in_its_layers_is_not_split():
    config = transformers.RecurrentGemmaConfig(**DECODER | {"num_hidden_layers": 3}, lru_width=16)
    plain, model = pair(lambda: transformers.RecurrentGemmaForCausalLM(config), 2)
    with pytest.warns(UserWarning, match="runs without micro-batches, since a call changes"):
        assert_same(model.generate(**TEXT, **GREEDY).logits, plain.generate(**TEXT, **GREEDY).logits)


class Does(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls = function, 0

    def forward(self, x):
        return self.function(self, x)


def count_calls(self, x):
    self.calls += 1
    return x * self.calls


CALLS = []


def count_outside(_, x):
    CALLS.append(len(x))
    return x


class ScalesGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm()


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (nn.BatchNorm1d(6), "changes its buffers"),
        (nn.BatchNorm1d(6, track_running_stats=False), "keeps its rows apart"),
        (nn.Dropout(), "random numbers"),
        (nn.Softmax(0), "keeps its rows apart"),
        (Does(lambda _, x: x / x.abs().max().clamp(min=10)), "max.* keeps its rows apart"),
        (Does(lambda _, x: x.tril()), "tril.* keeps its rows apart"),
        (Does(lambda _, x: x.flip(0)), "flip.* keeps its rows apart"),
        (Does(lambda _, x: x.T.reshape(-1, 6)), "keeps its rows apart|does not start with the batch"),
        (Does(lambda _, x: x + torch.arange(len(x))[:, None]), "number of rows"),
        (Does(lambda _, x: x / len(x)), "number of rows"),
        (Does(lambda _, x: x / torch.tensor(len(x))), "number of rows"),
        (Does(lambda _, x: x.sum(0)), "keeps its rows apart"),
        (Does(lambda _, x: x.view(5, 6)), "fails on part of a batch"),
        (Does(lambda _, x: x / 2 if x.max() > 100 else x), "reads values"),
        (Does(lambda _, x: ScalesGradient.apply(x)), "backward of ScalesGradient"),
        (Does(count_calls), "changes Does.calls"),
    ],
)
def test_a_module_whose_rows_are_not_independent_runs_whole(layer, reason):
    models = pair(lambda: nn.Sequential(nn.Linear(6, 6), copy.deepcopy(layer), nn.Linear(6, 6)), 2)
    results = []
    with pytest.warns(UserWarning, match=reason) as caught, dt.trace() as trace:
        for model in models:
            torch.manual_seed(1)
            inputs = [torch.ones(5, 6), noise(5, 6), noise(5, 6) * torch.arange(5.0)[:, None] ** 4]
            results.append([[model.train()(x) for x in inputs], list(model.buffers()), torch.rand(1)])
    assert len(caught) == 1
    assert sum("without micro-batches" in record.reason for record in trace.fallbacks) == 3
    assert_same(*results[::-1])


def test_a_dry_run_leaves_no_trace_in_the_programs_variables():
    _, model = pair(lambda: nn.Sequential(nn.Linear(6, 6), Does(count_outside), nn.Linear(6, 6)), 2)
    CALLS.clear()
    with pytest.warns(UserWarning, match="a call changes a list"):
        model(noise(5, 6))
    assert CALLS == [5]


def test_a_proof_ends_when_an_attribute_is_assigned():
    layer = Does(lambda self, x: x - x.mean(0) if self.calls else x)
    plain, model = pair(lambda: nn.Sequential(nn.Linear(6, 6), layer, nn.Linear(6, 6)), 2)
    assert sends(model, input=noise(5, 6)) == 2
    plain[1].calls = model[1].calls = 1
    with torch.no_grad(), pytest.warns(UserWarning, match="mean"):
        assert_same(model(noise(5, 6)), plain(noise(5, 6)))


def test_one_proof_serves_a_librarys_model_at_every_length(monkeypatch):
    proofs, prove = [], schedule.Verdict
    monkeypatch.setattr(schedule, "Verdict", lambda *args: proofs.append(None) or prove(*args))
    _, model = pair(lambda: llama(num_hidden_layers=2), 2)
    assert [sends(model, input_ids=IDS[:, :length]) for length in (2, 3, 4)] == [2 * 3] * 3
    assert len(proofs) == 1


def test_torchs_own_encoder_is_split_only_along_its_batch():
    def encoder(batch_first):
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
        return pair(lambda: nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), 2)

    (plain, model), x = encoder(True), noise(5, 3, 8)
    assert_same(model(x), plain(x))
    plain, model = encoder(False)
    with pytest.warns(UserWarning, match="without micro-batches"):
        assert_same(model(x), plain(x))


@pytest.mark.parametrize("name", ["threads", "processes"])
def test_an_error_in_every_micro_batch_is_raised_once(name):
    with extend.scratch_runtime(name):
        _, model = pair(lambda: nn.Sequential(nn.Embedding(4, 6), nn.Linear(6, 6)), 2)
        with pytest.raises(IndexError):
            model(torch.tensor([9, 1, 2, 7])).tolist()
        dt.synchronize()


def test_a_users_module_is_split_at_once_and_in_a_capture():
    plain, model = pair(sequential, 4)
    step = dt.capture(model)
    for x in (noise(5, 6), -noise(5, 6), noise(5, 6) / 2):
        assert sends(step, input=x) == 4
        with torch.no_grad():
            assert_same(step(input=x), plain(x))


def test_a_decode_step_in_micro_batches_is_captured():
    plain, model = pair(lambda: llama(num_hidden_layers=2), 2)
    options = {"attention_mask": TEXT["attention_mask"], "max_new_tokens": 6, "do_sample": False}
    with dt.trace() as trace:
        tokens = dm.CapturedGenerate(model)(IDS, **options)
    assert tokens.tolist() == plain.generate(IDS, **options).tolist()
    assert any(isinstance(record.operator, extend.SubGraphOp) for record in trace.operators)


def test_a_hook_sees_the_whole_batch():
    _, model = pair(llama, 2)
    seen = []
    hook = model.model.layers[3].register_forward_hook(lambda _, args, output: seen.append(len(output)))
    with hook, pytest.warns(UserWarning, match="a hook on its LlamaDecoderLayer"):
        model(**TEXT)
    assert seen == [5]
    assert sends(model, **TEXT) == 2 * 3


@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_full_backward_hook,
        nn.Module.register_full_backward_pre_hook,
        lambda _, hook: nn.modules.module.register_module_forward_hook(hook),
    ],
)
def test_backward_and_global_hooks_see_the_whole_batch(register):
    _, model = pair(lambda: nn.Sequential(*[nn.Linear(6, 6) for _ in range(3)]), 2)
    seen = set()
    with register(model[1], lambda _, given, *rest: seen.add(len(given[0]))):
        with pytest.warns(UserWarning, match="a hook on"):
            output = model(noise(5, 6))
        output.sum().backward()
    assert seen == {5}


class Skips(nn.Module):
    """It uses a late layer's weight directly, keeps an early output, and has one changed in place."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(6, 6), nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 6))])

    def forward(self, x):
        early = self.layers[0](x) * self.layers[1][1].bias
        early = self.layers[0](early)
        return self.layers[1](early) + early


def test_code_between_the_layers_may_mix_stages():
    plain, model = pair(Skips)
    x = noise(5, 6).requires_grad_()
    results = [
        [y := each(x), *torch.autograd.grad(y.sum(), [x, *each.parameters()])] for each in (model, plain)
    ]
    assert_same(*results)


def test_a_copy_runs_on_its_own_weights(executor):
    plain, model = pair(llama, 2)
    twin = copy.deepcopy(model)
    nn.init.zeros_(model.model.norm.weight)
    assert_same(twin(**TEXT), plain(**TEXT))


def test_more_stages_than_layers_is_a_warning():
    with pytest.warns(UserWarning, match="layers for only 1 of 3 stages"):
        plain, model = pair(lambda: nn.Linear(6, 2), pp=3)
    assert_same(model(noise(5, 6)), plain(noise(5, 6)))


@pytest.mark.parametrize(("count", "sizes"), [(0, {"pp": 2}), (2.0, {"pp": 2}), (2, {"dp": 2})])
def test_a_bad_count_leaves_the_model_as_it_was(count, sizes):
    model = sequential()
    with pytest.raises(dt.InputError, match="micro_batches"):
        dm.parallelize(model, named_mesh(**sizes), micro_batches=count)
    assert type(model[0].weight) is nn.Parameter


def test_only_stages_may_be_mixed_in_a_call():
    mesh = named_mesh(pp=2)
    a, b = (dt.ones(size, device_mesh=each) for size, each in zip((3, 1), mesh.stages("pp"), strict=True))
    assert [stage(x) for x in (a + b, b + b, b.add_(a.sum()))] == [0, 1, 1]
    assert (a + b).tolist() == [5] * 3
    with pytest.raises(dt.PlacementError):
        a + dt.ones(3, device_mesh=mesh.unbind("pp")[1])
