"""One request: the Reply that its caller reads, and the Sequence that the engine writes."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

import dtorch_core as dt
from dtorch_core import extend
from dtorch_models._engine.detokenizer import Detokenizer
from dtorch_models._engine.sampling import Sampler, Sampling

FinishReason = Literal["stop", "length", "cancelled", "error"]


@dataclass(frozen=True, slots=True)
class Token:
    """A token of a reply.

    Attributes:
        id: Its index in the vocabulary.
        text: What it adds to the reply's text. Part of a character, or of what may be a stop string, comes
            with a later token.
        time: When it was known, by `time.perf_counter`.
        logprob: Its log probability, if the request asked.
        likeliest: The ids and log probabilities of the likeliest tokens in its place.
    """

    id: int
    text: str
    time: float
    logprob: float | None = None
    likeliest: tuple[tuple[int, float], ...] = ()


class Reply:
    """What `Engine.submit` returns. Iterating gives its tokens as they come, and raises if it fails.

    Attributes:
        prompt: The prompt's tokens.
        tokens: The reply's tokens so far, with the model's end token if that ended it.
        finish_reason: None until it ends, and then "stop", "length", "cancelled" or "error".
        error: Why it failed, if it did.
        cached_tokens: How many tokens of the prompt were in the cache already.
    """

    def __init__(self, prompt: list[int]) -> None:
        self.prompt = prompt
        self.tokens: list[Token] = []
        self.finish_reason: FinishReason | None = None
        self.error: BaseException | None = None
        self.cached_tokens = 0
        self._cancelled, self._changed = False, extend.Monitor()

    def cancel(self) -> None:
        """End it after the steps that have begun, and free its cache. Any thread may call this."""
        self._cancelled = True

    def __iter__(self) -> Iterator[Token]:
        count = 0
        while True:
            self._changed.wait_for(lambda: self.finish_reason or count < len(self.tokens))  # noqa: B023
            if count == len(self.tokens):
                break
            yield self.tokens[count]
            count += 1
        if self.error is not None:
            raise dt.DTorchError(f"the request failed: {self.error}") from self.error

    @property
    def text(self) -> str:
        """The whole text. It waits for the end."""
        return "".join(token.text for token in self)


class Sequence:
    """A request inside the engine. Its reply's readers hear of new tokens only at `announce`.

    `ids` are the prompt and the tokens since. The first `computed` of them are in the `pages` of one replica.
    """

    def __init__(
        self,
        prompt: list[int],
        options: Sampling,
        longest: int,
        ends: Collection[int],
        detokenizer: Detokenizer | None,
        listener: Callable[[Reply], Any] | None,
    ) -> None:
        self.reply, self.options, self.sampler = Reply(prompt), options, Sampler(options)
        self.ids, self.prompt_length, self._longest = list(prompt), len(prompt), longest
        self._ends, self._detokenizer, self._listener = ends, detokenizer, listener
        self.reason: FinishReason | None = None
        self._failure: BaseException | None = None
        self.replica = self.computed = 0
        self.pages: list[int] = []
        self.page_keys: list[bytes] = []

    @property
    def room(self) -> int:
        return self._longest - len(self.ids)

    def has_ended(self) -> bool:
        if self.reason is None and self._failure is not None:
            self.reason, self.reply.error = "error", self._failure
        elif self.reason is None and self.reply._cancelled:
            self.reason = "cancelled"
        return self.reason is not None

    def fail(self, error: BaseException) -> None:
        """Any thread may call this. It takes effect at `has_ended`."""
        self._failure = self._failure or error

    def add(self, chosen: int | torch.Tensor) -> None:
        """Add a token, or the one that these logits give. An error here is this request's alone."""
        if not self.has_ended():
            try:
                self._add(chosen)
            except Exception as error:
                self.fail(error)

    def _add(self, chosen: int | torch.Tensor) -> None:
        logprob, likeliest = None, []
        token = (
            chosen if isinstance(chosen, int) else self.sampler.choose(chosen, self.ids, self.prompt_length)
        )
        if self.options.logprobs is not None and isinstance(chosen, torch.Tensor):
            logprobs = chosen.log_softmax(0)
            values, ids = logprobs.topk(min(self.options.logprobs, len(logprobs)))
            logprob, likeliest = float(logprobs[token]), list(zip(ids.tolist(), values.tolist(), strict=True))
        self.ids.append(token)
        stops, text = token in self._ends, ""
        if self._detokenizer is not None:
            text = self._detokenizer.add(None if stops else token, is_last=stops or not self.room)
            stops |= self._detokenizer.stopped
        self.reply.tokens.append(Token(token, text, time.perf_counter(), logprob, tuple(likeliest)))
        self.reason = "stop" if stops else None if self.room else "length"

    def announce(self) -> None:
        self.reply.finish_reason = self.reason
        self.reply._changed.notify()
        if self._listener is not None:
            try:
                self._listener(self.reply)
            except Exception:
                logging.getLogger("dtorch").exception("A request's listener failed, so it is cancelled")
                self._listener = None
                self.reply.cancel()
