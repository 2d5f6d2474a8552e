import copy

import pytest
import torch
import transformers

import dtorch_core as dt
import dtorch_models as dm
from pipelined import named_mesh

SIZES = {"vocab_size": 37, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 6}
LLAMA = SIZES | {"intermediate_size": 50, "num_key_value_heads": 3, "tie_word_embeddings": True}
TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**LLAMA, **TOKENS, attention_bias=True, mlp_bias=True),
    "mistral": lambda: transformers.MistralConfig(**LLAMA, **TOKENS, sliding_window=4),
    "qwen3": lambda: transformers.Qwen3Config(**LLAMA, **TOKENS, head_dim=16),
    "gpt2": lambda: transformers.GPT2Config(**SIZES, **TOKENS),
}
IDS = torch.tensor([[0, 0, 5, 9, 30], [4, 36, 7, 3, 8], [0, 6, 6, 20, 11]])
INPUTS = {"input_ids": IDS, "attention_mask": (IDS != 0).long()}


def pair(name, mesh, **options):
    torch.manual_seed(0)
    plain = transformers.AutoModelForCausalLM.from_config(CONFIGS[name](), **options).eval()
    for parameter in plain.parameters():  # biases start at zero, which would hide one added twice
        parameter.data.normal_(std=0.2)
    return plain, dm.parallelize(copy.deepcopy(plain), mesh)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("sizes", [{"tp": 4}, {"dp": 4}, {"tp": 2, "dp": 2}])
def test_logits_match_with_nothing_implicit(name, attention, sizes):
    plain, model = pair(name, named_mesh(**sizes), attn_implementation=attention)
    with torch.no_grad(), dt.strict(fallbacks=False):
        logits = model(**INPUTS).logits
    assert set(logits.placements) == {dt.Replicate()}
    torch.testing.assert_close(logits.full_tensor(), plain(**INPUTS).logits)


@pytest.mark.parametrize(
    "options", [{"do_sample": True, "top_p": 0.9}, {"num_beams": 3}, {"repetition_penalty": 1.5}]
)
def test_other_ways_to_generate(options):
    results = []
    for model in pair("llama", named_mesh(dp=2, tp=2)):
        torch.manual_seed(1)
        results.append(model.generate(**INPUTS, max_new_tokens=6, **options).tolist())
    assert results[0] == results[1]


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_tied_weights_stay_one_tensor(name):
    _, model = pair(name, named_mesh(tp=2))
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert model.lm_head.weight.local_shapes == [(19, 48), (18, 48)]


def test_attention_is_cut_at_whole_kv_groups():
    attention = pair("llama", named_mesh(tp=2))[1].model.layers[0].self_attn
    assert attention.q_proj.weight.local_shapes == [(32, 48), (16, 48)]
    assert attention.k_proj.weight.local_shapes == [(16, 48), (8, 48)]


def test_a_fused_qkv_weight_is_split_by_head():
    plain, model = pair("gpt2", named_mesh(tp=2))
    second_half_of_heads = plain.transformer.h[0].attn.c_attn.weight.view(48, 3, 6, 8)[:, :, 3:].flatten(1)
    assert torch.equal(model.transformer.h[0].attn.c_attn.weight.local_tensors()[1], second_half_of_heads)


@pytest.mark.parametrize("batch", [1, 5])
def test_any_module_and_any_batch_run_on_dp(batch):
    plain, x = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU()), torch.randn(batch, 3)
    model = dm.parallelize(copy.deepcopy(plain), named_mesh(dp=3, tp=2))
    for y in (model(x), model(input=x)):
        assert y.placements == (dt.Shard(0), dt.Replicate())
        torch.testing.assert_close(y.full_tensor(), plain(x))


def test_tp_says_when_it_has_nothing_to_split():
    with pytest.warns(UserWarning, match="LayerNorm has no layer that can be split"):
        dm.parallelize(torch.nn.LayerNorm(3), named_mesh(tp=2))


def test_bad_input_leaves_the_model_as_it_was(mesh):
    model = torch.nn.Linear(2, 2)
    for wrong in (mesh, named_mesh(model=2)):
        with pytest.raises(dt.InputError, match="dim names choose"):
            dm.parallelize(model, wrong)
    assert type(model.weight) is torch.nn.Parameter
    with pytest.raises(dt.InputError, match="already distributed"):
        dm.parallelize(dm.parallelize(model, named_mesh(dp=2)), named_mesh(dp=2))
