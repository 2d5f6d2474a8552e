"""A Llama on several GPUs, against plain torch on the CPU."""

import copy

import pytest
import torch
from torch.testing import assert_close

import dtorch_core as dt
import dtorch_models as dm
from dtorch_core._tensor import gradients
from on_cuda import NEEDS_GPU

transformers = pytest.importorskip("transformers")
pytestmark = NEEDS_GPU


@pytest.mark.timeout(900)
@pytest.mark.parametrize("dims", [{"dp": 2, "tp": 2}, {"pp": 2}], ids=str)
def test_it_trains_and_then_generates_with_one_graph_launch_a_token(watched, dims, monkeypatch):
    monkeypatch.setitem(gradients._BUCKET_BYTES, "cuda", 1_100_000)  # or one would hold the whole model
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 1024, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": None}
    plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    gpus = watched("processes", **dims)
    model, ids = dm.parallelize(copy.deepcopy(plain), gpus.mesh), torch.randint(1, 256, (2, 7))
    mask = torch.ones_like(ids)
    mask[1, :2] = 0

    def train(model):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
        for _ in range(3):  # the first two show which backward pass ends a step
            optimizer.zero_grad()
            loss = model(
                ids, attention_mask=mask, labels=ids.masked_fill(mask.roll(1, 1) * mask == 0, -100)
            ).loss
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    def generate(model, count):
        given = {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}
        return model.eval().generate(**given, max_new_tokens=count, do_sample=False).cpu()

    with dt.trace() as trace:
        assert train(model) == pytest.approx(train(plain), rel=1e-4)
        for name, weight in plain.named_parameters():
            assert_close(model.get_parameter(name).detach().cpu(), weight, rtol=1e-4, atol=1e-5)
        _, races, overlapped = zip(*gpus.reports(), strict=True)
        assert not any(races) and ("dp" not in dims or min(overlapped) > 20)
        assert torch.equal(generate(model, 16), generate(plain, 16))
    assert not trace.fallbacks

    gpus.calls()
    generate(model, 8)
    short = gpus.calls()
    assert torch.equal(generate(model, 16), generate(plain, 16))
    for before, after in zip(short, gpus.calls(), strict=True):
        more = after - before
        assert more.pop("copy", 0) <= 2 * 8  # for each read of the tokens, of which a slow device has more
        assert more == {"graph": 8}
