"""The instruction sets that the vector kernels are built for, and which of them this CPU has."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from dtorch_native._cache import BuildError


class InstructionSet(NamedTuple):
    """The features that a CPU must have, by Linux's names for them, and the compiler's flags."""

    features: str
    flags: str


# The fastest comes first.
INSTRUCTION_SETS = {
    "avx512": InstructionSet(
        "avx512f avx512bw avx512dq avx512vl", "-mavx512f -mavx512bw -mavx512dq -mavx512vl"
    ),
    "avx2": InstructionSet("avx2 fma f16c", "-mavx2 -mfma -mf16c"),
    "neon": InstructionSet("asimd", ""),
    "portable": InstructionSet("", "-DDTORCH_PORTABLE"),
}


@cache
def cpu_features() -> frozenset[str]:
    """The features that this CPU has and the operating system has enabled."""
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return frozenset(line.partition(":")[2].split())
    return frozenset()


def supported() -> list[str]:
    """The instruction sets that can run here, fastest first."""
    return [name for name, each in INSTRUCTION_SETS.items() if cpu_features() >= {*each.features.split()}]


def chosen() -> str:
    """The instruction set that DTORCH_NATIVE_ISA names, or else the fastest."""
    name = os.environ.get("DTORCH_NATIVE_ISA", "").strip().lower() or supported()[0]
    if name not in supported():
        raise BuildError(f"DTORCH_NATIVE_ISA is {name!r}, but this CPU runs only {', '.join(supported())}")
    return name
