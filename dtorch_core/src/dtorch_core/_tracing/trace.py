"""Seeing and forbidding costs: `trace`, the log, and `strict`."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from dtorch_core._call_site import Site, current_site, describe_site
from dtorch_core._graph.graph import LogicalGraph
from dtorch_core._operators.operator import Operator
from dtorch_core._tracing.records import CollectiveRecord, FallbackRecord, FusionRecord, OperatorRecord
from dtorch_core._tracing.spans import Span, collectors
from dtorch_core._tracing.table import sections

log = logging.getLogger("dtorch")


@dataclass(eq=False)
class Trace:
    """What was recorded inside `with dt.trace()`, in program order. It prints as a table.

    Attributes:
        operators: Each call, with its `op_type`, `name`, `location` and `flops`.
        collectives: Each exchange of data, with its `kind`, `bytes`, `mesh_dims`, `cause` and `location`.
        fallbacks: Each call that took a slow path, with its `name`, `reason` and `location`.
        fusions: Each fused call, with its `name`, `location`, and whether a kernel or a composite `ran`.
        start: When `thread` opened it, by `time.perf_counter_ns`. It was closed at `end`.
    """

    operators: list[OperatorRecord] = field(default_factory=list)
    collectives: list[CollectiveRecord] = field(default_factory=list)
    fallbacks: list[FallbackRecord] = field(default_factory=list)
    fusions: list[FusionRecord] = field(default_factory=list)
    start: int = field(default_factory=time.perf_counter_ns, repr=False)
    end: int | None = field(default=None, repr=False)
    thread: str = field(default_factory=lambda: threading.current_thread().name, repr=False)
    _spans: list[list[Span]] = field(default_factory=list, repr=False)

    @property
    def spans(self) -> list[Span]:
        """When these calls ran, and when the client waited. All are there after `dt.synchronize()`."""
        return sorted([span for spans in self._spans[:] for span in spans[:]], key=lambda span: span.start)

    @property
    def flops(self) -> int:
        """The FLOPs of all its operators. Work that replicas repeat counts once."""
        return sum(record.flops for record in self.operators)

    def _summary(self) -> str:
        moved = sum(record.bytes for record in self.collectives)
        return (
            f"operators: {len(self.operators):,}, collectives: {len(self.collectives):,} ({moved:,} bytes), "
            f"fallbacks: {len(self.fallbacks):,}, FLOPs: {self.flops:,}"
        )

    def __str__(self) -> str:
        tables = sections(self.operators, self.collectives, self.fallbacks, self.fusions)
        return "\n\n".join([*filter(None, tables), self._summary()])

    def __repr__(self) -> str:
        return f"<Trace of {self._summary()}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


open_traces: list[Trace] = []
boundary_hooks: list[Callable[[], None]] = []  # so that a batch lies wholly inside a trace, or outside it
strictness: ContextVar[str | None] = ContextVar("dtorch_strict", default=None)


def _boundary() -> None:
    for hook in boundary_hooks:
        hook()


@contextmanager
def trace() -> Iterator[Trace]:
    """List the operators, collectives and fallbacks of the calls made inside, from any thread."""
    _boundary()
    opened = Trace()
    open_traces.append(opened)
    collectors.append(opened._spans)
    try:
        try:
            yield opened
        except Exception:  # what ran before an error is worth seeing, but Ctrl-C must not wait for a queue
            _boundary()
            raise
        _boundary()
    finally:
        opened.end = time.perf_counter_ns()
        collectors[:] = [lists for lists in collectors if lists is not opened._spans]
        open_traces.remove(opened)


@contextmanager
def strict(*, fallbacks: bool = True) -> Iterator[None]:
    """Raise PlacementError for any call, in this thread or task, that would communicate implicitly.

    With `fallbacks=False`, a fallback raises even if its inputs are replicated and nothing would move.
    """
    token = strictness.set("communication" if fallbacks else "fallbacks")
    try:
        yield
    finally:
        strictness.reset(token)


def note_operator(operator: Operator, site: Site) -> None:
    record = OperatorRecord(operator.op_type, operator.describe(), describe_site(site), operator)
    for opened in open_traces:
        opened.operators.append(record)


def note_fusions(graph: LogicalGraph) -> None:
    for node in graph.nodes if open_traces else ():
        if node.operator.uses_kernel is not None:
            record = FusionRecord(node.operator.describe(), describe_site(node.site), node.operator)
            for opened in open_traces:
                opened.fusions.append(record)


def note_collective(
    kind: str,
    size: int,
    mesh_dims: tuple[int, ...],
    cause: str | None,
    site: Site,
    operator: Operator | None = None,
) -> None:
    if open_traces or (cause and log.isEnabledFor(logging.INFO)):
        record = CollectiveRecord(kind, size, mesh_dims, cause, describe_site(site), operator)
        if cause:
            log.info("implicit %s of %d bytes for %s at %s", kind, size, cause, record.location)
        for opened in open_traces:
            opened.collectives.append(record)


def note_fallback(name: str, reason: str, site: Site = None) -> None:
    """Tell the open traces and the log that `name` took a slow path, by default at the user's line."""
    if open_traces or log.isEnabledFor(logging.INFO):
        record = FallbackRecord(name, reason, describe_site(site or current_site()))
        log.info("fallback for %s at %s: %s", name, record.location, reason)
        for opened in open_traces:
            opened.fallbacks.append(record)
