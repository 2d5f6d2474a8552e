"""Check every supported way to install DTorch, in clean environments outside the checkout.

1. The repository's git URL gives every part but the example pack, and `dtorch generate` runs.
2. The git URL of the core, then of one pack, gives just those.
3. Uninstalling a pack removes its operators, and leaves the other packs working.
4. Wheels, and sdists, install with `--no-index --find-links`.
5. A third-party pack installs after 1 and after 2.
6. That pack and one from `dtorch new-pack` pass `dtorch check`, and uninstall cleanly.
7. The native pack builds from what was installed. With no compiler, or uninstalled, the text is the same.

The work tree is committed to a temporary repository first, so uncommitted changes count.

For speed, third-party dependencies are installed once, into two new environments: what the core and the
standard pack declare, and what the other parts add. A flow's environment starts empty and sees those through
a .pth file; flow 2 sees only the first, so an undeclared import fails there. No part is ever installed in
the shared two, every flow starts by checking that it sees none, and its pip runs without an index.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import tomllib
import venv
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from hatch_build import RELEASE_VARIABLE, Part, find_parts

ROOT = Path(__file__).resolve().parent.parent
CONSTRAINTS = ROOT / "constraints.txt"
THIRD_PARTY_PACK = "tests/project/third_party_pack"
META, CORE, STANDARD, ACME = "dtorch-all", "dtorch-core", "dtorch-ops-standard", "acme-ops"
FUSED, SYSTEM, CLUSTER = "dtorch-ops-fused", "dtorch-ops-system", "dtorch-cluster"
NATIVE, QUANTIZED, SERVE = "dtorch-native", "dtorch-ops-quantized", "dtorch-serve"
COMMAND_TIMEOUT_S = 900

# These would let the caller's environment or repository show through.
HIDDEN_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "DTORCH_", "GIT_DIR", "GIT_INDEX", "GIT_WORK")

LIST_DISTRIBUTIONS = """
import importlib.metadata, json
print(json.dumps({
    dist.name: {"requires": dist.requires or [], "files": [file.name for file in dist.files]}
    for dist in importlib.metadata.distributions() if dist.name.startswith(("dtorch", "acme"))
}))
"""

ADD_ONE = """
import torch, dtorch_core as dt
try:
    y = dt.distribute_tensor(torch.ones(4), dt.init_device_mesh("cpu", (2,)), [dt.Shard(0)]) + 1
except dt.DTorchError as error:
    print(error)
else:
    print(y.full_tensor().tolist())
"""

USE_WHAT_IS_LEFT = """
import importlib.util, torch, dtorch_core as dt
mesh, plain = dt.init_device_mesh("cpu", (2,)), torch.arange(4.0)
gate = lambda x: torch.nn.functional.silu(x) * x
x = dt.distribute_tensor(plain, mesh, [dt.Shard(0)])
with dt.trace() as trace:
    torch.testing.assert_close(gate(x).full_tensor(), gate(plain))
torch.testing.assert_close(dt.capture(gate)(x).full_tensor(), gate(plain))
if importlib.util.find_spec("dtorch_ops_system"):
    from dtorch_ops_system import memory_stats
    assert len(memory_stats(mesh)) == 2
