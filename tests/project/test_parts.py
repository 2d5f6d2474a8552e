"""What each part needs that cannot be discovered, and so could be forgotten when one is added."""

import runpy
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PARTS = runpy.run_path(str(ROOT / "scripts/hatch_build.py"))["find_parts"](ROOT)

pytestmark = pytest.mark.parametrize("part", PARTS, ids=lambda part: part.name)


def test_it_carries_the_licence(part):
    assert part.pyproject["project"]["license-files"] == ["LICENSE"]
    assert (ROOT / part.folder / "LICENSE").read_bytes() == (ROOT / "LICENSE").read_bytes()


def test_it_accepts_the_current_version_of_the_parts_it_needs(part):
    versions = {other.name: other.version for other in PARTS}
    needs = map(Requirement, part.pyproject["project"]["dependencies"])
    assert [str(n) for n in needs if n.name in versions and versions[n.name] not in n.specifier] == []


def test_import_linter_guards_its_internals(part):
    package = Path(part.folder).name
    linter = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["importlinter"]
    guards = [(each.get("protected_modules"), each.get("allowed_importers")) for each in linter["contracts"]]
    assert package in linter["root_packages"]
    assert ([f"{package}.*"], [package]) in guards
