"""Watching what a device's compute thread launches, and checking the order of its streams.

The checker needs no asynchrony to find a missing wait. As a race detector does, it keeps a vector clock for
each stream, and compares accesses to the same memory, also after the allocator has handed that out again.
"""

import threading
from collections import Counter, defaultdict
from contextlib import nullcontext
from functools import wraps

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dtorch_core import extend
from dtorch_cuda import _compat

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
_COPIES = ("aten::copy_", "aten::_to_copy", "aten::to", "aten::clone")
_NCCL = (-2, -1)  # a range that every collective writes, so that any two must be in order


def _stream(stream=None):
    return (stream or torch.cuda.current_stream()).cuda_stream


def _memory(tensors):
    storages = [x.untyped_storage() for x in tensors if isinstance(x, torch.Tensor) and x.is_cuda]
    return [(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages if each.nbytes()]


class Probe(TorchDispatchMode):
    """`calls` counts graph launches, and the kernels, copies and collectives outside them."""

    def __init__(self):
        super().__init__()
        self.calls, self.races, self.overlapped = Counter(), [], 0
        self._clocks = defaultdict(Counter)
        self._accesses = defaultdict(dict)  # by whether they are captured, then by stream, range and kind
        self._guarded = []  # what `record_stream` has told the allocator
        self._collective = None

    def access(self, name, reads, writes):
        stream, capturing = _stream(), torch.cuda.is_current_stream_capturing()
        clock, accesses = self._clocks[stream], self._accesses[capturing]
        clock[stream] += 1
        self.calls[name] += not capturing
        for other, earlier in accesses.items():
            for (start, stop, wrote), (when, culprit) in earlier.items() if other != stream else ():
                touched = writes + reads if wrote else writes
                if when > clock[other] and any(a < stop and start < b for a, b in touched):
                    self.races.append(f"{name} does not wait for {culprit}")
        for ranges, wrote in ((reads, False), (writes, True)):
            accesses.setdefault(stream, {}).update({(*r, wrote): (clock[stream], name) for r in ranges})
        if _NCCL in writes:
            self._collective = stream, clock[stream]
        elif self._collective and self._collective[1] > clock[self._collective[0]]:
            self.overlapped += 1

    def _forget_guarded(self):
        """Once such memory is freed, the allocator itself waits for the stream before it hands it out."""
        for entry in self._guarded[:]:
            ref, stream, memory = entry
            if ref.expired():
                self._guarded.remove(entry)
                for wrote in (False, True):
                    self._accesses[False].get(stream, {}).pop((*memory, wrote), None)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self._forget_guarded()
        result, name = op(*args, **(kwargs or {})), op._schema.name
        if name == "aten::record_stream":
            stream = torch.cuda.Stream(
                stream_id=args[1].stream_id,
                device_index=args[1].device_index,
                device_type=args[1].device_type,
            )
            ref = torch.multiprocessing.reductions.StorageWeakRef(args[0].untyped_storage())
            self._guarded += [(ref, _stream(stream), memory) for memory in _memory(args[:1])]
        elif "empty" not in name and not (
            op.is_view and _memory(tree_leaves(result)[:1]) == _memory(args[:1])
        ):
            given = dict(zip([each.name for each in op._schema.arguments], args, strict=False)) | (
                kwargs or {}
            )
            written = [
                given.get(a.name) for a in op._schema.arguments if a.alias_info and a.alias_info.is_write
            ]
            reads, writes = _memory(tree_leaves(given)), _memory(tree_leaves([written, result]))
            if reads or writes:
                self.access("copy" if name in _COPIES else "kernel", reads, writes)
        return result

    def record(self, event, stream=None):
        event.clock = self._clocks[_stream(stream)].copy()

    def wait(self, event, stream=None):
        self._clocks[_stream(stream)] |= getattr(event, "clock", Counter())

    def forget_freed(self):
        """`cudaFree` waits for the device, so any stream may use what is later mapped at those addresses."""
        kept = [(x["address"], x["address"] + x["total_size"]) for x in torch.cuda.memory_snapshot()]
        for accesses in self._accesses[False].values():
            for key in [key for key in accesses if not any(a <= key[0] < b for a, b in (_NCCL, *kept))]:
                del accesses[key]

    def begin_capture(self, *_, **__):
        self._accesses[True], self._collective = {}, None


def probe():
    return getattr(threading.current_thread(), "probe", None)


def _spy(owner, name, tell):
    original = getattr(owner, name)

    @wraps(original)
    def call(*args, **kwargs):
        result = original(*args, **kwargs)
        if found := probe():
            tell(found, *args, **kwargs)
        return result

    setattr(owner, name, call)


def _collective(name):
    return lambda found, group, inbox, *rest: found.access(name, _memory(rest), [*_memory([inbox]), _NCCL])


def _probed(run_batch):
    def run(*args):
        with probe() or nullcontext():
            run_batch(*args)

    return run


def install():
    """Call it on a compute thread. It lasts as long as that does."""
    if not hasattr(torch.cuda.CUDAGraph.replay, "__wrapped__"):
        _spy(torch.cuda.Event, "record", Probe.record)
        _spy(torch.cuda.Event, "wait", Probe.wait)
        _spy(torch.cuda, "empty_cache", Probe.forget_freed)
        _spy(torch.cuda.CUDAGraph, "capture_begin", Probe.begin_capture)
        _spy(torch.cuda.CUDAGraph, "replay", lambda found, graph: found.access("graph", [], [_NCCL]))
        for name in COLLECTIVES:
            _spy(_compat.NcclGroup, name, _collective(name))
        extend.DeviceContext.run_batch = _probed(extend.DeviceContext.run_batch)
    threading.current_thread().probe = Probe()


def report():
    """The calls, the races, and how many kernels could run beside a collective, since the last report."""
    found = probe()
    result = +found.calls, found.races, found.overlapped
    found.calls, found.races, found.overlapped = Counter(), [], 0
    return result
