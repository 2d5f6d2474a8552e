"""Modules, copies and files."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file, save_model
from torch import nn
from torch.testing import assert_close

import dtorch_core as dt
import dtorch_models as dm
from same_answer import agree, ar, whole


def tied(place=lambda x: x):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6))
    model[0].weight = model[1].weight = nn.Parameter(place(model[0].weight.detach()))
    model[1].bias = nn.Parameter(place(model[1].bias.detach()))
    model.register_buffer("steps", place(torch.tensor([3, 4])))
    return model


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def test_a_parameter_is_a_distributed_leaf(place):
    x = place(ar(4, 2))
    parameter = nn.Parameter(x)
    assert isinstance(parameter, nn.Parameter)
    assert (parameter.placements, parameter.is_leaf, parameter.requires_grad) == (x.placements, True, True)
    x.add_(1)
    assert torch.equal(parameter.full_tensor(), ar(4, 2) + 1)


def test_module_to_converts_the_values_and_keeps_the_parameters(place):
    model, ids = tied(place), torch.tensor([1, 5])
    before = list(model.parameters())
    model(ids).sum().backward()
    model.to(torch.float64)
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    assert {x.full_tensor().dtype for p in before for x in (p, p.grad)} == {torch.float64}
    assert_close(model(ids).full_tensor(), tied().double()(ids))


def test_assigning_data(place):
    def program(x, y):
        old = x[0]
        x.data = y[1:]
        x.add_(1)
        y.data = ar(3)
        return old

    agree(place, program, ar(4, 2), -ar(3, 3))


def test_distributed_data_moves_a_plain_parameter_and_no_other_tensor(shard):
    plain, parameter = ar(4), nn.Parameter(ar(4))
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        plain.data = shard(-ar(4))
    assert plain.tolist() == [0, 1, 2, 3]
    parameter.data = ar(4) * 2
    assert type(parameter) is nn.Parameter
    parameter.data = value = shard(-ar(4))
    parameter.square().sum().backward()
    assert isinstance(parameter, nn.Parameter)
    assert (parameter.grad.placements, parameter.grad.tolist()) == (value.placements, [0, -2, -4, -6])


def test_state_dicts_load_in_both_directions(place):
    model, other = tied(place), tied()
    placements = model[0].weight.placements
    model.state_dict()["1.bias"].add_(1)
    other.load_state_dict(model.state_dict())
    assert_close(other[1].bias, tied()[1].bias + 1)
    model.load_state_dict({name: value * 2 for name, value in other.state_dict().items()})
    assert_close(whole(model.state_dict()), {name: value * 2 for name, value in other.state_dict().items()})
    assert model[0].weight.placements == placements
    other.load_state_dict(model.state_dict(), assign=True)
    assert isinstance(other[1].bias, dt.Tensor)


def test_a_deep_copy_is_distributed_tied_and_independent(place):
    model = tied(place)
    model[1].bias.note = ["kept"]
    twin = copy.deepcopy(model)
    assert twin[0].weight is twin[1].weight
    assert isinstance(twin[1].bias, nn.Parameter)
    assert twin[1].bias.placements == model[1].bias.placements
    assert not hasattr(twin[1].bias, "note")  # torch copies only a parameter's values
    nn.init.zeros_(model[0].weight)
    assert_close(whole(twin.state_dict()), tied().state_dict())


def test_copies_share_storages_as_in_torch(place):
    def program(x):
        base, view = copy.deepcopy((x, x[1:, ::2]))
        view.neg_()
        copy.copy(x).add_(1)
        return base, view

    agree(place, program, ar(4, 6))


def test_torch_save_writes_plain_tensors_that_stay_tied(place):
    model = tied(place)
    state = saved(model.state_dict())
    assert {type(value) for value in state.values()} == {torch.Tensor}
    assert_close(state, tied().state_dict())
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
    again = saved(model, weights_only=False)
    assert again[0].weight is again[1].weight
    assert type(saved(model[1].bias)) is nn.Parameter


def test_saved_views_share_and_later_saves_see_writes(place):
    def program(x):
        first = saved([x, x.t()[1:], x.conj(), x.real.clone()])
        first[1].zero_()
        held = x.__reduce_ex__(2)
        x.add_(1)
        return first[:2], first[3], saved(x), pickle.loads(pickle.dumps(x.imag)), saved(x.conj()), len(held)

    agree(place, program, ar(4, 3) * (1 + 1j))


def test_torch_save_holds_one_storage_at_a_time(shard):
    class Watched(io.BytesIO):
        def write(self, data):
            gathered.append(len(trace.collectives))
            return super().write(data)

    tensors, gathered = [shard(ar(64) + k) for k in range(3)], []
    with dt.trace() as trace:
        torch.save(tensors, file := Watched())
    assert sorted(set(gathered)) == [0, 1, 2, 3]
    assert_close(torch.load(io.BytesIO(file.getvalue())), whole(tensors))


@pytest.mark.parametrize("zipped", [True, False])
def test_each_format_keeps_classes_and_attributes(shard, zipped):
    parameter, noted = nn.Parameter(shard(ar(4))), shard(ar(4).to(torch.bfloat16))
    parameter.note = noted.note = "kept"
    torch.save(
        [parameter, noted, shard(ar(4))[:0]], file := io.BytesIO(), _use_new_zipfile_serialization=zipped
    )
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    assert [type(x) for x in loaded] == [nn.Parameter, torch.Tensor, torch.Tensor]
    assert [x.tolist() for x in loaded] == [[0, 1, 2, 3], [0, 1, 2, 3], []]
    assert loaded[0].note == loaded[1].note == "kept"


@pytest.fixture
def models():
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.5,
    )
    plain = transformers.LlamaForCausalLM(config).eval()
    mesh = dt.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    return plain, dm.parallelize(copy.deepcopy(plain), mesh)


def test_save_pretrained(models, tmp_path):
    plain, model = models
    twin = copy.deepcopy(model)
    nn.init.ones_(model.lm_head.weight)
    twin.save_pretrained(tmp_path / "ours")
    plain.save_pretrained(tmp_path / "theirs")
    assert_close(
        *[load_file(tmp_path / name / "model.safetensors") for name in ("ours", "theirs")], rtol=0, atol=0
    )
    gc.disable()
    try:
        alive = weakref.ref(twin)
        del twin
        assert alive() is None
    finally:
        gc.enable()


def test_safetensors_takes_a_state_dict_and_a_tied_model(models, tmp_path):
    plain, model = models
    for state in (dm.full_state_dict(model.model), model.model.state_dict()):
        save_file(state, tmp_path / "weights")
        assert_close(load_file(tmp_path / "weights"), dict(plain.model.state_dict()), rtol=0, atol=0)
    for name, each in (("theirs", plain), ("ours", model)):
        save_model(each, tmp_path / name)
    assert_close(load_file(tmp_path / "ours"), load_file(tmp_path / "theirs"), rtol=0, atol=0)


def test_a_static_cache_gives_the_same_tokens(models):
    options = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": "static", "pad_token_id": 0}
    plain, model = (each.generate(torch.tensor([[3, 9, 4]]), **options).tolist() for each in models)
    assert model == plain
    assert len(set(plain[0][3:])) > 1
