"""One HTTP request's replies, from the engine's thread to the client."""

from __future__ import annotations

import asyncio
import json
import queue
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from fastapi import Request

import dtorch_core as dt
import dtorch_models as dm
from dtorch_serve._errors import ApiError
from dtorch_serve._requests import Generation
from dtorch_serve._responses import Answer, Json


def _events(chunks: list[Json]) -> str:
    return "".join(f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n" for chunk in chunks)


class Exchange:
    """The replies that one request has asked for. They are cancelled when its client leaves."""

    def __init__(self, engine: dm.Engine, on_first_token: Callable[[float], None]) -> None:
        self._engine, self._on_first_token, self._started = engine, on_first_token, time.perf_counter()
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        self._streams = self._has_token = False
        self.replies: list[dm.Reply] = []

    def submit(self, body: Generation) -> None:
        """Queue all the choices, or none. Tokenizing takes a while, so this runs on another thread."""
        self._streams = body.stream
        try:
            sampling = body.sampling(self._engine)
            for prompt in body.prompts(self._engine):
                for k in range(body.n):
                    seed = {"seed": (body.seed + k) % 2**64} if k and body.seed is not None else {}
                    self.replies.append(self._engine.submit(prompt, listener=self._listen, **sampling | seed))
        except queue.Full:
            self.cancel()
            raise ApiError(429, "The queue is full. Try again later.", "rate_limit_exceeded") from None
        except dt.InputError as error:
            self.cancel()
            raise ApiError(400, str(error)) from None
        except dt.DTorchError:
            raise ApiError(503, "The model's devices have stopped.") from None

    def cancel(self) -> None:
        for reply in self.replies:
            reply.cancel()

    async def watch(self, request: Request) -> None:
        """Cancel once the connection is closed, or the response is complete."""
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            self.cancel()

    def _listen(self, reply: dm.Reply) -> None:
        if reply.tokens and not self._has_token:
            self._has_token = True
            self._on_first_token(reply.tokens[0].time - self._started)
        if self._streams or reply.finish_reason is not None:
            with suppress(RuntimeError):  # the server has stopped
                self._loop.call_soon_threadsafe(self._changed.set)

    async def _finish_reasons(self) -> list[str | None]:
        """Wait for news. A reply's tokens are all there once it has a reason."""
        await self._changed.wait()
        self._changed.clear()
        reasons: list[str | None] = [reply.finish_reason for reply in self.replies]
        if self._engine.error is not None and "error" in reasons:
            raise ApiError(503, "The model's devices have stopped.")
        for reply in self.replies:
            if reply.error is not None:
                raise ApiError(500, f"The request failed: {reply.error}")
        if "cancelled" in reasons:
            raise ApiError(503, "The request was cancelled.")
        return reasons

    async def finish(self) -> None:
        while None in await self._finish_reasons():
            pass

    async def stream(self, answer: Answer, with_usage: bool) -> AsyncIterator[str]:
        """Server-sent events: one for each token, and one for each choice's end."""
        sent, unfinished = [0] * len(self.replies), list(range(len(self.replies)))
        yield _events(answer.opening())
        try:
            while unfinished:
                reasons, chunks = await self._finish_reasons(), []
                for index in unfinished[:]:
                    tokens = self.replies[index].tokens[sent[index] :]
                    sent[index] += len(tokens)
                    chunks += [answer.chunk(index, [token], None) for token in tokens]
                    if reasons[index] is not None:
                        chunks.append(answer.chunk(index, [], reasons[index]))
                        unfinished.remove(index)
                yield _events(chunks)
        except ApiError as error:
            yield _events([error.body])
        else:
            yield _events([answer.usage_chunk()] if with_usage else []) + "data: [DONE]\n\n"
