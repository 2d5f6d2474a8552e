"""A distributed model's own `generate()`, against plain torch's."""

import copy
import io
import math
import os
import threading
from multiprocessing.pool import ThreadPool

import pytest
import torch
import transformers

import dtorch_core as dt
import dtorch_models as dm
from dtorch_models._generation import cache, greedy, pool
from models import architectures
from pipelined import named_mesh

pytestmark = pytest.mark.filterwarnings("error:dt.capture")

SIZES = {"vocab_size": 64, "num_hidden_layers": 2, "hidden_size": 48, "intermediate_size": 32}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 3, "initializer_range": 0.5}
SIZES |= {"eos_token_id": None, "pad_token_id": 0}
PADDED = torch.tensor([[0, 0, 5, 6, 7], [8, 9, 10, 11, 12], [0, 3, 4, 5, 6]])
ONE = PADDED[1:2]


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    """The devices run as far ahead on a busy machine as on a quiet one."""
    monkeypatch.setattr("dtorch_models._generation.steps.MOST_SECONDS_AHEAD", 1e6)


def small(kind=transformers.LlamaConfig, **options):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(kind(**SIZES | options)).eval()


def pair(plain=None, micro_batches=1, **sizes):
    plain = small() if plain is None else plain
    mesh = named_mesh(**sizes or {"tp": 2})
    return plain, dm.parallelize(copy.deepcopy(plain), mesh, micro_batches=micro_batches)


def run(model, ids=ONE, **options):
    """The output, and the next random number."""
    torch.manual_seed(1)
    given = {} if ids is None else {"input_ids": ids, "attention_mask": (ids != 0).long()}
    return model.generate(**given | {"max_new_tokens": 8} | options), torch.rand(()).item()


def compare(plain, model, ids=ONE, **options):
    """Returns the trace of the distributed call."""
    expected, number = run(plain, ids, **options)
    with dt.trace() as trace:
        tokens, drawn = run(model, ids, **options)
    assert (tokens.tolist(), drawn) == (expected.tolist(), number)
    return trace


def count(trace, op_type):
    return [record.op_type for record in trace.operators].count(op_type)


def replays(trace):
    return count(trace, "dtorch::subgraph")


def reasons(trace):
    return " ".join(each.reason for each in trace.fallbacks if each.name == "generate")


def idle(model):
    return vars(model)["_dtorch_decoders"].pool().idle()


@pytest.mark.parametrize(
    "sizes", [{"tp": 1}, {"dp": 2, "tp": 2}, {"tp": 6}, {"pp": 2}, {"ring": 2, "ulysses": 2}], ids=str
)
def test_every_mesh_replays_padded_batches_and_sampling(sizes):
    plain, model = pair(**sizes)
    with dt.strict(fallbacks=False):
        assert replays(compare(plain, model, PADDED)) >= 5
        assert replays(compare(plain, model, ONE[:, :1], do_sample=True, top_p=0.9)) >= 5


FEW = ("GPT2", "Gemma3", "Mixtral", "Bloom", "T5", "Bart", "Whisper")
GENERATING = [
    name for name in architectures.CONFIGS if name.endswith(("CausalLM", "LMHeadModel", "Generation"))
]


@pytest.mark.parametrize(
    "name",
    [name for name in GENERATING if name.startswith(FEW) or os.environ.get("DTORCH_TEST_MODELS") == "all"],
)
def test_an_architecture_replays_with_plain_logits(name):
    plain, inputs = architectures.build(name)
    if inputs.pop("decoder_input_ids", None) is None:
        inputs = {key: value.flip(1) for key, value in inputs.items()}  # padded on the left
    plain, model = pair(plain)
    inputs |= {"min_new_tokens": 8}
    trace = compare(plain, model, None, **inputs)
    assert replays(trace) >= 5 or (name == "MptForCausalLM" and reasons(trace))
    gathers = [each for each in trace.collectives if each.implicit and each.kind != "all_reduce"]
    assert not gathers or name == "DeepseekV3ForCausalLM"
    inputs |= {"return_dict_in_generate": True, "output_logits": True}
    expected, actual = (run(each, None, **inputs)[0].logits for each in (plain, model))
    torch.testing.assert_close(torch.stack(actual).full_tensor(), torch.stack(expected), rtol=1e-4, atol=1e-4)


