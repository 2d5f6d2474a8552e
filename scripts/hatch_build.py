"""Build hooks of the `dtorch-all` meta-package.

The parts are not on the package index, so each dependency must say where its part is:

- in a release build (`DTORCH_RELEASE=1`), a plain `==version` pin, for use with `--find-links`;
- in pip's temporary clone, the repository and commit, because pip deletes the clone but caches the wheel;
- otherwise, the part's folder.
"""

import os
import re
import shlex
import subprocess
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

RELEASE_VARIABLE = "DTORCH_RELEASE"


@dataclass(frozen=True)
class Part:
    """One distribution of the repository."""

    folder: str  # relative to the root, with forward slashes
    pyproject: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.pyproject["project"]["name"])

    @property
    def version(self) -> str:
        return str(self.pyproject["project"]["version"])


def find_parts(root: Path) -> list[Part]:
    files = sorted([*root.glob("*/pyproject.toml"), *root.glob("plugins/*/pyproject.toml")])
    return [
        Part(file.parent.relative_to(root).as_posix(), tomllib.loads(file.read_text(encoding="utf-8")))
        for file in files
    ]


def requirement_url(remote: str) -> str:
    """Turn the address of a git remote into a URL that pip accepts in metadata, without credentials."""
    if os.path.isabs(remote):
        remote = Path(remote).as_uri()
    elif "://" not in remote:  # git's short form, user@host:path
        host, _, path = remote.partition(":")
        remote = f"ssh://{host}/{path.lstrip('/')}"

    url = urlsplit(remote)
    host = url.netloc.rpartition("@")[2]
    if url.scheme == "file":
        host = host or "localhost"  # pip 23 rejects a URL with no host
    elif url.scheme == "ssh" and url.username:
        host = f"{url.username}@{host}"  # ssh needs the account; over HTTP it may be a token
    return f"git+{url.scheme}://{host}{url.path}"


def _is_release() -> bool:
    return os.environ.get(RELEASE_VARIABLE) == "1"


def _is_pip_clone(root: Path) -> bool:
    # pip clones a bare URL into pip-req-build-*/, and `name @ URL` into pip-COMMAND-*/name_*/.
    temporary = root.name.startswith("pip-req-build-") or (
        re.match(r"pip-(install|wheel|download|lock)-", root.parent.name) is not None
    )
    return temporary and (root / ".git").exists()


def _git(root: Path, *args: str) -> str:
    return subprocess.check_output(["git", *args], cwd=root, text=True).strip()


class PartsAsDependencies(MetadataHookInterface):
    """Fills in `dependencies`. A build from an sdist skips this and reuses the sdist's pins."""

    def update(self, metadata: dict[str, Any]) -> None:
        root = Path(self.root).resolve()
        parts = [part for part in find_parts(root) if part.name not in self.config["leave-out"]]
        if _is_release():
            requirements = [f"{part.name}=={part.version}" for part in parts]
        elif _is_pip_clone(root):
            # Not `git remote get-url`: it applies the user's insteadOf rewrites.
            url = requirement_url(_git(root, "config", "--get", "remote.origin.url"))
            commit = _git(root, "rev-parse", "HEAD")
            requirements = [f"{part.name} @ {url}@{commit}#subdirectory={part.folder}" for part in parts]
        else:
            requirements = [f"{part.name} @ {(root / part.folder).as_uri()}" for part in parts]
        metadata["dependencies"] = requirements


class RefuseMisleadingBuilds(BuildHookInterface):  # type: ignore[type-arg]
    """Stops the two builds that would succeed without giving what was asked for."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            folders = " ".join(
                f"-e {shlex.quote('./' + part.folder)}" for part in find_parts(Path(self.root))
            )
            raise SystemExit(
                "dtorch-all holds no code, so an editable install of it would install its parts as copies.\n"
                f"Run `make setup`, or from the repository's root:\n\n    pip install {folders}\n"
            )
        if self.target_name == "sdist" and not _is_release():
            raise SystemExit(
                "This sdist of dtorch-all would depend on folders of this machine.\n"
                f"Run `make dist`, or set {RELEASE_VARIABLE}=1 to depend on the parts by version."
            )
