"""When each kernel and collective ran. Nothing here is called unless a trace is open."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from dtorch_core._call_site import describe_site
from dtorch_core._graph.graph import Node
from dtorch_core._layout.mesh import Device
from dtorch_core._operators.operator import Stream


class Span(NamedTuple):
    """A timed stretch of work on a device, or of waiting on the client.

    Attributes:
        name: What ran, as `Operator.describe` names it.
        stream: Where it ran, or None for the client's thread named `thread`.
        start: Nanoseconds of the controller's `time.perf_counter_ns`, as is `end`.
        location: The user's file and line.
    """

    name: str
    stream: Stream | None
    start: int
    end: int
    op_type: str = ""
    location: str = ""
    thread: str = ""


WAIT = "dtorch::wait"

collectors: list[list[list[Span]]] = []
"""For each open trace, the lists that its spans arrive in."""


def new_list() -> list[Span] | None:
    """A list whose spans will belong to all the traces that are open now, if any is."""
    if not collectors:
        return None
    spans: list[Span] = []
    for lists in collectors[:]:
        lists.append(spans)
    return spans


def note_span(name: str, start: int, op_type: str = "") -> None:
    """Tell the open traces that this thread has spent the time since `start` on `name`."""
    if (spans := new_list()) is not None:
        thread = threading.current_thread().name
        spans.append(Span(name, None, start, time.perf_counter_ns(), op_type, thread=thread))


class Stopwatch:
    """Times one device's work. A GPU's is timed by events, so its spans come late, from `collect`."""

    def __init__(self, device: Device, torch_device: torch.device) -> None:
        self._device = device
        self._torch_device = torch_device
        self._launched: deque[tuple[list[Span], Span, Any, Any]] = deque()

    def time(self, spans: list[Span], work: Node | str, function: Callable[..., Any], *arguments: Any) -> Any:
        on_gpu = self._torch_device.type == "cuda"
        now: Callable[[], Any] = self._event if on_gpu else time.perf_counter_ns
        start = now()
        try:
            return function(*arguments)
        finally:
            end = now()
            if isinstance(work, str):
                span = Span(work, Stream(self._device, "compute"), start, end)
            else:
                operator, stream = work.operator, Stream(self._device, work.inferred.stream_kind)
                span = Span(
                    operator.describe(), stream, start, end, operator.op_type, describe_site(work.site)
                )
            if on_gpu:
                self._launched.append((spans, span, start, end))
            else:
                spans.append(span)

    def _event(self) -> Any:
        return torch.cuda.current_stream(self._torch_device).record_event(
            torch.cuda.Event(enable_timing=True)
        )

    def collect(self) -> None:
        """Finish the spans timed by CUDA events. Call it when both streams are idle."""
        if not self._launched:
            return
        anchor = self._event()
        anchor.synchronize()
        now = time.perf_counter_ns()
        while self._launched:
            spans, span, start, end = self._launched.popleft()
            begin = now - round(start.elapsed_time(anchor) * 1e6)
            spans.append(span._replace(start=begin, end=begin + round(start.elapsed_time(end) * 1e6)))
