"""One process of cuda_checks.py. It appends each result to a file of JSON lines as soon as it has it.

usage: cuda_job.py RESULTS kit DEVICE OPERATORS [OPTIONS...]   with commas between the operators
       cuda_job.py RESULTS pytest [ARGS...]
"""

import contextlib
import io
import json
import re
import sys
from collections.abc import Generator, Sequence
from pathlib import Path

import pytest


def keep(results: Path, result: dict[str, object]) -> None:
    with results.open("ab", buffering=0) as file:  # one write, so that processes do not mix their lines
        file.write(f"{json.dumps(result)}\n".encode())


def run_kit(results: Path, device: str, operators: str, *options: str) -> None:
    from dtorch_core.cli import main as dtorch

    for operator in operators.split(","):
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
            dtorch(["check", "--json", f"--device={device}", *options, operator])
        for report in json.loads(printed.getvalue())["reports"]:
            keep(results, report)


class Recorder:
    """The pytest plugin that keeps each test's outcome."""

    def __init__(self, results: Path) -> None:
        self._results = results

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """Skip a file that imports a library which this machine lacks."""
        report = yield
        missing = re.search(r"ModuleNotFoundError: No module named '(?!dtorch)(\w+)'", report.longreprtext)
        if report.failed and missing:
            report.outcome, report.longrepr = "skipped", (str(collector.path), 1, f"needs {missing[1]}")
        if not report.passed:
            self._keep(report)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._keep(report)

    def _keep(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        detail = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        result = {"test": report.nodeid, "status": report.outcome, "detail": detail}
        keep(self._results, result | {"seconds": round(getattr(report, "duration", 0), 2)})


def main(results: str, kind: str, *args: str) -> int:
    if kind == "kit":
        run_kit(Path(results), *args)
        return 0
    options: Sequence[str] = ["-q", "--tb=short", "--capture=sys", "-p", "no:cacheprovider", "-m", "cuda"]
    status = pytest.main([*options, *args], plugins=[Recorder(Path(results))])
    return 0 if status in (pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED) else status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