def test_a_second_call_records_nothing_and_the_devices_run_ahead():
    plain, model = pair(tp=3)
    compare(plain, model, max_new_tokens=40)
    trace = compare(plain, model, ONE[:, 2:], max_new_tokens=40)
    assert replays(trace) == 39
    assert count(trace, "dtorch::read") < 15
    steps = [step.operator for each in trace.operators for step in getattr(each.operator, "steps", ())]
    assert all(step.traceable or step.op_type == "dtorch::redistribute" for step in steps)
    assert sum(step.op_type == "models::cache_attention" for step in steps) == 2 * 39
    (decoder,) = idle(model)
    for states in decoder.step.states:
        assert [math.prod(shape) * 3 for shape in states.local_shapes] == [states.numel()] * 3
    copies = [
        y for step in steps if not step.aliases for y in step.outputs if y.shape[-2:] == states.shape[2:]
    ]
    assert not copies


def test_the_cache_grows_with_the_text(monkeypatch):
    plain, model = pair()
    end = run(plain)[0][0, -3].item()
    compare(plain, model, max_new_tokens=10**9, eos_token_id=end)
    assert [decoder.capacity for decoder in idle(model)] == [512]
    monkeypatch.setattr(pool, "_SHORTEST", 2)
    monkeypatch.setattr(pool, "_FIRST_ROOM", 1)
    for options in ({"repetition_penalty": 1.3, "suppress_tokens": [end]}, {"do_sample": True}):
        assert replays(compare(plain, model, PADDED, max_new_tokens=40, **options)) >= 30
    assert [decoder.capacity for decoder in idle(model)] == [512, 64]


class Tokens(transformers.generation.BaseStreamer):
    def __init__(self):
        self.seen = []

    def put(self, value):
        self.seen.append(value.tolist())

    def end(self):
        self.seen.append("end")


def test_rows_end_at_their_own_tokens_and_a_streamer_sees_no_more():
    plain, model = pair()
    text = run(plain, PADDED, max_new_tokens=30)[0]
    ends, seen = [text[0, 8].item(), text[1, 20].item(), text[2, 26].item()], []
    for each in (plain, model):
        streamer, lengths = Tokens(), []

        def watch(ids, scores, lengths=lengths):
            lengths.append(ids.tolist())
            return torch.zeros(len(ids), dtype=torch.bool)

        options = {"eos_token_id": ends, "streamer": streamer, "stopping_criteria": [watch]}
        seen.append((run(each, PADDED, max_new_tokens=30, **options)[0].tolist(), streamer.seen, lengths))
    assert seen[0] == seen[1]


def test_the_devices_never_run_past_the_last_position():
    config = transformers.GPT2Config(vocab_size=64, n_layer=1, n_embd=16, n_head=2, n_positions=24)
    torch.manual_seed(0)
    plain, model = pair(transformers.GPT2LMHeadModel(config).eval())
    for length in (23, 24, 25):
        stop = [lambda ids, scores, length=length: torch.tensor([ids.shape[1] == length])]
        compare(plain, model, max_new_tokens=99, stopping_criteria=stop)
        dt.synchronize()
    with pytest.raises(IndexError):
        run(model, max_new_tokens=99)
    compare(plain, model)


def test_processors_on_the_devices_and_on_the_client():
    plain, model = pair()
    first, second, third = run(plain)[0][0, 6:9].tolist()
    for options in (
        {"min_new_tokens": 5, "eos_token_id": [first, second]},
        {"min_length": 8, "eos_token_id": third, "suppress_tokens": [second, 999]},
        {"repetition_penalty": 3.0, "begin_suppress_tokens": [first]},
        {"no_repeat_ngram_size": 1, "forced_eos_token_id": 1},
        {"do_sample": True, "num_return_sequences": 2, "temperature": 2.0},
    ):
        assert not reasons(compare(plain, model, max_new_tokens=14, **options))


def test_argmax_by_blocks_has_torchs_ties_and_nans():
    scores = torch.randint(0, 3, (6, 700)).float()
    scores[1], scores[2, 699], scores[3, [300, 600]], scores[4, :400] = -math.inf, 9, math.nan, 0
    scores[3, 5] = math.inf
    assert greedy.argmax(scores).tolist() == scores.argmax(1, keepdim=True).tolist()


@pytest.mark.parametrize("kind", [transformers.LlamaConfig, transformers.MistralConfig])
def test_the_cache_is_returned_and_can_be_continued(kind):
    """Llama has no sliding mask, so only its growing cache forgets."""
    results = []
    for model in pair(small(kind, sliding_window=4)):
        output, _ = run(model, PADDED, return_dict_in_generate=True, output_scores=True)
        (name, given), tokens = list(output.items())[-1], output.sequences
        states = [layer.keys.clone() for layer in given.layers]
        mask = torch.nn.functional.pad(PADDED != 0, (0, 8), value=True).long()
        with dt.trace() as trace:
            more, _ = run(model, tokens, attention_mask=mask, **{name: given})
        results.append([tokens, *output.scores, *states, more, given.layers[1].values])
    assert replays(trace) >= 5
    torch.testing.assert_close([x.full_tensor() for x in results[1]], results[0], rtol=1e-3, atol=1e-3)


