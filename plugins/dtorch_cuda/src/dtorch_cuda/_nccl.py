"""A device's NCCL communicators, and the order of their calls.

Calls on two communicators must not run at once, or ranks may start them in different orders and deadlock. So
one thread launches them all, in program order, and each waits on the GPU for the one before it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial

import torch

import dtorch_core as dt
from dtorch_core import extend
from dtorch_cuda import _compat
from dtorch_cuda._watchdog import Members, Watchdog


class Nccl:
    """What one device needs for all its collectives. Use it only from the compute thread."""

    @classmethod
    def of(cls, device: extend.DeviceContext) -> Nccl:
        if cls not in device.extras:
            device.extras[cls] = cls(device)
        found: Nccl = device.extras[cls]
        return found

    def __init__(self, device: extend.DeviceContext) -> None:
        self._device = device
        self._communicator = device.communicator
        self._store = self._communicator.connect_store()
        self._watchdog = Watchdog(device.device, device.torch_device, self._communicator)
        self._vote = cache(self._communicator.prepare_vote)
        self._group = cache(self._new_group)
        self._unjoined: torch.cuda.Event | None = None  # the end of the last call on the communicate stream
        self._held: dict[torch.cuda.Event, Sequence[torch.Tensor]] = {}

    def _new_group(self, members: Members) -> _compat.NcclGroup:
        name, rank = " ".join(map(str, members)), members.index(self._device.device)
        return _compat.NcclGroup(self._store, name, rank, len(members))

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        # With high priority, a collective's blocks need not wait behind all those of a large kernel.
        stream = torch.cuda.Stream(self._device.torch_device, priority=-1)
        self._device.other_streams.append(stream)
        return stream

    def vote(self, members: Members, work: extend.Node | str, objection: bytes | None) -> bytes | None:
        """None if no member objects, and otherwise one of the objections. It waits for no GPU."""
        with self._watchdog.on_host(members, work):
            return self._vote(members)(objection)

    def share_error(
        self, members: Members, node: extend.Node, error: dt.WorkerError | None
    ) -> dt.WorkerError | None:
        """The error of this member or of another, if any has one."""
        report = self.vote(members, node, self._communicator.pack_error(error) if error else None)
        return error or (self._communicator.unpack_error(report) if report else None)

    def join(self) -> None:
        """Make the current stream wait for all calls so far."""
        self._held.clear()
        event, self._unjoined = self._unjoined, None
        if event is not None:
            event.wait()

    def run(self, members: Members, work: extend.Node | str, function: Callable[[], object]) -> None:
        """Call a function that launches collectives of these members on the current stream."""
        self.join()
        self._watched(members, work, function)

    def launch(
        self,
        members: Members,
        node: extend.Node,
        call: Callable[[_compat.NcclGroup], None],
        buffers: Sequence[torch.Tensor],
    ) -> Callable[[], None] | None:
        """Launch a collective. If that is on the communicate stream, returns what waits for it.

        A small one goes there too while an earlier one may be running, or compute would wait for both.
        """
        function = partial(call, self._group(members))
        if node.inferred.stream_kind == "compute" and self._unjoined is None:
            self.run(members, node, function)
            return None
        stream = self._stream
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._watched(members, node, function)
        self._unjoined = event = stream.record_event()
        if self._device.capturing:  # after `record_stream`, a capture would never use their memory again
            self._held[event] = buffers
        else:
            for buffer in buffers:
                buffer.record_stream(stream)
        return partial(self._wait, event)

    def _wait(self, event: torch.cuda.Event) -> None:
        event.wait()
        self._held.pop(event, None)
        if event is self._unjoined:
            self._unjoined = None

    def _watched(self, members: Members, work: extend.Node | str, function: Callable[[], object]) -> None:
        if self._device.capturing:
            function()
        else:
            with self._watchdog.on_gpu(members, work):
                self._device.timed(work, function)
