"""How costs grow with devices and with operators, and what it costs to start."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from calls import adds
from timing import Row, Timer, device_count, measure, row

import dtorch_core as dt
from dtorch_core import extend

FEW, MANY = 2000, 20_000

START = """
import sys, time
started = time.perf_counter()
import torch
if sys.argv[1:]:
    import torch.distributed.tensor
imported = time.perf_counter()
import dtorch_core as dt
x = dt.ones(4, device_mesh=dt.init_device_mesh("cpu", (2,)))
assert (x + x).tolist() == [2] * 4
print(imported - started, time.perf_counter() - imported)
"""

HELP = """
import atexit, sys
from dtorch_core.cli import main
atexit.register(lambda: print("torch" in sys.modules))
main(["--help"])
"""


def layers(devices: int) -> Timer:
    """Column and row products with their all-reduce, as in a transformer. Microseconds an operator."""
    mesh = dt.init_device_mesh("cpu", (devices,))
    x, up, down = (
        dt.zeros(shape, device_mesh=mesh, placements=[placement])
        for shape, placement in [
            ((8, 64), dt.Replicate()),
            ((256, 64), dt.Shard(0)),
            ((64, 256), dt.Shard(1)),
        ]
    )
    linear, whole = torch.nn.functional.linear, [dt.Replicate()]

    def run() -> tuple[float, Any]:
        y, started = x, time.perf_counter()
        for _ in range(FEW):
            y = y + linear(linear(y, up).relu(), down).redistribute(placements=whole)
        dt.synchronize()
        return (time.perf_counter() - started) * 1e6 / (5 * FEW), None

    return run


def chain(x: dt.Tensor, calls: int, wrap: Callable[..., Any], repeats: int) -> Timer:
    """Milliseconds for so many operators with no read between them."""

    def run() -> tuple[float, Any]:
        started, function = time.perf_counter(), wrap(partial(adds, calls=calls))
        results = [function(x, 1) for _ in range(repeats)]
        dt.synchronize()
        taken = time.perf_counter() - started
        assert results[-1].full_tensor().eq(calls).all()
        return taken * 1000, None

    return run


def starting(rounds: int) -> Row:
    """With compiled bytecode on both sides, as after `pip install`.

    torch imports its DTensor at the first call on any tensor subclass. The last contender leaves that out.
    """
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}

        def python(*args: str) -> list[str]:
            return subprocess.check_output([sys.executable, "-c", *args], env=environment, text=True).split()

        assert python(HELP)[-1] == "False", "dtorch --help imports torch"
        parts: list[str] = []

        def whole() -> tuple[float, Any]:
            parts[:] = python(START)
            return float(parts[0]) * 1000, None

        timers = {
            "importing torch": whole,
            "DTorch": lambda: (float(parts[1]) * 1000, None),
            "DTorch, after torch's DTensor": lambda: (float(python(START, "preload")[1]) * 1000, None),
        }
        times = measure(timers, rounds)
    return row("Import and first operator", "ms", times, "DTorch", "importing torch", 0.25)


@torch.no_grad()
def run(device: str, rounds: int) -> list[Row]:
    with extend.scratch_runtime("meta"):
        times = measure({f"{count} devices": layers(count) for count in (2, 64)}, rounds)
    rows = [row("Client time on `meta`", "µs an operator", times, "64 devices", "2 devices", 1.2)]
    mesh = dt.init_device_mesh(device, (device_count(device),))
    x = dt.zeros(8, device_mesh=mesh, placements=[dt.Shard(0)])
    for work, wrap, repeats in [("in flight", lambda f: f, 1), ("captured, then replayed", dt.capture, 3)]:
        times = measure({f"{calls:,}": chain(x, calls, wrap, repeats) for calls in (FEW, MANY)}, rounds)
        rows.append(row(f"Operators {work}", "ms", times, f"{MANY:,}", f"{FEW:,}", 11))
    return [*rows, starting(rounds)]
