"""A batch as a message. A worker gets each InferredOp and source location once, and then only numbers."""

from __future__ import annotations

import itertools
import pickle
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import dtorch_core as dt
from dtorch_cluster._protocol.operators import OperatorPickler
from dtorch_cluster._protocol.settings import Settings
from dtorch_core import extend

MAX_QUEUED_BATCHES = 8
_MAX_LOCATIONS = 8192

_Updates = tuple[dict[int, bytes], list[int], tuple[int, list[str]], Settings | None]


class BatchMessage(NamedTuple):
    """A batch for one worker.

    Attributes:
        number: The same on all workers, as `entries` is.
        entries: The pickled nodes and frees, with numbers for InferredOps, handles, locations and payloads.
        uploads: This worker's pickled part of each upload, by the number of its payload.
        traced: Whether the worker must time the batch.
        share: The worker's position among those that share a host's cores, and their count.
        inferred_ops: The pickled InferredOps that the worker has not been sent yet, by number.
        dropped: The numbers of the InferredOps that it may forget.
        locations: The source locations that it lacks, after the number of the first.
        settings: The controller's settings, if they have changed.
    """

    number: int
    entries: bytes
    uploads: dict[int, bytes]
    traced: bool
    share: tuple[int, int] | None
    inferred_ops: dict[int, bytes]
    dropped: list[int]
    locations: tuple[int, list[str]]
    settings: Settings | None


class EncodedBatch(NamedTuple):
    """What all workers' messages are made from. `payloads` has the nodes with a payload, by its number."""

    entries: bytes
    inferred_ops: dict[int, extend.InferredOp]
    payloads: dict[int, extend.Node]


@dataclass
class _WorkerState:
    """What one worker has been sent, and the InferredOps that it has yet to be told to drop."""

    inferred_ops: set[int] = field(default_factory=set)
    dropped: list[int] = field(default_factory=list)
    locations: int = 0
    settings: Settings | None = None


class Encoder:
    """Encodes batches on the controller. The cost of a node does not depend on the number of workers."""

    def __init__(self) -> None:
        self.pickler = OperatorPickler(self._forget)
        self._workers: defaultdict[dt.Device, _WorkerState] = defaultdict(_WorkerState)
        self._key = object()  # under which an InferredOp's `kernels` has its number
        self._count = itertools.count(1)
        self._handles: dict[object, int | None] = defaultdict(self._count.__next__, {None: None})
        # Workers keep an InferredOp for as long as the controller does.
        self._numbers: dict[weakref.ref[extend.InferredOp], int] = {}
        self._dead: deque[weakref.ref[extend.InferredOp]] = deque()
        self._dropped: set[int] = set()
        self._locations: dict[str, int] = defaultdict(itertools.count().__next__)

    def encode(self, batch: extend.Batch) -> EncodedBatch:
        self._prune()
        key, locations = self._key, self._locations
        handle, free = self._handles.__getitem__, self._handles.pop
        entries: list[object] = []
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
            where = locations[entry.location]
            entries.append((number, [*map(handle, inputs)], [*map(handle, outputs)], where, payload))
        return EncodedBatch(pickle.dumps(entries), inferred_ops, payloads)

    def updates(
        self, device: dt.Device, encoded: EncodedBatch, settings: Settings, pickles: dict[int, bytes]
    ) -> _Updates:
        """The last four fields of a worker's BatchMessage, which count as sent from now on.

        `pickles` caches the pickled InferredOps between the workers of one batch.
        """
        state, inferred_ops = self._workers[device], {}
        if not state.inferred_ops.issuperset(encoded.inferred_ops):
            for number in encoded.inferred_ops.keys() - state.inferred_ops:
                if number not in pickles:
                    pickles[number] = self.pickler.dump(encoded.inferred_ops[number])
                inferred_ops[number] = pickles[number]
            state.inferred_ops.update(inferred_ops)
        first, count = state.locations, len(self._locations)
        locations = first, list(self._locations)[first:] if first < count else []
        updates = inferred_ops, state.dropped, locations, None if settings == state.settings else settings
        state.dropped, state.locations, state.settings = [], count, settings
        return updates

    def _add(self, inferred: extend.InferredOp) -> int:
        number = inferred.kernels[self._key] = next(self._count)
        self._numbers[weakref.ref(inferred, self._dead.append)] = number
        return number

    def _forget(self, inferred: extend.InferredOp) -> None:
        """Make the next call of an InferredOp send it again, under a new number."""
        if inferred.kernels.pop(self._key, None) is not None:
            self._dropped.add(self._numbers.pop(weakref.ref(inferred)))

    def _prune(self) -> None:
        """Tell workers of InferredOps that have died, and restart the table of locations if it is full."""
        dead = {self._numbers.pop(self._dead.popleft()) for _ in range(len(self._dead))}
        dead, self._dropped = dead | self._dropped, set()
        for state in self._workers.values() if dead else ():
            state.dropped += state.inferred_ops & dead
            state.inferred_ops -= dead
        if len(self._locations) > _MAX_LOCATIONS:
            for state in self._workers.values():
                state.locations = 0
            self._locations = defaultdict(itertools.count().__next__)


class Decoder:
    """Decodes the batches of one controller, in order, on a worker."""

    def __init__(self) -> None:
        self._inferred_ops: dict[int, extend.InferredOp] = {}
        self._locations: list[str] = []

    def decode(self, message: BatchMessage, payload: Callable[[int], object]) -> list[extend.Node | int]:
        """The entries for `extend.DeviceWorker.run`. `payload` turns a payload's number into the payload."""
        ops, locations, new = self._inferred_ops, self._locations, tuple.__new__
        for number in message.dropped:
            ops.pop(number, None)
        ops.update({number: pickle.loads(data) for number, data in message.inferred_ops.items()})
        locations[message.locations[0] :] = message.locations[1]
        return [
            x
            if type(x) is int
            else new(extend.Node, (ops[x[0]], x[1], x[2], locations[x[3]], x[4] and payload(x[4])))
            for x in pickle.loads(message.entries)
        ]
