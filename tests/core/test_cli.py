"""The `dtorch` command's own part: help, `plugins`, `ops`, and loading other packs' commands."""

import json
import os
import subprocess
import sys
import warnings

import pytest

from dtorch_core.cli import main

MAIN = "from dtorch_core.cli import main; main()"


@pytest.fixture
def dtorch(capsys, monkeypatch):
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def run(*args):
        with pytest.raises(SystemExit) as ended:
            main(args)
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def broken(tmp_path):
    """A folder with a distribution whose plugins and commands are all broken."""
    info = tmp_path / "broken_dist-2.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: broken-dist\nVersion: 2.0\n")
    (info / "entry_points.txt").write_text(
        "[dtorch]\nabsent = no_such_module\nlate = late_pack\n"
        "[dtorch.commands]\nmissing = no_such_module:command\nplain = os:getcwd\n"
    )
    (tmp_path / "late_pack.py").write_text(
        "import dtorch_core as dt\n@dt.hookimpl\ndef dtorch_executors(): raise OSError('no driver')"
    )
    return tmp_path


def help_lines(**variables):
    """What `dtorch --help` says of each command. It must import no torch."""
    script = f"import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); {MAIN}"
    env = os.environ | {"COLUMNS": "120", **variables}
    out = subprocess.check_output([sys.executable, "-c", script, "--help"], env=env, text=True)
    *lines, imported_torch = out.partition("Commands:\n")[2].splitlines()
    assert imported_torch == "False"
    return {name: text.strip() for name, _, text in (line.strip().partition(" ") for line in lines)}


def test_help_gives_each_command_the_first_sentence_of_its_own_help(dtorch):
    lines = help_lines()
    assert {"check", "generate", "new-pack", "ops", "plan", "plugins"} <= lines.keys()
    assert len(set(lines.values())) == len(lines)
    for name, line in lines.items():
        assert line.endswith(".") and line in " ".join(dtorch(name, "--help")[1].split())


def test_help_runs_no_code_of_a_pack_and_falls_back_on_its_summary(tmp_path):
    files = {
        "acme-1.0.dist-info/METADATA": "Name: acme\nVersion: 1.0\nSummary: Tools of Acme\n",
        "acme-1.0.dist-info/entry_points.txt": "[dtorch.commands]\nhost = acme.tools.cli:serve\n"
        "bare = acme.tools.cli:bare\nabsent = acme.absent.cli:serve\ngarbled = acme.garbled:serve\n",
        "acme/__init__.py": "import torch",
        "acme/tools/cli.py": 'import torch\ndef serve(): "Serve a model. More."\ndef bare(): pass',
        "acme/garbled.py": "def serve(",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    lines = help_lines(PYTHONPATH=str(tmp_path))
    assert lines["host"] == "Serve a model."
    assert lines["bare"] == lines["absent"] == lines["garbled"] == "Tools of Acme"


def test_plugins_shows_what_loaded_failed_and_was_disabled(broken):
    env = os.environ | {"PYTHONPATH": str(broken), "DTORCH_DISABLE_PLUGINS": "example"}
    done = subprocess.run([sys.executable, "-c", MAIN, "plugins"], env=env, capture_output=True, text=True)
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in done.stdout.splitlines()}
    assert done.returncode == 0
    assert rows["absent"] == "broken-dist 2.0 failed: ModuleNotFoundError: No module named 'no_such_module'"
    assert rows["late"] == "broken-dist 2.0 failed: OSError: no driver"
    assert rows["example"].endswith("disabled")
    assert rows["standard"].endswith("loaded")
    assert done.stderr.startswith("Warning: DTorch skipped the plugin absent (broken-dist 2.0)")


def test_plugins_as_json(dtorch):
    status, out, _ = dtorch("plugins", "--json")
    core = next(plugin for plugin in json.loads(out) if plugin["name"] == "core")
    assert (status, core["distribution"], core["status"], core["error"]) == (0, "dtorch-core", "loaded", None)


def test_ops_lists_each_operator_with_its_pack_and_overloads(dtorch):
    assert ["example::row_dot", "example", "example.row_dot.default"] in map(
        str.split, dtorch("ops")[1].splitlines()
    )
    assert {"op_type": "example::decay", "plugin": "example", "torch_ops": []} in json.loads(
        dtorch("ops", "--json")[1]
    )


def test_ops_with_a_name_shows_the_rules(dtorch):
    assert dtorch("ops", "example::decay") == (
        0,
        "example::decay, of the plugin example\n"
        "  serves: dt.call only\n"
        "  rules for example::decay on (float32[4, 6]):\n"
        "    [Replicate()] -> [Replicate()]\n"
        "    [Shard(0)] -> [Shard(0)] (any split)\n"
        "    [Shard(1)] -> [Shard(1)] (any split)\n"
        "    [Partial()] -> [Partial()]\n",
        "",
    )
    entries = json.loads(dtorch("ops", "example", "--json")[1])
    assert [entry["op_type"] for entry in entries] == ["example::decay", "example::row_dot"]


@pytest.mark.parametrize("name", ["mm", "aten.mm", "aten.mm.default"])
def test_ops_finds_the_operator_of_a_torch_function(dtorch, name):
    (entry,) = [e for e in json.loads(dtorch("ops", name, "--json")[1]) if e["way"] == "rule"]
    assert "aten.mm.default" in entry["torch_ops"]
    assert "aten.bmm.default" not in json.dumps(entry)
    assert any(row.startswith("[Shard(1), Shard(0)] -> [Partial()]") for row in entry["rules"][0]["rows"])


@pytest.mark.parametrize(
    ("name", "overload", "way"),
    [
        ("torch.topk", "topk.default", "rule"),
        ("topk", "topk.values", "derived"),
        ("torch.nn.functional.pad", "pad.default", "composite"),
        ("torch.linalg.svd", "linalg_svd.default", "composite"),
        ("rot90", "rot90.default", "decomposition"),
        ("torch.Tensor.bincount", "bincount.default", "fallback"),
        ("allclose", "allclose.default", "fallback"),
        ("detach", "detach.default", "built in"),
    ],
)
def test_ops_says_which_way_a_torch_function_takes(dtorch, name, overload, way):
    entries = json.loads(dtorch("ops", name, "--json")[1])
    assert [entry["way"] for entry in entries if f"aten.{overload}" in entry["torch_ops"]] == [way]
    assert way in dtorch("ops", name)[1]


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        (["ops", "example::decoy"], 1, "Did you mean 'example::decay'?"),
        (["nothing"], 2, "No such command"),
        (["missing"], 1, "the command missing of broken-dist failed to load"),
        (["plain"], 1, "the command plain of broken-dist is not a click command"),
    ],
)
def test_an_error_is_one_line(dtorch, broken, monkeypatch, args, status, words):
    dtorch("ops")  # so that this process's plugins load without the broken ones
    monkeypatch.syspath_prepend(broken)
    code, out, err = dtorch(*args)
    assert (code, out, err.count("\n")) == (status, "", 1)
    assert words in err
