"""A seeded slice of `make conformance`. It has its own process: importing op_db changes torch's settings."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

SWEEP = Path(__file__).parents[2] / "benchmarks" / "conformance"


def test_a_slice_of_torchs_operator_database():
    command = [sys.executable, SWEEP, "--slice", "60", "--samples", "2", "--timeout", "60", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout, done.stderr
    reports = json.loads(done.stdout)
    assert [report["name"] for report in reports] == ["DTorch, 2 devices", "DTorch, 3 devices"]
    for report in reports:
        kinds = Counter(call["kind"] for call in report["calls"])
        assert [call for call in report["calls"] if call["kind"] not in ("local", "communicates")] == []
        assert len(report["operators"]) >= 50
        assert kinds["local"] > kinds["communicates"] > 0
    assert done.returncode == 0
