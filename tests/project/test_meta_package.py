"""The meta-package's build hooks, run through hatchling on a small copy of the repository."""

import email
import shutil
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pytest
from hatchling import build as backend
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PARTS = {
    "dtorch_core": ("dtorch-core", "0.1.0"),
    "plugins/dtorch_later": ("dtorch-later", "0.1.7"),
    "plugins/dtorch_ops_example": ("dtorch-ops-example", "0.1.0"),
}
PINS = {"dtorch-core": "==0.1.0", "dtorch-later": "==0.1.7"}


@pytest.fixture(autouse=True)
def not_a_release(monkeypatch):
    monkeypatch.delenv("DTORCH_RELEASE", raising=False)


@pytest.fixture
def build(tmp_path, monkeypatch):
    def build(root, hook=backend.build_wheel):
        monkeypatch.chdir(root)
        return tmp_path / hook(str(tmp_path))

    return build


def make_tree(root):
    (root / "scripts").mkdir(parents=True)
    for name in ("pyproject.toml", "LICENSE", "scripts/hatch_build.py"):
        shutil.copy(ROOT / name, root / name)
    (root / "README.md").write_text("# DTorch\n")
    for folder, (name, version) in PARTS.items():
        (root / folder).mkdir(parents=True)
        (root / folder / "pyproject.toml").write_text(f'[project]\nname = "{name}"\nversion = "{version}"\n')
    return root


def make_clone(root, remote):
    """Make a tree that looks cloned from `remote`, which is never contacted. Returns its commit."""

    def git(*args):
        settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=0"]
        return subprocess.check_output(["git", *settings, *args], cwd=root, text=True).strip()

    make_tree(root)
    git("init", "--quiet")
    git("commit", "--quiet", "--allow-empty", "--message", "Start")
    git("remote", "add", "origin", remote)
    return git("rev-parse", "HEAD")


def requirements(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        lines = email.message_from_bytes(archive.read(name)).get_all("Requires-Dist")
    return {each.name: each.url or str(each.specifier) for each in map(Requirement, lines)}


def folder_urls(root):
    return {
        "dtorch-core": (root / "dtorch_core").as_uri(),
        "dtorch-later": (root / "plugins/dtorch_later").as_uri(),
    }


@pytest.mark.parametrize("folder", ["checkout", "my checkout", "pip-projects/checkout"])
def test_a_checkout_depends_on_its_folders(tmp_path, build, folder):
    make_clone(tmp_path / folder, "https://example.invalid/dtorch.git")
    assert requirements(build(tmp_path / folder)) == folder_urls(tmp_path / folder)


def test_an_archive_that_pip_unpacked_depends_on_its_folders(tmp_path, build):
    root = make_tree(tmp_path / "pip-req-build-abc")
    assert requirements(build(root)) == folder_urls(root)


@pytest.mark.parametrize("folder", ["pip-req-build-abc", "pip-install-abc/all_1", "pip-wheel-abc/all_1"])
def test_a_clone_made_by_pip_depends_on_its_commit(tmp_path, build, folder):
    commit = make_clone(tmp_path / folder, "https://example.invalid/dtorch.git")
    url = f"git+https://example.invalid/dtorch.git@{commit}"
    assert requirements(build(tmp_path / folder)) == {
        "dtorch-core": f"{url}#subdirectory=dtorch_core",
        "dtorch-later": f"{url}#subdirectory=plugins/dtorch_later",
    }


@pytest.mark.parametrize(
    ("remote", "url"),
    [
        ("https://me:secret@example.invalid:8443/a/b.git", "git+https://example.invalid:8443/a/b.git"),
        ("https://secret@example.invalid/a/b.git", "git+https://example.invalid/a/b.git"),
        ("https://me:sec@ret@example.invalid/a/b.git", "git+https://example.invalid/a/b.git"),
        ("https://example.invalid/a/b.git?token=secret", "git+https://example.invalid/a/b.git"),
        ("ssh://git:secret@example.invalid/a/b.git", "git+ssh://git@example.invalid/a/b.git"),
        ("git@example.invalid:a/b.git", "git+ssh://git@example.invalid/a/b.git"),
        ("file:///srv/repo", "git+file://localhost/srv/repo"),
        ("file://localhost/srv/repo", "git+file://localhost/srv/repo"),
        ("/srv/my repo", "git+file://localhost/srv/my%20repo"),
    ],
)
def test_the_remote_becomes_a_url_without_credentials(tmp_path, build, remote, url):
    root = tmp_path / "pip-req-build-abc"
    commit = make_clone(root, remote)
    assert requirements(build(root))["dtorch-core"] == f"{url}@{commit}#subdirectory=dtorch_core"


def test_a_release_pins_each_part_to_its_own_version(tmp_path, build, monkeypatch):
    monkeypatch.setenv("DTORCH_RELEASE", "1")
    assert requirements(build(make_tree(tmp_path / "checkout"))) == PINS


def test_a_wheel_built_from_the_sdist_keeps_the_pins(tmp_path, build, monkeypatch):
    monkeypatch.setenv("DTORCH_RELEASE", "1")
    sdist = build(make_tree(tmp_path / "checkout"), backend.build_sdist)
    monkeypatch.delenv("DTORCH_RELEASE")
    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    (root,) = (tmp_path / "unpacked").iterdir()
    assert requirements(build(root)) == PINS


def test_the_wheel_holds_the_licence_and_no_code(tmp_path, build):
    with zipfile.ZipFile(build(make_tree(tmp_path / "checkout"))) as archive:
        assert {Path(name).name for name in archive.namelist()} == {"LICENSE", "METADATA", "RECORD", "WHEEL"}


def test_an_editable_install_is_refused_with_the_right_command(tmp_path, build):
    command = "pip install -e ./dtorch_core -e ./plugins/dtorch_later -e ./plugins/dtorch_ops_example\n"
    with pytest.raises(SystemExit, match=command):
        build(make_tree(tmp_path / "checkout"), backend.build_editable)


def test_an_sdist_that_would_name_local_folders_is_refused(tmp_path, build):
    with pytest.raises(SystemExit, match="DTORCH_RELEASE=1"):
        build(make_tree(tmp_path / "checkout"), backend.build_sdist)
