"""A request's options, and choosing its next token from one row of logits."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real

import numpy as np
import torch

import dtorch_core as dt
from dtorch_models._common.limits import COLDEST, HOTTEST

_MOST_STOPS, _LONGEST_STOP = 16, 256
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 1, math.inf),
    "temperature": (Real, 0, HOTTEST),
    "top_k": (Integral, 0, math.inf),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "repetition_penalty": (Real, 0.01, 100),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "seed": (Integral, -(2**63), 2**64 - 1),
    "logprobs": (Integral, 0, 20),
}
_OPTIONAL = ("max_tokens", "seed", "logprobs")


def check_number(name: str, value: object, kind: type, least: float, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most:  # type: ignore[operator]
        wanted = "an integer" if kind is Integral else "a number"
        span = f"from {least}" if most == math.inf else f"from {least} to {most}"
        raise dt.InputError(f"{name} must be {wanted} {span}, not {value!r:.40}")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The options of `Engine.submit`. A value out of range raises InputError.

    Args:
        max_tokens: The most tokens to add. None is as many as the context has room for.
        temperature: 0 is greedy.
        top_k: Sample among this many of the likeliest tokens. 0 is all.
        top_p: Sample among the fewest tokens that have this much probability.
        min_p: Leave out tokens with less than this share of the likeliest one's probability.
        repetition_penalty: As in transformers, for the tokens of the prompt and of the reply.
        presence_penalty: Taken from the logit of each token that the reply has.
        frequency_penalty: The same, for each time that it has it.
        logit_bias: What to add to the logits of some tokens, from -100 to 100.
        seed: Seeds the request's own generator. Without one, the system's randomness does.
        stop: Strings that end the reply, and are left out of it.
        logprobs: Give each token's log probability, and this many of the likeliest tokens in its place. They
            are the model's own, before any of these options act.
        ignore_eos: Go on past the model's end token.
    """

    max_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: Sequence[str] = ()
    logprobs: int | None = None
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        for name, allowed in _RANGES.items():
            if (value := getattr(self, name)) is not None or name not in _OPTIONAL:
                check_number(name, value, *allowed)
        for bias in self.logit_bias.values():
            check_number("a logit_bias", bias, Real, -100, 100)
        stops = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        if len(stops) > _MOST_STOPS or not all(type(x) is str and 0 < len(x) <= _LONGEST_STOP for x in stops):
            raise dt.InputError(f"stop takes up to {_MOST_STOPS} strings of 1 to {_LONGEST_STOP} characters")
        object.__setattr__(self, "stop", stops)
        object.__setattr__(self, "logit_bias", dict(self.logit_bias))


class Sampler:
    """Chooses one request's tokens. From the same seed it draws those of transformers' `generate()`."""

    def __init__(self, options: Sampling) -> None:
        self._options, self._greedy = options, options.temperature < COLDEST
        self._counts = bool(options.presence_penalty or options.frequency_penalty)
        adjusts = self._counts or options.logit_bias or options.repetition_penalty != 1
        self.needs_logits = bool(adjusts or not self._greedy or options.logprobs is not None)
        self._biased = torch.tensor(list(options.logit_bias), dtype=torch.int64, device="cpu")
        self._bias = torch.tensor(list(options.logit_bias.values()), dtype=torch.float32, device="cpu")
        self._generator = torch.Generator().manual_seed(int(options.seed or 0))

    def choose(self, logits: torch.Tensor, ids: list[int], prompt_length: int) -> int:
        """The token to follow `ids`, from float32 logits on the CPU."""
        options, scores = self._options, logits.index_add(0, self._biased, self._bias)
        if (penalty := options.repetition_penalty) != 1:
            seen = torch.tensor([token for token in set(ids) if token < len(scores)], dtype=torch.int64)
            scores[seen] = torch.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        if self._counts and len(ids) > prompt_length:
            seen, counts = torch.tensor(ids[prompt_length:]).unique(return_counts=True)
            scores[seen] -= counts * options.frequency_penalty + options.presence_penalty
        if not scores.max().isfinite():
            raise FloatingPointError("the model's logits are not finite: try a wider dtype")
        if self._greedy:
            return int(scores.argmax())
        scores /= options.temperature
        if 0 < options.top_k < len(scores):
            scores.masked_fill_(scores < scores.topk(options.top_k).values[-1], -math.inf)
        weights = scores.softmax(0).numpy()  # numpy masks and sorts one row several times faster
        floor = options.min_p * weights.max()
        if options.top_p < 1:
            # The tokens under this weight together have less than 1 - top_p, so they need no sorting.
            likely = np.sort(weights[weights >= min((1 - options.top_p) / len(weights), weights.max())])[::-1]
            last = int(likely.cumsum(dtype=float).searchsorted(options.top_p))
            floor = max(floor, likely[min(last, len(likely) - 1)])
        kept = torch.from_numpy(weights * (weights >= floor))
        if options.seed is not None:  # as transformers draws, which takes a random number for each token
            return int(torch.multinomial(kept, 1, generator=self._generator))
        totals = kept.cumsum(0, dtype=torch.float64)
        return int(torch.searchsorted(totals, random.SystemRandom().random() * float(totals[-1]), right=True))
