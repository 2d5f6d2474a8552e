"""Deciding what each step holds: admitting requests, giving them pages, and taking those back."""

from __future__ import annotations

import math
import time
from collections import deque

from dtorch_models._engine.pages import Pages, page_keys, pages_for
from dtorch_models._engine.reply import Sequence
from dtorch_models._engine.runner import PIECES, Row, Runner
from dtorch_models._generation.attention import PAGE
from dtorch_models._generation.loop import one_thread
from dtorch_models._generation.steps import MOST_SECONDS_AHEAD, balanced_run


def _is_prefilling(sequence: Sequence) -> bool:
    return sequence.computed < sequence.prompt_length - 1


class Scheduler:
    """First come, first served. Only the engine's thread may call it."""

    def __init__(self, runner: Runner, pages: int, max_batch: int) -> None:
        self.runner, self._max_batch = runner, max_batch
        self.replicas = [Pages(pages) for _ in range(runner.replicas)]
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # the oldest is first
        self.preemptions = 0
        self._turn = 0
        self._step_seconds = MOST_SECONDS_AHEAD

    def step(self, arrived: list[Sequence]) -> list[Sequence]:
        """Run a chunk of the prompts, and then a decode step. Returns the Sequences with news."""
        queued = [*self.waiting, *arrived]
        self.waiting = deque(x for x in queued if not x.has_ended())
        news = [x for x in queued if x.reason] + self._retire()
        prompts = self._prefill()
        news += self._decode(may_run_ahead=not prompts)
        return list(dict.fromkeys(news + self._retire()))

    def _retire(self) -> list[Sequence]:
        ended = [x for x in self.running if x.has_ended()]
        for sequence in ended:
            self._remove(sequence)
        return ended

    def _remove(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.replicas[sequence.replica].release(sequence.pages)
        sequence.pages = []

    def _admit(self, sequence: Sequence, rows: list[list[Row]]) -> bool:
        """Give it pages on a replica whose step has a spare row. Earlier prompts there are then all known."""
        keys = sequence.page_keys = sequence.page_keys or page_keys(
            sequence.ids[: sequence.prompt_length - 1]
        )
        offers = []
        for replica, pages in enumerate(self.replicas):
            others, found = [x for x in self.running if x.replica == replica], pages.find(keys)
            needed = pages_for(len(sequence.ids)) - sum(page not in pages.free for page in found)
            # Each of the others is left a page to grow into.
            if needed + len(others) <= len(pages.free) and len(rows[replica]) < PIECES:
                offers.append((len(others), -len(found), replica, found))
        if not offers:
            return False
        *_, sequence.replica, found = min(offers)
        self.replicas[sequence.replica].hold(found)
        sequence.pages, sequence.computed = found, len(found) * PAGE
        if not sequence.reply.tokens:
            sequence.reply.cached_tokens = sequence.computed
        return self._grow(sequence, len(sequence.ids))

    def _grow(self, sequence: Sequence, length: int) -> bool:
        pages = self.replicas[sequence.replica]
        while len(sequence.pages) * PAGE < length and pages.free:
            sequence.pages.append(pages.take())
        return len(sequence.pages) * PAGE >= length

    def _prefill(self) -> bool:
        """Fill a step with pieces of prompts, admitting requests while there is room. False if empty."""
        rows: list[list[Row]] = [[] for _ in self.replicas]
        for sequence in self.running:
            self._add_pieces(sequence, rows[sequence.replica])
        while self.waiting and len(self.running) < self._max_batch and self._admit(self.waiting[0], rows):
            self.running.append(sequence := self.waiting.popleft())
            self._add_pieces(sequence, rows[sequence.replica])
        if any(rows):
            self.runner.prefill([row for own in rows for row in own])
        return any(rows)

    def _add_pieces(self, x: Sequence, rows: list[Row]) -> None:
        """A row may use pages that the same step fills, since a layer writes all keys before it attends."""
        piece = self.runner.piece
        while _is_prefilling(x) and len(rows) < PIECES:
            start, x.computed = x.computed, min(x.computed // piece * piece + piece, x.prompt_length - 1)
            rows.append(Row(x.replica, x.ids[start : x.computed], start, x.pages[: pages_for(x.computed)]))
            for k in range(start // PAGE, x.computed // PAGE):
                self.replicas[x.replica].publish(x.pages[k], x.page_keys[k])

    def _make_room(self) -> None:
        """Give each text a slot for its last token. Where none is free, the youngest goes back to wait."""
        for sequence in self.running[:]:
            while sequence.pages and not self._grow(sequence, len(sequence.ids)):
                youngest = next(x for x in reversed(self.running) if x.replica == sequence.replica)
                self._remove(youngest)
                self.waiting.appendleft(youngest)
                self.preemptions += 1

    def _batch(self) -> list[tuple[Sequence, int]]:
        """Texts and positions for a decode step. One that had to wait again catches up in the spare rows."""
        batch, height = [], self.runner.height
        self._turn += height
        for replica in range(len(self.replicas)):
            ready = deque(x for x in self.running if x.replica == replica and not _is_prefilling(x))
            ready.rotate(-self._turn if len(ready) > height else 0)
            rows = [(x, x.computed) for x in ready]
            rows += [(x, at) for x in ready for at in range(x.computed + 1, len(x.ids))[:height]]
            batch += rows[:height]
        return batch

    def _run_length(self, batch: list[tuple[Sequence, int]]) -> int:
        """How many steps the devices may run by themselves, each on the likeliest tokens of the last."""
        if any(x.sampler.needs_logits or x.computed + 1 < len(x.ids) or not x.reply.tokens for x, _ in batch):
            return 1
        count = min(min(x.room, balanced_run(len(x.reply.tokens))) for x, _ in batch)
        count = max(1, min(count, math.floor(MOST_SECONDS_AHEAD / self._step_seconds)))
        return count if all(self._grow(x, x.computed + count) for x, _ in batch) else 1

    def _decode(self, may_run_ahead: bool) -> list[Sequence]:
        self._make_room()
        if not (batch := self._batch()):
            return []
        count, started = self._run_length(batch) if may_run_ahead else 1, time.perf_counter()
        rows = [Row(x.replica, x.ids[at : at + 1], at, x.pages) for x, at in batch]
        chosen, logits = self.runner.decode(rows, count, any(x.sampler.needs_logits for x, _ in batch))
        self._step_seconds = (time.perf_counter() - started) / count
        with one_thread(True):
            for (sequence, at), tokens, scores in zip(batch, chosen, logits, strict=True):
                sequence.computed = at + count
                if at + 1 == len(sequence.ids):
                    for token in tokens:
                        sequence.add(scores.float() if sequence.sampler.needs_logits else token)
        return [x for x, _ in batch]
