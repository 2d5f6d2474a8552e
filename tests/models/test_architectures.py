"""Architectures built small from their configs, against plain torch. `make test-models` runs them all."""

import copy
import os
import re

import pytest
import torch

import dtorch_core as dt
import dtorch_models as dm
from models.architectures import CONFIGS, MESHES, TABLE, build, check
from pipelined import named_mesh

FEW = (
    "Qwen3",
    "Gemma",
    "Phi3",
    "Mistral",
    "Mixtral",
    "GptOss",
    "GPTNeoX",
    "Bloom",
    "Bert",
    "T5",
    "Whisper",
    "ViT",
)
FEW += ("SD3", "Flux")


def test_the_table_lists_every_architecture():
    assert re.findall(r"^\| (\w+) \| \d", TABLE.read_text(), re.MULTILINE) == list(CONFIGS)


@pytest.mark.parametrize(
    "name",
    [name for name in CONFIGS if name.startswith(FEW) or os.environ.get("DTORCH_TEST_MODELS") == "all"],
)
def test_it_matches_with_its_blocks_sharded(name):
    two, eight = (check(name, sizes) for sizes in MESHES)
    assert two.block_share <= 0.55 and two.share <= 0.56
    assert eight.block_share <= (0.5 if name == "AlbertForMaskedLM" else 0.35)  # ALBERT has one layer, reused
    assert not two.implicit


@pytest.mark.parametrize("experts", ["eager", "batched_mm", "grouped_mm"])
def test_each_way_to_run_experts_splits_them(experts):
    plain, inputs = build("MixtralForCausalLM", experts_implementation=experts)
    model = dm.parallelize(copy.deepcopy(plain), named_mesh(tp=2))
    assert model.model.layers[0].mlp.experts.gate_up_proj.local_shapes == [(4, 160, 64)] * 2
    assert model.model.layers[0].mlp.experts.down_proj.local_shapes == [(4, 64, 80)] * 2
    with torch.no_grad():
        torch.testing.assert_close(model(**inputs).logits.full_tensor(), plain(**inputs).logits)


@pytest.mark.parametrize("name", ["T5ForConditionalGeneration", "BartForConditionalGeneration"])
def test_generate_splits_the_batch_of_both_encoder_and_decoder(name):
    plain, inputs = build(name)
    del inputs["decoder_input_ids"]
    model = dm.parallelize(copy.deepcopy(plain), named_mesh(dp=2, tp=2))
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True}
    with dt.strict():
        output = model.generate(**inputs, **options)
    assert output.sequences.tolist() == plain.generate(**inputs, **options).sequences.tolist()
    for cache in (output.past_key_values.self_attention_cache, output.past_key_values.cross_attention_cache):
        assert [shape[:2] for shape in cache.layers[0].keys.local_shapes] == [(2, 2), (2, 2), (1, 2), (1, 2)]