def test_sources_of_other_lengths_share_a_recording():
    plain, model = pair(architectures.build("T5ForConditionalGeneration")[0])
    compare(plain, model, min_new_tokens=8)
    assert replays(compare(plain, model, ONE[:, :3], attention_mask=None, min_new_tokens=8)) == 7


def test_a_model_that_changes_course_goes_on_uncaptured():
    plain, model = pair(small(transformers.Phi3Config, original_max_position_embeddings=14))
    trace = compare(plain, model, max_new_tokens=14)
    assert replays(trace) >= 5
    assert "Phi3ForCausalLM" in reasons(trace) or "no KV cache" in reasons(trace)


@pytest.mark.parametrize(
    ("config", "options", "reason"),
    [
        ({}, {"num_beams": 2}, "beam search"),
        ({}, {"prompt_lookup_num_tokens": 2}, "assisted"),
        ({}, {"use_cache": False}, "no KV cache"),
        ({}, {"cache_implementation": "static"}, "static cache"),
        ({}, {"output_hidden_states": True}, "hidden states"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            {},
            "value is read",
        ),
    ],
)
def test_a_trace_says_why_a_call_is_not_captured(config, options, reason):
    trace = compare(*pair(small(**config)), max_new_tokens=4, **options)
    assert (replays(trace), reason in reasons(trace)) == (0, True)


def test_dropout_draws_plain_torchs_numbers():
    assert "random" in reasons(compare(*pair(small(attention_dropout=0.5).train())))


