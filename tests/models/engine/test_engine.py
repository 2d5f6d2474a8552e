"""`dm.Engine`, against plain transformers' `generate()`."""

import copy
import math
import os
import queue
import threading
from contextlib import contextmanager

import pytest
import torch
import transformers

import dtorch_core as dt
import dtorch_models as dm
from dtorch_models._engine.detokenizer import Detokenizer
from dtorch_models._engine.sampling import Sampler
from dtorch_models._generation import native
from models import architectures
from pipelined import named_mesh

pytestmark = pytest.mark.filterwarnings("error:dt.capture")

ALL = os.environ.get("DTORCH_TEST_MODELS") == "all"
SIZES = {"vocab_size": 64, "num_hidden_layers": 2, "hidden_size": 96, "intermediate_size": 64}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 3, "initializer_range": 0.3, "eos_token_id": None}
TEXT = torch.randint(1, 64, (300,), generator=torch.Generator().manual_seed(0)).tolist()
PROMPTS = [TEXT[:1], TEXT[:37], TEXT[:33] + TEXT[50:53], TEXT[60:67], TEXT[:17]]


def small(kind=transformers.LlamaConfig, **options):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(kind(**SIZES | options)).eval()


def engine_for(plain, sizes=None, **options):
    model = dm.parallelize(copy.deepcopy(plain), named_mesh(**sizes or {"tp": 2}))
    return dm.Engine(model, **{"max_batch": 2, "chunk": 24, "cache_tokens": 512} | options)


def expected(plain, prompt, count=6, seed=0, **options):
    torch.manual_seed(seed)
    ids = torch.tensor([prompt])
    output = plain.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
    return output[0, 1 if plain.config.is_encoder_decoder else len(prompt) :].tolist()


@contextmanager
def together(engine):
    """Requests that are submitted meanwhile arrive at one step."""
    go_on = threading.Event()
    list(engine.submit([1], max_tokens=1, listener=lambda reply: go_on.wait(60)))
    yield
    go_on.set()


def ids(reply):
    return [token.id for token in reply]


MESHES = [{"dp": 2, "tp": 2}, {"pp": 2}] + ALL * [{"tp": 6}, {"fsdp": 2}, {"ring": 2, "ulysses": 2}]


@pytest.mark.parametrize("sizes", MESHES, ids=str)
def test_every_mesh_gives_plain_tokens_from_replayed_steps(sizes):
    plain = small()
    with engine_for(plain, sizes, max_batch=2 * sizes.get("dp", 1)) as engine, dt.trace() as trace:
        replies = [engine.submit(prompt, max_tokens=6) for prompt in PROMPTS]
        assert list(map(ids, replies)) == [expected(plain, prompt) for prompt in PROMPTS]
        assert (engine.unpaged, engine.stats()["cache_used"], trace.fallbacks) == (None, 0, [])
        pools = [pool for pair in engine._scheduler.runner._model.pools.values() for pool in pair]
    assert not [x for x in trace.operators if x.op_type.startswith(("standard::linear", "models::"))]
    if "dp" in sizes:
        assert {shape[:2] for pool in pools for shape in pool.local_shapes} == {(1, 2), (1, 1)}
        assert not [each for each in trace.collectives if each.implicit]


UNPAGED = ("Gemma2", "Phi3", "DeepseekV3", "GptOss", "Bloom", "Mpt", "T5", "Bart")
FEW = ("Mistral", "GPT2", "Bloom", "T5")
DECODERS = [
    name
    for name in architectures.CONFIGS
    if name.endswith(("CausalLM", "LMHeadModel", "Generation")) and not name.startswith("Whisper")
    if name.startswith(FEW) or ALL
]


