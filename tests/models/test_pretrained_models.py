"""Real checkpoints against plain transformers. `make test-models` runs each one on each mesh."""

import math
import os
from functools import cache

import pytest
import torch
import transformers

import dtorch_core as dt
import dtorch_models as dm
from models.architectures import fullest_share

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
PROMPTS = ("Why is the sky blue?", "Once upon a time, in a land far away, there", "Hello")
GREEDY = {"do_sample": False, "min_new_tokens": 32, "max_new_tokens": 32}


def encode(name, prompts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(list(prompts), return_tensors="pt", padding=True)


@cache
def plain_tokens(name, prompts):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.generate(**encode(name, prompts), **GREEDY).tolist()


def load(name, **sizes):
    mesh = dt.init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return dm.from_pretrained(name, mesh, dtype=torch.float32)


@pytest.mark.parametrize("name", [SMOL, GPT2])
@pytest.mark.parametrize("tp", [1, 2, 3, 4])
def test_greedy_tokens_match(name, tp):
    model = load(name, tp=tp)
    with dt.strict(fallbacks=False):
        tokens = model.generate(**encode(name, PROMPTS[:1]), **GREEDY)
    assert tokens.tolist() == plain_tokens(name, PROMPTS[:1])


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_a_padded_batch_matches_on_dp_and_tp(name):
    model = load(name, dp=2, tp=2)
    with dt.strict(fallbacks=False):
        output = model.generate(**encode(name, PROMPTS), **GREEDY, return_dict_in_generate=True)
    assert output.sequences.tolist() == plain_tokens(name, PROMPTS)
    assert [shape[0] for shape in output.past_key_values.layers[0].keys.local_shapes] == [2, 2, 1, 1]


def test_smollm2_on_three_devices_caches_a_third_on_each():
    with torch.no_grad():
        cache = load(SMOL, tp=3)(**encode(SMOL, PROMPTS[:1])).past_key_values
    assert {tuple(shape[1] for shape in layer.keys.local_shapes) for layer in cache.layers} == {(1, 1, 1)}


@pytest.mark.parametrize("grad", [False, True])
def test_the_cost_of_smollm2_on_two_devices(grad):
    model = load(SMOL, tp=2)
    with torch.set_grad_enabled(grad), dt.strict(), dt.trace() as trace:
        model(**encode(SMOL, PROMPTS[:1]))
    assert not trace.fallbacks
    assert len(trace.collectives) == 2 * model.config.num_hidden_layers + 2
    held = [sum(math.prod(p.local_shapes[k]) for p in model.parameters()) for k in range(2)]
    assert max(held) <= 0.56 * model.num_parameters()
    assert type(model) is transformers.LlamaForCausalLM


def sounds(name):
    seconds = torch.linspace(0, 2, 32_000)
    chirps = [torch.sin(pitch * seconds * (1 + seconds)).numpy() for pitch in (700, 1500, 4000)]
    return transformers.AutoFeatureExtractor.from_pretrained(name)(
        chirps, sampling_rate=16_000, return_tensors="pt"
    )


def images(name):
    return {"pixel_values": torch.randn(3, 3, 224, 224, generator=torch.Generator().manual_seed(0))}


def prompts(name):
    return encode(name, PROMPTS)


CHECKPOINTS = {
    "HuggingFaceTB/SmolLM2-135M": prompts,
    "openai-community/gpt2": prompts,
    "google/flan-t5-small": prompts,
    "google-bert/bert-base-uncased": prompts,
    "google/vit-base-patch16-224": images,
    "openai/whisper-tiny": sounds,
    "microsoft/resnet-50": images,
}
RUNS = [("google/flan-t5-small", "tp", 3), ("microsoft/resnet-50", "pp", 2)]
if os.environ.get("DTORCH_TEST_MODELS") == "all":
    RUNS = [(name, *mesh) for name in CHECKPOINTS for mesh in (("tp", 2), ("tp", 3), ("dp", 2), ("pp", 2))]


@torch.no_grad()
def answer(model, name):
    """A generator's tokens, or another model's logits, for a batch of 3."""
    inputs = CHECKPOINTS[name](name)
    if model.can_generate():
        return model.generate(**inputs, do_sample=False, min_new_tokens=16, max_new_tokens=16)
    return model(**inputs).logits


@cache
def plain_answer(name):
    (architecture,) = transformers.AutoConfig.from_pretrained(name).architectures
    return answer(getattr(transformers, architecture).from_pretrained(name, dtype=torch.float32), name)


@pytest.mark.parametrize(("name", "dim", "size"), RUNS)
def test_a_checkpoint_matches(name, dim, size):
    model = load(name, **{dim: size})
    expected = plain_answer(name)
    actual = answer(model, name)
    actual = actual.full_tensor() if isinstance(actual, dt.Tensor) else actual
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3 if expected.is_floating_point() else 0)
    if dim == "tp":
        assert fullest_share(model.parameters()) <= 1 / size + 0.06
