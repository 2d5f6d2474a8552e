"""Ordering between CUDA streams. On CPU devices these do nothing, so all devices run one code path."""

from __future__ import annotations

import threading
from typing import NamedTuple

import torch

_thread = threading.local()


class Message(NamedTuple):
    """A tensor on its way to another thread, with the event after which it may be read."""

    tensor: torch.Tensor
    ready: torch.cuda.Event | None


def own_streams(device: torch.device) -> None:
    """Give the calling worker a CUDA stream of its own on `device`, and on each GPU that it later reads."""
    _thread.streams = {}
    if device.type == "cuda":
        torch.cuda.set_device(device)
        _stream(device)


def on_worker() -> bool:
    """Whether the calling thread is a device's worker."""
    return hasattr(_thread, "streams")


def _stream(device: torch.device) -> torch.cuda.Stream:
    streams: dict[torch.device, torch.cuda.Stream] | None = getattr(_thread, "streams", None)
    if streams is None:
        return torch.cuda.current_stream(device)
    if device not in streams:
        # A copy between GPUs runs on the source's current stream, which by default all threads share.
        streams[device] = torch.cuda.Stream(device)
        with torch.cuda.device(device):
            torch.cuda.set_stream(streams[device])
    return streams[device]


def mark(device: torch.device) -> torch.cuda.Event | None:
    """An event that fires once all that this thread has launched on `device` is done."""
    return _stream(device).record_event() if device.type == "cuda" else None


def wait(event: torch.cuda.Event | None, device: torch.device) -> None:
    """Order this thread's later work on `device` after `event`."""
    if event is None:
        return
    if device.type == "cuda":
        _stream(device).wait_event(event)
    else:
        event.synchronize()


def has_fired(event: torch.cuda.Event | None) -> bool:
    return event is None or bool(event.query())


def pack(tensor: torch.Tensor) -> Message:
    """Prepare a tensor for another thread."""
    return Message(tensor, mark(tensor.device) if tensor.is_cuda else None)


def unpack(message: Message) -> torch.Tensor:
    """Make a tensor from another thread safe to use on this one."""
    tensor = message.tensor
    if tensor.is_cuda:
        wait(message.ready, tensor.device)
        tensor.record_stream(_stream(tensor.device))  # or the allocator could reuse it while we still read
    return tensor


def drain(device: torch.device) -> None:
    """Block until all that this thread has launched on `device` is done."""
    if device.type == "cuda":
        _stream(device).synchronize()
