"""Batches as messages. A worker is sent each InferredOp and each line of the program once, then only numbers."""

from __future__ import annotations

import itertools
import pickle
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import dtorch_core as dt
from dtorch_cluster._protocol.pickling import InferredOps
from dtorch_core import extend

MAX_QUEUED_BATCHES = 8
_MOST_LOCATIONS = 8192


class Run(NamedTuple):
    """A batch for one worker. `entries` is the same for all, and the last four are what this one lacks."""

    number: int
    entries: bytes
    uploads: dict[int, bytes]
    traced: bool
    share: tuple[int, int] | None
    inferred_ops: dict[int, bytes]
    dropped: list[int]
    locations: tuple[int, list[str]]
    settings: tuple[Any, ...] | None


@dataclass
class _Knowledge:
    """What one worker has been sent."""

    inferred_ops: set[int] = field(default_factory=set)
    dropped: list[int] = field(default_factory=list)
    locations: int = 0
    settings: tuple[Any, ...] | None = None


class Encoded(NamedTuple):
    """`payloads` are the nodes that have one, by the number that stands for it."""

    entries: bytes
    inferred_ops: dict[int, extend.InferredOp]
    payloads: dict[int, extend.Node]


class Encoder:
    """The controller's side. Its cost for each node does not depend on the number of workers."""

    def __init__(self) -> None:
        self._known: defaultdict[dt.Device, _Knowledge] = defaultdict(_Knowledge)
        self._key = object()
        self.pickler = InferredOps(self._forget)
        self._count = itertools.count(1)
        self._handles: dict[Any, Any] = defaultdict(self._count.__next__, {None: None})
        self._inferred_ops: dict[
            Any, int
        ] = {}  # by weak reference: workers keep an InferredOp as long as the controller
        self._dead: deque[Any] = deque()
        self._dropped: set[int] = set()
        self._places: dict[str, int] = defaultdict(itertools.count().__next__)

    def encode(self, batch: extend.Batch) -> Encoded:
        self._prune()
        key, places, handle, free = self._key, self._places, self._handles.__getitem__, self._handles.pop
        entries: list[Any] = []
        inferred_ops, payloads = {}, {}
        for entry in batch.entries:
            if type(entry) is not extend.Node:
                entries.append(free(entry, 0))
                continue
            inferred, inputs, outputs, _, payload = entry
            number = inferred.kernels.get(key) or self._add(inferred)
            inferred_ops[number] = inferred
            if payload is not None:
                payload = next(self._count)
                payloads[payload] = entry
            where = places[entry.location]
            entries.append((number, [*map(handle, inputs)], [*map(handle, outputs)], where, payload))
        return Encoded(pickle.dumps(entries), inferred_ops, payloads)

    def _forget(self, inferred: extend.InferredOp) -> None:
        """Its next call sends it again, under a new number."""
        if inferred.kernels.pop(self._key, None) is not None:
            self._dropped.add(self._inferred_ops.pop(weakref.ref(inferred)))

    def _add(self, inferred: extend.InferredOp) -> int:
        self._inferred_ops[weakref.ref(inferred, self._dead.append)] = inferred.kernels[self._key] = next(
            self._count
        )
        number: int = inferred.kernels[self._key]
        return number

    def _prune(self) -> None:
        dead = {self._inferred_ops.pop(self._dead.popleft()) for _ in range(len(self._dead))}
        dead, self._dropped = dead | self._dropped, set()
        for known in self._known.values() if dead else ():
            known.dropped += known.inferred_ops & dead
            known.inferred_ops -= dead
        if len(self._places) > _MOST_LOCATIONS:
            for known in self._known.values():
                known.locations = 0
            self._places = defaultdict(itertools.count().__next__)

    def news(
        self, device: dt.Device, encoded: Encoded, settings: tuple[Any, ...], pickles: dict[int, bytes]
    ) -> tuple[Any, ...]:
        """The last four fields of a Run, which must then be sent. Workers share the `pickles` of a batch."""
        known, inferred_ops = self._known[device], {}
        if not known.inferred_ops.issuperset(encoded.inferred_ops):
            for number in encoded.inferred_ops.keys() - known.inferred_ops:
                inferred_ops[number] = pickles[number] = pickles.get(number) or self.pickler.dump(
                    encoded.inferred_ops[number]
                )
            known.inferred_ops.update(inferred_ops)
        places = list(self._places)[known.locations :] if known.locations < len(self._places) else []
        news = (
            inferred_ops,
            known.dropped,
            (known.locations, places),
            None if settings == known.settings else settings,
        )
        known.dropped, known.locations, known.settings = [], len(self._places), settings
        return news


class Decoder:
    """A worker's side."""

    def __init__(self) -> None:
        self._inferred_ops: dict[int, extend.InferredOp] = {}
        self._places: list[str] = []

    def decode(self, run: Run, payload: Callable[[int], Any]) -> list[Any]:
        """Entries for `extend.Worker.run`."""
        inferred_ops, places, new = self._inferred_ops, self._places, tuple.__new__
        for number in run.dropped:
            inferred_ops.pop(number, None)
        inferred_ops.update({number: pickle.loads(data) for number, data in run.inferred_ops.items()})
        places[run.locations[0] :] = run.locations[1]
        return [
            each
            if type(each) is int
            else new(
                extend.Node,
                (inferred_ops[each[0]], each[1], each[2], places[each[3]], each[4] and payload(each[4])),
            )
            for each in pickle.loads(run.entries)
        ]
