"""Real checkpoints against plain transformers."""

import math
from functools import cache

import pytest
import torch
import transformers

import dtorch_core as dt
import dtorch_models as dm

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
PROMPTS = ("Why is the sky blue?", "Once upon a time, in a land far away, there", "Hello")
GREEDY = {"do_sample": False, "min_new_tokens": 32, "max_new_tokens": 32}


def encode(name, prompts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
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
