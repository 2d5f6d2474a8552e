import json
import math
import re
import subprocess
import sys
from collections import Counter
from functools import partial

import pytest
import torch
import transformers

import dtorch_core as dt
import dtorch_models as dm
from dtorch_ops_system import memory_stats

SMOL = "HuggingFaceTB/SmolLM2-135M"
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 128,
}


@pytest.fixture
def plan(dtorch):
    return partial(dtorch, "plan")


@pytest.fixture
def report(plan):
    def run(*args):
        status, out, err = plan(*args, "--json")
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.fixture
def small(tmp_path):
    transformers.LlamaConfig(**SMALL).save_pretrained(tmp_path)
    return tmp_path


def column(report, name):
    return [device[name] for device in report["devices"]]


def held(tensors, count):
    totals = [0] * count
    for x in tensors:
        for device, shape in zip(x.device_mesh.devices, x.local_shapes, strict=True):
            totals[device.id] += math.prod(shape) * x.element_size()
    return totals


def moved(pairs):
    totals = Counter()
    for kind, count, size in pairs:
        totals.update({(kind, "count"): count, (kind, "bytes"): size})
    return totals


@pytest.mark.parametrize(("text", "batch"), [("tp=2", 1), ("dp=2,pp=2,tp=2", 2)])
def test_smollm2_agrees_with_a_real_run(report, text, batch):
    planned = report(SMOL, "--mesh", text, "--batch", batch, "--seq", 64, "--dtype", "float32")
    mesh = dt.init_device_mesh("cpu", tuple(planned["mesh"].values()), mesh_dim_names=tuple(planned["mesh"]))
    plain = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    model = dm.parallelize(plain, mesh)  # dm.from_pretrained would hold its weights narrow, as no GPU does
    memory_stats(mesh, reset_peak=True)
    with torch.no_grad(), dt.trace() as trace:
        output = model(torch.arange(batch * 64).view(batch, 64))
    peaks = [stats.peak_allocated for stats in memory_stats(mesh)]

    (cache,) = [value for value in output.values() if isinstance(value, transformers.Cache)]
    cached = [x for layer in cache.layers for x in (layer.keys, layer.values)]
    assert column(planned, "weight_bytes") == held(model.parameters(), mesh.size())
    assert column(planned, "kv_cache_bytes") == held(cached, mesh.size())
    assert moved((row["kind"], row["count"], row["bytes"]) for row in planned["collectives"]) == moved(
        (record.kind, 1, record.bytes) for record in trace.collectives
    )
    assert planned["flops"] == trace.flops
    assert not [record for record in trace.collectives if "dtorch_models" in record.location]
    print(text, [round(a / b, 4) for a, b in zip(column(planned, "peak_bytes"), peaks, strict=True)])
    assert column(planned, "peak_bytes") == pytest.approx(peaks, rel=0.1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of resident memory from /proc")
def test_a_70b_model_is_sized_on_64_devices_in_under_2_gb(tmp_path):
    transformers.LlamaConfig(
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
        vocab_size=128256,
        dtype="bfloat16",
    ).save_pretrained(tmp_path)
    script = (
        "import atexit, sys; from dtorch_core.cli import main\n"
        "atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr)); main()"
    )
    args = "plan", tmp_path / "config.json", "--mesh", "dp=4,pp=2,tp=8", "--batch", "4", "--json"
    result = subprocess.run([sys.executable, "-c", script, *args], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    planned = json.loads(result.stdout)
    assert int(re.search(r"VmHWM:\s*(\d+) kB", result.stderr)[1]) * 1024 < 2e9
    assert (planned["parameters"], planned["fits"]) == (70_553_706_496, True)
    assert column(planned, "weight_bytes") == pytest.approx([2 * planned["parameters"] / 16] * 64, rel=0.01)
    assert column(planned, "kv_cache_bytes") == [40 * 2 * 2048 * 128 * 2] * 64
    assert sum(column(planned, "flops")) == pytest.approx(planned["flops"], rel=0.001)
    assert planned["flops"] == pytest.approx(2 * planned["parameters"] * 4 * 2048, rel=0.05)


def test_the_text_shows_devices_collectives_and_an_estimate(plan, small):
    status, out, _ = plan(small, "--mesh", "tp=2,pp=2", "--gpu", "A100")
    assert status == 0
    assert re.search(r"^2 at pp=1 +[\d.]+ kB +[\d.]+ [kM]B +[\d.]+ MB +yes +[\d.]+ GFLOP$", out, re.MULTILINE)
    assert re.search(r"^all_reduce +tp +9 +[\d.]+ MB$", out, re.MULTILINE)
    assert "It fits in 80 GB" in out and "Estimated time: " in out
    assert "does NOT fit in 1 MB" in plan(small, "--mesh", "tp=1", "--memory", 0.001)[1]


def test_quantized_weights_take_less(report, small):
    pytest.importorskip("dtorch_ops_quantized")
    planned = report(small, "--mesh", "tp=1", "--seq", 8, "--quantize", "int8")
    assert planned["quantize"] == "int8"
    assert planned["parameters"] < column(planned, "weight_bytes")[0] < 1.5 * planned["parameters"]


def test_the_time_is_the_roofline(report, tmp_path):
    wide = {"hidden_size": 8192, "intermediate_size": 65536, "num_attention_heads": 64, "dtype": "bfloat16"}
    transformers.LlamaConfig(**SMALL | wide).save_pretrained(tmp_path)
    long = report(tmp_path, "--mesh", "tp=1")
    assert long["estimated_seconds"] == pytest.approx(long["flops"] / 989.4e12, rel=0.25)
    step = report(tmp_path, "--mesh", "tp=1", "--work", "decode", "--seq", 7, "--gpu", "h200")
    assert step["estimated_seconds"] == pytest.approx(2 * step["parameters"] / 4.8e12, rel=0.02)
    assert column(step, "kv_cache_bytes") == [4 * 2 * 2 * 8 * 128 * 2]

    def seconds(*args):
        return report(tmp_path, "--batch", 8, *args)["estimated_seconds"]

    assert seconds("--mesh", "pp=2", "--micro-batches", 4) / seconds("--mesh", "pp=2") == pytest.approx(
        5 / 8, 0.05
    )
    assert seconds("--mesh", "tp=2", "--host-size", 1) > seconds("--mesh", "tp=2")


def test_devices_ranks_the_meshes_that_fit(plan, report, small):
    args = small, "--devices", 4, "--batch", 2, "--seq", 4
    best = report(*args)
    meshes = [each["mesh"] for each in best["ranking"]]
    wanted = [{"tp": 4}, {"pp": 4}, {"pp": 2, "tp": 2}, {"dp": 2, "tp": 2}, {"dp": 2, "pp": 2}]
    wanted += [{"fsdp": 2, "tp": 2}, {"pp": 2, "fsdp": 2}]
    assert sorted(map(str, meshes)) == sorted(map(str, wanted))
    times = [each["estimated_seconds"] for each in best["ranking"]]
    assert times == sorted(times) and best["mesh"] == meshes[0]
    alone = report(small, "--mesh", "tp=4", "--batch", 2, "--seq", 4)
    assert alone in best["ranking"]

    tight = report(*args, "--memory", best["parameters"] * 4 * 0.4 / 1e9)
    assert 0 < len(tight["ranking"]) <= 5 and not any("dp" in each["mesh"] for each in tight["ranking"])
    assert "No mesh fits" in plan(*args, "--dims", "tp", "--memory", 1e-6)[1]
    assert "Mesh that fits" in plan(small, "--devices", 1)[1]


@pytest.mark.parametrize(
    ("config", "inputs"),
    [
        (transformers.BertConfig(**SMALL, architectures=["BertModel"]), {"input_ids": [2, 512]}),
        (transformers.MixtralConfig(**SMALL), {"input_ids": [2, 2048]}),
        (
            transformers.ViTConfig(**SMALL, architectures=["ViTModel"]),
            {"pixel_values": [2, 3, 224, 224]},
        ),
        (
            transformers.T5Config(d_model=64, num_layers=2, architectures=["T5ForConditionalGeneration"]),
            {"input_ids": [2, 2048], "decoder_input_ids": [2, 2048]},
        ),
    ],
    ids=["bert", "mixtral", "vit", "t5"],
)
def test_other_kinds_of_model(report, tmp_path, config, inputs):
    config.save_pretrained(tmp_path)
    planned = report(tmp_path, "--mesh", "tp=2", "--batch", 2)
    assert planned["inputs"] == inputs
    assert max(column(planned, "weight_bytes")) < 0.75 * 4 * planned["parameters"]


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (
            transformers.BartConfig(d_model=64, encoder_layers=1, decoder_layers=1),
            "BartForConditionalGeneration",
        ),
        (transformers.ViTConfig(**SMALL), "ViTModel"),
    ],
    ids=["bart", "vit"],
)
def test_a_config_that_names_no_class_gets_the_whole_model(report, tmp_path, config, name):
    config.save_pretrained(tmp_path)
    assert report(tmp_path, "--mesh", "pp=2", "--seq", 8)["class"] == name


