"""The model's steps for one request: captured while that gives the same tokens, and otherwise as they are."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.generic import ModelOutput

import dtorch_core as dt
from dtorch_models import _compat
from dtorch_models._generation.cache import Form, GrowingCache, states_of
from dtorch_models._generation.decoder import Decoder, Signature
from dtorch_models._generation.greedy import Rules
from dtorch_models._generation.inputs import StepInputs
from dtorch_models._generation.pool import Pool, capacity_for, power_of_two
from dtorch_models._generation.refusal import Uncapturable
from dtorch_models._generation.source import pad_source
from dtorch_models._generation.text import Text

MOST_SECONDS_AHEAD = 0.1
_POSITION_LIMITS = ("max_position_embeddings", "max_target_positions", "max_seq_len")


def position_limit(config: PreTrainedConfig) -> int | None:
    """The longest text that a model's config allows, if it says."""
    config = config.get_text_config(decoder=True)
    return min(
        [x for name in _POSITION_LIMITS if isinstance(x := getattr(config, name, None), int)], default=None
    )


def balanced_run(generated: int) -> int:
    """How many steps to run for one read, once a text has this many new tokens.

    Each read costs a part of a step, and each step past the end of the text a whole one. Their sum is least
    for runs that grow as the root of the text's length.
    """
    return 2 + math.isqrt(generated) * 2 // 3


class PlainSteps:
    """The steps as transformers runs them, over its growing cache. `arguments` are its `model_kwargs`."""

    def __init__(self, model: PreTrainedModel, arguments: dict[str, Any], length: int) -> None:
        self.model, self.arguments = model, arguments
        self._length = length  # of the text that `arguments` are for
        self._prepared: dict[str, Any] | None = None

    def note(self, outputs: ModelOutput | dict[str, Any]) -> None:
        """Go on to the next step, after one that gave these outputs."""
        self.arguments = _compat.next_arguments(self.model, outputs, self.arguments)
        self._length, self._prepared = self._length + 1, None

    def prepare(self, ids: torch.Tensor) -> dict[str, Any]:
        """The arguments of the forward that follows this text."""
        while self._length < ids.shape[1]:
            self.note({})
        if self._prepared is None:
            model: Any = self.model  # its base class does not declare the method
            self._prepared = model.prepare_inputs_for_generation(
                ids, next_sequence_length=1, **self.arguments
            )
        return self._prepared

    def run(self, text: Text) -> None:
        """Finish the text."""
        while not text.finished:
            outputs = self.model(**self.prepare(text.ids), return_dict=True)
            self.note(outputs)
            text.choose(outputs.logits[:, -1])


