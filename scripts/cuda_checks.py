"""Run the conformance kit and the tests marked `cuda` within a time limit, and print a report in Markdown.

Each result is kept in the output folder as it comes, so a run that is cut short loses only what was running.
Options that this script does not know go to `dtorch check`.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
JOB = str(Path(__file__).with_name("cuda_job.py"))
ON_STANDIN = "STANDIN_GPUS" in os.environ
MAX_JOBS = 12
NOT_ON_STANDIN = {"standard::fourier": "it has no cuFFT", "standard::linalg": "it has no cuSOLVER"}

# The groups of benchmarks that have targets on one GPU, with an import that shows whether each can run.
BENCHMARKS = {
    "large_decode": "from transformers import LlamaForCausalLM",
    "flux": "from diffusers import SD3Transformer2DModel",
}
BENCHMARK_SHARE = 0.27  # of the time limit, for each group

DESCRIBE = """
import json, platform, sys, torch
import dtorch_core as dt
if sys.argv[1] == "cuda" and not torch.cuda.is_available():
    sys.exit("torch sees no GPU. To rehearse without one, run make test-cuda-standin.")
names = [torch.cuda.get_device_name(k) for k in range(torch.cuda.device_count())]
where = f"{len(names)} x {names[0]}" if sys.argv[1] == "cuda" else "the CPU"
machine = f"{where}, torch {torch.__version__}, Python {platform.python_version()}"
print(json.dumps([machine, [cls.op_type for cls in dt.OperatorFactory.default().operators()]]))
"""

Result = dict[str, Any]


class Run:
    """Processes that share a deadline, a log and a file of results."""

    def __init__(self, folder: Path, seconds: float) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        names = "results.jsonl", "log.txt", "benchmarks.json", "report.md"
        self.results, self.log, self.rows, self.report = paths = [folder / name for name in names]
        for path in paths:
            path.unlink(missing_ok=True)
        self.results.touch()
        self.seconds, self.start = seconds, time.monotonic()
        self.problems: list[str] = []
        self._children: set[subprocess.Popen[bytes]] = set()
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, self._stop)

    def _stop(self, *_: object) -> None:
        """End the time limit now, so that the report has what has run."""
        self.seconds = 0
        for child in list(self._children):
            child.kill()

    def python(
        self, name: str, args: Sequence[str], share: float = 1, variables: Mapping[str, str] | None = None
    ) -> str | None:
        """Run Python for at most `share` of the time limit. Returns its output, or None if it failed."""
        limit = min(share * self.seconds, self.start + self.seconds - time.monotonic())
        if limit <= 0:
            self.problems.append(f"{name}: no time was left to start it")
            return None
        print(f"running {name}", file=sys.stderr, flush=True)
        environment = {"DTORCH_FOLD": "1", "OMP_NUM_THREADS": "1"} | os.environ | dict(variables or {})
        output = self.log.with_name(f"{name}.running")
        with output.open("w") as stdout, self.log.open("a") as stderr:
            command = [sys.executable, *args]
            child = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=stdout, stderr=stderr, start_new_session=True
            )
            self._children.add(child)
            try:
                problem = f"exit status {child.returncode}" if child.wait(limit) else None
            except subprocess.TimeoutExpired:
                problem = f"stopped after {limit:.0f} s"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)  # with any workers that it started
                child.wait()
                self._children.remove(child)
            printed = output.read_text(errors="replace")
            stderr.write(printed)
        output.unlink()
        if problem:
            self.problems.append(f"{name}: {problem}. See {self.log}")
        return None if problem else printed

    def has_time(self) -> bool:
        return time.monotonic() < self.start + self.seconds

    def read_results(self) -> list[Result]:
        lines = self.results.read_text(encoding="utf-8").split("\n")
        return [json.loads(line) for line in lines[:-1]]  # the last is empty, or still being written

    def say(self, text: str) -> None:
        """Print a part of the report, and keep it."""
        print(f"{text}\n", flush=True)
        with self.report.open("a", encoding="utf-8") as file:
            file.write(f"{text}\n\n")


def run_benchmarks(run: Run) -> None:
    """One at a time and before the checks, which would share the GPU."""
    first_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    for group, needs in BENCHMARKS.items():
        probe = f"try:\n    {needs}\nexcept Exception as error:\n    print(error)"
        if missing := run.python(f"the imports of {group}", ["-c", probe], BENCHMARK_SHARE):
            run.say(f"Skipped the benchmark `{group}`, since `{needs}` fails: {missing.strip()}")
            continue
        table = [str(ROOT / "benchmarks" / "table.py"), "--device=cuda", f"--json={run.rows}", group]
        printed = run.python(group, table, BENCHMARK_SHARE, first_gpu) or ""
        rows = [line for line in printed.partition("## Every")[0].splitlines() if line.startswith("|")]
        shown = run.report.read_text(encoding="utf-8").splitlines() if run.report.exists() else []
        if new := [line for line in rows[2:] if line not in shown and line not in rows[:2]]:
            run.say("\n".join([*rows[:2], *new]))


def marked_files() -> list[str]:
    """Other test files are not even collected, since they may import what this machine lacks."""
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    marked = [file for file in files if re.search(r"mark\.cuda|NEEDS_GPU", file.read_text(encoding="utf-8"))]
    return [str(file.relative_to(ROOT)) for file in marked]


def run_checks(run: Run, tests: Sequence[str], kit: Sequence[str], options: Sequence[str], jobs: int) -> None:
    """Both wait for Python more than for the GPU, so several processes can share one."""

    def run_kit(name: str, operators: Sequence[str]) -> None:
        """An operator that ends its process, as a bad address on a GPU does, is left out of the next."""
        while operators and run.has_time():
            run.python(name, [JOB, str(run.results), "kit", options[0], ",".join(operators), *options[1:]])
            done = {result.get("op_type") for result in run.read_results()}
            operators = [operator for operator in operators if operator not in done][1:]

    count, work = max(1, jobs // 2), list[Future[Any]]()
    with ThreadPoolExecutor(jobs) as pool:
        for k in range(count):
            if files := tests[k::count]:
                work.append(
                    pool.submit(run.python, f"tests {k + 1}", [JOB, str(run.results), "pytest", *files])
                )
            work.append(pool.submit(run_kit, f"kit {k + 1}", kit[k::count]))
    for each in work:
        each.result()


def kit_table(reports: Sequence[Result]) -> str:
    lines = ["| Pack | Operators | Failed | Cases | Discarded | Rows reached |", "|---|---|---|---|---|---|"]
    for plugin in sorted({report["plugin"] for report in reports}):
        own = [report for report in reports if report["plugin"] == plugin]
        cases, discarded, reached, rows = (
            sum(report.get(key, 0) for report in own)
            for key in ("cases", "discarded", "rows_reached", "rows")
        )
        failed = sum(report["status"] == "failed" for report in own)
        lines.append(f"| {plugin} | {len(own)} | {failed} | {cases} | {discarded} | {reached} of {rows} |")
    return "\n".join(lines)


def report_checks(run: Run, operators: Sequence[str]) -> None:
    results = run.read_results()
    reports, tests = ([each for each in results if key in each] for key in ("op_type", "test"))
    for failure in (failure for report in reports for failure in report.get("failures", ())):
        head = f"[{failure['check']}] {failure['call']}: {failure['problem']}"
        print("\n".join([head, *failure["rows"], *failure["values"], failure["snippet"], ""]))
    for test in tests:
        if test["status"] == "failed":
            print(f"{test['test']}\n{test['detail']}\n")
    outcomes = Counter(test["status"] for test in tests)
    run.say(kit_table(reports))
    run.say(f"Tests marked `cuda`: {', '.join(f'{n} {name}' for name, n in outcomes.items()) or 'none ran'}.")
    skips = Counter(test["detail"].removeprefix("Skipped: ") for test in tests if test["status"] == "skipped")
    notes = [f"- Skipped {count} of the tests: {reason}" for reason, count in skips.items()]
    notes += [f"- Skipped `{each['op_type']}`: {each['skipped']}" for each in reports if each.get("skipped")]
    if notes:
        run.say("\n".join(notes))
    run.problems += [f"`{r.get('op_type') or r['test']}` failed" for r in results if r["status"] == "failed"]
    if absent := sorted(set(operators) - {report["op_type"] for report in reports}):
        run.problems.append(f"The kit has no result for {', '.join(absent)}")
    if ON_STANDIN:  # a result that nothing computed must not pass
        run.problems += sorted(set(re.findall(r"stand-in: .*", run.log.read_text(errors="replace"))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--benchmarks", action="store_true", help="first measure the targets for one GPU")
    parser.add_argument("--seconds", type=float, default=465, help="the time limit")
    parser.add_argument("--jobs", type=int, default=min(MAX_JOBS, os.cpu_count() or 1))
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "cuda-results")
    parser.add_argument("--tests", nargs="*", metavar="FILE", help="by default all that have such tests")
    parser.add_argument("--operators", nargs="*", metavar="OP_TYPE", help="by default all")
    args, options = parser.parse_known_args()
    if args.benchmarks and (ON_STANDIN or args.device != "cuda"):
        parser.error("--benchmarks needs a real GPU")
    run = Run(args.output.resolve(), args.seconds)
    described = run.python("the list of operators", ["-c", DESCRIBE, args.device])
    if described is None:
        sys.exit(run.log.read_text().strip())
    machine, operators = json.loads(described.splitlines()[-1])
    run.say(f"On {'the CUDA stand-in, not on a GPU: ' * ON_STANDIN}{machine}.")
    if args.benchmarks:
        run_benchmarks(run)
    operators = operators if args.operators is None else args.operators
    for operator, reason in NOT_ON_STANDIN.items():
        if ON_STANDIN and operator in operators:
            operators.remove(operator)
            run.say(f"Skipped `{operator}` on the stand-in: {reason}.")
    tests = marked_files() if args.tests is None else args.tests
    run_checks(run, tests, operators, [args.device, *options], args.jobs)
    report_checks(run, operators)
    verdict = f"{'Failed' if run.problems else 'Passed'}{' on the stand-in' * ON_STANDIN}"
    problems = [f"- {problem}" for problem in run.problems]
    run.say("\n".join([f"{verdict} in {time.monotonic() - run.start:.0f} s.", *problems]))
    sys.exit(bool(run.problems))


if __name__ == "__main__":
    main()