@pytest.mark.parametrize("name", DECODERS)
def test_an_architecture_gives_plain_logprobs(name):
    plain, prompts = architectures.build(name)[0], [TEXT[:19], TEXT[:18] + TEXT[:3]]
    plain.generation_config.forced_eos_token_id = None
    with engine_for(plain, max_batch=1, chunk=16, cache_tokens=64) as engine:
        replies = [engine.submit(prompt, max_tokens=4, logprobs=1) for prompt in prompts]
        for prompt, reply in zip(prompts, replies, strict=True):
            options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
            output = plain.generate(torch.tensor([prompt]), **options)
            assert ids(reply) == output.sequences[0, -len(output.logits) :].tolist()
            highest = torch.cat(output.logits).log_softmax(1).amax(1).tolist()
            assert [token.likeliest[0][1] for token in reply] == pytest.approx(highest, abs=1e-4)
        assert (engine.unpaged is not None) == name.startswith(UNPAGED), engine.unpaged


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (transformers.MambaConfig, {"state_size": 4}),
        (transformers.LlamaConfig, {"sliding_window": 4}),
        (
            transformers.LlamaConfig,
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
        ),
    ],
    ids=["recurrent", "a window with no mask", "positions that depend on the batch"],
)
def test_a_model_that_pages_would_change_runs_unpaged(kind, options):
    plain = small(kind, **options | {"num_hidden_layers": 1})
    with engine_for(plain) as engine:
        greedy, sampled = (engine.submit(TEXT[:9], max_tokens=4, temperature=t, seed=3) for t in (0, 1))
        assert engine.unpaged
        assert ids(greedy) == expected(plain, TEXT[:9], 4)
        assert ids(sampled) == expected(plain, TEXT[:9], 4, seed=3, do_sample=True, top_k=0)


@pytest.mark.parametrize("tp", [1, 2])
def test_a_request_has_the_same_bits_alone_in_a_crowd_and_after_waiting_again(tp):
    requests = [(TEXT[:n], {"temperature": n % 2, "seed": n}) for n in (40, 41, 5, 70, 2)]
    with engine_for(small(), {"tp": tp}, max_batch=4, cache_tokens=112) as engine:

        def submit(prompt, options):
            return engine.submit(prompt, max_tokens=28, logprobs=2, **options)

        def bits(reply):
            return [(token.id, token.logprob, token.likeliest) for token in reply]

        alone = [bits(submit(*request)) for request in requests]
        with together(engine):
            crowd = [submit(*request) for request in requests[::-1]]
        assert list(map(bits, crowd)) == alone[::-1]
        stats, heights = engine.stats(), engine._scheduler.runner._heights
    assert (stats["preemptions"] > 0, stats["cached_tokens"] > 0, stats["cache_used"]) == (True, True, 0)
    assert heights == [1, 2, 4] or tp == 1 or not native.available()


def test_torchs_kernel_serves_a_text_that_outgrows_its_table():
    plain = small(num_hidden_layers=1).double()
    with engine_for(plain, max_batch=1, chunk=256, cache_tokens=600) as engine:
        prompt = (TEXT * 2)[:508]
        assert ids(engine.submit(prompt, max_tokens=8)) == expected(plain, prompt, 8)


def test_a_prefix_is_computed_once_and_requests_share_steps():
    with engine_for(small(num_hidden_layers=1), {"tp": 1}, max_batch=4) as engine:
        before = engine.stats()["steps"]
        with together(engine):
            replies = [engine.submit([*TEXT[:96], k], max_tokens=20) for k in range(4)]
        assert [(len(ids(reply)), reply.cached_tokens) for reply in replies] == [(20, 0)] + [(20, 96)] * 3
        assert engine.stats()["steps"] - before < 30