class CapturedSteps:
    """Takes over from PlainSteps after the prompt. Where it raises Uncapturable, those can go on.

    The text may reach `longest` tokens. `logits` is the form of one step's.
    """

    def __init__(
        self,
        steps: PlainSteps,
        text: Text,
        pool: Pool,
        logits: Form,
        longest: int,
        reserve: int,
        compile: bool,
    ) -> None:
        self._steps, self._model, self._text, self._pool = steps, steps.model, text, pool
        arguments = steps.prepare(text.ids)
        inputs = self._first = StepInputs.of(self._model, arguments)
        self._start = text.ids.shape[1]
        self._longest = inputs.length + longest - self._start  # in the cache, which may not match the text
        self._checks_inputs = _compat.overrides(self._model, "prepare_inputs_for_generation")
        self._check_inputs()
        self._cache = GrowingCache(arguments[inputs.names.cache])
        config = self._model.config.get_text_config(decoder=True)
        window = getattr(config, "sliding_window", None)
        window = window if set(self._cache.windows) == {window} else None
        limit = position_limit(self._model.config)
        ahead = 0 if inputs.positions is None else max(0, int(inputs.positions.max()) - inputs.length)
        self._last_position = self._longest - 1 if limit is None else min(self._longest - 1, limit - ahead)

        states = states_of(self._cache.layers)
        self._padded, cross = pad_source(self._model, inputs, states_of(self._cache.cross))
        self._signature = Signature.of(self._padded, states, cross, logits, window, compile)
        capacity = capacity_for(inputs.length + 1, self._longest, growing=False)
        self._decoder = self._take(max(capacity, power_of_two(reserve)))
        self._cache.drop_states(inputs.length)
        self._decoder.load(self._padded, states, cross)

    @property
    def _length(self) -> int:
        """How many tokens of the text are in the cache. The devices may have run further."""
        return self._first.length + self._text.ids.shape[1] - self._start

    def _take(self, capacity: int) -> Decoder:
        most = 4 * max(capacity, power_of_two(self._longest))
        idle = self._pool.take(self._signature, capacity, most)
        return idle or Decoder(self._model, self._signature, capacity)

    def _now(self, first: StepInputs) -> StepInputs:
        return first.advanced(self._length - first.length, self._text.ids[:, -1:])

    def _check_inputs(self) -> None:
        """A model that prepares its own inputs may change course, as Phi-3 does when its text gets long."""
        if self._checks_inputs:
            if self._length > self._first.length:
                self._cache.drop_states(self._length)
            given = StepInputs.of(self._model, self._steps.prepare(self._text.ids))
            if not given.equals(self._now(self._first)):
                raise Uncapturable(
                    f"{type(self._model).__name__} prepares other inputs than a captured step has"
                )

    def _grow(self) -> bool:
        """Move to a larger cache if this one is full."""
        old = self._decoder
        if self._length < old.capacity:
            return False
        new = self._take(capacity_for(old.capacity, max(self._longest, old.capacity + 1), growing=True))
        new.load(self._now(self._padded), old.step.states[:], old.step.cross)
        self._decoder = new
        return True

    @contextmanager
    def _trying(self) -> Iterator[None]:
        """A step that fails here is run again as it is, which raises any error that is really the model's."""
        state = None if self._decoder.replayed else torch.get_rng_state()
        try:
            yield
        except dt.WorkerError:
            raise
        except Exception as error:
            if state is not None:
                torch.set_rng_state(state)
            raise Uncapturable(f"its step cannot be recorded ({type(error).__name__}: {error})") from error

    def run(self) -> None:
        """Finish the text, reading the logits of each step."""
        text = self._text
        while not text.finished:
            self._check_inputs()
            self._grow()
            self._decoder.step.tokens.copy_(text.ids[:, -1:])
            with self._trying():
                logits = self._decoder.decode_step()
            text.choose(logits)

    def run_greedy(self, rules: Rules) -> None:
        """Finish the text, with the devices choosing the tokens of several steps for each read."""
        text, device = self._text, self._text.ids.device
        # With the text on a GPU, this process takes turns with a worker. The user's code may need it there.
        if text.may_run_ahead and not self._checks_inputs:
            text.move(torch.device("cpu"))
        try:
            self._run_greedy(rules)
        finally:
            text.move(device)

    def _run_greedy(self, rules: Rules) -> None:
        text, seconds = self._text, MOST_SECONDS_AHEAD
        self._decoder.step.chooser.load(rules, text.ids)
        loaded = self._length
        while not text.finished:
            self._check_inputs()
            if self._grow():
                self._decoder.step.chooser.load(rules, text.ids)
                loaded = self._length
            decoder, started, first = self._decoder, time.perf_counter(), self._length - loaded
            with self._trying():
                count = decoder.greedy_steps(rules, self._steps_ahead(seconds) if text.may_run_ahead else 1)
            chosen = decoder.step.chooser.chosen(first, count, text.ids.device)
            seconds = (time.perf_counter() - started) / count
            for k, tokens in enumerate(chosen.split(1, 1)):
                if k:
                    self._check_inputs()
                text.append(tokens)
                if text.finished:
                    break

    def _steps_ahead(self, seconds: float) -> int:
        """A streamer waits for each run, so its time is bounded."""
        room = min(self._decoder.capacity, self._last_position) - self._length
        balanced = balanced_run(self._length - self._first.length)
        return max(1, min(room, balanced, int(MOST_SECONDS_AHEAD / seconds)))

    def restore_cache(self) -> None:
        """Put the text's keys and values back into transformers' cache."""
        self._cache.refill(self._decoder.step.states, self._length)

    def release(self) -> None:
        self._pool.give_back(self._decoder, self._model.parameters())
