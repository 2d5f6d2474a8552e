"""Serving a request by the model's own `generate()`, for models whose cache cannot be paged."""

from __future__ import annotations

import math
from typing import Any

import torch

from dtorch_models._engine.reply import Sequence
from dtorch_models._generation.inputs import read
from dtorch_models._generation.reserving import CapturedGenerate

_CPU = torch.device("cpu")


class _Callbacks:
    """A logits processor that leaves only the Sequence's choice, and a criterion that reports each token."""

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence

    def choose(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._sequence.add(read(scores, _CPU)[0].float())
        forced = torch.full(scores.shape, -math.inf)
        forced[0, min(self._sequence.ids[-1], scores.shape[1] - 1)] = 0
        return forced.to(scores.device)

    def has_ended(self, ids: torch.Tensor, scores: object, **options: object) -> torch.Tensor:
        sequence = self._sequence
        if not sequence.sampler.needs_logits:
            sequence.add(int(ids[0, -1]))
        if not sequence.has_ended():
            sequence.announce()
        return torch.tensor([sequence.reason is not None], device=ids.device)


def generate(model: Any, sequence: Sequence, compile: bool) -> None:
    """Run a request to its end, which is left to announce."""
    callbacks, ids = _Callbacks(sequence), torch.tensor([sequence.ids], device=model.device)
    options: dict[str, Any] = {"eos_token_id": None} if sequence.options.ignore_eos else {}
    CapturedGenerate(model, compile=compile)(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=sequence.room,
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        repetition_penalty=1.0,
        pad_token_id=model.generation_config.pad_token_id or 0,  # one row needs none
        logits_processor=[callbacks.choose] if sequence.sampler.needs_logits else [],
        stopping_criteria=[callbacks.has_ended],
        **options,
    )
    if not sequence.has_ended():  # a criterion of the model's own has ended it
        sequence.reason = "stop"
