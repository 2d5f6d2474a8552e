"""The contract that every executor which holds values must keep, clause by clause."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import reduce
from itertools import product
from typing import Any

import torch

import dtorch_core as dt
from dtorch_core import Partial, Replicate, Shard
from dtorch_testing._errors import ConformanceError
from dtorch_testing._executors.probe import probe
from dtorch_testing._session import NO_GPU

_LARGE = 600_000  # elements: enough for the communicate streams, and for several messages
_LENGTHS = (5, _LARGE)


@dataclass(frozen=True)
class ExecutorCheck:
    """One clause on one executor. Call it in a test. It ends the running runtime, and the one it starts."""

    clause: Callable[[ExecutorCheck], None]
    executor: str
    device: str
    options: dict[str, Any] = field(hash=False)

    def __call__(self, **options: Any) -> None:
        """These options go to `dt.init` too, for those that only a fixture knows."""
        if self.device == "cuda" and not torch.cuda.is_available():
            import pytest

            pytest.skip(NO_GPU)
        check = ExecutorCheck(self.clause, self.executor, self.device, self.options | options)
        check.restart()
        try:
            self.clause(check)
            dt.synchronize()
        finally:
            with suppress(dt.WorkerError):
                dt.shutdown()

    def restart(self) -> None:
        dt.shutdown()
        dt.init(self.executor, **self.options)

    def mesh(self, *shape: int) -> dt.DeviceMesh:
        return dt.init_device_mesh(self.device, shape)

    def __str__(self) -> str:
        return f"{self.executor}-{self.device}-{self.clause.__name__.lstrip('_')}"


_clauses: list[Callable[[ExecutorCheck], None]] = []


def executor_checks(*executors: str, device: str = "cpu", **options: Any) -> list[ExecutorCheck]:
    """An ExecutorCheck for each clause and executor. They use four devices. `options` go to `dt.init`."""
    if not executors or device not in ("cpu", "cuda"):
        raise dt.InputError(f"expected executors' names, and 'cpu' or 'cuda'; got {executors} and {device!r}")
    return [ExecutorCheck(clause, name, device, options) for name in executors for clause in _clauses]


def _clause(function: Callable[[ExecutorCheck], None]) -> Callable[[ExecutorCheck], None]:
    _clauses.append(function)
    return function


def _expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise ConformanceError(otherwise)


def _same(got: Any, wanted: torch.Tensor, what: str) -> None:
    value = (got.full_tensor() if isinstance(got, dt.Tensor) else got).cpu()
    _expect(value.dtype == wanted.dtype and torch.equal(value, wanted), f"{what} is\n{value}\nnot\n{wanted}")


@contextmanager
def _raises(kind: type[Exception], *texts: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        _expect(isinstance(error, dt.DTorchError), f"{error!r} is not a dt.DTorchError")
        _expect(all(text in str(error) for text in texts), f"{error!r} does not say all of {texts}")
    else:
        raise ConformanceError(f"no {kind.__name__} that says {texts} was raised")


def _random(*shape: int, seed: int = 0, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 3).to(dtype)


def _zeros(length: int, mesh: dt.DeviceMesh) -> Any:
    return dt.zeros(length, device_mesh=mesh, placements=[Shard(0)])


@_clause
def _tensors_come_back_as_they_went(check: ExecutorCheck) -> None:
    mesh = check.mesh(3)
    dtypes = (torch.bool, torch.int64, torch.bfloat16, torch.float64, torch.complex64)
    plain = [_random(2, 3, dtype=dtype) for dtype in dtypes] + [_random(0, 2), _random(_LARGE // 100, 100).T]
    for x, placement in product(plain, (Replicate(), Shard(0), Shard(1))):
        y = dt.distribute_tensor(x, mesh, [placement])
        _same(y, x, f"{x.dtype} {placement}")
        _same(y.redistribute(placements=[Shard(1)]).redistribute(placements=[Replicate()]), x, "its move")
    _same(dt.distribute_tensor(torch.tensor(2.5), mesh, [Replicate()]), torch.tensor(2.5), "a scalar")


@_clause
def _an_upload_and_a_read_are_copies(check: ExecutorCheck) -> None:
    for length in _LENGTHS:
        plain = torch.zeros(length)
        x = dt.distribute_tensor(plain, check.mesh(2), [Replicate()])
        plain.fill_(7)
        before = x.full_tensor_async()
        probe("add_", x).local_tensors()[0].fill_(9)
        _same(before.result(), torch.zeros(length), "the value before a write")
        _same(x, torch.ones(length), "the value after it")


@_clause
def _any_layout_reaches_any_other(check: ExecutorCheck) -> None:
    kinds = (Replicate(), Shard(0), Shard(1), Partial())
    for mesh, shape in ((check.mesh(2, 2), (3, 5)), (check.mesh(3), (_LARGE // 500, 500))):
        x, layouts = _random(*shape, dtype=torch.int32), list(product(kinds, repeat=mesh.ndim))
        for source, target in list(product(layouts, repeat=2))[:: 1 if mesh.ndim == 1 else 5]:
            moved = dt.distribute_tensor(x, mesh, source).redistribute(placements=target)
            _same(moved, x, f"{source} moved to {target}")


@_clause
def _sums_fold_from_the_left_in_float32(check: ExecutorCheck) -> None:
    for count, length, dtype in product((2, 3), _LENGTHS, (torch.float32, torch.bfloat16)):
        parts = [_random(length, seed=seed, dtype=dtype) for seed in range(count)]
        wanted = reduce(torch.add, [part.float() for part in parts]).to(dtype)
        for _ in range(3):  # later runs of an InferredOp may take a shorter way
            pending = dt.from_local_tensors(parts, check.mesh(count), [Partial()])
            replicas = pending.redistribute(placements=[Replicate()]).local_tensors()
            if check.device == "cuda":  # NCCL adds in an order of its own, and rounds at each step
                slack = count * torch.finfo(dtype).eps * reduce(torch.add, [x.float().abs() for x in parts])
                exact, wanted = reduce(torch.add, [x.double() for x in parts]), replicas[0].cpu()
                _expect(bool(((wanted - exact).abs() <= slack).all()), f"a sum is\n{wanted}\nnot\n{exact}")
            for replica in replicas:
                _same(replica, wanted, f"a sum of {count} parts")


@_clause
def _a_write_waits_for_a_send_to_a_slow_mesh(check: ExecutorCheck) -> None:
    here, there = dt.DeviceMesh(check.device, [1, 0]), dt.DeviceMesh(check.device, [2, 3])
    for length in _LENGTHS:
        x = _zeros(length, here)
        probe("add", _zeros(2, there), seconds=0.05).full_tensor_async()
        sent = x.redistribute(there, [Replicate()])
        _same(probe("add_", x), torch.ones(length), "the written tensor")
        _same(sent, torch.zeros(length), "what was sent before the write")


@_clause
def _views_see_writes_on_either_stream(check: ExecutorCheck) -> None:
    x = _zeros(4, check.mesh(2))
    view, copy = probe("view", x), probe("add", x, stream="communicate", seconds=0.02)
    probe("add_", view, stream="communicate", seconds=0.02)
    probe("add_", x)
    _same(view, torch.full((4,), 2.0), "the view")
    _same(copy, torch.ones(4), "what was computed before the writes")


@_clause
def _an_error_reaches_only_what_depends_on_it(check: ExecutorCheck) -> None:
    mesh, other = check.mesh(3), dt.DeviceMesh(check.device, [3])
    for length in _LENGTHS:
        x = _zeros(length, mesh)
        _same(x.redistribute(placements=[Replicate()]), torch.zeros(length), "a gather before the failure")
        bad = probe("add", x, fails_at=(1,))
        gathered = bad.redistribute(placements=[Replicate()])
        for dependent in (bad, probe("add", gathered), gathered.redistribute(other)):
            with _raises(IndexError, f"testing::probe failed on {check.device}:1", ".py:", "told to fail"):
                dependent.full_tensor()
        _same(x.redistribute(placements=[Replicate()]), torch.zeros(length), "a gather after it")


@_clause
def _an_unread_error_is_raised_once(check: ExecutorCheck) -> None:
    kept = probe("add", _zeros(2, check.mesh(2)), fails_at=(0,))
    with _raises(dt.WorkerError, "told to fail"):
        dt.synchronize()
    dt.synchronize()
    try:
        kept.full_tensor()
    except dt.WorkerError as error:
        _expect(type(error.__cause__) is IndexError, f"the cause is {error.__cause__!r}, not the kernel's")
    else:
        raise ConformanceError("a failed tensor gave a value")


@_clause
def _each_device_answers_a_future(check: ExecutorCheck) -> None:
    async def ask() -> Any:
        return await probe("ask", mesh=dt.DeviceMesh(check.device, [[3, 0], [1, 2]]))

    coordinates = [coordinate for coordinate, _ in asyncio.run(ask())]
    _expect(coordinates == list(product((0, 1), repeat=2)), f"the answers came as {coordinates}")
    with _raises(IndexError, "told to fail"):
        probe("ask", mesh=check.mesh(2), fails_at=(1,)).result()


@_clause
def _dropped_tensors_are_freed(check: ExecutorCheck) -> None:
    mesh = check.mesh(2)

    def held() -> int:
        dt.synchronize()  # devices that are folded onto one GPU count each other's tensors
        return int(max(allocated for _, allocated in probe("ask", mesh=mesh).result()))

    start, x = held(), dt.zeros(_LARGE, device_mesh=mesh)
    size = held() - start
    _expect(size >= 4 * _LARGE, f"a device counts {size} bytes for a tensor of {4 * _LARGE}")
    for _ in range(10):
        x = probe("add", x.redistribute(placements=[Shard(0)])).redistribute(placements=[Replicate()])
    _expect(held() - start < 1.5 * size, f"a device holds {held() - start} bytes for a tensor of {size}")
    del x
    _expect(held() - start < size / 2, f"a device holds {held() - start} bytes for no tensor")


@_clause
def _several_threads_may_call_without_waiting(check: ExecutorCheck) -> None:
    def chain(mesh: dt.DeviceMesh) -> Any:
        x, reads = _zeros(4, mesh), []
        for _ in range(40):
            x = probe("add", x).redistribute(placements=[Replicate()]).redistribute(placements=[Shard(0)])
            reads.append(x.full_tensor_async())
        return torch.stack([read.result() for read in reads])

    meshes = [dt.DeviceMesh(check.device, ids) for ids in ([0, 1], [1, 2], [2, 0])]
    with ThreadPoolExecutor(len(meshes)) as pool:
        for found in pool.map(chain, meshes):
            _same(found, torch.arange(1.0, 41)[:, None].expand(40, 4), "a thread's chain")


@_clause
def _a_captured_graph_replays(check: ExecutorCheck) -> None:
    def step(x: Any, state: Any) -> Any:
        probe("add_", state)
        return probe("add", probe("add", x).redistribute(placements=[Replicate()]))

    mesh, captured = check.mesh(2), dt.capture(step)
    state = _zeros(2, mesh)
    for seed in range(4):
        x = _random(6, seed=seed)
        _same(captured(dt.distribute_tensor(x, mesh, [Shard(0)]), state), x + 1 + 1, "a replay")
    _same(state, torch.full((2,), 4.0), "the state that it writes")


@_clause
def _a_trace_gets_each_devices_spans(check: ExecutorCheck) -> None:
    mesh = check.mesh(2)
    x = _zeros(_LARGE, mesh)
    with dt.trace() as trace:
        y = probe("add", x).redistribute(placements=[Replicate()])
    dt.synchronize()
    found = {(span.op_type, span.stream) for span in trace.spans if span.start <= span.end}
    for device in y.device_mesh.devices:
        _expect(("testing::probe", dt.Stream(device, "compute")) in found, f"no kernel of {device} is timed")
        lanes = {stream.device for op_type, stream in found if stream and op_type == "dtorch::redistribute"}
        _expect(device in lanes, f"no collective of {device} is timed")


@_clause
def _a_new_runtime_follows_a_shutdown(check: ExecutorCheck) -> None:
    mesh = check.mesh(2)
    old = _zeros(2, mesh)
    asked = probe("add", old).full_tensor_async()
    check.restart()
    _same(asked.result(), torch.ones(2), "a read from before the shutdown")
    _same(probe("add", _zeros(2, mesh)), torch.ones(2), "a new tensor on the old mesh")
    with _raises(dt.DTorchError, "before dt.shutdown()"):
        old.full_tensor()