print([fusion.name for fusion in trace.fusions])
"""

SOFTCAP = """
import torch, dtorch_core as dt
from acme_ops import SoftcapParam
plain = torch.arange(24.0).reshape(4, 6)
x = dt.distribute_tensor(plain, dt.init_device_mesh("cpu", (2,)), [dt.Shard(0)])
torch.testing.assert_close(dt.call(SoftcapParam(cap=3.0), x).full_tensor(), torch.tanh(plain / 3) * 3)
"""


class CheckFailed(Exception):
    """A command failed, or an environment does not hold what it should."""


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise CheckFailed(problem)


def run(*command: str | Path, cwd: Path, **variables: str) -> str:
    """Run a command and return its standard output."""
    words = [str(word) for word in command]
    env = {name: value for name, value in os.environ.items() if not name.startswith(HIDDEN_VARIABLES)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # or every import of torch would compile it again
    try:
        done = subprocess.run(
            words, cwd=cwd, env=env | variables, capture_output=True, text=True, timeout=COMMAND_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CheckFailed(str(error)) from error
    expect(not done.returncode, f"{shlex.join(words)} exited {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


@contextmanager
def step(title: str) -> Iterator[None]:
    print(f"{title} ... ", end="", flush=True)
    start = time.monotonic()
    yield
    print(f"ok ({time.monotonic() - start:.0f} s)", flush=True)


class Environment:
    """A new virtual environment that also sees the packages, pip included, of the `shared` ones."""

    def __init__(self, path: Path, shared: Sequence["Environment"] = ()) -> None:
        venv.create(path, symlinks=True, with_pip=not shared)
        self.path = path
        # Builds are keyed by their sources, so an install that lacks one cannot borrow another's build.
        self.variables = {"DTORCH_CACHE_DIR": str(path.parent / "cache")}
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": str(path)}))
        (self.site / "shared.pth").write_text("".join(f"{other.site}\n" for other in shared))
        self.expect_distributions([])

    def python(self, *args: str | Path) -> str:
        return run(self.path / "bin" / "python", *args, cwd=self.path, **self.variables)

    def pip(self, *args: str | Path) -> str:
        return self.python("-m", "pip", "--disable-pip-version-check", *args)

    def dtorch(self, *args: str) -> str:
        return run(self.path / "bin" / "dtorch", *args, cwd=self.path, **self.variables)

    def generate(self) -> str:
        options = ["--mesh", "tp=2", "--prompt", "Hi", "--max-new-tokens", "8"]
        return self.dtorch("generate", "distilbert/distilgpt2", *options)

    def distributions(self) -> dict[str, Any]:
        """Our distributions and the third-party pack, with their requirements and file names."""
        return dict(json.loads(self.python("-c", LIST_DISTRIBUTIONS)))

    def operators(self) -> set[tuple[str, str]]:
        return {(op["plugin"], op["op_type"]) for op in json.loads(self.dtorch("ops", "--json"))}

    def expect_distributions(self, names: Iterable[str]) -> None:
        found, wanted = sorted(self.distributions()), sorted(names)
        expect(found == wanted, f"{self.path.name} holds {found}, expected {wanted}")

    def expect_plugins(self, parts: Iterable[Part]) -> None:
        """The packs among `parts` have loaded and are in use, and no others are listed."""
        wanted = {
            (part.name, name, "loaded")
            for part in parts
            for name in part.pyproject["project"].get("entry-points", {}).get("dtorch", {})
            if part.name != CORE
        }
        plugins = json.loads(self.dtorch("plugins", "--json"))
        found = {(p["distribution"], p["name"], p["status"]) for p in plugins if p["distribution"] != CORE}
        expect(found == wanted, f"`dtorch plugins` gave {plugins}, expected {wanted}")
        expect(not any(p["note"] for p in plugins), f"`dtorch plugins` reports a problem: {plugins}")

    def expect_addition(self, output: str) -> None:
        found = self.python("-c", ADD_ONE)
        expect(output in found, f"adding 1 to a tensor gave {found!r}, expected it to contain {output!r}")


class Flows:
    """The install flows, and the repository, build backends and dependencies that they share."""

    def __init__(self, scratch: Path, pip: str | None) -> None:
        self.scratch = scratch
        self.repo = scratch / "repo"
        self.url = f"git+{self.repo.as_uri()}"
        self.backends = scratch / "backends"
        self.commit = commit_work_tree(self.repo)
        self.text = ""  # what `dtorch generate` prints with everything installed

        meta = tomllib.loads((self.repo / "pyproject.toml").read_text(encoding="utf-8"))
        left_out = meta["tool"]["hatch"]["metadata"]["hooks"]["custom"]["leave-out"]
        self.parts = {part.name: part for part in find_parts(self.repo)}
        self.bundled = [part for part in self.parts.values() if part.name not in left_out]
        self.minimal = [self.parts[CORE], self.parts[STANDARD]]

        self.minimal_deps = Environment(scratch / "minimal-deps")
        if pip:
            self.minimal_deps.pip("install", "--upgrade", pip)
        self.share_dependencies(self.minimal_deps, self.minimal)
        self.other_deps = Environment(scratch / "other-deps", [self.minimal_deps])
        self.share_dependencies(self.other_deps, self.bundled)

        projects = [meta, *(part.pyproject for part in self.parts.values())]
        backends = {backend for project in projects for backend in project["build-system"]["requires"]}
        self.minimal_deps.pip("download", "-c", CONSTRAINTS, "--dest", self.backends, *backends)

    def share_dependencies(self, env: Environment, parts: Iterable[Part]) -> None:
        declared = {line for part in parts for line in part.pyproject["project"]["dependencies"]}
        foreign = [line for line in declared if canonicalize_name(Requirement(line).name) not in self.parts]
        env.pip("install", "--no-compile", "-c", CONSTRAINTS, *foreign)  # most modules are never imported

    def full_environment(self, name: str) -> Environment:
        return Environment(self.scratch / name, [self.minimal_deps, self.other_deps])

    def install(self, env: Environment, *args: str | Path) -> None:
        env.pip("install", "--no-cache-dir", "--no-index", "--find-links", self.backends, *args)

    def expect_everything(self, env: Environment) -> None:
        env.expect_distributions([META, *(part.name for part in self.bundled)])
        installed = env.distributions()
        for name, found in installed.items():
            expect("LICENSE" in found["files"], f"{name} was installed without its licence")
        sources = {file.name for file in (self.repo / self.parts[NATIVE].folder).glob("src/*/csrc/**/*.*")}
        missing = sources - set(installed[NATIVE]["files"])
        expect(sources and not missing, f"{NATIVE} was installed without its sources {sorted(missing)}")
        env.expect_plugins(self.bundled)
        env.expect_addition("[2.0, 2.0, 2.0, 2.0]")

    def everything_from_git(self) -> Environment:
        env = self.full_environment("everything")
        self.install(env, self.url)
        self.expect_everything(env)
        for requirement in env.distributions()[META]["requires"]:
            expect(self.commit in requirement, f"{META} requires {requirement}, expected this commit")
        self.text = env.generate()
        expect(self.text.strip("\n"), "`dtorch generate` printed no text")
        return env

    def core_then_one_pack(self) -> Environment:
        env = Environment(self.scratch / "minimal", [self.minimal_deps])
        core, standard = self.minimal
        self.install(env, f"{self.url}#subdirectory={core.folder}")
        env.expect_distributions([CORE])
        env.expect_plugins([])
        env.expect_addition(STANDARD)

        self.install(env, f"{self.url}#subdirectory={standard.folder}")
        env.expect_distributions([CORE, STANDARD])
        env.expect_plugins(self.minimal)
        env.expect_addition("[2.0, 2.0, 2.0, 2.0]")
        return env

    def uninstall_pack(self, env: Environment) -> None:
        before = env.operators()
        of_pack = {(plugin, op_type) for plugin, op_type in before if plugin == "standard"}
        expect(of_pack, "`dtorch ops` lists no operator of the standard pack")
        env.pip("uninstall", "--yes", STANDARD)
        wrong = env.operators() ^ (before - of_pack)
        expect(not wrong, f"uninstalling {STANDARD} wrongly kept or removed {sorted(wrong)}")
        env.expect_addition(STANDARD)

    def uninstall_optional_packs(self, env: Environment, names: Sequence[str]) -> None:
        env.pip("uninstall", "--yes", *names)
        found, wanted = env.python("-c", USE_WHAT_IS_LEFT).strip(), "[]" if FUSED in names else "['silu_mul']"
        expect(found == wanted, f"without {names} the trace lists the fusions {found}, expected {wanted}")

    def uninstall_server(self, env: Environment) -> None:
        expect("--api-key" in env.dtorch("serve", "--help"), "`dtorch serve --help` lacks its options")
        env.python("-c", "from dtorch_serve import create_app")
        env.pip("uninstall", "--yes", SERVE)
        expect("OpenAI" not in env.dtorch("--help"), f"without {SERVE}, `dtorch --help` still lists `serve`")
        expect(env.generate() == self.text, f"without {SERVE}, `dtorch generate` prints another text")

    def without_native_code(self, env: Environment) -> None:
        """First for want of a compiler, then with the pack uninstalled."""
        env.variables |= {"CXX": "no-such-compiler", "DTORCH_CACHE_DIR": str(env.path / "cache")}
        listed = env.dtorch("plugins")
        expect(
            "no-such-compiler" in listed, f"`dtorch plugins` does not name the missing compiler:\n{listed}"
        )
        expect(env.generate() == self.text, "with no compiler, `dtorch generate` prints another text")
        self.uninstall_optional_packs(env, [NATIVE])
        env.expect_plugins(part for part in self.bundled if part.name != NATIVE)
        expect(env.generate() == self.text, f"without {NATIVE}, `dtorch generate` prints another text")

    def release_files(self) -> list[Environment]:
        """An environment installed from wheels, and one from sdists."""
        dist, environments = self.scratch / "dist", []
        for folder in [".", *(part.folder for part in self.parts.values())]:
            build = ["-m", "build", "--no-isolation", "--outdir", str(dist), str(self.repo / folder)]
            run(sys.executable, *build, cwd=self.scratch, **{RELEASE_VARIABLE: "1"})
        for kind, pattern in [("wheels", "*.whl"), ("sdists", "*.tar.gz")]:
            links = dist / kind
            links.mkdir()
            for file in dist.glob(pattern):
                shutil.copy(file, links)
            env = self.full_environment(kind)
            self.install(env, "--find-links", links, META)
            self.expect_everything(env)
            environments.append(env)
        return environments

    def third_party_pack(self, env: Environment) -> None:
        before = env.distributions()
        self.install(env, self.repo / THIRD_PARTY_PACK)
        env.expect_distributions([*before, ACME])
        expect(("acme", "acme::softcap") in env.operators(), "`dtorch ops` does not list acme::softcap")
        env.python("-c", SOFTCAP)

    def authors_path(self, env: Environment) -> None:
        before = env.operators() - {("acme", "acme::softcap")}
        env.dtorch("new-pack", "fresh-ops")
        self.install(env, env.path / "fresh-ops")
        reports = json.loads(env.dtorch("check", "acme", "fresh_ops", "--device", "cpu", "--json"))["reports"]
        found = [(report["op_type"], report["status"], report["rows_reached"]) for report in reports]
        wanted = [("acme::softcap", "passed", 2), ("fresh_ops::scale", "passed", 3)]
        expect(found == wanted, f"`dtorch check` gave {found}, expected {wanted}")
        env.python("-m", "pytest", "-q", "fresh-ops")
        env.pip("uninstall", "--yes", ACME, "fresh-ops")
        wrong = env.operators() ^ before
        expect(not wrong, f"uninstalling the two packs wrongly kept or removed {sorted(wrong)}")


def commit_work_tree(repo: Path) -> str:
    """Make `repo` a repository of the files that git does not ignore, and return its one commit."""
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (repo / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repo / name)
    author = ["-c", "user.name=check", "-c", "user.email=check@example.invalid"]
    for args in (["init"], ["add", "--all"], [*author, "commit", "--message", "Copy the work tree"]):
        run("git", *args, cwd=repo, GIT_CONFIG_GLOBAL=os.devnull)  # no signing, no hooks
    return run("git", "rev-parse", "HEAD", cwd=repo).strip()


def check_all(scratch: Path, pip: str | None) -> None:
    with step("Install third-party dependencies"):
        flows = Flows(scratch, pip)
    with step("1. Everything from git"):
        everything = flows.everything_from_git()
    with step("2. The core, then one pack, from git"):
        minimal = flows.core_then_one_pack()
    with step("5. A third-party pack after 1 and 2"):
        flows.third_party_pack(everything)
        flows.third_party_pack(minimal)
    with step("6. Check that pack and a new one, and uninstall both"):
        flows.authors_path(everything)
    with step("4. Wheels and sdists without an index"):
        wheels, sdists = flows.release_files()
    with step("3. Uninstall packs"):  # after 5, to see that another pack's operators stay
        flows.uninstall_pack(minimal)
        flows.uninstall_server(everything)
        flows.uninstall_optional_packs(everything, [FUSED])
        flows.uninstall_optional_packs(sdists, [SYSTEM, CLUSTER, QUANTIZED])
    with step("7. Without a compiler, and without the native pack"):
        flows.without_native_code(wheels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pip", metavar="REQUIREMENT", help="such as pip==25.2; default: Python's own")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="dtorch-install-") as scratch:
        try:
            check_all(Path(scratch).resolve(), args.pip)
        except CheckFailed as error:
            sys.exit(f"FAILED\n{error}")


if __name__ == "__main__":
    main()
