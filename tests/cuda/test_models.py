"""Whole models on CUDA meshes, against plain torch on one GPU."""

import copy

import pytest
import torch

import dtorch_core as dt
from on_cuda import NEEDS_GPU, assert_close, assert_same_gradients, cuda_mesh, llama, whole

pytestmark = NEEDS_GPU

transformers = pytest.importorskip("transformers")
dm = pytest.importorskip("dtorch_models")

MESHES = [{"tp": 1}, {"dp": 2, "tp": 2}, {"pp": 2}]


def padded_batch():
    ids = torch.randint(1, 256, (4, 13), generator=torch.Generator().manual_seed(0)).cuda()
    mask = torch.ones_like(ids)
    mask[1, 9:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dims", MESHES, ids=str)
def test_llama_trains_on_padded_text_with_no_fallback(dims, dtype):
    plain, batch = llama(dtype), padded_batch()
    model = dm.parallelize(copy.deepcopy(plain), cuda_mesh(**dims))
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (plain, model)]
    for _ in range(2):
        with dt.trace() as trace:
            losses = [each(**batch).loss for each in (plain, model)]
            for loss, optimizer in zip(losses, optimizers, strict=True):
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        assert not trace.fallbacks
        assert_same_gradients(model, plain)
        assert abs(whole(losses[1]) - whole(losses[0])) < (1e-4 if dtype == torch.float32 else 3e-2)


@pytest.mark.parametrize("dims", MESHES[:2], ids=str)
def test_gpt2_with_its_default_dropout_trains_as_on_one_gpu(dims):
    config = transformers.GPT2Config(vocab_size=256, n_embd=32, n_layer=2, n_head=4, n_positions=16)
    plain, batch = transformers.GPT2LMHeadModel(config).cuda(), padded_batch()
    model, losses = dm.parallelize(copy.deepcopy(plain), cuda_mesh(**dims)), []
    for each in model, plain:
        torch.manual_seed(0)
        losses.append(each.train()(**batch).loss)
        losses[-1].backward()
    assert_close(*losses)
    assert_same_gradients(model, plain)


def test_t5_learns_its_position_bias():
    sizes = {"vocab_size": 256, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    plain, batch = transformers.T5ForConditionalGeneration(config).cuda(), padded_batch()
    model = dm.parallelize(copy.deepcopy(plain), cuda_mesh(tp=2))
    for each in model, plain:
        each(**batch).loss.backward()
    assert_same_gradients(model, plain)
