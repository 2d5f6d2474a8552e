"""The pages agree with the code. `make docs` checks their links."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import dtorch_core
import dtorch_models
from dtorch_core import extend

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
VARIABLE = re.compile(r"DTORCH_[A-Z_]+")


def read(path):
    return path.read_text(encoding="utf-8")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```$", read(page), re.MULTILINE | re.DOTALL)


def install_pack(page, folder):
    """Make the page's pack, if it shows one, an installed plugin for scripts in this folder."""
    if pack := re.search(r"<!-- the pack (\w+) -->\n```py\n(.*?)^```$", read(page), re.MULTILINE | re.DOTALL):
        name, source = pack.groups()
        (folder / f"{name}.py").write_text(source, encoding="utf-8")
        (info := folder / f"{name}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[dtorch]\n{name} = {name}\n")


def mentions(pattern):
    """The page's name and the match, for each match in any page."""
    found = [(page.name, match) for page in PAGES for match in re.findall(pattern, read(page))]
    assert found
    return found


def variables(*patterns):
    """The variables that these files name: whole, or by an option that a function puts after the prefix."""
    nodes = [
        node
        for pattern in patterns
        for file in ROOT.glob(pattern)
        for node in ast.walk(ast.parse(read(file)))
    ]
    prefixing = {
        node.name
        for node in nodes
        if isinstance(node, ast.FunctionDef)
        and any(isinstance(inner, ast.Constant) and inner.value == "DTORCH_" for inner in ast.walk(node))
    }
    constants = (node.value for node in nodes if isinstance(node, ast.Constant))
    names = {os.fsdecode(value) for value in constants if isinstance(value, str | bytes)}
    for node in nodes:
        match node:
            case ast.Call(ast.Name(called) | ast.Attribute(attr=called), [ast.Constant(str(option)), *_]):
                if called in prefixing and option.islower():
                    names.add(f"DTORCH_{option.upper()}")
    return set(filter(VARIABLE.fullmatch, names))


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    install_pack(page, tmp_path)
    script = tmp_path / "examples.py"
    script.write_text("\n".join(examples(page)), encoding="utf-8")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_table_of_variables_has_those_that_the_source_reads_and_no_others():
    listed = set(re.findall(r"^\| `(DTORCH_\w+)`", read(DOCS / "reference/environment.md"), re.MULTILINE))
    in_source = variables("*/src/**/*.py", "plugins/*/src/**/*.py", "scripts/*.py")
    assert listed == in_source | set(VARIABLE.findall(read(ROOT / "Makefile")))


def test_the_names_that_pages_mention_exist():
    modules = {"dt": dtorch_core, "dm": dtorch_models, "extend": extend}
    found = mentions(r"`(dt|dm|extend)\.([A-Za-z]\w*[a-z]\w*)")
    assert [(page, name) for page, (module, name) in found if not hasattr(modules[module], name)] == []


def test_the_files_that_pages_mention_exist():
    found = mentions(r"(?<![\w/])(?:tests|benchmarks|scripts|examples)/[\w/]+\.\w+")
    assert [(page, path) for page, path in found if not (ROOT / path).exists()] == []


def test_the_development_page_has_every_make_target():
    (targets,) = re.findall(r"^\.PHONY: (.*)", read(ROOT / "Makefile"), re.MULTILINE)
    assert set(re.findall(r"`make ([a-z-]+)`", read(DOCS / "development.md"))) == set(targets.split())


def test_the_index_links_to_every_page():
    linked = {DOCS / target for target in re.findall(r"\]\(([^)#]+)", read(DOCS / "index.md"))}
    assert set(DOCS.rglob("*.md")) - linked == {DOCS / "index.md"}
