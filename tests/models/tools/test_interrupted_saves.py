"""Each tool's save, out of disk or killed, into a new folder and over an earlier checkpoint."""

import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from threading import Barrier

import pytest
import torch
import torch.distributed.checkpoint as dcp

from dtorch_models._checkpoint.staging import staged
from models.tools.jobs import BATCHES, adamw, llama, lora, spread, train, trainer

accelerate = pytest.importorskip("accelerate")
pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def by_trainer(model):
    (run := trainer(model, "run", max_steps=1, save_strategy="no")).train()
    return lambda: run._save_checkpoint(model, None)


def by_accelerate(model):
    accelerator = accelerate.Accelerator(cpu=True)
    train(*accelerator.prepare(model, adamw(model)), BATCHES[:1])
    return lambda: accelerator.save_state("run/checkpoint-1")


def by_peft(model):
    model = lora(model)
    return lambda: model.save_pretrained("run/checkpoint-1")


def by_dcp(model):
    return lambda: dcp.save(model.state_dict(), checkpoint_id="run/checkpoint-1")


def contents(folder):
    """What a loader can see."""
    paths = [path for path in folder.rglob("*") if ".dtorch-saving" not in str(path) and path.exists()]
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in paths}


@contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def before_each_step(look):
    """What a folder holds before a flush, a rename or a removal is what a kill there would leave."""

    def step(function, *args, **kwargs):
        look()
        return function(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("fsync", "rename", "replace", "unlink"):
            patch.setattr(os, name, partial(step, getattr(os, name)))
        yield


@pytest.mark.parametrize("tool", [by_trainer, by_accelerate, by_peft, by_dcp])
def test_a_folder_holds_all_of_one_checkpoint_at_every_moment(tool, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "run").mkdir()
    save, seen = tool(model := spread(llama())), []
    for _ in ("a new folder", "the same folder"):
        before = contents(folder)
        with full_disk(), pytest.raises((OSError, RuntimeError, dcp.CheckpointException)):
            save()
        assert contents(folder) == before
        with before_each_step(lambda: seen.append(contents(folder))):
            save()
        after = contents(folder)
        assert before in seen
        assert after != before
        assert all(each in (before, after) for each in seen)
        assert not [path for path in folder.rglob("*") if path.is_symlink() or ".dtorch" in path.name]
        seen.clear()
        (folder / "checkpoint-1/notes.txt").write_text("mine")
        with torch.no_grad():
            for weight in model.parameters():
                weight += 1
    assert after["checkpoint-1/notes.txt"] == b"mine"


def write(folder, text, names=("a", "b", "inner/c"), stale=()):
    with staged(folder, lambda *_: stale) as staging:
        for name in names:
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_text(text)


def test_the_next_save_mends_what_a_kill_left(tmp_path):
    def copy():
        copies.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(copies)), symlinks=True))

    copies = []
    (tmp_path / "run").mkdir()
    with before_each_step(copy):
        write(tmp_path / "run/saved", "old", ("a", "inner/c", "stale"))
        write(tmp_path / "run/saved", "new", stale=["stale"])
    assert any((each / "saved/a").is_symlink() for each in copies)
    for each in copies:
        before = contents(each)
        write(each / "saved", "other", ["d"])
        assert contents(each) == before | {"saved": False, "saved/d": b"other"}
        hidden = [path for path in each.rglob("*") if path.is_symlink() or ".dtorch" in path.name]
        assert not [path for path in hidden if path.is_symlink() or any(x.is_file() for x in path.rglob("*"))]


def test_a_file_system_with_no_links_is_served(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    write(tmp_path, "old", ["a", "stale"])
    write(tmp_path, "new", ["a", "b"], ["stale"])
    assert contents(tmp_path) == {"a": b"new", "b": b"new"}


def test_saves_may_nest_and_race(tmp_path):
    def save(name):
        with staged(tmp_path / "new") as staging:
            both.wait()
            (staging / name).write_text(name)
            write(tmp_path / "new", "", [name * 2])

    both = Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(save, "ab"))
    assert sorted(os.listdir(tmp_path / "new")) == ["a", "aa", "b", "bb"]
