"""Ctrl-C at random moments, caught as a notebook would. `python tests/interrupts.py` sends more."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "interrupts.py"


@pytest.mark.parametrize("executor", ["threads", "inline", "processes"])
def test_a_call_happens_wholly_or_not_at_all(executor):
    done = subprocess.run([sys.executable, SCRIPT, executor, "1000"], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, f"{executor}: 1000 interrupts did no harm"), (
        done.stderr
    )
