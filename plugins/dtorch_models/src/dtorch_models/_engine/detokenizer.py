"""Turning tokens into text as they come, up to a stop string."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

_CONTEXT = 4  # tokens of the prompt, which tell a tokenizer whether the reply starts with a space
_LONGEST_WAIT = 16  # tokens that end inside a character, after which the text is taken to be invalid


class Detokenizer:
    """It holds back part of a character, and text that may turn out to start a stop string."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._known = list(prompt[-_CONTEXT:])
        self._new: list[int] = []
        self._held = ""
        self.stopped = False

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def add(self, token: int | None, is_last: bool) -> str:
        """The text that this token lets out. None is a token with no text."""
        self._new += [] if token is None else [token]
        before, after = self._decode(self._known), self._decode(self._known + self._new)
        new = after[len(before) :] if after.startswith(before) else self._decode(self._new)
        text = self._held
        if is_last or not new.endswith("\ufffd") or len(self._new) >= _LONGEST_WAIT:
            text += new
            self._known, self._new = self._new if new else self._known, []
        # The stop string that ends first, so that it does not matter how the text is cut into tokens.
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)[1]]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        cut = len(text) if is_last else next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]
