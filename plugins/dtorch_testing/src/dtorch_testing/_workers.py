"""Running checks in forked processes, so that they share the cores and a crash ends only its own check."""

from __future__ import annotations

import faulthandler
import mmap
import multiprocessing
import os
import re
import signal
import tempfile
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, TypeVar

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

_TORCH_WARNING = re.compile(rb"\[W\d+ ")
_TRAIL_BYTES = 4096

_trail: mmap.mmap | None = None  # in a worker, memory that its parent can still read after a crash


class Crash(NamedTuple):
    """How a worker ended, and what it last gave to `leave_trail`."""

    cause: str
    trail: str


def leave_trail(subject: object) -> None:
    """In a worker, note what is about to run."""
    if _trail is not None:
        _trail[:] = str(subject).encode()[:_TRAIL_BYTES].ljust(_TRAIL_BYTES)


class _Worker:
    """A fork that runs the tasks whose indices it is sent. Tasks need not pickle, but results do."""

    def __init__(self, run: Callable[[Any], object], tasks: Sequence[object]) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self._trail = mmap.mmap(-1, _TRAIL_BYTES)
        self._process = multiprocessing.get_context("fork").Process(
            target=self._serve, args=(theirs, run, tasks)
        )
        self._process.start()
        theirs.close()

    def _serve(self, pipe: Connection, run: Callable[[Any], object], tasks: Sequence[object]) -> None:
        global _trail
        _trail = self._trail
        self.pipe.close()
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
        with suppress(EOFError, BrokenPipeError):
            while True:
                task = tasks[pipe.recv()]
                leave_trail("")
                try:
                    pipe.send(run(task))
                except Exception as error:
                    error.add_note(traceback.format_exc())
                    pipe.send(error)

    def result(self) -> Any:
        """What its task gave, or a Crash. Raises what the task raised."""
        try:
            result = self.pipe.recv()
        except (EOFError, ConnectionResetError):
            self._process.join()
            code = self._process.exitcode or 0
            cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
            return Crash(cause, self._trail[:].decode(errors="ignore").strip(" \0"))
        if isinstance(result, Exception):
            raise result
        return result

    def end(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()


def run_in_workers(
    run: Callable[[_Task], _Result], tasks: Sequence[_Task], count: int
) -> Iterator[tuple[_Task, _Result | Crash]]:
    """Each task with its result, as they finish. A new worker takes the place of one that crashes."""
    waiting = deque(range(len(tasks)))
    busy: dict[object, tuple[_Worker, int]] = {}
    idle: list[_Worker] = []
    try:
        while waiting or busy:
            while waiting and len(busy) < count:
                worker = idle.pop() if idle else _Worker(run, tasks)
                busy[worker.pipe] = worker, waiting[0]
                worker.pipe.send(waiting.popleft())
            for pipe in wait([worker.pipe for worker, _ in busy.values()]):
                worker, index = busy[pipe]
                result = worker.result()
                del busy[pipe]
                if isinstance(result, Crash):
                    worker.end()
                else:
                    idle.append(worker)
                yield tasks[index], result
    finally:
        for worker in (*idle, *(worker for worker, _ in busy.values())):
            worker.end()


@contextmanager
def without_torch_warnings() -> Iterator[None]:
    """Torch's C++ warns straight on stderr of the odd calls that the kit makes on purpose. Keep the rest."""
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        faulthandler.enable(stderr)  # a crash prints the Python stack
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            faulthandler.enable(2)
            held.seek(0)
            stderr.writelines(line for line in held if not _TORCH_WARNING.match(line))
