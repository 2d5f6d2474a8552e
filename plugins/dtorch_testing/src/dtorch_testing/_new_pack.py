"""`dtorch new-pack`."""

from __future__ import annotations

import keyword
import re
import shlex
import shutil
import sys
from importlib import metadata, resources, util
from pathlib import Path
from string import Template

import click

_NAME = re.compile(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*")
_FILES = {
    "pyproject.toml": "pyproject.txt",
    "README.md": "readme.txt",
    "src/$module/__init__.py": "pack.txt",
    "tests/test_conformance.py": "test.txt",
}


def _module_of(name: str) -> str:
    # Only these characters, so that the name is plain text in Python, in TOML and in a path.
    if not _NAME.fullmatch(name):
        raise click.BadParameter(
            f"{name!r} must be lower-case letters and digits, joined by - or _, and start with a letter",
            param_hint="NAME",
        )
    module = name.replace("-", "_")
    found = util.find_spec(module)
    if keyword.iskeyword(module) or module in sys.stdlib_module_names or (found and found.origin):
        raise click.BadParameter(f"{module!r} is already a Python keyword or module", param_hint="NAME")
    if module in metadata.entry_points(group="dtorch").names:
        raise click.BadParameter(f"a plugin named {module!r} is already installed", param_hint="NAME")
    return module


@click.command()
@click.argument("name")
@click.option(
    "--directory",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=Path(),
    help="Where to create the folder NAME. Default: here.",
)
def command(name: str, directory: Path) -> None:
    """Write a new operator pack into the folder NAME. It installs and passes its checks as it stands."""
    major, minor, *_ = metadata.version("dtorch-core").split(".")
    values = {
        "name": name,
        "module": _module_of(name),
        "core": f">={major}.{minor},<{major}.{int(minor) + 1}",
    }
    folder = directory / name
    try:
        folder.mkdir()
    except FileExistsError:
        raise click.ClickException(f"{folder} exists already, and nothing is overwritten") from None
    except OSError as error:
        raise click.ClickException(f"cannot create {folder}: {error.strerror}") from None
    try:
        for target, source in _FILES.items():
            text = (resources.files("dtorch_testing") / "_template" / source).read_text(encoding="utf-8")
            path = folder / Template(target).substitute(values)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(Template(text).substitute(values), encoding="utf-8")
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)  # it holds only what was written here
        raise click.ClickException(f"cannot write into {folder}: {error.strerror}") from None
    shown = str(folder) if folder.is_absolute() else f"./{folder}"
    click.echo(f"Wrote {folder}. Next:\n")
    click.echo(f"    pip install -e {shlex.quote(shown)}\n    dtorch check {values['module']}")
