"""Run the checks on a GPU machine that has torch, but no network and no build tools.

build     puts our wheels and their pure-Python dependencies into the bundle's folder.
test      installs the bundle into a temporary folder, runs `dtorch check` and the tests marked `cuda`,
          and prints a summary in Markdown. It needs only Python, torch and numpy.
bench     installs the bundle likewise, and runs the benchmarks on the GPU.
rehearse  runs `make test-cuda DEVICE=cpu` with a Python that has only those: not even pip.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
BUNDLE = ROOT / "build" / "cuda-bundle"
PROVIDED = ("torch", "numpy")
MAX_MEGABYTES = 50
MAX_SECONDS = 470
MAX_JOBS = 8
DTORCH = ("-c", "from dtorch_core.cli import main; main()")

DESCRIBE_MACHINE = """
import platform, sys, torch
if sys.argv[1] == "cuda" and not torch.cuda.is_available():
    sys.exit("torch sees no GPU. To rehearse without one, run make test-cuda DEVICE=cpu.")
names = [torch.cuda.get_device_name(k) for k in range(torch.cuda.device_count())]
where = f"{len(names)} x {names[0]}" if sys.argv[1] == "cuda" else "the CPU"
print(f"{where}, torch {torch.__version__}, Python {platform.python_version()}")
"""


def build() -> None:
    from packaging.requirements import Requirement

    from hatch_build import find_parts

    parts = find_parts(ROOT)
    left_out = {*PROVIDED, *(part.name for part in parts)}
    # The other parts need compiled libraries. Their tests are skipped on a machine that lacks those.
    needed = [part for part in parts if re.fullmatch("dtorch-(core|native|testing|ops-.*)", part.name)]
    declared = {line for part in needed for line in part.pyproject["project"]["dependencies"]}
    wanted = sorted(line for line in declared | {"pytest-timeout"} if Requirement(line).name not in left_out)
    with tempfile.TemporaryDirectory() as wheels:
        pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
        folders = [str(ROOT / part.folder) for part in parts]
        subprocess.run(
            [*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", wheels, *folders], check=True
        )
        # Wheels for any platform serve whichever Python the other machine has.
        pure = ["--only-binary=:all:", "--platform=any"]
        subprocess.run([*pip, "download", *pure, "--dest", wheels, *wanted], check=True)
        # For the SD3 benchmark. What it needs is compiled, and comes with transformers.
        subprocess.run([*pip, "download", *pure, "--no-deps", "--dest", wheels, "diffusers"], check=True)
        files = sorted(Path(wheels).glob("*.whl"))
        megabytes = sum(file.stat().st_size for file in files) / 1e6
        if megabytes >= MAX_MEGABYTES:
            sys.exit(f"The bundle would be {megabytes:.0f} MB, and must stay under {MAX_MEGABYTES}.")
        BUNDLE.mkdir(parents=True, exist_ok=True)
        for old in BUNDLE.glob("*.whl"):
            old.unlink()
        for file in files:
            shutil.copy(file, BUNDLE)
    print(f"{BUNDLE.relative_to(ROOT)}: {len(files)} wheels, {megabytes:.1f} MB")


class Installed:
    """The bundle, unpacked into a folder that comes first on Python's path."""

    def __init__(self, site: Path) -> None:
        wheels = sorted(BUNDLE.glob("*.whl"))
        if not wheels:
            sys.exit(
                f"{BUNDLE} holds no wheels. Run make cuda-bundle where there is a network, and copy it here."
            )
        for wheel in wheels:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        shutil.copy(Path(__file__).with_name("skip_missing.py"), site)
        self.env = os.environ | {"PYTHONPATH": str(site), "DTORCH_FOLD": "1", "OMP_NUM_THREADS": "1"}
        self.start = time.monotonic()

    def python(self, *args: str) -> subprocess.CompletedProcess[str]:
        command, left = [sys.executable, *args], MAX_SECONDS - (time.monotonic() - self.start)
        try:
            return subprocess.run(
                command, cwd=ROOT, env=self.env, capture_output=True, text=True, timeout=left
            )
        except subprocess.TimeoutExpired:
            return subprocess.CompletedProcess(command, 124, "", f"stopped after {MAX_SECONDS} s in all\n")

    def output(self, *args: str) -> str:
        done = self.python(*args)
        if done.returncode:
            sys.exit(done.stderr.strip())
        return done.stdout.strip()

    def check(self, operators: Sequence[str], options: Sequence[str]) -> list[dict[str, Any]]:
        """The kit's reports. If its process dies, all of its operators have failed."""
        done = self.python(*DTORCH, "check", "--json", *options, *operators)
        try:
            return list(json.loads(done.stdout)["reports"])
        except json.JSONDecodeError:
            print(f"dtorch check {' '.join(operators)} exited {done.returncode}:\n{done.stderr[-4000:]}")
            return [{"op_type": name, "plugin": "(no report)", "status": "failed"} for name in operators]

    def marked_tests(self) -> tuple[bool, str]:
        """Other test files are not even collected, since they may import what this machine lacks."""
        files = sorted((ROOT / "tests").rglob("test_*.py"))
        marked = [str(file) for file in files if "mark.cuda" in file.read_text(encoding="utf-8")]
        plugins = ["-p", "no:cacheprovider", "-p", "skip_missing"]
        done = self.python("-m", "pytest", "-q", *plugins, "-m", "cuda", *marked)
        if done.returncode:
            print(done.stdout + done.stderr)
        return not done.returncode, ["did not run", *(done.stdout or done.stderr).strip().splitlines()][-1]


