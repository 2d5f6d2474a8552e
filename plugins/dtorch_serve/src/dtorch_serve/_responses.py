"""Replies in OpenAI's forms, whole or as chunks of a stream."""

from __future__ import annotations

import time
import uuid
from collections import Counter
from typing import Any

import dtorch_models as dm

Json = dict[str, Any]

_UNLIKELY = -9999.0  # OpenAI's figure for a probability of 0, since JSON has no infinity


def _number(logprob: float | None) -> float:
    return logprob if logprob is not None and logprob > _UNLIKELY else _UNLIKELY


class Answer:
    """The response to one request for completions. `replies` are its choices, `n` for each prompt."""

    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, tokenizer: Any, replies: list[dm.Reply], n: int) -> None:
        self.replies, self._tokenizer, self._n = replies, tokenizer, n
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
        self._offsets: Counter[int] = Counter()

    def whole(self) -> Json:
        choices = [self._choice(k, x.tokens, x.finish_reason, False) for k, x in enumerate(self.replies)]
        return self._head | {"object": self.kind, "choices": choices, "usage": self._usage()}

    def opening(self) -> list[Json]:
        return []

    def chunk(self, index: int, tokens: list[dm.Token], reason: str | None) -> Json:
        return self._chunk([self._choice(index, tokens, reason, True)])

    def usage_chunk(self) -> Json:
        return self._chunk([]) | {"usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        return self._head | {"object": self.chunk_kind, "choices": choices}

    def _usage(self) -> Json:
        firsts, new = self.replies[:: self._n], sum(len(reply.tokens) for reply in self.replies)
        prompt = sum(len(reply.prompt) for reply in firsts)
        details = {"prompt_tokens_details": {"cached_tokens": sum(reply.cached_tokens for reply in firsts)}}
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new} | details

    def _choice(self, index: int, tokens: list[dm.Token], reason: str | None, is_chunk: bool) -> Json:
        logprobs = self._logprobs(index, tokens) if tokens and tokens[0].logprob is not None else None
        text = self._text("".join(token.text for token in tokens), is_chunk)
        return {"index": index, **text, "logprobs": logprobs, "finish_reason": reason}

    def _text(self, text: str, is_chunk: bool) -> Json:
        return {"text": text}

    def _spelling(self, token: int) -> str:
        """One token's text. Some tokenizers would drop its leading space if nothing came before it."""
        decode = self._tokenizer.decode
        text = decode([*self._anchor, token], clean_up_tokenization_spaces=False)
        return str(text.removeprefix(decode(self._anchor)))

    def _logprobs(self, index: int, tokens: list[dm.Token]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token.text)
        return {
            "tokens": [self._spelling(token.id) for token in tokens],
            "token_logprobs": [_number(token.logprob) for token in tokens],
            "top_logprobs": [
                {self._spelling(k): _number(value) for k, value in (*x.likeliest, (x.id, x.logprob))}
                for x in tokens
            ],
            "text_offset": offsets,
        }


class ChatAnswer(Answer):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> list[Json]:
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk([{"index": index} | role]) for index in range(len(self.replies))]

    def _text(self, text: str, is_chunk: bool) -> Json:
        return (
            {"delta": {"content": text}} if is_chunk else {"message": {"role": "assistant", "content": text}}
        )

    def _entry(self, token: int, logprob: float | None) -> Json:
        text = self._spelling(token)
        spelt = None if "\ufffd" in text else list(text.encode())  # part of a character has no text
        return {"token": text, "logprob": _number(logprob), "bytes": spelt}

    def _logprobs(self, index: int, tokens: list[dm.Token]) -> Json:
        return {
            "content": [
                self._entry(x.id, x.logprob) | {"top_logprobs": [self._entry(*each) for each in x.likeliest]}
                for x in tokens
            ]
        }
