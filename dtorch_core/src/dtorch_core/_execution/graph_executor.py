"""From the graph to the executor: batching, rewrites, and freeing while the program is idle."""

from __future__ import annotations

import gc
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from dtorch_core._compat import no_dispatch_modes
from dtorch_core._errors import DTorchError
from dtorch_core._execution import streams
from dtorch_core._execution.executor import Batch, Executor
from dtorch_core._execution.future import Future
from dtorch_core._graph.graph import Handle, LogicalGraph, Node
from dtorch_core._interrupts import uninterrupted
from dtorch_core._layout.mesh import Device
from dtorch_core._operators.movement_ops import barrier_op
from dtorch_core._operators.operand import Operand
from dtorch_core._plugins import plugins
from dtorch_core._tracing import spans
from dtorch_core._tracing.trace import note_fusions

_IDLE_SECONDS = 0.05
_RECENT_NODES = 20_000
_MOST_UPLOADED_BYTES = 128 << 20


class CallLock:
    """The lock under which a call changes the graph and its tensors. Ctrl-C waits until it is released.

    So nothing may wait for the devices under it. It calls `make_room` before it is first taken.
    """

    def __init__(self, mutex: threading.RLock, make_room: Callable[[], None]) -> None:
        self._mutex, self._make_room = mutex, make_room
        self._owner: int | None = None
        self._depth = 0
        self._deferral = uninterrupted()

    def __enter__(self) -> None:
        thread = threading.get_ident()
        if self._owner != thread:
            self._make_room()
            deferral = uninterrupted()
            deferral.__enter__()
            self._mutex.acquire()
            self._owner, self._deferral = thread, deferral
        self._depth += 1

    def __exit__(self, *error: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self._owner, deferral = None, self._deferral
            self._mutex.release()
            deferral.__exit__(*error)


class EagerGraphExecutor:
    """Takes batches off a LogicalGraph, applies the rewrites, and feeds them to an Executor.

    Where a batch ends depends only on the program, never on timing. Hold `lock` to add to the graph. `mutex`,
    which `lock` includes, is enough to add one node that changes no tensor.
    """

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.graph = LogicalGraph()
        self.mutex = threading.RLock()
        self.lock = CallLock(self.mutex, self._make_room)
        self.holds = 0  # open `one_batch` blocks
        self.room: float = executor.batch_weight  # the weight that may still be recorded before a flush
        self.flushes = 0
        self.drained = True  # the last batch ended in a read or a wait, so the devices may be idle
        # Python collects garbage when objects pile up, as a batch's nodes do, and a full pass takes 0.2 s.
        # If an old node dies for each new one, none pile up. These hold no data.
        self.recent: deque[Node] = deque(maxlen=_RECENT_NODES)
        self.uploaded = 0  # bytes of plain tensors that the devices may not have taken yet
        self._submitted = False  # since the queue last had room
        self._busy: set[Device] = set()  # those that have had a batch since the last barriers
        self._barriers: list[Future[Any]] = []
        self.rewriting = True
        self._rewrites = [each for _, found in plugins().collect("dtorch_rewrites", list) for each in found]
        self._observer = plugins().observer("dtorch_batch_submitted")
        self._dropped: SimpleQueue[weakref.ref[Operand] | None] = SimpleQueue()
        self._closed = False
        threading.Thread(target=self._free_when_idle, name="dtorch-free", daemon=True).start()

    def has_operands(self) -> bool:
        """Whether the program still holds a tensor. Slow, so that nothing need be counted at each call."""
        gc.collect()
        own = self.graph.append
        return any(type(each) is Handle and each.__callback__ is own for each in gc.get_objects())

    def rewrite(self, graph: LogicalGraph) -> None:
        """Apply the packs' rewrites to a graph, unless they are off. One that raises is not tried again."""
        for rewrite in self._rewrites if self.rewriting else ():
            entries, held = graph.entries[:], graph.held
            try:
                rewrite(graph)
            except Exception as error:
                graph.entries[:], graph.held = entries, held
                self._rewrites = [each for each in self._rewrites if each is not rewrite]
                warnings.warn(f"DTorch turned off the rewrite {rewrite!r}: {error!r}", stacklevel=2)

    def flush(self, *, full: bool = False) -> None:
        """Submit all that is recorded. If the batch is merely `full`, rewrites may hold back its end."""
        if streams.on_worker():
            raise DTorchError(
                "a kernel or an observer cannot wait for a dt.Tensor: its worker would wait for itself"
            )
        with self.lock:
            self.room = float("inf") if self.holds else self.executor.batch_weight
            self.flushes += 1
            # An executor that takes one call at a time wants each at once.
            taken = LogicalGraph(self.graph.entries[:], complete=not full or self.room == 1)
            count = len(taken.entries)
            self.rewrite(taken)
            note_fusions(taken)
            self.drained = not full or bool(self.drained and any(x.inferred.long for x in taken.held))
            self._submit(taken.entries, count, taken.held)

    def _submit(self, entries: list[Node | Handle], count: int, kept: list[Node | Handle]) -> None:
        """Submit `entries`, and leave `kept` in place of the graph's first `count`.

        Only those are touched, since handles may join the graph's end at any moment, from any thread.
        """
        devices = set[Device]().union(*{entry.inferred.devices for entry in entries})
        batch = Batch(entries, devices, spans.new_list())
        self.graph.entries[:count] = kept
        if self._closed:
            for node in batch.nodes:
                if isinstance(node.payload, Future):
                    node.payload.abort(DTorchError("the runtime was shut down before this call could run"))
        elif devices:
            with no_dispatch_modes():  # no mode is to see an executor's copies of the uploads
                self.executor.submit(batch)
            self._submitted = True
            self._busy |= devices
            if self._observer:
                self._observer(batch=batch)

    def watch(self, operand: Operand) -> None:
        """Free a large operand soon after it is dropped, even if the program then makes no more calls."""
        operand.handle.watcher = weakref.ref(operand, self._dropped.put)

    def _free_when_idle(self) -> None:
        while not self._closed:
            self._dropped.get()
            time.sleep(_IDLE_SECONDS)  # a busy program frees with its next batch, at no cost
            with self.mutex:
                while not self._dropped.empty():
                    self._dropped.get()
                # Never a node, or where batches end would depend on timing.
                seen = LogicalGraph(self.graph.entries[:])
                idle, kept = seen.split_idle()
                self._submit(idle, len(seen.entries), kept)

    def _make_room(self) -> None:
        if self.uploaded > _MOST_UPLOADED_BYTES and not streams.on_worker():
            self.catch_up()
        if self._submitted and not streams.on_worker():
            self.executor.wait_for_room()
            self._submitted = False

    def catch_up(self) -> None:
        """Wait until the devices have run all calls so far. Unlike `synchronize`, it raises no error."""
        self.uploaded = 0
        self.flush()
        with self.lock:
            futures = self._barriers = [future for future in self._barriers if not future.done()]
            for device in sorted(self._busy):
                futures.append(Future(1, list))
                self.graph.add(barrier_op(device), (), None, futures[-1])
            self.flush()
            self._busy.clear()
        for future in futures:
            with suppress(DTorchError):
                future.result()

    def synchronize(self) -> None:
        """Submit all that is recorded, wait for it, and raise the first error that nobody has seen."""
        self.flush()
        start = time.perf_counter_ns()
        self.executor.synchronize()
        spans.note_span("synchronize", start, spans.WAIT)

    def close(self) -> None:
        """Close the executor. Calls that have not run are abandoned."""
        self._closed = True
        self._dropped.put(None)
        self.executor.close()
