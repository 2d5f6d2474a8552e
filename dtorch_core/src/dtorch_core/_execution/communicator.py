"""What the devices of one process share: channels between them, their errors, and their observers."""

from __future__ import annotations

import mmap
import re
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from queue import SimpleQueue
from typing import Any

import torch

from dtorch_core._call_site import describe_site
from dtorch_core._errors import WorkerError, worker_error
from dtorch_core._execution import streams
from dtorch_core._execution.collective import Exchange
from dtorch_core._execution.cores import Cores
from dtorch_core._execution.future import report
from dtorch_core._graph.graph import Node
from dtorch_core._layout.mesh import Device
from dtorch_core._operators.inferred import InferredOp
from dtorch_core._operators.operator import Operator, Stream
from dtorch_core._plugins import plugins

_MAX_ERRORS = 64


def _origin(error: WorkerError) -> str:
    """The operator and the user's line in an error's message, which is all that a worker process sends."""
    return re.sub(r" failed on \S+, called at (.*?): .*", r" \1", str(error), count=1, flags=re.DOTALL)


class Signal:
    """A one-time signal from one thread to another, with a value and the setter's CUDA event."""

    done = False
    value: Any = None
    event: torch.cuda.Event | None = None

    def __init__(self) -> None:
        self._gate: SimpleQueue[None] = SimpleQueue()  # unlike a lock, it may be opened twice

    def set(self, value: Any, device: torch.device | None = None) -> None:
        if device is not None and device.type == "cuda":
            with suppress(RuntimeError):  # a broken CUDA context fails the next kernel; here it must not hang
                self.event = streams.mark(device)
        self.value, self.done = value, True
        self.wake()

    def wake(self) -> None:
        """End every wait for it, whether or not it is set."""
        self._gate.put(None)

    def wait(self) -> None:
        self._gate.put(self._gate.get())


