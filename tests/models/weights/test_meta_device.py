"""A model that is built on the meta device, distributed, and only then given values."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import dtorch_core as dt
from models.tools.jobs import (
    BATCHES,
    MESH,
    adamw,
    assert_near,
    assert_same,
    llama,
    slow,
    spread,
    train,
    weights,
)

IDS = BATCHES[0]


def on_meta(build=llama, **options):
    with torch.device("meta"):
        return build(**options)


@pytest.mark.parametrize("sizes", [MESH, pytest.param({"tp": 2, "pp": 2}, marks=slow)], ids=str)
def test_it_is_initialised_as_the_plain_model(sizes):
    found = []
    for model in (on_meta(num_hidden_layers=2), spread(on_meta(num_hidden_layers=2), sizes)):
        model.to_empty(device="cpu")
        torch.manual_seed(1)
        model.init_weights()
        if not found:  # the plain model's `to_empty` has cut the tie, and its head has drawn last
            model.model.embed_tokens.weight = head = model.lm_head.weight
            assert head.std() > 0.1
        assert model.lm_head.weight is model.model.embed_tokens.weight
        found.append(weights(model))
    plain = llama(num_hidden_layers=2)
    plain.load_state_dict(found[1])
    assert_near(train(model, adamw(model), BATCHES[:2]), train(plain, adamw(plain), BATCHES[:2]))
    assert_same(*({key: x for key, x in each.items() if "layers" in key} for each in found))


@pytest.mark.parametrize("empty_first", [False, True])
def test_torchs_own_layers_reset_their_parameters(empty_first):
    def build():
        return nn.Sequential(nn.Embedding(32, 8, 0), nn.Linear(8, 16), nn.BatchNorm1d(6), nn.Linear(16, 4))

    model, plain = spread(on_meta(build), {"tp": 2}).double(), build().double()
    if empty_first:
        model.to_empty(device="cpu")
    for each in (model, plain):
        torch.manual_seed(1)
        for layer in each:
            layer.reset_parameters()
    assert_same(weights(model), weights(plain))
    assert model[1].weight.local_shapes == [(8, 8), (8, 8)]
    assert_near(model(IDS).full_tensor(), plain(IDS))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("empty_first", [False, True])
@pytest.mark.parametrize("way", ["copy", "assign", "dcp"])
def test_it_is_loaded_with_its_ties_and_unsaved_buffers(way, empty_first, tmp_path):
    model, plain = spread(on_meta(), {"tp": 2}), llama()
    placements = [x.placements for x in model.parameters()]
    if empty_first:
        model.to_empty(device="cpu")
    if way == "dcp":
        dcp.save(plain.state_dict(), checkpoint_id=tmp_path)
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    else:
        model.load_state_dict(plain.state_dict(), assign=way == "assign")
    assert model.lm_head.weight.is_set_to(model.model.embed_tokens.weight)
    assert [x.placements for x in model.parameters()][: len(placements)] == placements
    assert_near(model(IDS).logits.full_tensor(), plain(IDS).logits)


def test_it_takes_no_memory_and_cannot_be_read_until_it_has_values(tmp_path):
    with dt.trace() as trace:
        model = spread(on_meta(lambda: nn.Sequential(nn.Linear(1 << 20, 1 << 20))), {"tp": 2})
    assert not trace.operators
    for use in (
        lambda: model(torch.ones(1, 1 << 20)),
        lambda: copy.deepcopy(model)[0].bias.sum(),
        lambda: model.half()[0].bias.tolist(),
        lambda: model[0].bias.detach()[:2].zero_(),
        lambda: model[0].bias.detach().add_(1),
        lambda: model[0].bias.redistribute(),
        lambda: torch.save(model.state_dict(), io.BytesIO()),
    ):
        with pytest.raises(dt.DTorchError, match="meta device, and has no values"):
            use()
    with pytest.raises(RuntimeError):
        model[0].bias.detach().copy_(torch.ones(3))
    assert not model[0].bias.has_values


def test_a_weight_that_the_state_lacks_still_has_no_values():
    model, state = spread(on_meta()), llama().state_dict()
    del state["model.norm.weight"]
    model.load_state_dict(state, strict=False)
    with pytest.raises(dt.DTorchError, match="has no values"):
        model(IDS)
