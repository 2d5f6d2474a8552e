"""`from_pretrained` against the model's own library."""

import json
import pickle
import random

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import diffusion
import dtorch_core as dt
import dtorch_models as dm
from dtorch_models._checkpoint import sources as _loading_sources
from dtorch_models._checkpoint.deferred import Deferred
from dtorch_models._checkpoint.read_operator import ReadWeightParam
from pipelined import MODELS, TEXT, assert_same, filled, llama, named_mesh

pytestmark = pytest.mark.filterwarnings("error:all of .* passed through")


def saved(name, folder, **options):
    model = filled(MODELS[name][0])
    model.save_pretrained(folder, **options)
    return model


def edit(path, change):
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


def assert_loaded(model, plain):
    assert type(model) is type(plain)
    assert not model.training
    assert all(isinstance(x, dt.Tensor) for x in (*model.parameters(), *model.buffers()))
    assert_close(dm.full_state_dict(model), dict(plain.state_dict()), rtol=0, atol=0)
    assert_close(dm.full_state_dict(dict(model.named_buffers())), dict(plain.named_buffers()), rtol=0, atol=0)
    assert [(name, x.requires_grad) for name, x in model.named_parameters()] == [
        (name, x.requires_grad) for name, x in plain.named_parameters()
    ]


@pytest.mark.parametrize(
    ("name", "sizes", "dtype"),
    [
        ("tied", {"tp": 4}, torch.bfloat16),  # more devices than KV heads
        ("gpt2", {"tp": 3}, "auto"),  # a fused QKV weight
        ("mixtral", {"tp": 2, "pp": 2}, torch.float64),  # experts that are stacked on loading
        ("t5", {"pp": 2}, torch.float16),  # some layers stay in float32
        ("vit", {"dp": 2, "tp": 2}, None),  # renamed keys
        ("resnet", {"pp": 2}, None),  # integer buffers
    ],
)
def test_it_loads_what_transformers_loads_and_saves_it_again(name, sizes, dtype, tmp_path):
    cls = type(saved(name, tmp_path / "first", max_shard_size=4000))
    plain = cls.from_pretrained(tmp_path / "first", dtype=dtype)
    with dt.trace() as trace:
        model = dm.from_pretrained(tmp_path / "first", named_mesh(**sizes), dtype=dtype)
    assert not trace.collectives  # nothing is scattered from the controller
    assert_loaded(model, plain)
    assert model.config.to_dict() == plain.config.to_dict()

    model.save_pretrained(tmp_path / "ours")
    plain.save_pretrained(tmp_path / "theirs")
    ours, theirs = ({path.name: path for path in (tmp_path / each).iterdir()} for each in ("ours", "theirs"))
    assert ours.keys() == theirs.keys()
    assert ours["config.json"].read_text() == theirs["config.json"].read_text()
    assert_close(load_file(ours["model.safetensors"]), load_file(theirs["model.safetensors"]), rtol=0, atol=0)


def test_each_element_is_read_once_by_the_device_that_holds_it(tmp_path, monkeypatch):
    saved("mixtral", tmp_path)
    read, fill = [], _loading_sources.InFile.fill
    monkeypatch.setattr(
        _loading_sources.InFile,
        "fill",
        lambda self, out, *rest: (read.append(out.numel()), fill(self, out, *rest)),
    )
    model = dm.from_pretrained(tmp_path, named_mesh(tp=2, pp=2))
    assert sum(read) == sum(torch.Size(shape).numel() for p in model.parameters() for shape in p.local_shapes)


def test_weights_outlive_their_file_and_generation_follows_the_checkpoint(tmp_path, capsys):
    plain = filled(llama)
    plain.generation_config.update(max_new_tokens=3, repetition_penalty=3.0)
    plain.save_pretrained(tmp_path)
    capsys.readouterr()
    model = dm.from_pretrained(tmp_path, named_mesh(pp=2), micro_batches=2, attn_implementation="eager")
    assert "Loading weights: 100%" in capsys.readouterr().err
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    assert model.config._attn_implementation == "eager"
    assert model.name_or_path == str(tmp_path)
    assert model.generate(**TEXT).tolist() == plain.generate(**TEXT).tolist()


@pytest.mark.parametrize("alike", [True, False])
def test_a_tied_weight_that_is_stored_twice_is_tied_only_if_equal(alike, tmp_path):
    cls = type(saved("tied", tmp_path))
    edit(
        tmp_path / "model.safetensors",
        lambda x: x.update({"lm_head.weight": x["model.embed_tokens.weight"] + (not alike)}),
    )
    with torch.inference_mode():
        model = dm.from_pretrained(tmp_path, named_mesh(tp=2))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == alike
    assert_loaded(model, cls.from_pretrained(tmp_path))