class Communicator:
    """What the devices of one process share: the way to their peers, their errors, and the cores.

    An executor whose devices are other processes gives each `DeviceWorker` an instance of a subclass, which
    overrides `prepare_collective`, `mailbox`, `pack_error`, `unpack_error` and `keep`. For NCCL it also
    overrides `owns_gpu`, `connect_store`, `prepare_vote` and `abandon`.
    `stopped` is one byte, so that a native runner can watch it. It is set when work is abandoned.
    """

    mailbox_bytes = (1024 + 64) * 1024
    """The size of a mailbox."""

    error_bytes = 256 * 1024
    """The most that `pack_error` may return."""

    @property
    def exclusive(self) -> bool:
        """Whether the user's program makes no CUDA calls in this process now, so a graph may be captured."""
        return bool(self.paused_clients)

    def __init__(self) -> None:
        self.paused_clients: list[None] = []
        self.stopped = bytearray(1)
        self.cores = Cores()
        self.abandoned = WorkerError("the runtime was shut down before this value was computed")
        self.lost = WorkerError("this value was never computed: the call that makes it was interrupted")
        self._broken = False
        self._channels: dict[tuple[Device, Device, str], SimpleQueue[Any]] = {}
        self._awaited: list[Signal] = []
        self._mailboxes: dict[tuple[Device, Device], mmap.mmap] = {}
        self._posted: dict[bytes, WorkerError] = {}
        self._numbers = count()
        self._errors: dict[object, WorkerError] = {}
        self._lock = threading.Lock()
        self._before = plugins().observer("dtorch_before_compute")
        self._after = plugins().observer("dtorch_after_compute")
        self.observed = bool(self._before or self._after)

    def prepare_collective(self, inferred: InferredOp, device: Device) -> Exchange | None:
        """How `device` does its part of `inferred.transfer`, or None to pass shards within this process.

        The result is called as `exchange(cut, build)` each time that the collective runs, on its stream.
        `cut(regions)` gives those parts of the device's shard, where None means all of it, or else the
        shard's error. `build({sender: piece})` makes the new shard from the source regions of the device's
        routes. `exchange` returns what `build` did, or an error, or `[]` if the device gets no shard.
        """
        return None

    def owns_gpu(self, device: Device) -> bool:
        """Whether a device has a process and a GPU to itself, as NCCL needs."""
        return False

    def connect_store(self) -> Any:
        """A new connection to a c10d store that all devices share. Only for a device that `owns_gpu`."""
        raise NotImplementedError

    def prepare_vote(self, members: Sequence[Device]) -> Callable[[bytes | None], bytes | None]:
        """A vote among the hosts of devices that each own a GPU. It waits for all of them, but for no GPU.

        Each member calls the result on its compute thread, with None, or with an objection of at most
        `error_bytes`. It returns None if all agreed, and otherwise one of the objections.
        """
        raise NotImplementedError

    def mailbox(self, sender: Device, receiver: Device) -> memoryview | None:
        """Memory that both devices see, at first all zero, for a runner's own collectives. Or else None."""
        with self._lock:
            if (sender, receiver) not in self._mailboxes:
                self._mailboxes[sender, receiver] = mmap.mmap(-1, self.mailbox_bytes)
            return memoryview(self._mailboxes[sender, receiver])

    def pack_error(self, error: WorkerError) -> bytes:
        """A message of at most `error_bytes`, for one peer to pass to `unpack_error`."""
        number = b"%d" % next(self._numbers)
        self._posted[number] = error
        return number

    def unpack_error(self, message: bytes) -> WorkerError:
        """The error that a peer passed to `pack_error`."""
        return self._posted.pop(message)

    def channel(self, sender: Device, receiver: Device, stream_kind: str) -> SimpleQueue[Any]:
        """The queue from one device to another. Both take nodes in one order, so messages need no tags."""
        key = sender, receiver, stream_kind
        return self._channels.get(key) or self._channels.setdefault(key, SimpleQueue())

    def receive(self, sender: Device, receiver: Device, stream_kind: str) -> Any:
        """The next message, and any Signal to set once it is read. After a worker's death it never waits."""
        channel = self.channel(sender, receiver, stream_kind)  # first, so that `abandon` finds it
        return (self.abandoned, None) if self._broken and channel.empty() else channel.get()

    def wait(self, signal: Signal) -> Any:
        """The signal's value once it is set, or the error `abandoned` if a worker dies first."""
        if not signal.done:
            self._awaited.append(signal)  # first, so that `abandon` finds it
            if not self._broken:
                signal.wait()
            self._awaited.remove(signal)
        return signal.value if signal.done else self.abandoned

    def abandon(self, error: WorkerError) -> None:
        """A worker has died. Give up all work, and wake the devices that wait for a message or a signal."""
        self.abandoned, self.stopped[0], self._broken = error, True, True
        for channel in list(self._channels.values()):
            channel.put((error, None))
        for signal in self._awaited[:]:
            signal.wake()

    def reset_channels(self) -> None:
        """Drop the messages that nobody has received."""
        self._channels.clear()

    def observe(self, operator: Operator, stream: Stream, function: Callable[[], Any]) -> Any:
        """Call `function` between the hooks `dtorch_before_compute` and `dtorch_after_compute`."""
        if self._before:
            self._before(operator=operator, stream=stream)
        try:
            return function()
        finally:
            if self._after:
                self._after(operator=operator, stream=stream)

    def fail(self, node: Node, device: Device, cause: BaseException, scope: tuple[int, int]) -> WorkerError:
        """Record a kernel's exception. Devices that fail in one step of one `scope` share one error."""
        if isinstance(cause, KeyboardInterrupt):
            raise cause
        # Kept as text, since its frames would keep the kernel's shards alive.
        cause.add_note("In the worker:\n" + "".join(traceback.format_tb(cause.__traceback__)).rstrip())
        cause.__traceback__ = None
        name, line = node.operator.describe(), describe_site(node.site)
        where = f"{name} failed on {device}, called at {line}"
        error = worker_error(f"{where}: {type(cause).__name__}: {cause}", cause)
        return self.keep(f"{scope} {list(map(hash, node.outputs))} {line} {name}", error)

    def keep(self, key: object, error: WorkerError) -> WorkerError:
        """Store an error for `raise_unseen`, and return the first that was stored under `key`."""
        with self._lock:
            if len(self._errors) >= _MAX_ERRORS:
                self._errors = dict(
                    [item for item in self._errors.items() if not item[1].reported][: _MAX_ERRORS // 2]
                )
            error.noted_at = error.noted_at or time.monotonic_ns()
            return self._errors.setdefault(key, error)

    def raise_unseen(self) -> None:
        """Raise the first stored error that the user has not seen, and forget all.

        Plain torch stops at a line's first failure, so a caught error also covers that line's repeats before
        it was caught.
        """
        with self._lock:
            errors, self._errors = list(self._errors.values()), {}
        caught = {_origin(error): error.reported_at for error in sorted(errors, key=lambda e: e.reported_at)}
        unseen = [error for error in errors if not error.reported and error.noted_at > caught[_origin(error)]]
        if unseen:
            error = report(unseen[0])
            for other in unseen[1:]:
                error.add_note(f"Also: {other}")
            raise error