def test_a_long_cache_stays_split_along_the_text(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_GATHERED_BYTES", 100)
    assert "gathered" in reasons(compare(*pair(ring=2), max_new_tokens=3))


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_hook_fires_for_every_token(everywhere):
    (plain, model), calls = pair(), []
    compare(plain, model)
    mlp = model.model.layers[0].mlp
    register = (
        torch.nn.modules.module.register_module_forward_hook if everywhere else mlp.register_forward_hook
    )
    with register(lambda module, *_: calls.append(1) if module is mlp else None):
        assert "hook" in reasons(compare(plain, model))
    assert len(calls) == 8
    assert replays(compare(plain, model)) >= 5


class Counting(torch.nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.register_buffer("calls", calls) if torch.is_tensor(calls) else setattr(self, "calls", calls)

    def forward(self, x):
        self.calls += 1
        return x


@pytest.mark.parametrize("start", [0, torch.zeros(())], ids=["attribute", "buffer"])
def test_a_module_with_state_runs_once_for_each_token(start):
    plain = small()
    plain.model.norm = torch.nn.Sequential(plain.model.norm, Counting(start))
    plain, model = pair(plain)
    stop = [lambda ids, scores: torch.tensor([ids.shape[1] == 13])]
    compare(plain, model, max_new_tokens=99, stopping_criteria=stop)
    assert int(model.model.norm[1].calls) == 8


def test_it_follows_the_dtype_the_weights_and_the_modes():
    plain, model = pair()
    with torch.inference_mode():
        compare(plain, model)
    for each in (plain, model):
        each.model.layers[1].mlp.up_proj.weight.data.mul_(-2)
    assert replays(compare(plain, model)) >= 5
    for each in (plain, model):
        each.model.norm.weight = torch.nn.Parameter(-each.model.norm.weight.detach())
    assert replays(compare(plain, model)) >= 5
    assert replays(compare(plain.double(), model.double())) >= 5
    assert [decoder.step.states[0].dtype for decoder in idle(model)] == [torch.float64]


def test_a_nan_from_an_earlier_text_does_not_spread():
    plain, model = pair()
    for each in (plain, model):
        each.lm_head.weight.data[63] = 0
        each.model.embed_tokens.weight.data[63] = math.nan
    compare(plain, model, torch.full((1, 20), 63))
    compare(plain, model, suppress_tokens=[63])


def test_adapters_can_be_switched():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj"], init_lora_weights=False)
    plain, model = pair(peft.get_peft_model(small(), config).eval(), dp=2, tp=2)
    assert replays(compare(plain, model, PADDED[:, -1:])) >= 5
    assert idle(model.get_base_model())[0].step.states[0].placements[0] == dt.Shard(0)
    with plain.disable_adapter(), model.disable_adapter():
        assert replays(compare(plain, model, PADDED)) >= 5
    assert replays(compare(plain, model, PADDED)) >= 5


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_a_learned_prompt():
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    assert replays(compare(*pair(peft.get_peft_model(small(), config).eval()), PADDED)) >= 5


def test_two_threads_do_not_mix_their_requests():
    (plain, model), together = pair(), threading.Barrier(2, timeout=60)
    compare(plain, model)

    def wait(ids, scores):
        together.wait()
        return torch.tensor([False])

    def generate(ids):
        return model.generate(ids, max_new_tokens=8, stopping_criteria=[wait]).tolist()

    with ThreadPool(2) as threads:
        texts = threads.map(generate, [ONE, ONE + 9])
    assert texts == [plain.generate(ids, max_new_tokens=8).tolist() for ids in (ONE, ONE + 9)]


def test_copies_of_a_model_generate_with_their_own_weights():
    plain, model = pair()
    compare(plain, model)
    twin, file = copy.deepcopy(model), io.BytesIO()
    torch.save(model, file)
    model.lm_head.weight.data.zero_()
    assert replays(compare(plain, twin)) >= 5
    file.seek(0)
    assert replays(compare(plain, torch.load(file, weights_only=False))) == 0  # it is plain again


def test_worker_processes_replay_it_too():
    dt.init("processes")
    plain, model = pair()
    assert replays(compare(plain, model, PADDED, max_new_tokens=12)) >= 9


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_gives_the_uncaptured_logits(autocast):
    _, model = pair(small(initializer_range=0.05).to(torch.float32 if autocast else torch.bfloat16))
    forced = {"prefix_allowed_tokens_fn": lambda row, ids: [len(ids)]}  # so that rounding changes no token
    options = {"return_dict_in_generate": True, "output_logits": True, **forced}
    with torch.autocast("cpu", enabled=autocast):
        with model.register_forward_hook(lambda *_: None):
            expected = torch.stack(run(model, PADDED, **options)[0].logits).full_tensor()
        with dt.trace() as trace:
            actual = torch.stack(run(model, PADDED, **options)[0].logits).full_tensor()
    assert replays(trace) >= 4
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.03)


def test_the_idle_caches_are_bounded(monkeypatch):
    _, model = pair()
    monkeypatch.setattr(pool, "_MOST_DECODERS", 2)
    for rows in (1, 2, 3):
        run(model, ONE.expand(rows, -1), max_new_tokens=2)
    assert [len(decoder.step.tokens) for decoder in idle(model)] == [2, 3]
    monkeypatch.setattr(pool, "_ALWAYS_AFFORDABLE", idle(model)[0].nbytes)
    run(model, max_new_tokens=2)
    assert [len(decoder.step.tokens) for decoder in idle(model)] == [1]


@pytest.mark.filterwarnings("error:.*without micro-batches")
def test_another_batch_size_still_gets_micro_batches():
    plain, model = pair(micro_batches=2, pp=2)
    for rows in (3, 2):
        assert replays(compare(plain, model, PADDED[:rows], max_new_tokens=6)) >= 2


def test_captured_generate_reserves_room():
    plain, model = pair()
    assert torch.equal(dm.CapturedGenerate(model, reserve=1000)(ONE, max_new_tokens=8), run(plain)[0])
    assert [decoder.capacity for decoder in idle(model)] == [1024]
    with pytest.raises(dt.InputError, match="parallelized"):
        dm.CapturedGenerate(plain)
    with pytest.raises(dt.InputError, match="number of tokens"):
        dm.CapturedGenerate(model, reserve=-1)


def test_the_callers_threads_are_as_before_even_after_an_error():
    def refuse(ids, scores):
        return scores if ids.shape[1] < 8 else 1 / 0

    (plain, model), threads = pair(), torch.get_num_threads()
    with pytest.raises(ZeroDivisionError):
        run(model, logits_processor=[refuse])
    assert torch.get_num_threads() == threads
    compare(plain, model)


@pytest.mark.parametrize("caller", ["streamer", "criterion"])
def test_a_hook_that_a_callback_adds_acts_at_the_next_token(caller):
    class Steering:
        def __init__(self, model):
            self.mlp, self.calls = model.model.layers[0].mlp, 0

        def __call__(self, *_):
            self.calls += 1
            if self.calls == 9:
                self.mlp.register_forward_hook(lambda _, args, output: output * -3)
            return torch.tensor([False])

        put = end = __call__

    def tokens(model):
        options = (
            {"streamer": Steering(model)}
            if caller == "streamer"
            else {"stopping_criteria": [Steering(model)]}
        )
        return run(model, max_new_tokens=16, **options)[0].tolist()

    plain, model = pair()
    assert tokens(model) == tokens(plain)
