"""`dtorch check` and `dtorch new-pack`."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import tomllib
import warnings
from contextlib import suppress

import pytest
import torch

import dtorch_core as dt
from dtorch_core.cli import main
from testing import planted

DTORCH = [sys.executable, "-c", "from dtorch_core.cli import main; main()"]


@pytest.fixture
def dtorch(capsys, monkeypatch, tmp_path):
    """Run the command in this process, in an empty folder and with no GPU."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def run(*args):
        with pytest.raises(SystemExit) as ended:
            main(args)
        return ended.value.code, *capsys.readouterr()

    return run


def test_check_counts_cases_and_rows_and_skips_cuda(dtorch, register):
    register(planted.Matmul)
    status, out, err = dtorch("check", "planted::operator", "--examples", "10")
    assert (status, err) == (0, "")
    assert out.splitlines()[1].split()[:2] == ["planted::operator", "cpu"]
    assert re.search(r"1 passed, 0 failed, 1 skipped on cuda \(.*\): \d+ cases, 3 of 3 rows, seed 0", out)
    assert "not checked: gradients: it defines no backward()" in out


def test_check_exits_with_1_on_a_failure(dtorch, register):
    register(planted.BiasOnEveryDevice)
    status, out, _ = dtorch("check", "planted::operator", "--no-shrink")
    assert status == 1
    assert "row: [Shard(1), Shard(1), Replicate()] -> [Partial()]" in out
    assert "dtorch_testing.check_call(" in out

    status, out, _ = dtorch("check", "planted::operator", "--json", "--no-shrink", "--seed", "7")
    result = json.loads(out)
    assert (status, result["seed"]) == (1, 7)
    assert [(r["device"], r["status"]) for r in result["reports"]] == [("cpu", "failed"), ("cuda", "skipped")]
    assert result["reports"][0]["failures"][0]["check"] == "placement"


def test_a_crash_is_one_operators_failure_and_the_rest_are_checked(dtorch, register):
    class Crashing(planted.Relu):
        def kernel(self, x, shard):
            return (
                x
                if x.shape == (4, 6) or self.device_mesh.size() > 1
                else os.kill(os.getpid(), signal.SIGKILL)
            )

    register(Crashing)
    names = ["planted::operator", "example::decay", "example::row_dot"]
    for jobs in "12":
        status, out, _ = dtorch("check", *names, "--device", "cpu", "--examples", "3", "--json", "-j", jobs)
        reports = json.loads(out)["reports"]
        assert (status, [r["op_type"] for r in reports]) == (1, names)
        assert [r["status"] for r in reports] == ["failed", "passed", "passed"]
        (failure,) = reports[0]["failures"]
        assert (failure["check"], "SIGKILL" in failure["problem"]) == ("crash", True)
        assert failure["values"][0].startswith(
            "last call: Call(planted::operator, Param(value=2.0), inputs=["
        )


def test_with_no_jobs_the_check_runs_in_this_process(dtorch, register):
    seen = set()
    register(type("Here", (planted.Relu,), {"kernel": lambda self, x, shard: seen.add(os.getpid()) or x}))
    assert dtorch("check", "planted::operator", "--examples", "0", "--jobs", "0")[0] == 0
    assert seen == {os.getpid()}


def test_check_suggests_rows(dtorch, register):
    register(type("Bare", (planted.Matmul,), {"placement_signature": dt.Operator.placement_signature}))
    status, out, _ = dtorch("check", "planted::operator", "--suggest", "--examples", "5")
    assert (status, out.count("    rules.add(")) == (0, 3)
    _, out, _ = dtorch("check", "planted::operator", "--suggest", "--examples", "5", "--json")
    assert len(json.loads(out)["suggestions"]["planted::operator"][0]["rows"]) == 3


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--device", "cuda"], "torch sees no GPU"),
        (["nothing"], "no operator has the op_type or plugin 'nothing'"),
        (["--examples", "-1"], "--examples"),
    ],
)
def test_check_refuses_in_one_line(dtorch, args, words):
    status, out, err = dtorch("check", *args)
    assert (status > 0, out, err.count("\n")) == (True, "", 1)
    assert words in err


def install(pack, site):
    """Make a pack's folder visible as pip would. scripts/check_install.py does it with pip itself."""
    project = tomllib.loads((pack / "pyproject.toml").read_text())["project"]
    info = site / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
    info.mkdir(parents=True)
    needs = "".join(f"Requires-Dist: {line}\n" for line in project["dependencies"])
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n{needs}")
    points = "".join(f"{name} = {value}\n" for name, value in project["entry-points"]["dtorch"].items())
    (info / "entry_points.txt").write_text(f"[dtorch]\n{points}")
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(site), str(pack / "src")])}


def test_a_new_pack_passes_with_a_progress_bar_on_a_terminal(dtorch, tmp_path):
    status, out, _ = dtorch("new-pack", "my-ops")
    assert status == 0
    assert "pip install -e ./my-ops\n    dtorch check my_ops" in out
    env = install(tmp_path / "my-ops", tmp_path / "site")
    screen, terminal = pty.openpty()
    done = subprocess.run(
        [*DTORCH, "check", "my_ops", "--examples", "15"],
        env=env,
        stdout=subprocess.PIPE,
        stderr=terminal,
        text=True,
    )
    os.close(terminal)
    shown = b""
    with suppress(OSError):  # the end of a closed terminal
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    assert done.returncode == 0, done.stdout + shown.decode()
    assert "my_ops::scale" in done.stdout
    assert b"2/2" in shown


def test_new_pack_never_overwrites(dtorch, tmp_path):
    (tmp_path / "acme").mkdir()
    (tmp_path / "acme" / "README.md").write_text("mine")
    status, _, err = dtorch("new-pack", "acme", "--directory", str(tmp_path))
    assert (status, "exists already" in err) == (1, True)
    assert [(file.name, file.read_text()) for file in (tmp_path / "acme").iterdir()] == [
        ("README.md", "mine")
    ]


@pytest.mark.parametrize(
    "name", ["../up", 'a"b', "a\n", "$name", "9lives", "", "class", "json", "torch", "core"]
)
def test_new_pack_refuses_a_bad_name(dtorch, tmp_path, name):
    status, _, err = dtorch("new-pack", name)
    assert (status, "NAME" in err) == (2, True)
    assert list(tmp_path.iterdir()) == []
