"""usage: python run.py GPUS [ARGS...]

Runs this Python with ARGS on GPUS stand-in devices, from 0 to 8. It must have torch's CUDA 13 wheel. The
first run builds the library with the C compiler.
"""

import hashlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
LIBRARY = HERE / "library"
BUILD = HERE.parents[1] / "build" / "cuda-standin"
MAX_GPUS = 8
ALIASES = ("libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1")  # what torch and Triton open by name


def header_folders() -> list[Path]:
    """CUDA's driver_types.h includes crt/host_defines.h, which only Triton's wheel has."""
    folders = []
    for name in ("nvidia/cu13/include/driver_types.h", "triton/backends/nvidia/include/crt"):
        found = [path for path in (Path(folder, name) for folder in sys.path) if path.exists()]
        if not found:
            sys.exit(f"{sys.executable} lacks torch's CUDA 13 wheel. `make test-cuda-standin` installs it.")
        folders.append(found[0].parent)
    return folders


def listed_symbols() -> str:
    """A macro call for each name in symbols.txt, such as `SUCCEED(cuInit)`."""
    calls, macro = [], ""
    for line in (LIBRARY / "symbols.txt").read_text(encoding="utf-8").splitlines():
        if line.startswith("["):
            macro = line.strip("[]")
        elif not line.startswith("#"):
            calls += [f"{macro}({name})\n" for name in line.split()]
    return "".join(calls)


def build() -> Path:
    """The library, which is built once for each version of its sources."""
    cuda, crt = header_folders()
    sources = [*sorted(LIBRARY.iterdir()), cuda / "driver_types.h", Path(__file__)]
    key = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]
    folder = BUILD / key
    if not (folder / "libstandin.so").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as name:
            draft = Path(name)
            (draft / "symbols.inc").write_text(listed_symbols(), encoding="utf-8")
            command = [os.environ.get("CC", "cc"), "-O2", "-Wall", "-fwrapv", "-shared", "-fPIC"]
            command += [f"-I{draft}", f"-isystem{cuda}", f"-idirafter{crt}", str(LIBRARY / "standin.c")]
            command += ["-Wl,-soname,libnvrtc.so.13"]  # an alias would lose to the one on torch's RPATH
            subprocess.run([*command, "-o", draft / "libstandin.so", "-ldl", "-lpthread"], check=True)
            for alias in ALIASES:
                (draft / alias).symlink_to("libstandin.so")
            for file in (*ALIASES, "libstandin.so"):  # the library last, since it marks the folder as whole
                (draft / file).replace(folder / file)
    return folder / "libstandin.so"


def main() -> None:
    if sys.argv[1:2] not in [[str(count)] for count in range(MAX_GPUS + 1)]:
        sys.exit(__doc__)
    library = build()
    with tempfile.TemporaryDirectory(prefix="cuda-standin-", ignore_cleanup_errors=True) as messages:
        environment = os.environ | {"STANDIN_GPUS": sys.argv[1], "STANDIN_MESSAGES": messages}
        environment |= {"CUDA_CACHE_DISABLE": "1", "USE_PYTORCH_KERNEL_CACHE": "0"}
        # The environment is installed with no bytecode, and compiling torch would take each process 5 s.
        environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(BUILD / "bytecode")}
        for name, first in ("PYTHONPATH", HERE), ("LD_LIBRARY_PATH", library.parent), ("LD_PRELOAD", library):
            environment[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))
        with subprocess.Popen([sys.executable, *sys.argv[2:]], env=environment) as child:
            signal.signal(signal.SIGTERM, lambda *_: child.terminate())
            signal.signal(signal.SIGINT, lambda *_: None)  # the terminal sends it to the child too
    sys.exit(child.returncode if child.returncode >= 0 else 128 - child.returncode)


if __name__ == "__main__":
    main()