def summary(reports: Sequence[dict[str, Any]]) -> str:
    lines = ["| Pack | Operators | Failed | Cases | Discarded | Rows reached |", "|---|---|---|---|---|---|"]
    for plugin in sorted({report["plugin"] for report in reports}):
        own = [report for report in reports if report["plugin"] == plugin]
        cases, discarded, reached, rows = (
            sum(report.get(key, 0) for report in own)
            for key in ("cases", "discarded", "rows_reached", "rows")
        )
        failed = sum(report["status"] == "failed" for report in own)
        lines.append(f"| {plugin} | {len(own)} | {failed} | {cases} | {discarded} | {reached} of {rows} |")
    return "\n".join(lines)


def test(device: str, options: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory(prefix="dtorch-bundle-") as site:
        installed = Installed(Path(site))
        machine = installed.output("-c", DESCRIBE_MACHINE, device)
        operators = [entry["op_type"] for entry in json.loads(installed.output(*DTORCH, "ops", "--json"))]
        # The kit waits for Python, not for the GPU, so several processes can share one.
        jobs = min(MAX_JOBS, os.cpu_count() or 1, len(operators))
        with ThreadPoolExecutor(jobs + 1) as pool:
            marked = pool.submit(installed.marked_tests)
            groups = pool.map(
                lambda k: installed.check(operators[k::jobs], [f"--device={device}", *options]), range(jobs)
            )
            reports = [report for group in groups for report in group]
            tests_passed, tests = marked.result()
    for failure in (failure for report in reports for failure in report.get("failures", ())):
        head = f"[{failure['check']}] {failure['call']}: {failure['problem']}"
        print("\n".join([head, *failure["rows"], *failure["values"], failure["snippet"], ""]))
    print(f"`make test-cuda DEVICE={device}` on {machine}, in {time.monotonic() - installed.start:.0f} s:\n")
    print(f"{summary(reports)}\n\nTests marked `cuda`: {tests}")
    for report in reports:
        if report.get("skipped"):
            print(f"\nSkipped `{report['op_type']}`: {report['skipped']}")
    sys.exit(0 if tests_passed and all(report["status"] != "failed" for report in reports) else 1)


def bench(device: str, options: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory(prefix="dtorch-bundle-") as site:
        Installed(Path(site))
        command = [sys.executable, str(ROOT / "benchmarks" / "table.py"), f"--device={device}", *options]
        sys.exit(subprocess.run(command, env=os.environ | {"PYTHONPATH": site}).returncode)


def provided_distributions() -> list[metadata.Distribution]:
    """torch, numpy and all that they need."""
    from packaging.requirements import Requirement

    found: dict[str, metadata.Distribution] = {}
    pending = list(PROVIDED)
    while pending:
        if (name := pending.pop()) not in found:
            found[name] = metadata.distribution(name)
            needs = map(Requirement, found[name].requires or ())
            pending += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return list(found.values())


def rehearse(options: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory(prefix="dtorch-rehearsal-") as scratch:
        venv.create(scratch, symlinks=True)
        site = Path(sysconfig.get_path("purelib", "venv", {"base": scratch}))
        for distribution in provided_distributions():
            for top in {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(str(distribution.locate_file(top)))
        python = Path(scratch) / "bin" / "python"
        variables = ["DEVICE=cpu", f"CUDA_PYTHON={python}", f"ARGS={' '.join(options)}"]
        sys.exit(
            subprocess.run(["make", "--no-print-directory", "test-cuda", *variables], cwd=ROOT).returncode
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["build", "test", "bench", "rehearse"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args, options = parser.parse_known_args()  # the rest go to `dtorch check`, or to the benchmarks
    if args.action == "build":
        build()
    elif args.action == "test":
        test(args.device, options)
    elif args.action == "bench":
        bench(args.device, options)
    else:
        rehearse(options)


if __name__ == "__main__":
    main()
