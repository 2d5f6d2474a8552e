"""A trace in the Trace Event format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import heapq
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

import dtorch_core as dt
from dtorch_ops_system._operators import Mark, RangePop, RangePush

_RANGE = "range"
_ANNOTATIONS = (RangePush.op_type, RangePop.op_type, Mark.op_type)
_TICK_NS = 125  # eighths of a microsecond are exact as floats, so `ts + dur` nests as the integers do


def save_timeline(trace: dt.Trace, path: str | os.PathLike[str]) -> None:
    """Wait for a trace's calls, and write their timeline to a file that Perfetto or chrome://tracing opens.

    It has a track for each client thread, and for each stream of each device. If a kernel has failed, the
    file is written before its error is raised.

    Args:
        trace: What `with dt.trace() as trace` gave.
        path: The JSON file to write.
    """
    if not isinstance(trace, dt.Trace):
        raise dt.InputError(f"save_timeline takes what `with dt.trace()` gives, not a {type(trace).__name__}")
    target = Path(path)
    try:
        dt.synchronize()
    finally:
        text = json.dumps({"traceEvents": list(_events(trace)), "displayTimeUnit": "ms"})
        target.write_text(text, encoding="ascii")


def _events(trace: dt.Trace) -> Iterator[dict[str, object]]:
    spans = trace.spans
    calls = [
        dt.Span(call.name, None, call.time, call.time, call.op_type, call.location, call.thread)
        for call in trace.operators
        if call.op_type not in _ANNOTATIONS
    ]
    end = trace.end or max([span.end for span in spans + calls], default=trace.start)
    whole = dt.Span("trace", None, trace.start, end, "trace", thread=trace.thread)
    threads: defaultdict[str, list[dt.Span]] = defaultdict(list)
    streams: defaultdict[dt.Stream, list[dt.Span]] = defaultdict(list)
    for span in [whole, *spans]:
        (threads[span.thread] if span.stream is None else streams[span.stream]).append(span)
    for call in calls:
        threads.setdefault(call.thread, [])

    tracks = [("client", f"client {name}", own) for name, own in threads.items()]
    tracks += [
        (str(stream.device), f"{stream.device} {stream.kind}", streams[stream])
        for stream in sorted(streams, key=lambda stream: (stream.device, stream.kind != "compute"))
    ]
    pids = {name: pid for pid, name in enumerate(dict.fromkeys(process for process, _, _ in tracks), 1)}

    def microseconds(time: int) -> float:
        return max(0, time - trace.start) // _TICK_NS * _TICK_NS / 1000

    def event(span: dt.Span, phase: str, **fields: object) -> dict[str, object]:
        args = {"location": span.location} if span.location else {}
        return {
            "name": span.name,
            "cat": span.op_type,
            "ph": phase,
            "ts": microseconds(span.start),
            "args": args,
        } | fields

    for name, pid in pids.items():
        yield {"name": "process_name", "ph": "M", "ts": 0, "pid": pid, "tid": 0, "args": {"name": name}}
    for tid, (process, name, own) in enumerate(tracks, len(pids) + 1):
        track = {"pid": pids[process], "tid": tid}
        yield {"name": "thread_name", "ph": "M", "ts": 0, **track, "args": {"name": name}}
        for span in _nested(_with_ranges(own)):
            yield event(span, "X", dur=microseconds(span.end) - microseconds(span.start), **track)
        moments = [span for span in own if span.op_type == Mark.op_type]
        for span in moments + [call for call in calls if name == f"client {call.thread}"]:
            yield event(span, "i", s="t", **track)


def _with_ranges(track: list[dt.Span]) -> Iterator[dt.Span]:
    """Join each push with its pop. A range that the trace cut reaches to that end of the track."""
    first, last = min([s.start for s in track], default=0), max([s.end for s in track], default=0)
    pushed: defaultdict[str, list[dt.Span]] = defaultdict(list)
    for span in track:
        if span.op_type == RangePush.op_type:
            pushed[span.name].append(span)
        elif span.op_type == RangePop.op_type:
            push = pushed[span.name].pop() if pushed[span.name] else span._replace(start=first)
            yield push._replace(end=span.end, op_type=_RANGE)
        elif span.op_type != Mark.op_type:
            yield span
    for pushes in pushed.values():
        yield from (push._replace(end=last, op_type=_RANGE) for push in pushes)


def _nested(spans: Iterable[dt.Span]) -> Iterator[dt.Span]:
    """The spans, outer ones first. Where two cross, as ranges of several tasks can, the later is split."""
    order = count()
    waiting = sorted((span.start, -span.end, next(order), span) for span in spans)
    ends: list[int] = []
    while waiting:
        span = heapq.heappop(waiting)[-1]
        while ends and ends[-1] <= span.start:
            ends.pop()
        if ends and span.end > ends[-1]:
            heapq.heappush(waiting, (ends[-1], -span.end, next(order), span._replace(start=ends[-1])))
            span = span._replace(end=ends[-1])
        ends.append(span.end)
        yield span
