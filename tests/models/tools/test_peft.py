"""PEFT's adapters: added before or after `parallelize`, saved, and loaded from their folder."""

import json
import shutil

import pytest
import transformers

import dtorch_core as dt
import dtorch_models as dm
from models.tools.jobs import (
    BATCHES,
    MESH,
    adamw,
    assert_near,
    assert_same,
    llama,
    lora,
    slow,
    spread,
    train,
    weights,
)
from pipelined import named_mesh

peft = pytest.importorskip("peft")
IDS = BATCHES[0]


def share(x):
    return max(part.numel() for part in x.local_tensors()) / x.numel()


@pytest.mark.parametrize("order", ["before", "after"])
def test_an_adapter_trains_and_is_saved_as_the_plain_one(order, tmp_path):
    plain = lora(llama())
    model = spread(lora(llama()), {"tp": 2}) if order == "before" else lora(spread(llama(), {"tp": 2}))
    assert all(isinstance(x, dt.Tensor) for x in model.parameters())
    for name, each in (("plain", plain), ("ours", model)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "README.md").write_text("My own words.")
        train(each, adamw(each), BATCHES[:2])
        each.save_pretrained(tmp_path / name)
    assert_near(*(peft.load_peft_weights(str(tmp_path / name)) for name in ("ours", "plain")))
    assert "My own words." in (tmp_path / "ours/README.md").read_text()


@pytest.mark.parametrize("sizes", [{"tp": 2}, MESH], ids=str)
@pytest.mark.parametrize("init", ["pissa", pytest.param("olora", marks=slow)])
def test_an_adapter_is_cut_out_of_a_sharded_weight(init, sizes):
    """The signs of the two factors are free, so their product is compared."""
    model = spread(llama(), sizes)
    before = model.model.layers[0].self_attn.q_proj.weight.placements
    found = []
    for each in (lora(llama(), init_lora_weights=init), lora(model, init_lora_weights=init)):
        layer = each.get_base_model().model.layers[0].self_attn.q_proj
        parts = each(IDS).logits, layer.base_layer.weight, layer.get_delta_weight("default")
        found.append([x.tolist() for x in parts])
    assert_near(found[1], found[0])
    assert layer.base_layer.weight.placements == before


@pytest.fixture
def folder(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    lora(base, modules_to_save=["norm"]).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.filterwarnings("error:all of")
@pytest.mark.parametrize("with_base", [False, True])
def test_from_pretrained_takes_an_adapters_folder(folder, with_base):
    if with_base:
        shutil.copytree(folder.parent / "base", folder, dirs_exist_ok=True)
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model = dm.from_pretrained(folder, named_mesh(tp=2))
    assert share(model.lm_head.weight) == 0.5
    assert_same(weights(model), weights(plain))
    assert_near(model(IDS).logits.full_tensor(), plain(IDS).logits)
    with dt.trace() as trace:
        model.save_pretrained(folder.parent / "again")
    assert sum(each.bytes for each in trace.collectives) < model.lm_head.weight.nbytes
    assert_same(*(peft.load_peft_weights(str(folder.parent / name)) for name in ("again", "adapter")))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"r": 2}, "size mismatch for.*lora_A"),
        ({"target_modules": ["q_proj", "v_proj"]}, "Missing.*v_proj.*Unexpected.*o_proj"),
        ({"base_model_name_or_path": None}, "names no base_model_name_or_path"),
        ({"base_model_name_or_path": "./absent"}, "there is no folder ./absent, which the adapter"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(folder, changes, cause):
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(dt.InputError, match=cause):
        dm.from_pretrained(folder, named_mesh(tp=2))
