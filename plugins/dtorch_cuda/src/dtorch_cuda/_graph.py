"""A CUDA graph of a function on shards: capturing it safely, and launching it on new inputs."""

from __future__ import annotations

import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from dtorch_cuda import _compat

Shards = Mapping[int, torch.Tensor]
"""The inputs that a device holds, by their position."""

_one_capture = threading.Lock()  # torch allows a process one at a time
_refused: list[torch.cuda.CUDAGraph] = []  # torch's pinned allocator keeps a pointer to each


class GraphMemory:
    """The pool and the capture stream of one device's graphs.

    They can share a pool, since they run one at a time, and results are copied out at once.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Workers' own streams have low priority, so torch never hands this one out to them as well.
        self.stream = torch.cuda.Stream(device, priority=-1)
        self._graphs: list[weakref.ref[torch.cuda.CUDAGraph]] = []

    def capture(self, function: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Capture what `function` launches. If that raises, the generator and the allocator stay usable."""
        with _one_capture, _no_collection(), torch.cuda.stream(self.stream):
            # A capture can neither use the blocks that the run before it left cached, nor free them.
            torch.cuda.empty_cache()
            living = [graph for ref in self._graphs if (graph := ref())]  # a pool ends with its last graph
            pool = living[0].pool() if living else torch.cuda.graph_pool_handle()
            graph, self._graphs = torch.cuda.CUDAGraph(), []
            with _spare_generator(self.device):
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                function()
            finally:
                self._end(graph, pool)
            self._graphs = list(map(weakref.ref, [*living, graph]))
            return graph

    def _end(self, graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # as it is for a step of views
                graph.capture_end()
        except RuntimeError:
            _refused.append(graph)
            _compat.abandon_pool(self.device, pool)
            # cuBLAS keeps a workspace for each stream, and this one's lies in the old pool.
            self.stream = torch.cuda.Stream(self.device, priority=-1)
            raise


@contextmanager
def _no_collection() -> Iterator[None]:
    """Put off garbage collection, which might destroy another graph. CUDA refuses that during a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def _spare_generator(device: torch.device) -> Iterator[None]:
    """Have `capture_begin` mark a copy of the generator's state, since a marked one refuses other threads."""
    generator = torch.cuda.default_generators[device.index]
    own = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(own)


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """All memory from its first element to its last. Unlike an expanded tensor, that can be copied into."""
    reach = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((reach + 1 if tensor.numel() else 0,), (1,))


class Graph:
    """The inputs at `staged` are copied to where the graph reads them. The others are used where they lie.

    It keeps none of those alive, so check `fits` before each launch.
    """

    def __init__(self, shards: Shards, staged: Collection[int]) -> None:
        self._buffers = {k: torch.empty_like(_span(shards[k])) for k in staged}
        self._fixed = [k for k in shards if k not in staged]
        self._layout = self._layout_of(shards)
        self._results: list[torch.Tensor | int | None] = []  # a number stands for the input that was written
        self._graph: torch.cuda.CUDAGraph | None = None

    def _layout_of(self, shards: Shards) -> object:
        return [shards[k].data_ptr() for k in self._fixed], [shard.stride() for shard in shards.values()]

    def fits(self, shards: Shards) -> bool:
        return self._layout_of(shards) == self._layout

    def capture(
        self,
        memory: GraphMemory,
        shards: Shards,
        function: Callable[[Shards], Sequence[torch.Tensor | int | None]],
    ) -> None:
        inputs = {
            k: self._buffers[k].as_strided(x.shape, x.stride()) if k in self._buffers else x
            for k, x in shards.items()
        }
        self._graph = memory.capture(lambda: self._results.extend(function(inputs)))

    @property
    def has_results(self) -> list[bool]:
        """Which of the results lie on this device."""
        return [result is not None for result in self._results]

    def stage(self, shards: Shards) -> None:
        for k, buffer in self._buffers.items():
            buffer.copy_(_span(shards[k]))

    def launch(self) -> None:
        assert self._graph is not None
        self._graph.replay()

    def results(self, shards: Shards) -> list[torch.Tensor | None]:
        """Copy the results out, since the next launch overwrites them."""
        found: list[torch.Tensor | None] = []
        for result in self._results:
            if isinstance(result, int):
                found.append(shard := shards[result])
                if result in self._buffers:
                    _span(shard).copy_(self._buffers[result])
            elif result is None:
                found.append(None)
            else:
                found.append(_span(result).clone().as_strided(result.shape, result.stride()))
        return found
