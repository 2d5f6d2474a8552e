"""Any head count on any device count."""

import copy

import pytest
import torch
import transformers
from torch import nn

import dtorch_core as dt
import dtorch_models as dm
from models.architectures import build
from pipelined import named_mesh


def pair(heads, kv_heads, devices, name="LlamaForCausalLM", plan=None, **options):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "hidden_size": 8 * heads}
    plain, inputs = build(name, **sizes | {"head_dim": 8, "num_hidden_layers": 1} | options)
    return plain, dm.parallelize(copy.deepcopy(plain), named_mesh(tp=devices), plan=plan), inputs


def generate_alike(plain, model, inputs):
    """Returns the KV heads that each device caches."""
    inputs = {name: value.flip(1) for name, value in inputs.items()}  # padded on the left
    options = {
        "max_new_tokens": 3,
        "min_new_tokens": 3,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    with dt.strict():
        output = model.generate(**inputs, **options)
    expected = plain.generate(**inputs, **options)
    assert output.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(output.logits[-1].full_tensor(), expected.logits[-1], rtol=1e-4, atol=1e-4)
    return [shape[1] for shape in output.past_key_values.layers[0].keys.local_shapes]


def query_heads(model):
    return [shape[0] // 8 for shape in model.model.layers[0].self_attn.q_proj.weight.local_shapes]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_8_query_and_2_kv_heads_on_8_devices(attention):
    plain, model, inputs = pair(8, 2, 8, attn_implementation=attention)
    assert query_heads(model) == [1] * 8
    assert generate_alike(plain, model, inputs) == [2] * 8
    with torch.no_grad(), dt.trace() as trace:
        model(**inputs)
    assert len(trace.collectives) == 4 and not trace.fallbacks


@pytest.mark.parametrize(
    ("heads", "kv_heads", "queries", "cached"),
    [
        (9, 3, [3, 3, 3], [1, 1, 1]),
        (9, 3, [3, 2, 2, 2], [3, 3, 3, 3]),
        (8, 2, [2, 2, 2, 2], [2, 2, 2, 2]),
        (6, 1, [2, 2, 2], [1, 1, 1]),
        (5, 5, [2, 2, 1], [2, 2, 1]),
        (2, 1, [1, 1, 0], [1, 1, 1]),
        (2, 2, [1, 1, 0], [1, 1, 0]),
    ],
)
def test_no_device_idles_while_there_are_query_heads(heads, kv_heads, queries, cached):
    plain, model, inputs = pair(heads, kv_heads, len(queries))
    assert query_heads(model) == queries
    assert generate_alike(plain, model, inputs) == cached


@pytest.mark.parametrize("name", ["Phi3ForCausalLM", "Qwen3ForCausalLM", "GptOssForCausalLM"])
def test_fused_normalised_and_sink_heads_are_shared_too(name):
    assert generate_alike(*pair(8, 2, 4, name)) == [2] * 4


def test_a_large_kv_weight_is_split_and_its_output_gathered(monkeypatch):
    monkeypatch.setattr("dtorch_models._tensor_parallel.planner._CHEAP_KV", 0)
    plain, model, inputs = pair(8, 2, 4)
    assert model.model.layers[0].self_attn.k_proj.weight.local_shapes == [(4, 64)] * 4
    assert generate_alike(plain, model, inputs) == [2] * 4


@pytest.mark.parametrize("heads", [(8, 2), (9, 3)])
def test_torchs_grouped_attention_is_cut_inside_groups(heads):
    plain, model, inputs = pair(*heads, 4)
    plain(inputs["input_ids"]).logits.square().mean().backward()
    with dt.strict():
        loss = model(inputs["input_ids"]).logits.square().mean()
    loss.backward()
    for expected, actual in zip(plain.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(actual.grad.full_tensor(), expected.grad)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Phi3ForCausalLM"])
def test_gradients_and_checkpoints_see_the_plain_model(name, tmp_path):
    plain, model, inputs = pair(8, 2, 4, name)
    for each in (plain, model):
        each(**inputs, labels=inputs["input_ids"]).loss.backward()
    for expected, actual in zip(plain.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(actual.grad.full_tensor(), expected.grad)
    torch.testing.assert_close(dm.full_state_dict(model), dict(plain.state_dict()), rtol=0, atol=0)
    model.save_pretrained(tmp_path)
    with torch.no_grad():
        expected = plain(**inputs).logits
        torch.testing.assert_close(
            getattr(transformers, name).from_pretrained(tmp_path)(**inputs).logits, expected
        )
        again = dm.from_pretrained(tmp_path, named_mesh(tp=4))
        torch.testing.assert_close(again(**inputs).logits.full_tensor(), expected)


class Grouped(nn.Module):
    """With `tiled`, query head i reads KV head i % 2."""

    def __init__(self, tiled):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(32, width) for width in (32, 8, 8, 32))
        self.n_rep, self.tiled = 4, tiled

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 4)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        k, v = (
            y.repeat(1, self.n_rep, 1, 1) if self.tiled else y.repeat_interleave(self.n_rep, 1)
            for y in (k, v)
        )
        return self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("tiled", [False, True])
def test_each_query_keeps_its_keys(tiled):
    plain, x = Grouped(tiled), torch.randn(2, 3, 32)
    model = dm.parallelize(copy.deepcopy(plain), named_mesh(tp=4))
    assert model.n_rep == 4
    torch.testing.assert_close(model(x).full_tensor(), plain(x))
