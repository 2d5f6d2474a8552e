"""Unmodified models whose sequence `parallelize` shards, against plain torch."""

import copy
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import dtorch_core as dt
import dtorch_models as dm
import pipelined
from pipelined import named_mesh

MESHES = [{"tp": 2}, {"ulysses": 2}, {"ring": 2}, {"ulysses": 2, "ring": 2}]
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


def assert_planned(trace, dims):
    """Each kind of parallelism shows in the collectives, and nothing happened that was not planned."""
    kinds = {collective.kind for collective in trace.collectives}
    wanted = {"tp": "all_reduce", "ulysses": "all_to_all", "ring": "shift"}
    assert {wanted[name] for name in dims if name in wanted} <= kinds
    assert not trace.fallbacks


@pytest.fixture
def diffusion():
    pytest.importorskip("diffusers")
    return pytest.importorskip("diffusion")


@pytest.mark.parametrize("dims", MESHES, ids=str)
@pytest.mark.parametrize("name", ["sd3", "flux"])
def test_pipelines_give_plain_images(diffusion, name, dims):
    pipeline = getattr(diffusion, f"{name}_pipeline")()
    expected = diffusion.draw(pipeline)
    assert dm.parallelize(pipeline, named_mesh(**dims)) is pipeline
    with dt.trace() as trace, dt.strict(fallbacks=False):
        images = diffusion.draw(pipeline)
    np.testing.assert_allclose(images, expected, atol=2e-5)
    assert expected.std() > 0.01
    assert_planned(trace, dims)


@pytest.mark.parametrize("name", ["sd3", "flux"])
def test_a_pipeline_takes_a_distributed_transformer(diffusion, name):
    pipeline = getattr(diffusion, f"{name}_pipeline")()
    expected = diffusion.draw(pipeline, steps=1)
    pipeline.transformer = dm.parallelize(pipeline.transformer, named_mesh(ring=2, tp=2))
    np.testing.assert_allclose(diffusion.draw(pipeline, steps=1), expected, atol=2e-5)


def test_a_pipeline_with_no_denoiser_is_refused(diffusion):
    pipeline = diffusion.flux_pipeline()
    pipeline.transformer = None
    with pytest.raises(dt.InputError, match="FluxPipeline has no transformer"):
        dm.parallelize(pipeline, named_mesh(ring=2))


@pytest.mark.parametrize("name", ["sd3", "flux"])
def test_the_example_draws(diffusion, name, tmp_path, monkeypatch):
    """The small pipelines have no text encoders, so the prompt is replaced by embeddings."""
    pipeline = getattr(diffusion, f"{name}_pipeline")()
    pipeline.save_pretrained(tmp_path / "model")
    expected = diffusion.draw(pipeline, side=4, steps=1)
    call = type(pipeline).__call__

    def without_text(self, prompt, **options):
        assert prompt == "a cat"
        return call(self, **diffusion.prompt_embeddings(self), **options)

    monkeypatch.setattr(type(pipeline), "__call__", without_text)
    image = tmp_path / "cat.png"
    options = f"--mesh ulysses=2 --device cpu --dtype float32 --size 8 --steps 1 --output {image}".split()
    monkeypatch.setattr(sys, "argv", ["diffusion.py", str(tmp_path / "model"), "a cat", *options])
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "text_to_image.py"), run_name="__main__")
    drawn = np.asarray(pytest.importorskip("PIL.Image").open(image)) / 255
    np.testing.assert_allclose(drawn, expected[0], atol=1 / 255)


def llama(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "num_attention_heads": 6, "num_hidden_layers": 2, "vocab_size": 50}
    return pipelined.llama(initializer_range=0.2, **sizes, **options).eval()


