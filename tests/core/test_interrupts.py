"""Ctrl-C at random moments, caught as a notebook would. `python tests/interrupts.py` sends more."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dtorch_core as dt

SCRIPT = Path(__file__).parents[1] / "interrupts.py"


@pytest.mark.parametrize("executor", ["threads", "inline", "processes"])
def test_a_call_happens_wholly_or_not_at_all(executor):
    done = subprocess.run([sys.executable, SCRIPT, executor, "1000"], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, f"{executor}: 1000 interrupts did no harm"), (
        done.stderr
    )


@pytest.mark.parametrize("executor", ["threads", "meta"])
def test_dropping_objects_runs_no_python_callback_that_could_swallow_ctrl_c(executor):
    dt.init(executor)
    mesh, plain = dt.init_device_mesh("cpu", (2,)), torch.ones(7, requires_grad=True)
    x = dt.ones(7, device_mesh=mesh, placements=[dt.Shard(0)])
    kept = [plain, x * plain, x.full_tensor_async(), dt.empty(3, 5, 7, device_mesh=mesh)]
    dt.synchronize()
    del plain, x
    gc.collect()
    called = []
    sys.setprofile(lambda frame, event, _: called.append(frame.f_code.co_name) if event == "call" else None)
    try:
        kept.clear()
    finally:
        sys.setprofile(None)
    assert called == []
