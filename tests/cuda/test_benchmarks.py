"""The benchmarks that have targets on a GPU, at sizes too small to time. They check their own outputs."""

import importlib
import sys
from pathlib import Path

import pytest

import dtorch_core as dt
from on_cuda import NEEDS_GPU

pytestmark = NEEDS_GPU

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    pytest.importorskip("transformers")
    dt.init("threads")
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setitem(sys.modules, "models", None)  # the tests have a folder of that name
    del sys.modules["models"]
    return importlib.import_module


def assert_printed(load, rows, targets):
    assert [row["most"] for row in rows[: len(targets)]] == pytest.approx(targets)
    assert "outputs differ" not in load("table").targets(rows)


def test_large_decode(load, monkeypatch):
    group = load("large_decode")
    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    monkeypatch.setattr(group, "SIZES", sizes | {"num_attention_heads": 4, "num_key_value_heads": 2})
    monkeypatch.setattr(group, "FEW", 5)
    monkeypatch.setattr(group, "MANY", 8)
    assert_printed(load, group.run("cuda", 1), [1 / 3, 1.5])


def test_the_sd3_step(load, monkeypatch):
    pytest.importorskip("diffusers")
    group = load("flux")
    monkeypatch.setattr(group, "SD3_SIZES", {"layers": 2, "heads": 2, "side": 8, "text": 5})
    monkeypatch.setattr(group, "MESHES", ("ulysses",))
    assert_printed(load, group.run("cuda", 1), [1 / 1.1])
