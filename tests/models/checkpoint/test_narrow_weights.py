"""A float32 model from a 16-bit checkpoint holds its matrices in 16 bits, and nothing but memory shows it."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import dtorch_core as dt
import dtorch_models as dm
import dtorch_native
from dtorch_ops_system import memory_stats

IDS = torch.randint(0, 512, (2, 5), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module", params=[torch.bfloat16, torch.float16])
def folder(request, tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 4}
    path = tmp_path_factory.mktemp("narrow")
    config = transformers.LlamaConfig(vocab_size=512, **sizes)
    transformers.LlamaForCausalLM(config).to(request.param).save_pretrained(path)
    return path


@pytest.fixture
def models(folder):
    mesh = dt.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    plain = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return dm.from_pretrained(folder, mesh, dtype=torch.float32), plain


@pytest.mark.skipif(not dtorch_native.available(), reason="only the native kernels take narrow weights")
@torch.no_grad()
def test_inference_and_reading_make_no_wide_copy(models):
    model, plain = models
    for _ in range(2):
        assert_close(model(IDS).logits.full_tensor(), plain(IDS).logits)
    assert_close(dm.full_state_dict(model), plain.state_dict(), rtol=0, atol=0)
    held = sum(each.allocated for each in memory_stats(model.lm_head.weight.device_mesh))
    assert held < 0.51 * sum(weight.nbytes for weight in plain.parameters())


@torch.no_grad()
def test_views_writes_moves_and_copies_see_float32(executor, models):
    model, plain = models
    before = model(IDS).logits.full_tensor()
    twin = copy.deepcopy(model)
    for each in (model, plain):
        mlp = each.model.layers[0].mlp
        mlp.up_proj.weight.mul_(1 + 2**-12)
        mlp.gate_proj.weight.T[0].add_(2**-14)
    assert_close(model.lm_head.weight.redistribute().full_tensor(), plain.lm_head.weight, rtol=0, atol=0)
    assert_close(dm.full_state_dict(model), plain.state_dict(), rtol=0, atol=0)
    assert_close(model(IDS).logits.full_tensor(), plain(IDS).logits)
    assert torch.equal(twin(IDS).logits.full_tensor(), before)


def test_training_updates_in_float32(models):
    for each in models:
        optimizer = torch.optim.SGD(each.parameters(), lr=0.01)
        for _ in range(2):
            each(IDS, labels=IDS).loss.backward()
            optimizer.step()
    assert_close(dm.full_state_dict(models[0]), models[1].state_dict(), rtol=1e-5, atol=1e-6)