def test_a_new_head_needs_strict_off(tmp_path):
    plain = saved("llama", tmp_path)
    options = {"model_class": transformers.AutoModelForSequenceClassification, "num_labels": 3}
    with pytest.raises(dt.InputError, match=r"lacks score\.weight"):
        dm.from_pretrained(tmp_path, named_mesh(tp=2), **options)
    model = dm.from_pretrained(tmp_path, named_mesh(tp=2), strict=False, **options)
    assert model.score.weight.shape == (3, 16)
    assert 0 < model.score.weight.abs().max() < 1
    assert_same(model.model(**TEXT).last_hidden_state, plain.model(**TEXT).last_hidden_state)


def test_a_weight_that_the_class_lets_be_absent_is_initialised(tmp_path, monkeypatch):
    cls = type(saved("llama", tmp_path))
    edit(tmp_path / "model.safetensors", lambda x: x.pop("model.norm.weight"))
    monkeypatch.setattr(cls, "_keys_to_ignore_on_load_missing", ["model.norm"])
    assert dm.from_pretrained(tmp_path, named_mesh(dp=2)).model.norm.weight.tolist() == [1] * 16


def test_a_pickled_checkpoint_loads_with_a_warning(tmp_path):
    plain = saved("llama", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(plain.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.warns(UserWarning, match="passed through this process's memory, since it has no safetensors"):
        assert_loaded(dm.from_pretrained(tmp_path, named_mesh(tp=2)), plain)


def test_the_meta_executor_reads_only_headers(tmp_path):
    saved("llama", tmp_path)
    dt.init("meta")
    model = dm.from_pretrained(tmp_path, named_mesh(tp=2, pp=2), micro_batches=2)
    assert model(TEXT["input_ids"]).logits.shape == (5, 5, 37)


def test_diffusers_models_load_and_save(tmp_path):
    pipeline = diffusion.sd3_pipeline(num_layers=3)
    pipeline.save_pretrained(tmp_path / "first", max_shard_size=50_000)
    mesh = named_mesh(tp=2, pp=2)
    with pytest.raises(dt.InputError, match='subfolder="transformer"'):
        dm.from_pretrained(tmp_path / "first", mesh)
    options = {"subfolder": "transformer", "dtype": torch.bfloat16, "model_class": diffusers.AutoModel}
    half = dm.from_pretrained(tmp_path / "first", mesh, **options)
    assert {p.dtype for p in half.parameters()} == {torch.bfloat16}
    plain, pipeline.transformer = (
        pipeline.transformer,
        dm.from_pretrained(tmp_path / "first/transformer", mesh),
    )
    assert_loaded(pipeline.transformer, plain)
    pipeline.save_pretrained(tmp_path / "second", variant="new", max_shard_size=50_000)
    again = type(plain).from_pretrained(tmp_path / "second/transformer", variant="new")
    assert_close(again.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert_loaded(dm.from_pretrained(tmp_path / "second/transformer", mesh, variant="new"), plain)

    pipeline.vae.save_pretrained(tmp_path / "vae")
    edit(tmp_path / "vae/diffusion_pytorch_model.safetensors", lambda x: x.pop("decoder.conv_in.bias"))
    with pytest.raises(dt.InputError, match=r"lacks decoder\.conv_in\.bias"):
        dm.from_pretrained(tmp_path / "vae", mesh)


EXPERT = "model.layers.1.block_sparse_moe.experts.2.w1.weight"
NORM, EMBEDDING = "model.norm.weight", "model.embed_tokens.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.pop(NORM), f"lacks {NORM}"),
        (lambda x: x.update({NORM: torch.ones(3)}), rf"{NORM} is \(3,\) and should be \(16,\)"),
        (lambda x: x.pop(EMBEDDING), f"lacks {EMBEDDING}"),
        (lambda x: x.clear() or x.update(other=torch.ones(1)), r"lacks lm_head.* and \d+ more"),
        (lambda x: x.pop(EXPERT), f"lacks {EXPERT}"),
        (lambda x: x.pop(EXPERT.replace("w1", "w2")), f"lacks {EXPERT.replace('w1', 'w2')}"),
        (lambda x: x.update({EXPERT: torch.ones(2, 2)}), rf"{EXPERT} is \(2, 2\) and should be \(24, 16\)"),
    ],
)
def test_a_missing_key_or_wrong_shape_is_named(change, message, tmp_path):
    saved("mixtral", tmp_path)
    edit(tmp_path / "model.safetensors", change)
    with pytest.raises(dt.InputError, match=message):
        dm.from_pretrained(tmp_path, named_mesh(tp=2))


def test_a_damaged_file_is_named(tmp_path):
    saved("llama", tmp_path, max_shard_size=10_000)
    index = tmp_path / "model.safetensors.index.json"
    files = json.loads(index.read_text())["weight_map"]
    shard = tmp_path / files[NORM]

    def refused(message, folder=tmp_path):
        with pytest.raises(dt.InputError, match=message):
            dm.from_pretrained(folder, named_mesh(tp=2))

    edit(shard, lambda x: x.pop(NORM))
    refused(f"{shard.name} lacks {NORM}")
    content = shard.read_bytes()
    for length in (len(content) - 1, 20, 0):
        shard.write_bytes(content[:length])
        refused(f"{shard.name} is truncated")
    shard.unlink()
    refused(f"lacks the file {shard.name}")
    index.write_text(json.dumps({"weight_map": {NORM: "../other.safetensors"}}))
    refused("outside its folder")
    index.write_text("{")
    refused(f"{index.name} is truncated")
    (tmp_path / "config.json").unlink()
    refused(r"has no config\.json")
    for folder in (tmp_path / "absent", "no/such/folder", ""):
        refused("there is no folder", folder)
    refused("is a file: give the folder", index)


@pytest.mark.parametrize("library", ["transformers", "diffusers"])
def test_a_damaged_pickled_checkpoint_is_named(library, tmp_path):
    if library == "transformers":
        model, path = llama(), tmp_path / "pytorch_model.bin"
        model.config.save_pretrained(tmp_path)
    else:
        model, path = diffusion.sd3_pipeline().transformer, tmp_path / "diffusion_pytorch_model.bin"
        model.save_config(tmp_path)

    def refused(message):
        with pytest.raises(dt.InputError, match=message):
            dm.from_pretrained(tmp_path, named_mesh(tp=2))

    refused(f"has no .* or {path.name}")
    *_, key = model.state_dict()
    torch.save(model.state_dict() | {key: torch.ones(3)}, path)
    refused(rf"{key} is \(3,\) and should be")
    for length in (999, 0):
        path.write_bytes(path.read_bytes()[:length])
        refused(f"{path.name} is truncated")


def test_a_file_that_changes_while_loading_is_named(tmp_path, monkeypatch):
    saved("llama", tmp_path)

    def then_change(path):
        sources = _loading_sources.file_sources(path)
        edit(path, lambda x: x.update({key: value.double() for key, value in x.items()}))
        return sources

    monkeypatch.setattr("dtorch_models._checkpoint.files.file_sources", then_change)
    with pytest.raises(dt.WorkerError, match=r"model\.safetensors does not hold .* has changed"):
        dm.from_pretrained(tmp_path, named_mesh(tp=2))
    dt.synchronize()


STEPS = [
    lambda x: x.transpose(0, -1),
    lambda x: x[1:],
    lambda x: x[..., ::2],
    lambda x: x[None],
    lambda x: x.unbind(-1)[-1] if x.ndim > 1 and x.numel() else x,
    lambda x: x.chunk(2, -1)[-1].contiguous(),
    lambda x: x.reshape(-1),
    lambda x: x.flip(0),
    lambda x: x.bfloat16(),
    lambda x: x.float(),
    lambda x: x.repeat_interleave(2, 0),
    lambda x: x.expand(2, *x.shape),
    lambda x: torch.stack([x, -x], 1),
    lambda x: torch.cat([x, x[..., :1], x.flip(-1)], -1),
    lambda x: x.index_select(0, torch.arange(len(x)).flip(0)),
]


def test_any_chain_of_conversions_is_read_right_on_any_layout(tmp_path):
    values, mesh, choose = torch.randn(4, 3, 6), named_mesh(dp=2, tp=2), random.Random(0)
    save_file({"x": values}, tmp_path / "file")
    for _ in range(150):
        plain, deferred = values, Deferred(_loading_sources.file_sources(str(tmp_path / "file"))["x"])
        for step in choose.choices(STEPS, k=4):
            plain, deferred = step(plain), step(deferred)
        if not isinstance(deferred, Deferred):  # a plain tensor was mixed in
            assert_close(deferred, plain, rtol=0, atol=0)
            continue
        first, second = choose.choices(range(plain.ndim), k=2)
        placements = [dt.Shard(first, groups=2 - plain.shape[first] % 2), dt.Shard(second)]
        target = dt.empty(tuple(plain.shape), dtype=plain.dtype, device_mesh=mesh, placements=placements)
        with dt.strict():
            dt.call(pickle.loads(pickle.dumps(ReadWeightParam(deferred.source))), target).result()
        assert_close(target.full_tensor(), plain, rtol=0, atol=0)
