"""Training on `fsdp` with NCCL, against plain torch on the CPU."""

import copy

import pytest
import torch

import dtorch_core as dt
import dtorch_models as dm
from on_cuda import NEEDS_GPU

transformers = pytest.importorskip("transformers")
pytestmark = NEEDS_GPU


@pytest.mark.timeout(900)
def test_twenty_steps_follow_plain_torch(watched):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=4))
    gpus, batches = watched("processes", fsdp=2, tp=2), torch.randint(64, (20, 4, 6))
    model = dm.parallelize(copy.deepcopy(plain), gpus.mesh)

    def train(model):
        optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4), []
        for ids in batches:
            optimizer.zero_grad()
            (loss := model(ids, labels=ids).loss).backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    with dt.strict(fallbacks=False):
        assert train(model) == pytest.approx(train(plain), rel=1e-3)
    assert all(gpus.calls())
