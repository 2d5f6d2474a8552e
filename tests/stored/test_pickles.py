"""Pickles open in every later release. `stored_objects.py` says how 6dabb63 wrote the archive."""

import copy
import importlib
import io
import pickle
import pickletools
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dtorch_core as dt
import dtorch_models as dm
from stored_objects import IDS, MODELS, Model, distributed, mesh_of, saved, trained, values

HERE = Path(__file__).parent
ARCHIVE = HERE / "6dabb63.zip"


def released(name):
    with zipfile.ZipFile(ARCHIVE) as archive:
        data = archive.read(name)
    return torch.load(io.BytesIO(data), weights_only=False) if name.endswith(".pt") else pickle.loads(data)


def dtorch_names(value):
    strings = [each for _, each, _ in pickletools.genops(pickle.dumps(value)) if isinstance(each, str)]
    return {each for each in strings if "dtorch" in each}


def structure(model):
    """Each module's attributes, with the size of each table of hooks."""
    return [
        {name: len(value) if "hooks" in name else None for name, value in vars(module).items()}
        for module in model.modules()
    ]


def check_model(model, plain, name, tmp_path):
    assert_close(model(IDS), plain(IDS))
    assert type(model(IDS)) is torch.Tensor
    model.save_pretrained(tmp_path)
    assert_close(torch.load(tmp_path / "weights.pt"), plain.state_dict())
    dims, _, micro_batches = MODELS[name]
    dm.parallelize(model, mesh_of(dims), example_inputs=IDS, micro_batches=micro_batches)
    assert_close(model(IDS).full_tensor(), plain(IDS))
    again = pickle.loads(pickle.dumps(model))
    again.handle.remove()
    plain.handle.remove()
    assert_close(again(IDS), plain(IDS))


@pytest.mark.filterwarnings("ignore:.*without micro-batches")
@pytest.mark.parametrize("name", MODELS)
def test_a_released_model_loads_as_the_plain_one(name, tmp_path):
    kv_heads = MODELS[name][1]
    model, plain = released(f"{name}.pt"), Model(kv_heads)
    if kv_heads == 1:
        assert dtorch_names(model) == {"dtorch_models._released"}  # the hooks that repeat the KV head
    else:
        assert structure(model) == structure(plain)
    check_model(model, plain, name, tmp_path)


def test_a_new_hook_does_not_replace_one_that_repeats_kv_heads(monkeypatch):
    block, x = released("block.pickle"), torch.randn(2, 3, 8)
    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", 0)
    for _ in range(1000):
        block.k.register_forward_hook(lambda *args: None)
    assert_close(block(x), Model(1).layers[1](x))


def test_a_released_denoiser_loads():
    assert_close(released("denoiser.pickle")(IDS), Model(2)(IDS))


def test_released_training_goes_on():
    stored, plain = released("trained.pt"), trained(Model(2))
    assert_close(stored["state"]["state"], plain["state"]["state"])
    for each in stored, plain:
        each["optimizer"].zero_grad()
        each["model"](IDS).square().mean().backward()
        each["optimizer"].step()
    assert_close(stored["model"].state_dict(), plain["model"].state_dict())


def test_released_public_objects_load():
    assert released("values.pickle") == values()
    divergence = released("divergence.pickle")
    assert type(divergence) is dm.Divergence and torch.equal(divergence.expected, IDS)
    captured, x = released("captured.pickle"), dt.ones(2, device_mesh=mesh_of({"tp": 2}))
    assert [captured(x).tolist() for _ in range(4)] == [[2, 2]] * 4 and captured.replays
    plan = released("plan with one KV head.pickle")
    assert pickle.loads(pickle.dumps(plan)) == plan and "layers.*.k" in repr(plan)
    model = dm.parallelize(Model(1), mesh_of({"tp": 2}), plan=plan, example_inputs=IDS)
    assert_close(model(IDS).full_tensor(), Model(1)(IDS))


@pytest.mark.parametrize(
    "program",
    [
        f"assert pickle.loads(zipfile.ZipFile({str(ARCHIVE)!r}).read('values.pickle'))['plan'].devices == 2",
        "import dtorch_models; assert not {'torch', 'dtorch_models._released'} & sys.modules.keys()",
    ],
    ids=["loading needs no import", "importing loads no migration"],
)
def test_in_a_new_process(program):
    subprocess.run([sys.executable, "-c", f"import pickle, sys, zipfile; {program}"], check=True)


@pytest.mark.parametrize(
    "name", ["dtorch_models._absent", "dtorch_core._client.absent", "dtorch_testing._absent"]
)
def test_other_missing_modules_stay_missing(name):
    with pytest.raises(ModuleNotFoundError, match=name):
        importlib.import_module(name)


def test_every_name_that_a_pickle_may_hold_is_listed_and_resolves():
    """To move one, keep its line, add the new one, and add its old module to `MOVED` in `_released.py`."""
    listed = {tuple(line.split()) for line in (HERE / "names.txt").read_text().splitlines()}
    public = [getattr(package, name) for package in (dt, dm) for name in package.__all__]
    assert {(x.__module__, x.__qualname__) for x in public if hasattr(x, "__qualname__")} <= listed
    for module, name in listed:
        assert getattr(importlib.import_module(module), name).__name__ == name
    objects = [values(), mesh_of({"TP": 2}), dt.capture(torch.add)]
    held = {each for op, each, _ in pickletools.genops(pickle.dumps(objects, 2)) if op.name == "GLOBAL"}
    assert {tuple(each.split()) for each in held if each.startswith("dtorch")} <= listed


@pytest.mark.filterwarnings("ignore:.*without micro-batches")
@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_pickled_as_the_plain_one(name, tmp_path):
    model, plain = distributed(name), Model(MODELS[name][1])
    model(IDS)
    before = structure(model)
    loaded = torch.load(io.BytesIO(saved(model)), weights_only=False)
    assert not dtorch_names(model)
    assert structure(loaded) == structure(plain)
    twin = copy.deepcopy(model)
    for each in model, copy.copy(model), twin:
        assert structure(each) == before
        assert_close(each(IDS).full_tensor(), plain(IDS))
    assert not dtorch_names(twin)
    twin.handle.remove()
    assert len(twin.layers[0].o._forward_hooks) == len(model.layers[0].o._forward_hooks) - 1
    check_model(loaded, plain, name, tmp_path)


class Scaled(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Linear(4, 4))
        self.scale = nn.Parameter(torch.ones(4))


OTHERS = {
    "own __getstate__": lambda: nn.LSTM(4, 4, batch_first=True),
    "own __reduce__": lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4), nn.ReLU())),
    "encoder": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, 0, batch_first=True), 1),
    "own weights": Scaled,
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_kinds_of_module_are_pickled_as_plain_ones(name):
    plain, x = OTHERS[name](), torch.randn(2, 3, 4)
    model = dm.parallelize(copy.deepcopy(plain), mesh_of({"dp": 2}))
    assert not dtorch_names(model)
    assert_close(pickle.loads(pickle.dumps(model))(x), plain(x))


def test_a_captured_forward_is_pickled_as_the_plain_one_captured():
    model = distributed("pp with micro-batches")
    model.forward = dt.capture(model.forward)
    assert dtorch_names(model) == {"dtorch_core._capture.captured"}
    assert_close(pickle.loads(pickle.dumps(model))(IDS), Model(2)(IDS))


def test_the_handle_of_a_deleted_module_still_pickles():
    distributed("tp")
    handle = nn.ReLU().register_state_dict_pre_hook(print)
    assert pickle.loads(pickle.dumps(handle)).id == handle.id
