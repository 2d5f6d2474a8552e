"""examples/finetune.py, on a tiny model."""

import runpy
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from models.tools.jobs import assert_same, llama, tokenizer

pytest.importorskip("peft")


def test_the_example_stops_resumes_and_saves(tmp_path, monkeypatch, capsys):
    llama().save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog " * 4)
    options = "--model base --text text --steps 4 --length 8 --output"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["finetune.py", *options.split(), "broken"])
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples/finetune.py"))
    for _ in ("a first run", "one with nothing left to do"):
        example["main"]()
    assert "resuming from broken/checkpoint-2" in capsys.readouterr().out

    monkeypatch.setitem(example["main"].__globals__, "get_last_checkpoint", lambda folder: False)
    sys.argv[-1] = "unbroken"
    example["main"]()
    saved = [load_file(f"{name}/adapter/adapter_model.safetensors") for name in ("broken", "unbroken")]
    assert_same(*saved)
    assert all(x.any() for x in saved[0].values())
