import json
import re
from functools import partial

import pytest
import torch
import transformers

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"


@pytest.fixture
def generate(dtorch):
    return partial(dtorch, "generate")


def test_a_chat_model_answers_as_plain_transformers_does(generate):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    plain = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    answer = plain.generate(**inputs, max_new_tokens=8, do_sample=False)[0, -8:]

    status, out, err = generate(
        SMOL, "--mesh", "tp=2", "--device", "cpu", "--prompt", chat[0]["content"], "--max-new-tokens", 8
    )

    assert (status, out) == (0, tokenizer.decode(answer) + "\n")
    summary = (
        r"2 cpu devices \(tp=2\) with(out)? the native pack, first token in [\d.]+ s, then [\d.]+ tokens/s, "
        r"126-143 MB of weights per device, 62 collectives per token"
    )
    assert re.fullmatch(summary, err.splitlines()[-1])


@pytest.fixture
def folder(tmp_path):
    config = transformers.GPT2Config(n_embd=8, n_head=2, n_layer=1, n_positions=12)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "a model")
    transformers.AutoTokenizer.from_pretrained(GPT2).save_pretrained(tmp_path / "a model")
    return tmp_path / "a model"


def test_a_folder_is_sampled_repeatably_up_to_its_context_length(generate, folder):
    args = folder, "--mesh", "dp=2, tp=2", "--prompt", "Hi", "--temperature", 1, "--seed", 3
    (status, out, _), (_, again, _) = generate(*args), generate(*args)
    assert status == 0
    assert out.strip()
    assert out == again


def test_a_tiny_temperature_is_greedy(generate, folder):
    typed = ["--temperature", "1e-50", "--device", "CPU", "--dtype", "fp32", "--executor", " Threads"]
    tiny, greedy = (generate(folder, "--prompt", "Hi", *options)[:2] for options in (typed, []))
    assert tiny == greedy and greedy[1].strip()


def test_a_timeline_shows_the_steps(generate, folder, tmp_path):
    args = folder, "--mesh", "tp=2", "--prompt", "Hi", "--trace"
    assert generate(*args, tmp_path / "run.json")[0] == 0
    names = {event["name"] for event in json.loads((tmp_path / "run.json").read_text())["traceEvents"]}
    assert "captured greedy_step" in names
    status, _, err = generate(*args, tmp_path / "missing" / "run.json")
    assert (status, "folder is missing" in err) == (1, True)


@pytest.mark.parametrize("text", ["tp", "tp=0", "tp=two", "tp=2,tp=2", "xp=2", "", ",", "2"])
def test_a_malformed_mesh_is_one_line(generate, text):
    status, out, err = generate(GPT2, "--prompt", "Hi", "--mesh", text)
    assert (status, out) == (2, "")
    assert re.fullmatch(r"Error: .*--mesh.*dp=2,tp=4.*\n", err)


@pytest.mark.parametrize(
    ("spoil", "prompt", "message"),
    [
        (lambda folder: folder / "missing", "Hi", "no such folder"),
        (lambda folder: "not a/valid/name", "Hi", "cannot load"),
        (lambda folder: folder.parent, "Hi", "cannot load"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut") and folder, "Hi", "cannot load"),
        (lambda folder: folder, "", "no tokens"),
        (lambda folder: folder, "word " * 20, "takes fewer than 12"),
    ],
)
def test_a_bad_model_or_prompt_is_one_line(generate, folder, spoil, prompt, message):
    status, out, err = generate(spoil(folder), "--prompt", prompt)
    assert (status, out) == (1, "")
    assert re.fullmatch(f"Error: .*{message}.*\n", err)