def test_the_options_act_as_in_transformers():
    plain, prompt = small(num_hidden_layers=1), TEXT[:5]
    first, second, third = expected(plain, prompt, 3)
    plain.generation_config.eos_token_id = [third]
    with engine_for(plain, {"tp": 1}, max_batch=1) as engine:
        for options in (
            {"temperature": 3.0, "top_k": 7},
            {"temperature": 2.0, "top_p": 0.6, "top_k": 0},
            {"temperature": 4.0, "min_p": 0.3, "repetition_penalty": 1.8, "top_k": 0},
        ):
            reply = engine.submit(prompt, max_tokens=12, seed=5, **options)
            assert ids(reply) == expected(plain, prompt, 12, seed=5, do_sample=True, **options)
        reply = engine.submit(prompt, max_tokens=9)
        assert (ids(reply), reply.finish_reason) == ([first, second, third], "stop")
        reply = engine.submit(prompt, max_tokens=9, ignore_eos=True)
        assert (ids(reply), reply.finish_reason) == (expected(plain, prompt, 9, eos_token_id=None), "length")
        assert ids(engine.submit(prompt, max_tokens=2, logit_bias={9: 100})) == [9, 9]

        def penalise(text, scores):
            counts = torch.bincount(text[0, len(prompt) :], minlength=64)
            return scores - 2 * counts - 1.5 * (counts > 0)

        reply = engine.submit(
            prompt, max_tokens=30, frequency_penalty=2, presence_penalty=1.5, ignore_eos=True
        )
        assert ids(reply) == expected(plain, prompt, 30, logits_processor=[penalise], eos_token_id=None)


def test_tokens_with_no_seed_are_drawn_by_their_probability():
    sampler = Sampler(dm.Sampling(temperature=1, top_p=0.85))
    logits = torch.tensor([0.0, 0.3, 0.1, 0.6]).log()
    drawn = [sampler.choose(logits, [0], 1) for _ in range(1000)]
    assert set(drawn) == {1, 3} and drawn.count(1) == pytest.approx(333, abs=100)


def test_limits_cancelling_and_closing():
    with engine_for(
        small(num_hidden_layers=1), {"tp": 1}, max_batch=1, max_queue=1, cache_tokens=128
    ) as engine:
        for prompt, options, message in [
            ([], {}, "no tokens"),
            ([64], {}, "from 0 to 63"),
            ([1.0], {}, "from 0 to 63"),
            (TEXT[:128], {}, "fewer than 128"),
            ([1], {"max_tokens": 128}, "context of 128"),
            ([1], {"temperature": math.nan}, "temperature"),
            ([1], {"logit_bias": {64: 1}}, "from 0 to 63"),
            ("text", {}, "tokenizer"),
        ]:
            with pytest.raises(dt.InputError, match=message):
                engine.submit(prompt, **options)
        go_on = threading.Event()
        running, waiting = engine.submit([1], listener=lambda reply: go_on.wait(60)), engine.submit([2])
        with pytest.raises(queue.Full):
            engine.submit([3])
        running.cancel()
        go_on.set()
        assert (len(ids(running)) < 9, running.finish_reason) == (True, "cancelled")
        assert (len(ids(waiting)), engine.stats()["cache_used"]) == (127, 0)
        last = engine.submit([1])
    assert last.finish_reason is not None
    with pytest.raises(dt.DTorchError, match="closed"):
        engine.submit([1])
    with pytest.raises(dt.InputError, match="parallelized"):
        dm.Engine(small())


def test_a_nan_fails_only_its_own_request():
    plain = small()
    plain.model.embed_tokens.weight.data[63] = math.nan
    with engine_for(plain, cache_tokens=48) as engine:
        spoiled = engine.submit([63] * 40, temperature=1.0)
        with pytest.raises(dt.DTorchError, match="not finite"):
            ids(spoiled)
        assert ids(engine.submit([5] * 20, max_tokens=6, logit_bias={63: -100})) == expected(
            plain, [5] * 20, suppress_tokens=[63]
        )


@pytest.mark.parametrize(
    ("text", "stops", "kept"),
    [
        ("añ 🦀 日本 x", [], "añ 🦀 日本 x"),
        ("one two three", ["o th"], "one tw"),
        ("one two three", ["two x", "threes"], "one two three"),
        ("one two three", ["one two t", "e t"], "on"),
    ],
)
def test_text_comes_in_whole_characters_up_to_a_stop_string(text, stops, kept):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokens, detokenizer, pieces = tokenizer.encode(text), Detokenizer(tokenizer, [40], stops), []
    for k, token in enumerate(tokens):
        pieces += [] if detokenizer.stopped else [detokenizer.add(token, k == len(tokens) - 1)]
    assert "".join(pieces) == kept
