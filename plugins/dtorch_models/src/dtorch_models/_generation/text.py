"""The text of one request, on the client: choosing tokens, stopping and streaming, as transformers does."""

from __future__ import annotations

import torch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation.streamers import BaseStreamer

from dtorch_models import _compat
from dtorch_models._dry_run.libraries import is_library
from dtorch_models._generation.inputs import plain, read


class Text:
    """A request's tokens, as plain `ids`. Any `scores` and `logits` have a tensor for each new token."""

    def __init__(
        self,
        ids: torch.Tensor,
        processors: LogitsProcessorList,
        criteria: StoppingCriteriaList,
        config: GenerationConfig,
        streamer: BaseStreamer | None,
    ) -> None:
        self.ids, self.finished = plain(ids), False
        reports = config.return_dict_in_generate
        self.scores: tuple[torch.Tensor, ...] | None = () if reports and config.output_scores else None
        self.logits: tuple[torch.Tensor, ...] | None = () if reports and config.output_logits else None
        self._processors, self._criteria, self._streamer = processors, criteria, streamer
        self._samples, self._pad = config.do_sample, _compat.pad_token(config)
        self._pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        # The user's own callback may change the model, which steps that ran ahead would have missed.
        self.may_run_ahead = all(map(is_library, filter(None, [*criteria, streamer])))
        self._ended: torch.Tensor | None = None  # by row, once any has

    def move(self, device: torch.device) -> None:
        """Go on with the text on another device."""
        self.ids = self.ids.to(device)
        self._ended, self._pad = (x if x is None else x.to(device) for x in (self._ended, self._pad))

    def choose(self, logits: torch.Tensor) -> None:
        """Add the token that these logits, of shape [rows, vocabulary], give."""
        logits = read(logits, self.ids.device).float()
        scores = self._processors(self.ids, logits)  # type: ignore[arg-type]
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        if self._samples:
            self.append(plain(torch.multinomial(scores.softmax(-1), 1)))
        else:
            self.append(plain(scores.argmax(-1, keepdim=True)))

    def append(self, tokens: torch.Tensor) -> None:
        """Add a token to each row. `tokens` has the shape [rows, 1]."""
        if self._ended is not None and self._pads:
            tokens = torch.where(self._ended[:, None], self._pad.to(tokens.device), tokens)
        self.ids = torch.cat([self.ids, tokens], 1)
        ended = plain(self._criteria(self.ids, self.scores))
        if ended.any():
            self._ended = ended.bool() if self._ended is None else self._ended | ended.bool()
            self.finished = bool(self._ended.all())
        if self._streamer is not None:
            self._streamer.put(tokens[:, 0].cpu())
