"""Options as people type them, and the limits on them."""

import json
import re
import subprocess
import sys

import pytest
import torch
import transformers

import dtorch_core as dt
import dtorch_models as dm
from dtorch_models._commands import options, progress

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.mark.parametrize("text", ["tp=2,dp=4,", "TP:2, DP:4", " tp = 2 dp = 4 ", "tp2;dp4"])
def test_meshes(text):
    assert options.parse_mesh(None, None, text) == {"tp": 2, "dp": 4}


def test_a_trailing_comma_after_one_dim():
    assert options.parse_mesh(None, None, "tp=2,") == {"tp": 2}


@pytest.mark.parametrize(
    ("text", "value"),
    [("80", 80e9), ("80GB", 80e9), (" 80 gb", 80e9), ("1GiB", 2**30), ("50GB/s", 50e9), ("400Gbps", 50e9)],
)
def test_sizes(text, value):
    assert options.parse_bytes(None, None, text) == value


@pytest.mark.parametrize(("dtype", "encoding"), [("BF16", "utf-8-sig"), ("auto", "utf-16")])
def test_plan_takes_them(dtorch, tmp_path, dtype, encoding):
    config = transformers.LlamaConfig(**SIZES, dtype="bfloat16").to_json_string()
    (tmp_path / "config.json").write_text(config, encoding)
    typed = ["--mesh", "TP:2,", "--dtype", dtype, "--memory", "40GB", "--work", " Prefill", "--seq", "1,024"]
    status, out, err = dtorch("plan", tmp_path, *typed, "--json")
    assert status == 0, err
    report = json.loads(out)
    assert (report["dtype"], report["memory_bytes"], report["work"]) == ("bfloat16", 40e9, "prefill")
    assert report["inputs"] == {"input_ids": [1, 1024]}


@pytest.mark.filterwarnings("ignore:--seq")
@pytest.mark.parametrize("work", ["forward", "decode"])
def test_plan_allocates_no_data_and_shows_progress(dtorch, tmp_path, monkeypatch, work):
    """The ids alone would take 8 TB, and the sliding window's mask far more."""
    monkeypatch.setattr(progress, "_SECONDS", 0.02)
    transformers.MistralConfig(**SIZES, num_key_value_heads=2, sliding_window=64).save_pretrained(tmp_path)
    sizes = ["--batch", 2**20, "--seq", 2**20, "--work", work]
    status, out, err = dtorch("plan", tmp_path, "--mesh", "dp=2", *sizes)
    assert status == 0 and "does NOT fit" in out, err
    assert re.search(r"\d s: .* dp=2", err)


def test_more_devices_than_have_work(dtorch, tmp_path):
    transformers.LlamaConfig(**SIZES).save_pretrained(tmp_path)
    status, _, err = dtorch("plan", tmp_path, "--devices", 16384)
    assert status == 1 and "gives all 16,384 devices work" in err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["generate", "--prompt", "a", "--mesh", "dp=1000"], "the most on one host is 256"),
        (["generate", "--prompt", b"caf\xe9"], "not valid UTF-8"),
        (["generate", "--prompt", "a", "--temperature", "nan"], "from 0 to"),
        (["plan", "--mesh", "tp=2"], "num_hidden_layers is 1,000,000"),
    ],
)
def test_refusals_are_one_line_and_need_no_torch(tmp_path, args, message):
    (tmp_path / "config.json").write_text('{"text_config": {"num_hidden_layers": 1000000}}')
    code = "import sys; sys.modules['torch'] = None; from dtorch_core.cli import main; main()"
    result = subprocess.run(
        [sys.executable, "-X", "utf8", "-c", code, *args, tmp_path], capture_output=True, text=True
    )
    assert result.returncode and re.fullmatch(f"Error: .*{message}.*\n", result.stderr)


def test_the_same_in_python(tmp_path):
    plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, vocab_size=8))
    plain.save_pretrained(tmp_path)
    mesh = dt.init_device_mesh(" CPU", (2,), mesh_dim_names=("TP",))
    weight = dm.from_pretrained(tmp_path, mesh, dtype="bf16").model.layers[0].mlp.up_proj.weight
    assert (weight.dtype, weight.placements) == (torch.bfloat16, (dt.Shard(0),))
    assert mesh.size("TP") == 2 and str(mesh.mesh_dim_names) == "('TP',)"
    assert dt.init_device_mesh("cpu", (1, 2), mesh_dim_names=("a", "A")).size("A") == 2


def test_a_mesh_past_the_limits():
    with pytest.raises(dt.DeviceError, match="the most on one host is 256"):
        dt.init_device_mesh("cpu", (100_000,))
    with pytest.raises(dt.InputError, match="the most is"):
        dt.init_device_mesh("cpu", (10**6, 10**6))
