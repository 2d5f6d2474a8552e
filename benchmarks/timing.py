"""What the benchmarks share: contenders in processes of their own, taking turns, and the rows that result."""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

Timer = Callable[[], tuple[float, Any]]
"""Does the work once. Returns its time, and its output as nested lists or None."""

Timers = dict[str | tuple[str, str], Timer]
"""What a contender offers: a timer for each work, or for each work and setting."""

Check = Callable[[str, Any, Any], tuple[bool, str]]
"""Given a contender's name, its output and the expected one: whether they agree, and how closely."""

Times = dict[str, dict[str, Any]]
Row = dict[str, Any]

HOPELESS = 1.25
"""A peer's setting that has been this many times slower than its best one takes no more turns."""


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their work, which would take a core from the next contender."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return
    print("A contender still uses a core a second after its turn, and slows the others", file=sys.stderr)


def _serve(make: Callable[[], Timers], group: Any, pipe: Any) -> None:
    if group:
        rank, ranks, device, store = group
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
        if device == "cuda":
            torch.cuda.set_device(rank)
        backend = "nccl" if device == "cuda" else "gloo"
        torch.distributed.init_process_group(backend, f"file://{store}", rank=rank, world_size=ranks)
    with torch.no_grad():
        timers = make()
        pipe.send(list(timers))
        while (work := pipe.recv()) is not None:
            answer = timers[work]()
            _wait_until_idle()
            pipe.send(answer)
    if group:
        torch.distributed.destroy_process_group()


@contextmanager
def apart(make: Callable[[], Timers], ranks: int = 0, device: str = "cpu") -> Iterator[Timers]:
    """The timers that `make` gives, in a new process or in each rank of a new process group.

    No contender then pays for another's threads, hooks or garbage. A group's time is its slowest rank's.
    """
    context = multiprocessing.get_context("spawn")
    pipes, processes = [], []

    def ask(work: str | tuple[str, str]) -> tuple[float, Any]:
        for pipe in pipes:
            pipe.send(work)
        return max([pipe.recv() for pipe in pipes], key=lambda answer: answer[0])

    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(ranks or 1):
                ours, theirs = context.Pipe()
                group = ranks and (rank, ranks, device, f"{folder}/store")
                processes.append(context.Process(target=_serve, args=(make, group, theirs)))
                processes[-1].start()
                theirs.close()  # so that its death is an EOFError here, not a wait
                pipes.append(ours)
            works = [pipe.recv() for pipe in pipes][0]  # noqa: RUF015
            yield {work: partial(ask, work) for work in works}
            for pipe in pipes:
                pipe.send(None)
            for process in processes:
                process.join(30)
        finally:
            for process in processes:
                process.kill()


def summary(values: list[float]) -> dict[str, Any]:
    return {
        "median": statistics.median(values),
        "least": min(values),
        "most": max(values),
        "rounds": len(values),
    }


def within(tolerance: float) -> Check:
    """Integers must be equal, and each float within the tolerance, absolute plus relative."""

    def check(name: str, output: Any, expected: Any) -> tuple[bool, str]:
        found, wanted = torch.tensor(output), torch.tensor(expected)
        if found.shape != wanted.shape:
            return False, f"shape {list(found.shape)}, not {list(wanted.shape)}"
        if not wanted.is_floating_point():
            return found.equal(wanted), f"{int(found.eq(wanted).sum())} of {wanted.numel()} tokens agree"
        error = float((found - wanted).abs().max())
        return found.allclose(wanted, tolerance, tolerance), f"within {error:.1e}" if error else "equal"

    return check


def measure(
    timers: dict[str, Timer],
    rounds: int,
    check: Check | None = None,
    *,
    expected: Any = None,
    settings_of: Sequence[str] = (),
    warm_ups: int = 2,
) -> Times:
    """Each contender's median, least and most time, the seconds of its first turn, and whether it agrees.

    Outputs are checked against `expected`, or else against the first output of the same round. Contenders
    whose names start with one of `settings_of` are settings of one peer, and the hopeless ones drop out.
    """
    check, running = check or within(1e-4), dict(timers)
    taken: dict[str, list[float]] = {name: [] for name in timers}
    notes: Times = {name: {"agrees": True} for name in timers}
    for turn in range(warm_ups + rounds):
        wanted = expected
        for name, timer in running.items():
            started = time.perf_counter()
            value, output = timer()
            notes[name].setdefault("first_s", time.perf_counter() - started)
            taken[name].append(value)
            if wanted is None:
                wanted = output
            elif output is not None and notes[name]["agrees"]:
                notes[name]["agrees"], notes[name]["output"] = check(name, output, wanted)
        for peer in settings_of if turn >= warm_ups else ():
            least = {name: min(taken[name]) for name in running if name.startswith(peer)}
            for name in least:
                if least[name] > HOPELESS * min(least.values()):
                    del running[name]
    return {name: summary(taken[name][warm_ups:]) | notes[name] for name in timers}


def measure_apart(contenders: dict[str, tuple[Any, ...]], rounds: int, **options: Any) -> dict[str, Times]:
    """`measure` for each work that some contender offers. A contender is the arguments of `apart`."""
    works: dict[str, dict[str, Timer]] = {}
    with ExitStack() as stack:
        for name, arguments in contenders.items():
            for key, timer in stack.enter_context(apart(*arguments)).items():
                work, *setting = [key] if isinstance(key, str) else key
                works.setdefault(work, {})[", ".join([name, *setting])] = timer
        found = {}
        for work, timers in works.items():
            print(f"timing {work}", file=sys.stderr)
            found[work] = measure(timers, rounds, **options)
        return found


def best(times: Times, prefix: str) -> str:
    """The fastest contender whose name starts so, among those that took every turn."""
    names = [name for name in times if name.startswith(prefix)]
    return min(names, key=lambda name: (-times[name]["rounds"], times[name]["median"]))


def row(
    work: str, unit: str, times: Times, ours: str, peer: str, most: float | None, *, excess: bool = False
) -> Row:
    """The target holds if the median of `ours` is at `most` this many times that of `peer`.

    With `excess`, `most` bounds their difference instead. A row whose `most` is None has no target.
    """
    mine, theirs = times[ours]["median"], times[peer]["median"]
    value = mine - theirs if excess else mine / theirs
    fields = {"work": work, "unit": unit, "times": times, "ours": ours, "peer": peer, "excess": excess}
    return fields | {"value": value, "most": most, "met": None if most is None else value <= most}


def thread_counts(device: str) -> list[int]:
    """Those that plain torch is tried with."""
    cores = torch.get_num_threads()
    return (
        [cores] if device == "cuda" else sorted({cores, *(2**power for power in range(cores.bit_length()))})
    )


def with_each_thread_count(timers: dict[str, Timer], device: str) -> Timers:
    """Plain torch's timers, with each thread count as a setting."""

    def run(timer: Timer, threads: int) -> tuple[float, Any]:
        torch.set_num_threads(threads)
        return timer()

    return {
        (work, threads_name(threads)): partial(run, timer, threads)
        for work, timer in timers.items()
        for threads in thread_counts(device)
    }


def threads_name(threads: int) -> str:
    return f"{threads} thread{'s' * (threads > 1)}"


def device_count(device: str) -> int:
    return 2 if device == "cpu" else min(2, torch.cuda.device_count())


def wait_for(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()
