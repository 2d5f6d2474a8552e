"""The process's one runtime: starting it, recording into it, and ending it."""

from __future__ import annotations

import atexit
import inspect
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from dtorch_core import _compat
from dtorch_core._call_site import Site
from dtorch_core._environment import switch
from dtorch_core._errors import DTorchError, InputError
from dtorch_core._execution.executor import Executor
from dtorch_core._execution.graph_executor import EagerGraphExecutor
from dtorch_core._interrupts import uninterrupted
from dtorch_core._layout.mesh import DeviceMesh
from dtorch_core._layout.spec import retire_specs
from dtorch_core._operators.inferred import InferredOp
from dtorch_core._operators.operand import Operand
from dtorch_core._plugins import plugins
from dtorch_core._runtime import exiting
from dtorch_core._tracing.trace import (
    boundary_hooks,
    note_collective,
    note_fallback,
    note_operator,
    open_traces,
)

_CACHE_SIZE = 8192
_FORKED = (
    "belongs to the process that this one was forked from, as a DataLoader's workers are, and its data is "
    "not here. Give this process tensor.full_tensor(), or use num_workers=0"
)


class Cache(dict[Any, Any]):
    """A dict that drops its older half when full. Unlike an LRU cache, a hit costs only the lookup."""

    def remember(self, key: Any, value: Any) -> Any:
        if len(self) >= _CACHE_SIZE:
            for old in list(self)[: _CACHE_SIZE // 2]:
                del self[old]
        self[key] = value
        return value


class Tape(Protocol):
    """Takes the calls in place of the graph while a decomposition is being recorded."""

    implicit: list[Any]  # the strategies that `strict` must judge at each replay

    def emit(
        self, inferred: InferredOp, inputs: Sequence[Operand | None], payload: object, cause: str | None
    ) -> Sequence[Operand]: ...


class Runtime:
    """The executor, the graph that feeds it, and the caches of inference. `runtime()` gives the one."""

    def __init__(self, name: str, options: dict[str, Any], executor: Executor) -> None:
        self.name = name
        self.options = options
        self.executor = executor
        self.rng = "torch"
        self.eager = EagerGraphExecutor(executor)
        self.lock, self.mutex = self.eager.lock, self.eager.mutex
        self.bindings = Cache()  # by torch call
        self.strategies = Cache()  # by param and specs
        self.tape: Tape | None = None
        self.recorders: dict[int, Any] = {}  # of the threads that are inside a capture
        self.meshes: dict[DeviceMesh, None] = {}  # those that have held a tensor
        self.gradients: Any = None  # those that wait to be reduced: see gradients.py
        self.observer = plugins().observer("dtorch_operator_created")

    def emit(
        self,
        inferred: InferredOp,
        inputs: Sequence[Operand | None],
        site: Site,
        payload: object = None,
        cause: str | None = None,
    ) -> Sequence[Operand]:
        """Record one node and return its outputs. The caller holds `lock`."""
        eager = self.eager
        if self.tape is not None:
            return self.tape.emit(inferred, inputs, payload, cause)
        if self.recorders and (recorder := self.recorder()):
            recorder.check(payload, site)
        if inferred.before_call:
            inferred.before_call(inferred, eager.flush)
        node, outputs = eager.graph.add(inferred, inputs, site, payload)
        for thread, recorder in self.recorders.items():
            if thread == threading.get_ident():
                recorder.note(node, inputs, outputs, cause)
            else:
                recorder.note_foreign(outputs)
        if inferred.transfer or (outputs and not inputs):
            self.meshes[inferred.mesh] = None
        if open_traces or inferred.slow_path:
            if open_traces:
                note_operator(inferred.operator, site)
            note_costs(inferred, site, cause)
            for output in outputs:
                if output.spec.large:
                    eager.watch(output)
        if self.observer:
            self.observer(node=node)
        eager.room -= inferred.weight
        if eager.room <= 0 or (eager.drained and inferred.long and not eager.holds):
            eager.flush(full=True)
        return outputs

    def recorder(self) -> Any:
        """The recorder of the capture that this thread is inside, or None."""
        return self.recorders.get(threading.get_ident()) if self.tape is None else None

    @contextmanager
    def recording(self, recorder: Any) -> Iterator[None]:
        try:
            with self.lock:
                self.recorders[threading.get_ident()] = recorder
            yield
        finally:
            with self.lock:
                self.recorders.pop(threading.get_ident(), None)

    def is_busy(self) -> bool:
        """Whether this thread is in the middle of serving a call."""
        return bool(self.mutex._is_owned())  # type: ignore[attr-defined]


def _has_nccl(mesh: DeviceMesh) -> bool:
    offered = plugins().manager.hook.dtorch_collective.get_hookimpls()
    return bool(offered) and runtime().executor.owns_gpus(mesh)


def note_costs(inferred: InferredOp, site: Site, cause: str | None) -> None:
    """Tell the open traces and the log of a collective or a fallback."""
    if inferred.transfer and inferred.transfer.bytes:
        moved = inferred.transfer
        size = moved.bytes if moved.sums_in_transit and _has_nccl(inferred.mesh) else moved.direct_bytes
        note_collective(moved.kind, size, moved.mesh_dims, cause, site, inferred.operator)
    elif inferred.operator.fallback:
        note_fallback(
            inferred.operator.describe(), "it has no placement rule, so every device computes all of it", site
        )


active: Runtime | None = None
start_hooks: list[Callable[[], None]] = []
_starting = threading.RLock()


def runtime() -> Runtime:
    """The runtime, started with the defaults if need be."""
    if active is None:
        with _starting:
            if active is None:
                init()
    assert active is not None
    return active


def init(
    executor: str | None = None, *, rng: str = "torch", rewrites: bool | None = None, **options: Any
) -> None:
    """Choose the executor and the runtime's options.

    The first mesh starts the runtime anyway, so this call is optional. It can change the executor only while
    no distributed tensor exists.

    Args:
        executor: Its name. By default DTORCH_EXECUTOR, or else `auto`.
        rng: With "torch", random operators give the numbers of one device, which the controller draws whole.
            With "sharded", each device draws its own part, of other numbers that are the same on every
            layout.
        rewrites: False, or DTORCH_REWRITES=0, turns off the packs' rewrites, such as fusion.
        **options: They go to the executor's factory.
    """
    global active
    if rewrites is None:
        rewrites = switch("DTORCH_REWRITES", True)
    if not isinstance(rewrites, bool):
        raise InputError(f"rewrites must be True or False, not {rewrites!r}")
    if rng not in ("torch", "sharded"):
        raise InputError(f"rng must be 'torch' or 'sharded', not {rng!r}")
    with _starting:
        factories = plugins().merge("dtorch_executors", "the executor")
        name = executor or os.environ.get("DTORCH_EXECUTOR") or "auto"
        if name not in factories:
            name = str(name).strip().lower() or "auto"
        if name == "auto":
            name = "processes" if "processes" in factories and torch.cuda.device_count() > 1 else "threads"
        if name not in factories:
            raise InputError(
                f"there is no executor {name!r}; the installed ones are auto, {', '.join(sorted(factories))}"
            )
        try:
            inspect.signature(factories[name]).bind(**options)
        except TypeError as error:
            raise InputError(f"the executor {name!r} cannot take the options {options}: {error}") from None
        if active is not None:
            if (active.name, active.options) == (name, options):
                if active.eager.rewriting != rewrites:
                    active.eager.flush()  # earlier calls keep the earlier choice
                active.rng, active.eager.rewriting = rng, rewrites
                return
            if active.eager.has_operands():
                raise DTorchError(
                    f"tensors still live on the executor {active.name!r}. Call dt.init() before making any, "
                    "or dt.shutdown() to drop them."
                )
            shutdown()
        with uninterrupted():
            for hook in start_hooks:
                hook()
        active = Runtime(name, options, factories[name](**options))
        atexit.unregister(_at_exit)
        atexit.register(_at_exit)  # for the calls of other threads, and before the executor's own handlers
        active.rng, active.eager.rewriting = rng, rewrites


@contextmanager
def scratch_runtime(executor: str, **options: Any) -> Iterator[None]:
    """For tests: run the body on a new runtime, then drop that and go back to the one before, untouched.

    Meanwhile no thread may use tensors of the outer runtime, and those made inside must not be used after.
    """
    global active
    with _starting:
        outer, active = active, None
    try:
        init(executor, **options)
        yield
    finally:
        with _starting:
            inner, active = active, outer
        if inner is not None:
            inner.eager.close()


@contextmanager
def one_batch() -> Iterator[None]:
    """Hand the calls made inside to the workers together, at the end, unless a value is read before.

    The client may be only a few batches ahead of any device. In a pipeline it has to be a micro-batch ahead
    of the last stage, or the first would idle.
    """
    eager = runtime().eager
    with eager.lock:
        eager.holds += 1
        eager.room = float("inf")
    try:
        yield
    finally:
        with eager.lock:
            eager.holds -= 1
            if not eager.holds:
                eager.room = 0  # even if Ctrl-C cuts the flush
                eager.flush()


def holds_values() -> bool:
    """Whether tensors have values to read. Under the `meta` executor they have none."""
    return runtime().executor.holds_values


def used_meshes() -> list[DeviceMesh]:
    """The meshes that have held a tensor since the runtime started."""
    return list(active.meshes) if active else []


def synchronize() -> None:
    """Wait for every call so far. Raises a worker's error that no read has raised yet."""
    if active is not None:
        active.eager.synchronize()


def shutdown() -> None:
    """Wait as `synchronize` does, then stop the workers and drop all data. A new runtime may follow."""
    with _starting:
        try:
            _finish_calls()
        finally:
            _abandon()


def _finish_calls() -> None:
    if not (active and active.executor.failure and active.executor.failure.reported):
        synchronize()


def _at_exit() -> None:
    exiting.finish(_finish_calls)


def _abandon() -> None:
    ending = active
    _forget()
    if ending is not None:
        ending.eager.close()


def _forget(reason: str = "was made before dt.shutdown(), and its data is gone") -> None:
    global active
    active = None
    retire_specs(reason)


boundary_hooks.append(lambda: active.eager.flush() if active else None)
DeviceMesh._executor = lambda: runtime().executor
atexit.register(_abandon)
_compat.at_threads_exit(_at_exit)
if hasattr(os, "register_at_fork"):  # the child has no workers, so its tensors must raise, not hang
    os.register_at_fork(after_in_child=lambda: _forget(_FORKED))
