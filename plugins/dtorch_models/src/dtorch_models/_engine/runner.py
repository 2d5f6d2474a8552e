"""Running a PagedModel's steps, in a few fixed shapes that are each recorded once.

A row's bits must not depend on its neighbours. So prompts always run in steps of one shape, whose rows are
pieces of them, with each token in the column that its position gives. A prompt's last token and all later
ones run in decode steps, and those take only the heights that are seen to give the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

import dtorch_core as dt
from dtorch_core import extend
from dtorch_models._common.meshes import batch_dims
from dtorch_models._engine.paged_model import PagedModel
from dtorch_models._engine.pages import pages_for
from dtorch_models._generation.attention import PAGE, has_native_kernel
from dtorch_models._generation.inputs import read
from dtorch_models._generation.refusal import Uncapturable

_CPU = torch.device("cpu")
_MOST_CPU_ROWS = 16  # more would take another kernel, and these already keep the cores busy
_ALWAYS_AFFORDABLE = 1 << 30
_CALLS_TO_REPLAY = 3

PIECES = 4
"""A replica's rows in a step of prompts. One long prompt may take them all, or short ones share them."""


class Row(NamedTuple):
    """Some tokens of a text, from the position `start` on."""

    replica: int
    ids: list[int]
    start: int
    pages: list[int]


class Runner:
    """Raises Uncapturable, or the model's own error, if the model cannot run over pages."""

    def __init__(
        self, model: nn.Module, decoder: Any, mesh: dt.DeviceMesh, chunk: int, compile: bool
    ) -> None:
        self.replicas, self._mesh = math.prod(map(mesh.size, batch_dims(mesh))), mesh
        self.piece = -(-chunk // PIECES)
        self._model = PagedModel(model, decoder, mesh, self.replicas)
        self._greedy_step = dt.capture(self._model.greedy_step, compile=compile)
        self._prefill_step = dt.capture(self._model.prefill_step, compile=compile)
        self._weight_bytes = sum(weight.nbytes for weight in model.parameters())
        self._heights, self._narrowest, self._widest = [1], 1, 1
        self._has_prefilled = False
        self.steps = 1
        self._model.greedy_step(self._inputs([], 1, 1)[0])
        if not self._model.pools:
            raise Uncapturable("it keeps no keys and values")

    @property
    def height(self) -> int:
        """The most rows that a replica has in a decode step."""
        return self._heights[-1]

    def prepare(self, max_batch: int, context: int, cache_tokens: int | None) -> int:
        """Allocate the cache and record the steps. Returns each replica's number of pages."""
        model, rows = self._model, -(-max_batch // self.replicas)
        pools = [pool for pair in model.pools.values() for pool in pair]
        page_bytes = sum(pool.nbytes for pool in pools) // self.replicas
        affordable = max(_ALWAYS_AFFORDABLE, self._weight_bytes // 2) // page_bytes
        pages = min(
            rows * pages_for(context), pages_for(cache_tokens) if cache_tokens else max(affordable, 1)
        )
        for pair in model.pools.values():
            pair[:] = [model.new_pool(pool, (pages + 1) * PAGE) for pool in pair]
            for pool in pair if max_batch > 1 else ():  # a lone text takes its memory as it grows
                pool.zero_()
        # The native kernel reads only a row's own keys. torch's gathers all that the table has room for.
        self._widest = min(pages, pages_for(context))
        self._narrowest = pages_for(
            8192 if has_native_kernel(self._mesh.device_type, pools[0].dtype) else 512
        )
        rows = min(rows, _MOST_CPU_ROWS) if self._mesh.device_type == "cpu" else rows
        logits = {
            height: self._record(height) for height in {rows, *(1 << k for k in range(rows.bit_length()))}
        }
        self._heights = sorted(height for height in logits if logits[height] == logits[rows])
        for _ in range(_CALLS_TO_REPLAY + 1 if max_batch > 1 else 0):
            self.prefill([])
        dt.synchronize()
        return pages

    def _record(self, height: int) -> bytes:
        """Record the decode step of this height, and return the bits of its first row."""
        inputs = self._inputs([], height, 1)[0]
        for _ in range(_CALLS_TO_REPLAY):
            logits = self._greedy_step(inputs)[0]
            self.steps += 1
        return read(logits, _CPU)[0].double().numpy().tobytes()

    def _inputs(self, rows: Iterable[Row], height: int, length: int) -> tuple[torch.Tensor, list[int]]:
        """The input of a step, and each row's place in it. Padding has a real position, or 0."""
        rows, places, taken = list(rows), [], [0] * self.replicas
        needed = max((len(row.pages) for row in rows), default=1)
        width = self._narrowest * 4 ** max(0, math.ceil(math.log2(needed / self._narrowest) / 2))
        inputs = np.zeros((self.replicas * height, 3 * length + min(width, self._widest)), np.int64)
        inputs[:, :length] = 1  # token 0 often has an embedding of zeros, which would hide other roundings
        for replica, ids, start, pages in rows:
            places.append(replica * height + taken[replica])
            taken[replica] += 1
            line, first = inputs[places[-1]], start % length
            tokens, positions, real = line[: 3 * length].reshape(3, length)
            tokens[first : first + len(ids)], real[first : first + len(ids)] = ids, 1
            positions[:] = np.clip(np.arange(length) + start - first, start, start + len(ids) - 1)
            line[3 * length :][: len(pages)] = pages
        placements = [dt.Replicate()] * self._mesh.ndim
        return dt.distribute_tensor(torch.from_numpy(inputs), self._mesh, placements), places

    def prefill(self, rows: list[Row]) -> None:
        """Start a step of prompts. No row may cross a multiple of `piece`."""
        # The first may be the only one, so it is not recorded.
        step = self._prefill_step if self._has_prefilled else self._model.prefill_step
        step(self._inputs(rows, PIECES, self.piece)[0], self.piece)
        self._has_prefilled = True
        self.steps += 1

    def decode(self, rows: list[Row], count: int, needs_logits: bool) -> tuple[list[list[int]], list[Any]]:
        """Each row's likeliest tokens in `count` steps, and the last step's logits if they are needed."""
        most = max(np.bincount([row.replica for row in rows]))
        inputs, places = self._inputs(rows, next(height for height in self._heights if height >= most), 1)
        chosen = []
        with extend.one_batch():
            for _ in range(count):
                logits, tokens, inputs = self._greedy_step(inputs)
                chosen.append(tokens)
            future = torch.cat(chosen, 1).full_tensor_async(on_cpu=True)  # type: ignore[attr-defined]
            scores = logits.full_tensor_async(on_cpu=True) if needs_logits else None  # type: ignore[attr-defined]
        self.steps += count
        ids = future.result().tolist()
        return [ids[k] for k in places], [scores and scores.result()[k] for k in places]