def test_a_diffusers_model(report, tmp_path):
    pytest.importorskip("diffusers")
    config = {"_class_name": "FluxTransformer2DModel", "num_layers": 1, "num_single_layers": 1}
    (tmp_path / "transformer").mkdir()
    (tmp_path / "transformer/config.json").write_text(json.dumps(config))
    planned = report(tmp_path, "--subfolder", "transformer", "--mesh", "ulysses=2", "--seq", 64)
    assert planned["inputs"]["hidden_states"] == [1, 64, 64]
    assert "all_to_all" in [row["kind"] for row in planned["collectives"]]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "either --mesh"),
        (["--mesh", "tp=2", "--devices", 2], "either --mesh"),
        (["--mesh", "xp=2"], "dp=2,tp=4"),
        (["--mesh", "tp=9999,dp=9999"], "the most is"),
        (["--mesh", "tp=2", "--micro-batches", 2], "needs a pp dim"),
        (["--mesh", "tp=2", "--memory", "nan"], "positive"),
        (["--mesh", "tp=2", "--batch", 10**20], "not in the range"),
        (["--mesh", "tp=2", "--gpu", "abacus"], "h100"),
        (["--mesh", "tp=2", "--seq", 10**9], "not in the range"),
        (["--mesh", "tp=2", "--batch", 10**9], "not in the range"),
        (["--mesh", "tp=2", "--dtype", "int3"], "bf16"),
        (["--mesh", "ring=1024"], "the most is 256"),
        (["--mesh", ","], "dp=2,tp=4"),
        (["--devices", 2, "--dims", "xp"], "as in dp,tp"),
    ],
)
def test_bad_arguments_are_one_line(plan, args, message):
    status, out, err = plan("model", *args)
    assert (status, out) == (2, "")
    assert re.fullmatch(f"Error: .*{message}.*\n", err)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no config.json"),
        ('{"model_type": "lla', "not JSON"),
        ("[]", "JSON object"),
        ('{"model_type": "unheard-of"}', "unheard-of"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
        ('{"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}', "custom code"),
    ],
)
def test_a_bad_config_is_one_line(plan, tmp_path, content, message):
    (tmp_path / "code.py").write_text("raise SystemExit(7)")
    if content:
        (tmp_path / "config.json").write_text(content)
    status, out, err = plan(tmp_path, "--mesh", "tp=2")
    assert (status, out) == (1, "")
    assert re.fullmatch(f"Error: cannot read the model .*{message}.*\n", err)
    assert "no such file or folder" in plan(tmp_path / "absent", "--mesh", "tp=2")[2]
