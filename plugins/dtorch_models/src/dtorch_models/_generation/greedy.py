"""Choosing the likeliest token on the devices, so that they can run many steps without the client."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from transformers.generation import logits_process as processors

import dtorch_core as dt
from dtorch_models._generation.inputs import read

_BLOCK = 256
_FOR_EVER = torch.iinfo(torch.int32).max


def argmax(scores: torch.Tensor) -> torch.Tensor:
    """`scores.argmax(1, keepdim=True)`, ties and NaN included, several times faster on a CPU.

    torch's `amax` uses vector instructions and its `argmax` does not, so that sees only blocks' maxima and
    then one block.
    """
    rows, width = scores.shape
    if width % _BLOCK:
        scores = torch.nn.functional.pad(scores, (0, -width % _BLOCK), value=-math.inf)
    blocks = scores.reshape(rows, -1, _BLOCK)
    best = blocks.amax(2).argmax(1, keepdim=True)
    block = blocks.gather(1, best.unsqueeze(2).expand(rows, 1, _BLOCK))
    return block.argmax(2).add(best, alpha=_BLOCK)


@dataclass(frozen=True)
class Rules:
    """What a request's logits processors do to a greedy choice.

    Each of `bans` forbids some tokens while the text is shorter than a length. `penalty` is for repetition.
    """

    bans: tuple[tuple[torch.Tensor, int], ...]
    penalty: float | None

    @classmethod
    def of(cls, given: processors.LogitsProcessorList, length: int) -> Rules | None:
        """The Rules for a text of `length` tokens or more. None if some processor must run on the client."""
        bans, penalty = [], None
        for each in given:
            if type(each) is processors.MinLengthLogitsProcessor:
                bans.append((each.eos_token_id, each.min_length))
            elif type(each) is processors.MinNewTokensLengthLogitsProcessor:
                bans.append((each.eos_token_id, each.prompt_length_to_skip + each.min_new_tokens))
            elif type(each) is processors.SuppressTokensLogitsProcessor:
                bans.append((each.suppress_tokens, _FOR_EVER))
            elif type(each) is processors.RepetitionPenaltyLogitsProcessor and penalty is None:
                if each.prompt_ignore_length is not None:
                    return None
                penalty = each.penalty
            elif (
                type(each) is not processors.SuppressTokensAtBeginLogitsProcessor
                or each.begin_index >= length
            ):
                return None
        return cls(tuple([(tokens, until) for tokens, until in bans if until > length]), penalty)


class Chooser:
    """The state that Rules need, replicated on the mesh of the logits. `history` has the tokens chosen."""

    def __init__(self, rows: int, vocabulary: int, capacity: int, mesh: dt.DeviceMesh) -> None:
        self.history = dt.zeros(rows, capacity, dtype=torch.int64, device_mesh=mesh)
        self._steps = dt.zeros(1, dtype=torch.int64, device_mesh=mesh)
        self._banned_steps = dt.zeros(vocabulary, dtype=torch.int32, device_mesh=mesh)
        self._seen = dt.zeros(rows, vocabulary, dtype=torch.bool, device_mesh=mesh)

    def load(self, rules: Rules, text: torch.Tensor) -> None:
        """Start `history` anew, after this plain text."""
        self._steps.zero_()
        rows, vocabulary = self._seen.shape
        if rules.bans:
            steps = torch.zeros(vocabulary, dtype=torch.int32, device=text.device)
            for tokens, until in sorted(rules.bans, key=lambda ban: ban[1]):
                known = tokens[(tokens >= 0) & (tokens < vocabulary)].to(text.device, torch.int64)
                steps[known] = min(until, _FOR_EVER) - text.shape[1]
            self._banned_steps.copy_(steps)
        if rules.penalty is not None:
            seen = torch.zeros(rows, vocabulary + 1, dtype=torch.bool, device=text.device)
            self._seen.copy_(seen.scatter_(1, text.clamp(max=vocabulary).long(), True)[:, :vocabulary])

    def chosen(self, first: int, count: int, device: torch.device) -> torch.Tensor:
        """Wait for the tokens of `count` steps, from step `first` on."""
        if self.history.device_mesh.device_type == "cpu":  # reading all costs less than inferring a new slice
            return read(self.history, device)[:, first : first + count]
        return read(self.history.narrow(1, first, count), device)

    def choose(self, logits: torch.Tensor, bans: bool, penalty: float | None) -> torch.Tensor:
        scores = logits.float()
        if penalty is not None:
            scores = torch.where(
                self._seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores
            )
        if bans:
            scores = scores.masked_fill(self._banned_steps > self._steps.int(), -math.inf)
        tokens = argmax(scores)
        if penalty is not None:
            self._seen.scatter_(1, tokens, True)
        self.history.index_copy_(1, self._steps, tokens)
        self._steps.add_(1)
        return tokens
