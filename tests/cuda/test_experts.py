"""A mixture of experts on `ep`, against plain torch on one GPU."""

import copy

import pytest
import torch

from on_cuda import NEEDS_GPU, cuda_mesh

pytestmark = NEEDS_GPU

transformers = pytest.importorskip("transformers")
dm = pytest.importorskip("dtorch_models")


def test_twenty_steps_and_generation_follow_one_gpu():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=32, num_hidden_layers=1, num_local_experts=4, **sizes)
    plain, batches = transformers.MixtralForCausalLM(config).cuda(), torch.randint(3, 32, (20, 2, 4)).cuda()
    losses, texts = [], []
    for model in dm.parallelize(copy.deepcopy(plain), cuda_mesh(ep=2)), plain:
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for ids in batches:
            optimizer.zero_grad()
            (loss := model(ids, labels=ids).loss).backward()
            optimizer.step()
            losses.append(loss.item())
        texts.append(model.eval().generate(batches[0, :1], min_new_tokens=7, max_new_tokens=7).tolist())
    assert losses[:20] == pytest.approx(losses[20:], rel=1e-3)
    assert texts[0] == texts[1]