def prompts(padded):
    ids = torch.randint(3, 50, (2, 11), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(ids)
    mask[1, : 7 * padded] = 0
    return {"input_ids": ids, "attention_mask": mask}


@pytest.mark.parametrize("dims", [*MESHES, {"dp": 2, "ulysses": 2, "tp": 2}, {"pp": 2, "ring": 3}], ids=str)
@torch.no_grad()
def test_llama_prefill(dims):
    plain, model = llama(), dm.parallelize(llama(), named_mesh(**dims))
    for padded in (False, True):
        with dt.trace() as trace, dt.strict(fallbacks=False):
            logits = model(**prompts(padded)).logits
        torch.testing.assert_close(logits.full_tensor(), plain(**prompts(padded)).logits, **CLOSE)
        assert_planned(trace, dims)


@torch.no_grad()
def test_a_causal_model_gives_each_device_equal_work():
    cache = dm.parallelize(llama(), named_mesh(ring=2))(torch.ones(1, 8, dtype=torch.long))[1]
    assert cache.layers[0].keys.placements == (dt.Shard(2, ranges=[[[(0, 2), (6, 8)], [(2, 6)]]]),)


@pytest.mark.parametrize(
    ("dims", "padded", "options"),
    [
        ({"ring": 2}, False, {}),
        ({"ulysses": 2, "ring": 2}, True, {}),
        ({"ulysses": 2}, True, {"num_beams": 2}),
        ({"ring": 2}, False, {"cache_implementation": "static"}),
    ],
    ids=str,
)
def test_generate_after_a_sharded_prefill(dims, padded, options):
    options = prompts(padded) | options | {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    tokens = dm.parallelize(llama(), named_mesh(**dims)).generate(**options)
    assert tokens.tolist() == llama().generate(**options).tolist()


@torch.no_grad()
def test_decoding_leaves_the_cache_where_it_is():
    model = dm.parallelize(llama(), named_mesh(ring=2))
    ((keyword, cache),) = list(model(torch.ones(1, 64, dtype=torch.long)).items())[1:]  # its name varies
    with dt.trace() as trace, dt.strict():
        model(torch.ones(1, 1, dtype=torch.long), **{keyword: cache})
    keys = cache.layers[0].keys
    assert [shape[2] for shape in keys.local_shapes] == [33, 32]
    assert sum(collective.bytes for collective in trace.collectives) < keys.nbytes / 2


@pytest.mark.parametrize(("dims", "dropout"), [({"ulysses": 2, "ring": 2}, 0.0), ({"ring": 2}, 0.3)], ids=str)
def test_training(dims, dropout):
    plain = llama(attention_dropout=dropout).train()
    model, inputs = dm.parallelize(copy.deepcopy(plain), named_mesh(**dims)), prompts(padded=True)
    for each in (plain, model):
        torch.manual_seed(2)
        each(**inputs, labels=inputs["input_ids"]).loss.backward()
    for weight, expected in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(weight.grad.full_tensor(), expected.grad, **CLOSE)


@torch.no_grad()
def test_an_encoder_is_whole_again_for_its_pooler():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 50}
    plain = transformers.BertModel(transformers.BertConfig(num_attention_heads=2, **sizes)).eval()
    model = dm.parallelize(copy.deepcopy(plain), named_mesh(ring=3))
    with dt.trace() as trace, dt.strict():
        pooled = model(**prompts(padded=True)).pooler_output
    torch.testing.assert_close(pooled.full_tensor(), plain(**prompts(padded=True)).pooler_output, **CLOSE)
    assert_planned(trace, ["ring"])


@pytest.mark.parametrize("linear", [False, True])
@torch.no_grad()
def test_a_unet_shards_the_transformers_inside_it(linear):
    plain = pytest.importorskip("diffusers").UNet2DConditionModel(
        block_out_channels=(8,),
        norm_num_groups=4,
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        cross_attention_dim=8,
        attention_head_dim=2,
        use_linear_projection=linear,
    )
    model = dm.parallelize(copy.deepcopy(plain), named_mesh(ring=2))
    inputs = torch.randn(1, 4, 5, 5), 3, torch.randn(1, 5, 8)
    with dt.trace() as trace, dt.strict():
        sample = model(*inputs).sample
    torch.testing.assert_close(sample.full_tensor(), plain(*inputs).sample, **CLOSE)
    assert "shift" in {collective.kind for collective in trace.collectives}


@torch.no_grad()
def test_eager_attention_warns_and_is_right():
    with pytest.warns(UserWarning, match="ring cannot serve the eager attention of LlamaForCausalLM"):
        model = dm.parallelize(llama(attn_implementation="eager"), named_mesh(ring=2))
    inputs = prompts(padded=True)
    expected = llama(attn_implementation="eager")(**inputs).logits
    torch.testing.assert_close(model(**inputs).logits.full_tensor(), expected, **CLOSE)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(12, 36), nn.Linear(12, 12)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 3, 4)).permute(2, 0, 3, 1, 4)
        y = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.out(y.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("make", [Block, lambda: nn.Sequential(nn.LayerNorm(12), Block(), Block())])
@torch.no_grad()
def test_a_users_own_module(make):
    plain, x, dims = make(), torch.randn(2, 7, 12), {"ulysses": 2, "ring": 2}
    model = dm.parallelize(copy.deepcopy(plain), named_mesh(**dims))
    with dt.trace() as trace, dt.strict(fallbacks=False):
        y = model(x)
    assert y.placements == (dt.Replicate(), dt.Replicate())
    torch.testing.assert_close(y.full_tensor(), plain(x), **CLOSE)
    assert_planned(trace, dims)


@pytest.mark.filterwarnings("error:.*eager attention")
def test_a_model_without_attention_gets_no_warning_about_it():
    plain, model = pipelined.pair(pipelined.resnet, ring=2)
    inputs = pipelined.MODELS["resnet"][1]
    pipelined.assert_same(model(**inputs), plain(**inputs))
