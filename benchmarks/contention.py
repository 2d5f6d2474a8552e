"""Greedy decoding when devices outnumber the free cores: on tp=4, and beside a busy process."""

import subprocess
import sys
from functools import partial
from typing import Any

import torch
from timing import Row, Timer, Timers, measure_apart, row

import dtorch_models as dm
from models import A_TOKEN, PROMPT_TOKENS, SMOL, generating, load, random_tokens, tp_mesh

WORK, TOKENS = "decode", 64
QUIET, BUSY, FOUR = "tp=2, quiet", "tp=2, beside a busy process", "tp=4, quiet"

# It also ends with its parent, which may be killed.
SPIN = """
import os
parent = os.getppid()
print(flush=True)
while os.getppid() == parent:
    sum(range(100_000))
"""


def beside_a_busy_process(timer: Timer) -> tuple[float, Any]:
    with subprocess.Popen([sys.executable, "-c", SPIN], stdout=subprocess.PIPE) as busy:
        try:
            busy.stdout.readline()
            return timer()
        finally:
            busy.kill()


def dtorch(devices: int) -> Timers:
    model = dm.from_pretrained(SMOL, tp_mesh("cpu", devices), dtype=torch.float32)
    timer = generating(model.generate, random_tokens(PROMPT_TOKENS, "cpu"), TOKENS)
    busy = {(WORK, "beside a busy process"): partial(beside_a_busy_process, timer)} if devices == 2 else {}
    return {(WORK, "quiet"): timer, **busy}


def run(device: str, rounds: int) -> list[Row]:
    if device != "cpu":
        return []
    _, expected = generating(load("cpu").generate, random_tokens(PROMPT_TOKENS, "cpu"), TOKENS)()
    contenders = {f"tp={devices}": (partial(dtorch, devices),) for devices in (2, 4)}
    times = measure_apart(contenders, rounds, expected=expected, warm_ups=1)[WORK]
    return [
        row("Decode on tp=4", A_TOKEN, times, FOUR, QUIET, 2.5),
        row("Decode beside a busy process", A_TOKEN, times, BUSY, QUIET, 2.5),
    ]
