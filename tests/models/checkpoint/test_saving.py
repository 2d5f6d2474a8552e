"""`save_pretrained` of a distributed model, over an earlier checkpoint and when cut short."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

import dtorch_core as dt
import dtorch_models as dm
from pipelined import llama, named_mesh, pair

ONE_FILE, SHARDS = "1GB", 6000


@pytest.fixture
def models():
    """A plain model, and a distributed one in which every weight differs from it."""
    plain, model = pair(lambda: llama(num_hidden_layers=2, tie_word_embeddings=True), tp=2, pp=2)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 1
    return plain, model


def weights(folder, **options):
    return dict(transformers.LlamaForCausalLM.from_pretrained(folder, **options).state_dict())


def fail_at(patch, owner, name, number):
    calls, function = count(), getattr(owner, name)

    def failing(*args, **kwargs):
        if next(calls) == number:
            raise KeyboardInterrupt
        return function(*args, **kwargs)

    patch.setattr(owner, name, failing)


def test_an_interrupted_save_changes_no_file(models, tmp_path, monkeypatch):
    plain, model = models
    plain.save_pretrained(tmp_path, max_shard_size=SHARDS)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    fail_at(monkeypatch, dt.Tensor, "full_tensor", 15)
    with pytest.raises(KeyboardInterrupt):
        model.save_pretrained(tmp_path, max_shard_size=SHARDS)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(("first", "second"), [(SHARDS, SHARDS), (ONE_FILE, SHARDS), (SHARDS, ONE_FILE)])
def test_the_folder_always_holds_one_whole_model(models, first, second, tmp_path, monkeypatch):
    plain, model = models
    states, seen = [dict(plain.state_dict()), dm.full_state_dict(model)], set()
    plain.save_pretrained(tmp_path, max_shard_size=first)
    (tmp_path / "tokenizer.json").write_text("{}")
    replace = os.replace

    def look_then_replace(*paths):
        found = weights(tmp_path)
        new = not torch.equal(found["lm_head.weight"], plain.lm_head.weight)
        assert_close(found, states[new], rtol=0, atol=0)
        seen.add(new)
        replace(*paths)

    monkeypatch.setattr(os, "replace", look_then_replace)
    model.save_pretrained(tmp_path, max_shard_size=second)
    assert False in seen
    assert_close(weights(tmp_path), states[1], rtol=0, atol=0)
    keys = [key for path in tmp_path.glob("*.safetensors") for key in load_file(path)]
    assert len(keys) == len(list(plain.parameters()))  # no stale file is left
    assert (tmp_path / "tokenizer.json").exists()
    assert (tmp_path / "model.safetensors.index.json").exists() == (second == SHARDS)


def test_a_model_is_saved_over_the_files_that_it_came_from(models, tmp_path, monkeypatch):
    monkeypatch.setattr("dtorch_models._checkpoint.sources._BLOCK_ELEMENTS", 100)
    plain, _ = models
    plain.save_pretrained(tmp_path, max_shard_size=SHARDS)
    model = dm.from_pretrained(tmp_path, named_mesh(tp=4))
    for _ in range(2):
        model.save_pretrained(save_directory=tmp_path, max_shard_size=SHARDS)
        assert_close(weights(tmp_path), dict(plain.state_dict()), rtol=0, atol=0)


def test_saves_into_one_folder_take_turns(models, tmp_path):
    def save(variant):
        models[1].save_pretrained(tmp_path, variant=variant, max_shard_size=SHARDS)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(save, "abba"))
    for variant in "ab":
        assert_close(weights(tmp_path, variant=variant), dm.full_state_dict(models[1]), rtol=0, atol=0)


def test_a_model_inside_the_distributed_one_is_saved(tmp_path):
    plain, model = pair(lambda: torch.nn.ModuleDict({"inner": llama(num_hidden_layers=2)}), pp=2)
    model.inner.save_pretrained(tmp_path)
    assert_close(weights(tmp_path), dict(plain.inner.state_dict()), rtol=0, atol=0)
    model.inner.model.save_pretrained(tmp_path)
    backbone = transformers.AutoModel.from_pretrained(tmp_path)
    assert_close(backbone.state_dict(), plain.inner.model.state_dict(), rtol=0, atol=0)


def test_bad_arguments_are_refused(models, tmp_path):
    (tmp_path / "file").write_text("mine")
    for name in ("file", "file/inner"):
        with pytest.raises(dt.InputError, match="not a folder"):
            models[1].save_pretrained(tmp_path / name)
    for name, value in [("max_shard_size", "large"), ("max_shard_size", None), ("variant", "../other")]:
        with pytest.raises(dt.InputError, match=name):
            models[1].save_pretrained(tmp_path, **{name: value})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
