"""`dtorch plan --train`, against the memory of real steps on CPU devices."""

import json
import os
import re

import pytest
import torch
import transformers

import dtorch_models as dm
from dtorch_ops_system import memory_stats
from pipelined import named_mesh

SMALL = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"num_key_value_heads": 2, "vocab_size": 256}
BATCH, SEQ = 4, 64
LONG = pytest.mark.skipif(os.environ.get("DTORCH_TEST_MODELS") != "all", reason="in make test-models")


@pytest.fixture
def planned(dtorch, tmp_path):
    def run(config, *args):
        config.save_pretrained(tmp_path)
        status, out, err = dtorch("plan", tmp_path, "--batch", BATCH, "--seq", SEQ, "--json", *args)
        assert status == 0, err
        return json.loads(out)

    return run


def measured_peaks(config, sizes, options):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    if "--checkpointing" in options:
        model.gradient_checkpointing_enable()
    if "--lora" in options:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=8))
    dm.parallelize(model, mesh := named_mesh(**sizes))
    optimizer = (torch.optim.SGD if "sgd" in options else torch.optim.AdamW)(model.parameters())
    for ids in torch.randint(0, config.vocab_size, (2, BATCH, SEQ)):
        optimizer.zero_grad()
        memory_stats(mesh, reset_peak=True)
        with torch.autocast("cpu", enabled="--mixed-precision" in options):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
    return [stats.peak_allocated for stats in memory_stats(mesh)]


@pytest.mark.parametrize(
    "options",
    [
        pytest.param("--mesh dp=2", marks=LONG),
        pytest.param("--mesh fsdp=2", marks=LONG),
        "--mesh tp=2 --optimizer sgd",
        "--mesh ep=2",
        "--mesh fsdp=2 --checkpointing",
        "--mesh dp=2 --lora 8",
        pytest.param("--mesh fsdp=2 --mixed-precision bf16", marks=LONG),
    ],
)
def test_the_peak_is_that_of_a_real_step(planned, options):
    config = (transformers.MixtralConfig if "ep=" in options else transformers.LlamaConfig)(**SMALL)
    report = planned(config, "--train", *options.split())
    peaks = measured_peaks(config, report["mesh"], options.split())
    found = [device["peak_bytes"] for device in report["devices"]]
    print(options, [round(a / b, 3) for a, b in zip(found, peaks, strict=True)])
    assert found == pytest.approx(peaks, rel=0.1)


def test_the_columns_follow_the_options(planned):
    def first_device(*args):
        return planned(transformers.LlamaConfig(**SMALL), "--train", "--mesh", "dp=1", *args)["devices"][0]

    usual, lean = first_device(), first_device("--optimizer", "SGD momentum", "--checkpointing")
    assert usual["gradient_bytes"] == usual["weight_bytes"] == usual["optimizer_bytes"] / 2
    assert lean["optimizer_bytes"] == lean["weight_bytes"]
    assert 0 < lean["activation_bytes"] < usual["activation_bytes"] / 3
    pytest.importorskip("peft")
    assert first_device("--lora", 4, "--lora-targets", "q_proj, O_PROJ")["gradient_bytes"] == 4 * 128 * 4 * 4


def test_each_lora_target_must_name_a_layer(dtorch, tmp_path):
    pytest.importorskip("peft")
    transformers.LlamaConfig(**SMALL).save_pretrained(tmp_path)
    args = ["plan", tmp_path, "--train", "--mesh", "dp=1", "--lora", 4, "--lora-targets"]
    status, _, err = dtorch(*args, "q_proj,v_prj")
    assert status == 1 and "'v_prj'" in err and "v_proj" in err
    assert dtorch(*args, "ALL_LINEAR", "--gpu", "A100 40")[0] == 0


@pytest.mark.parametrize("train", [[], pytest.param(["--train"], marks=LONG)], ids=str)
def test_the_ranking_has_fsdp_and_ep(planned, train):
    ranking = planned(transformers.MixtralConfig(**SMALL), "--devices", 2, *train)["ranking"]
    assert sorted(name for each in ranking for name in each["mesh"]) == ["dp", "ep", "fsdp", "pp", "tp"]


@LONG
def test_of_many_meshes_those_whose_stages_would_wait_are_left_out(planned):
    config, args = transformers.LlamaConfig(**SMALL | {"num_hidden_layers": 8}), ["--devices", 16]
    ranking = planned(config, *args, "--batch", 16)["ranking"]
    assert ranking and not any("pp" in each["mesh"] for each in ranking)
    piped = planned(config, *args, "--batch", 16, "--micro-batches", 2)["ranking"]
    assert {each["mesh"].get("pp", 1) for each in piped} == {1, 2}


def test_the_text_names_the_job(dtorch, tmp_path):
    transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2).save_pretrained(tmp_path)
    _, out, err = dtorch("plan", tmp_path, "--train", "--mesh", "dp=2", "--mixed-precision", "BF16")
    assert "fewer than 2 rows" in err
    assert "train on input_ids [1, 1024], with adamw, autocast to bfloat16" in out
    assert re.search("Weights +Gradients +Optimizer +Activations +Peak", out)
    status, _, err = dtorch("plan", tmp_path, "--train", "--mesh", "ep=2")
    assert status == 1 and "has no experts" in err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--checkpointing", "--checkpointing needs --train"),
        ("--optimizer adamw", "--optimizer needs --train"),
        ("--train --work decode", "--work is for inference"),
        ("--train --lora-targets q_proj", "needs a rank"),
        ("--train --mixed-precision fp32", "bf16 or fp16"),
        ("--train --optimizer lion", "adamw"),
    ],
)
def test_bad_options_are_one_line(dtorch, options, message):
    status, out, err = dtorch("plan", "model", "--mesh", "dp=2", *options.split())
    assert (status, out) == (2, "") and re.fullmatch(f"Error: .*{message}.*\n", err)
