"""Carry the checks to a GPU machine that has torch, but no network and no build tools.

build     puts our wheels and their pure-Python dependencies into the bundle's folder.
test      unpacks the bundle into a temporary folder, and runs cuda_checks.py. It needs only torch and numpy.
bench     unpacks it likewise, and runs all the benchmarks on the GPU.
rehearse  runs `make test-cuda DEVICE=cpu` with a Python that has only those: not even pip.
"""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUNDLE = ROOT / "build" / "cuda-bundle"
PROVIDED = ("torch", "numpy")
MAX_MEGABYTES = 50

# For worker processes and the SD3 benchmark. Each is used only if the machine lacks it, since its own
# transformers may need the version that it has. Pillow and transformers themselves are not carried.
SPARES = BUNDLE / "spares"
PURE_SPARES = ("cloudpickle", "importlib-metadata", "requests")
BINARY_SPARES = ("psutil", "pyzmq")  # one wheel of each serves every Python from 3.12


def build() -> None:
    from packaging.requirements import Requirement

    from hatch_build import find_parts

    parts = find_parts(ROOT)
    left_out = {*PROVIDED, *(part.name for part in parts)}
    # The other parts need compiled libraries. Their tests are skipped on a machine that lacks those.
    needed = [part for part in parts if re.fullmatch("dtorch-(core|cuda|native|testing|ops-.*)", part.name)]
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
        spares = [*pip, "download", "--dest", f"{wheels}/{SPARES.name}"]
        subprocess.run([*spares, *pure, *PURE_SPARES], check=True)
        subprocess.run(
            [*spares, *pure, "--no-deps", f"diffusers=={metadata.version('diffusers')}"], check=True
        )
        linux = [f"--platform=manylinux{libc}_{platform.machine()}" for libc in ("2014", "_2_28")]
        stable_abi = ["--only-binary=:all:", "--python-version=3.12", "--abi=abi3", *linux]
        subprocess.run([*spares, *stable_abi, *BINARY_SPARES], check=True)
        files = sorted(Path(wheels).rglob("*.whl"))
        megabytes = sum(file.stat().st_size for file in files) / 1e6
        if megabytes >= MAX_MEGABYTES:
            sys.exit(f"The bundle would be {megabytes:.0f} MB, and must stay under {MAX_MEGABYTES}.")
        shutil.rmtree(BUNDLE, ignore_errors=True)
        shutil.copytree(wheels, BUNDLE)
    print(f"{BUNDLE.relative_to(ROOT)}: {len(files)} wheels, {megabytes:.1f} MB")


def is_wanted(spare: Path) -> bool:
    """Whether this Python lacks the wheel's distribution, and can use the wheel."""
    name, *_, python, _, system = spare.stem.split("-")
    if any(metadata.distributions(name=name)):
        return False
    return system == "any" or (platform.machine() in system and sys.version_info >= (3, int(python[3:])))


def run_bundled(script: Path, options: Sequence[str]) -> None:
    """Run a script with the bundle first on Python's path, and exit as it does."""
    wheels = sorted(BUNDLE.glob("*.whl"))
    if not wheels:
        sys.exit(
            f"{BUNDLE} holds no wheels. Run make cuda-bundle where there is a network, and copy it here."
        )
    with tempfile.TemporaryDirectory(prefix="dtorch-bundle-") as site:
        for wheel in (*filter(is_wanted, SPARES.glob("*.whl")), *wheels):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        path = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
        done = subprocess.run([sys.executable, script, *options], env=os.environ | {"PYTHONPATH": path})
    sys.exit(done.returncode)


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
    args, options = parser.parse_known_args()  # the rest go to the script
    if args.action == "build":
        build()
    elif args.action == "test":
        run_bundled(ROOT / "scripts" / "cuda_checks.py", options)
    elif args.action == "bench":
        run_bundled(ROOT / "benchmarks" / "table.py", ["--device=cuda", *options])
    else:
        rehearse(options)


if __name__ == "__main__":
    main()
