"""Compile and link shared libraries into the cache. `_cache` runs this script, with the jobs as JSON.

It has its own process so that the caller may exit or fork meanwhile. It imports only the standard library.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict


class Job(TypedDict):
    """The path of one library, and the commands that compile and link it, without their `-o`."""

    library: str
    units: list[list[str]]
    linker: list[str]
    link_flags: list[str]


def _digest(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def is_intact(library: Path) -> bool:
    """Whether a library is there as it was built. Loading a truncated one would crash the process."""
    try:
        return _digest(library) == library.with_suffix(".sha256").read_bytes()
    except OSError:
        return False


def _run(command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        lines = done.stderr.strip().splitlines()
        errors = [line for line in lines if "error" in line] or lines
        raise OSError("\n".join([f"{command[0]} exited with status {done.returncode}", *errors[:5]]))


def _build(job: Job) -> None:
    library = Path(job["library"])
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if is_intact(library):
            return
        scratch = library.with_suffix(".tmp")  # a fixed name, so the next build clears a killed one's files
        scratch.mkdir(exist_ok=True)
        try:
            objects = [str(scratch / f"{index}.o") for index in range(len(job["units"]))]
            commands = [[*unit, "-o", out] for unit, out in zip(job["units"], objects, strict=True)]
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                list(pool.map(_run, commands))
            built, digest = scratch / "library", scratch / "digest"
            _run([*job["linker"], *objects, *job["link_flags"], "-o", str(built)])
            digest.write_bytes(_digest(built))
            built.replace(library)
            digest.replace(library.with_suffix(".sha256"))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    try:
        with ThreadPoolExecutor() as libraries:
            list(libraries.map(_build, json.loads(sys.argv[1])))
    except OSError as error:
        sys.exit(str(error))
