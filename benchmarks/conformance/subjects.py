"""The libraries under test, and the processes that keep a hang or a crash from ending the sweep."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from calls import Sample, Verdict, judge, summands

import dtorch_core as dt

Call = tuple[Sample, str]

_KINDS = ("local", "communicates", "raises", "hangs", "wrong")


def _dim(x: torch.Tensor, placement: str) -> int | None:
    """The dim to shard. A 0-d tensor is replicated, as are integers and booleans among Partials."""
    return {"first": 0, "last": x.ndim - 1}.get(placement) if x.ndim else None


class DTorch:
    def __init__(self, devices: int) -> None:
        self.name = f"DTorch, {devices} devices"
        self.devices = devices
        self.processes = 1

    def start(self, rank: int, folder: str) -> None:
        self.mesh = dt.init_device_mesh("cpu", (self.devices,))

    def place(self, x: torch.Tensor, placement: str) -> Any:
        if placement == "partial" and x.is_floating_point():
            return dt.from_local_tensors(summands(x, self.devices), self.mesh, [dt.Partial()])
        dim = _dim(x, placement)
        return dt.distribute_tensor(x, self.mesh, [dt.Replicate() if dim is None else dt.Shard(dim)])

    def run(self, sample: Sample, placement: str) -> tuple[list[Any], bool]:
        """A runner may lower a plan at its first call, so the second is judged."""
        for _ in range(2):
            arguments = sample.copies(lambda x: self.place(x, placement))
            with dt.trace() as trace:
                results = sample.run(arguments)
            results = [y.full_tensor() if isinstance(y, dt.Tensor) else y for y in results]
        return results, bool(trace.collectives)


class DTensor:
    def __init__(self) -> None:
        from torch.distributed import tensor
        from torch.distributed.tensor import debug, experimental

        self.name = "DTensor, 2 ranks"
        self.processes = 2
        self._api, self._counter, self._mixing = (
            tensor,
            debug.CommDebugMode,
            experimental.implicit_replication,
        )

    def start(self, rank: int, folder: str) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
        self.rank, self.mesh = rank, self._api.init_device_mesh("cpu", (2,))

    def place(self, x: torch.Tensor, placement: str) -> Any:
        api, dim = self._api, _dim(x, placement)
        if placement == "partial" and x.is_floating_point():
            return api.DTensor.from_local(summands(x, 2)[self.rank], self.mesh, [api.Partial()])
        where = api.Replicate() if dim is None else api.Shard(dim)
        return api.distribute_tensor(x, self.mesh, [where], src_data_rank=None)

    def run(self, sample: Sample, placement: str) -> tuple[list[Any], bool]:
        arguments = sample.copies(lambda x: self.place(x, placement))
        with self._mixing(), self._counter() as counter:
            results = sample.run(arguments)
        whole = [y.full_tensor().clone() if isinstance(y, self._api.DTensor) else y for y in results]
        return whole, counter.get_total_counts() > 0


def _follow_parent() -> None:
    """Leave no worker behind when the sweep is killed."""
    multiprocessing.parent_process().join()
    os._exit(1)


def _serve(subject: Any, calls: Sequence[Call], rank: int, folder: str, pipe: Connection) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # torch's C++ warnings; errors go through the pipe
    threading.Thread(target=_follow_parent, daemon=True).start()
    subject.start(rank, folder)
    while True:
        sample, placement = calls[pipe.recv()]
        try:
            results = subject.run(sample, placement)
        except Exception as error:
            pipe.send(Verdict("raises", f"{type(error).__name__}: {' '.join(str(error).split())}"))
        else:
            pipe.send(judge(sample, *results))


def _answers(pipes: list[Connection], timeout: float) -> list[Verdict | None]:
    """Each process's verdict, or None. After one has raised, the others may wait for it in vain."""
    found: dict[Any, Verdict] = {}
    while waiting := [pipe for pipe in pipes if pipe not in found]:
        raised = any(verdict.kind == "raises" for verdict in found.values())
        ready = wait(waiting, 0.5 if raised else timeout)
        if not ready:
            break
        for pipe in ready:
            try:
                found[pipe] = pipe.recv()
            except (EOFError, OSError):
                found[pipe] = Verdict("hangs", "the process died")
    return [found.get(pipe) for pipe in pipes]


def _worst(verdicts: list[Verdict | None]) -> Verdict:
    given = [verdict for verdict in verdicts if verdict]
    if None in verdicts and not any(verdict.kind == "raises" for verdict in given):
        given.append(Verdict("hangs", "no answer"))
    return max(given, key=lambda verdict: _KINDS.index(verdict.kind))


def sweep(subject: Any, calls: Sequence[Call], timeout: float) -> Iterator[Verdict]:
    """The verdict on each call: the worst of any process. They start afresh once they are out of step."""
    torch.ones(1, device="meta").sin()  # torch's slow first imports happen here, and not after each restart
    context, done = multiprocessing.get_context("fork"), 0
    while done < len(calls):
        with tempfile.TemporaryDirectory() as folder:
            pipes, workers = [], []
            for rank in range(subject.processes):
                near, far = context.Pipe()
                workers.append(
                    context.Process(target=_serve, args=(subject, calls, rank, folder, far), daemon=True)
                )
                workers[-1].start()
                pipes.append(near)
                far.close()
            try:
                while done < len(calls):
                    for pipe in pipes:
                        pipe.send(done)
                    verdicts = _answers(pipes, timeout)
                    done += 1
                    yield _worst(verdicts)
                    kinds = {verdict.kind if verdict else "hangs" for verdict in verdicts}
                    if "hangs" in kinds or ("raises" in kinds and len(kinds) > 1):
                        break
            finally:
                for worker in workers:
                    worker.kill()
                    worker.join()
