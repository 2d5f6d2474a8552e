import copy

import pytest
import torch
from torch import nn

import dtorch_core as dt
import dtorch_models as dm
from models.architectures import build
from pipelined import named_mesh


class Faulty(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        return self.fault(x) if isinstance(x, dt.Tensor) else x


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("Qwen3ForCausalLM", {"tp": 4}),
        ("T5ForConditionalGeneration", {"dp": 2, "tp": 2, "pp": 2}),
        ("LlamaForCausalLM", {"ulysses": 2}),
    ],
)
def test_a_sound_model_has_none_and_stays_plain(name, sizes):
    model, inputs = build(name)
    assert dm.find_divergence(model, named_mesh(**sizes), inputs) is None
    assert not any(isinstance(x, dt.Tensor) for x in model.state_dict().values())
    assert not any(module._forward_hooks for module in model.modules())


def test_both_runs_start_from_the_same_inputs_buffers_and_random_stream():
    model = nn.Sequential(nn.ELU(inplace=True), nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout())
    x = torch.randn(5, 4)
    before = x.clone(), torch.get_rng_state()
    assert dm.find_divergence(model, named_mesh(dp=2), x) is None
    assert torch.equal(x, before[0]) and torch.equal(torch.get_rng_state(), before[1])
    assert model[2].num_batches_tracked == 0


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda x: x * 1.01, "values differ, by up to"),
        (lambda x: x / 0, "values differ"),
        (lambda x: x[:1], r"got torch.float32[1, 8]"),
    ],
)
def test_the_innermost_first_module_is_named(fault, words):
    model = nn.Sequential(nn.Linear(4, 8), nn.Sequential(nn.ReLU(), Faulty(fault)), nn.Linear(8, 4))
    found = dm.find_divergence(model, named_mesh(tp=2), (torch.randn(3, 4),))
    assert (found.module, found.call, found.output) == ("1.1", 0, 0)
    assert words in str(found) and found.expected.shape == (3, 8)


@pytest.mark.parametrize("sizes", [{"tp": 2}, {"pp": 2}])
def test_a_wrong_weight_in_a_distributed_copy(sizes):
    plain, inputs = build("LlamaForCausalLM")
    model = dm.parallelize(copy.deepcopy(plain), named_mesh(**sizes))
    assert dm.find_divergence(plain, model, inputs) is None
    with torch.no_grad():
        model.model.layers[1].mlp.up_proj.weight[-1] += 0.01
    assert dm.find_divergence(plain, model, inputs).module == "model.layers.1.mlp.up_proj"
    assert dm.find_divergence(plain, model, inputs, tolerance=0.5) is None


def test_bad_input():
    mesh, x = named_mesh(dp=2), torch.ones(2, 2)
    with pytest.raises(dt.InputError, match="must come first"):
        dm.find_divergence(dm.parallelize(nn.Linear(2, 2), mesh), mesh, x)
    with pytest.raises(dt.InputError, match="a tensor, a tuple or a dict"):
        dm.find_divergence(nn.Linear(2, 2), mesh, "text")
    with pytest.raises(dt.InputError, match="the plain model's modules"):
        dm.find_divergence(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2)), x)
    with pytest.raises(dt.InputError, match="tolerance"):
        dm.find_divergence(nn.Linear(2, 2), mesh, x, tolerance=-1)
