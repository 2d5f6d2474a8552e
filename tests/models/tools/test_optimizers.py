"""A plain loop that stops and resumes, with `state_dict` and `load_state_dict`."""

import pytest
import torch
from torch import nn

import dtorch_core as dt
from dtorch_models._checkpoint.host_memory import MappedFiles
from models.tools.jobs import (
    BATCHES,
    MESH,
    OTHER_MESH,
    adamw,
    assert_near,
    assert_same,
    assert_state_placed,
    llama,
    spread,
    train,
    weights,
)


@pytest.mark.parametrize("fused", [False, True])
def test_a_resumed_loop_ends_as_an_unbroken_one(fused, tmp_path):
    model = spread(llama(attention_dropout=0.2))
    losses = train(model, optimizer := adamw(model, fused=fused), BATCHES[:2])
    torch.save((model.state_dict(), optimizer.state_dict(), torch.get_rng_state()), tmp_path / "saved")
    losses += train(model, optimizer, BATCHES[2:])
    assert_near(losses, train(plain := llama(attention_dropout=0.2), adamw(plain, fused=fused)))

    for sizes in (MESH, OTHER_MESH, None):
        resumed = spread(llama(1, attention_dropout=0.2), sizes)
        of_model, of_optimizer, rng = torch.load(tmp_path / "saved", mmap=True)
        resumed.load_state_dict(of_model)
        (optimizer := adamw(resumed, fused=fused)).load_state_dict(of_optimizer)
        if sizes:
            assert_state_placed(optimizer)
            assert not any(MappedFiles().holds(state["step"]) for state in optimizer.state.values())
        torch.set_rng_state(rng)
        train(resumed, optimizer, BATCHES[2:])
        (assert_same if sizes == MESH else assert_near)(weights(resumed), weights(model))


def test_the_state_of_another_layout_moves_with_no_model(mesh):
    first, second = (nn.Parameter(dt.ones(4, 6, device_mesh=mesh, placements=[dt.Shard(k)])) for k in (0, 1))
    first.grad, old, new = torch.ones_like(first), torch.optim.Adam([first]), torch.optim.Adam([second])
    old.step()
    new.load_state_dict(old.state_dict())
    assert_state_placed(new)
    assert new.state[second]["exp_avg"].tolist() == old.state[first]["exp_avg"].tolist()


def test_an_optimizer_refuses_a_state_that_does_not_fit():
    optimizer, wider, deeper = adamw(spread(llama())), llama(intermediate_size=8), llama(num_hidden_layers=2)
    train(wider, stepped := adamw(wider), BATCHES[:1])
    for other, cause in [
        (stepped, r"exp_avg of parameter 5 in group 0 is \(8, 16\) and should be \(24, 16\)"),
        (adamw(deeper), r"have \[20\] parameters, and should have \[11\]"),
        (torch.optim.SGD(wider.parameters()), "another kind of optimizer, which has no betas"),
    ]:
        with pytest.raises(dt.InputError, match=cause):
            optimizer.load_state_dict(other.state_dict())
        assert (optimizer.state, optimizer.param_groups[0]["lr"]) == ({}, 1e-2)


def test_a_model_refuses_a_state_that_does_not_fit():
    before = weights(model := spread(llama()))
    short = llama(1).state_dict()
    del short["model.norm.weight"]
    for state, strict, cause in [
        (llama(1, intermediate_size=8).state_dict(), False, r"up_proj.weight: it is \(8, 16\) and should be"),
        (llama(1, num_hidden_layers=2).state_dict(), True, "Unexpected key.*layers.1"),
        (short, True, "Missing key.*model.norm.weight"),
    ]:
        with pytest.raises(dt.InputError, match=cause):
            model.load_state_dict(state, strict)
        assert_same(weights(model), before)
    assert model.load_state_dict(short, strict=False).missing_keys == ["model.norm.weight"]


def test_what_torch_would_load_is_not_refused():
    def rename(module, state, prefix, *_):
        state[f"{prefix}weight"] = state.pop(f"{prefix}gamma")

    def build():
        return nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 2))

    model, state = spread(build()), dict(build().state_dict())
    model[0].register_load_state_dict_pre_hook(rename)
    model[2], state["0.gamma"] = None, state.pop("0.weight")
    del state["1.num_batches_tracked"]
    model.load_state_dict(state)
    assert_same(model[0].weight.full_tensor(), state["0.gamma"])


@pytest.mark.parametrize("name", ["buffers", "modules", "parameters"])
def test_a_plain_model_may_have_attributes_with_the_names_of_torchs_methods(name):
    spread(nn.Linear(2, 2))  # which wraps the methods
    model, state = nn.Linear(2, 2), nn.Linear(2, 2).state_dict()
    setattr(model, name, [])
    model.to_empty(device="cpu").load_state_dict(state)
    assert_same(model.state_dict(), state)
