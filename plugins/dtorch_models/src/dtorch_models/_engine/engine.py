"""`Engine`: the queue of requests, and the thread that serves it."""

from __future__ import annotations

import atexit
import dataclasses
import math
import queue
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from numbers import Integral
from typing import Any, Self

import torch
from torch import nn

import dtorch_core as dt
from dtorch_core import extend
from dtorch_models._engine import unpaged
from dtorch_models._engine.detokenizer import Detokenizer
from dtorch_models._engine.reply import Reply, Sequence
from dtorch_models._engine.runner import Runner
from dtorch_models._engine.sampling import Sampling, check_number
from dtorch_models._engine.scheduler import Scheduler
from dtorch_models._generation.attention import PAGE
from dtorch_models._generation.install import generating_parts
from dtorch_models._generation.refusal import Uncapturable
from dtorch_models._generation.steps import position_limit

_USUAL_CONTEXT = 8192  # for a model that names no limit
_CHECKPOINT_OPTIONS = ("top_k", "top_p", "min_p", "repetition_penalty")


class Engine:
    """Generates for many requests at once, on a thread of its own. Any thread may submit.

    Making one allocates its cache and records its steps. Close it, or use it in a `with` block. The model
    must not change meanwhile, since the cache keeps what it computed for earlier prompts.

    Args:
        model: A model from `parallelize` or `from_pretrained` that can generate.
        tokenizer: Its tokenizer. Without one, prompts are lists of tokens and replies have no text.
        max_batch: The most requests that run at once.
        max_queue: The most that may wait besides.
        cache_tokens: The tokens that the cache holds, on each replica. By default what fits in 1 GiB, or in
            half the weights' size if that is more.
        chunk: The tokens of prompts in one step. By default 64 on CPUs and 512 on GPUs.
        compile: As for `dt.capture`.

    Attributes:
        context: The most tokens of a prompt and its reply together.
        unpaged: Why the model's cache cannot be paged, or None if it is.
        error: What has stopped the engine, such as a dead worker, or None.
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any = None,
        *,
        max_batch: int = 16,
        max_queue: int = 256,
        cache_tokens: int | None = None,
        chunk: int | None = None,
        compile: bool = True,
    ) -> None:
        parts = generating_parts(model) if isinstance(model, nn.Module) else []
        weights = [x for part in parts[:1] for x in part.parameters() if isinstance(x, dt.Tensor)]
        if not weights or parts[0].main_input_name != "input_ids":
            raise dt.InputError(
                f"expected a parallelized model that continues text, not a {type(model).__name__}"
            )
        self._meshes = list(dict.fromkeys(x.device_mesh for x in weights))
        if chunk is None:
            chunk = 64 if self._meshes[0].device_type == "cpu" else 512
        check_number("max_batch", max_batch, Integral, 1, 1024)
        check_number("max_queue", max_queue, Integral, 0, math.inf)
        check_number("chunk", chunk, Integral, 1, 8192)
        if cache_tokens is not None:
            check_number("cache_tokens", cache_tokens, Integral, 2, math.inf)
        self.model: Any = model
        self.tokenizer, self._decoder = tokenizer, parts[0]
        self._max_batch, self._max_open, self._compile = max_batch, max_batch + max_queue, compile
        self._vocabulary = self._decoder.get_input_embeddings().weight.shape[0]
        limit = position_limit(self._decoder.config)
        self.context = min(filter(None, (limit, cache_tokens)), default=_USUAL_CONTEXT)
        config = self._decoder.generation_config
        self._defaults = Sampling(
            **{k: v for k in _CHECKPOINT_OPTIONS if (v := getattr(config, k)) is not None}
        )
        ends = config.eos_token_id
        self._ends = frozenset([] if ends is None else [ends] if isinstance(ends, int) else ends)

        self.unpaged: str | None = None
        self.error: BaseException | None = None
        self._changed, self._closed = extend.Monitor(), False
        self._arrived: deque[Sequence] = deque()
        self._open: set[Sequence] = set()
        self._totals: Counter[str] = Counter()
        self._scheduler: Scheduler | None = None
        ready: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._serve, args=(ready, chunk, cache_tokens), name="dtorch-engine", daemon=True
        )
        self._thread.start()
        atexit.register(self.close)
        try:
            ready.result()
        except BaseException:
            self.close()
            raise
        if self.unpaged is not None:
            dt.note_fallback("Engine", f"each request runs by itself, since {self.unpaged}")

    def submit(
        self, prompt: str | Iterable[int], *, listener: Callable[[Reply], Any] | None = None, **options: Any
    ) -> Reply:
        """Queue a request, and return at once.

        Args:
            prompt: A text, to which no chat template is applied, or tokens.
            listener: Called with the reply, on the engine's thread, when it has new tokens or has ended.
            **options: Those of `Sampling`. The defaults of `top_k`, `top_p`, `min_p` and `repetition_penalty`
                are the model's generation config's.

        Raises:
            InputError: The prompt or an option is bad, or the two need more than the context.
            queue.Full: Too many requests are open.
            DTorchError: The engine is closed, or has failed.
        """
        sampling = dataclasses.replace(self._defaults, **options)
        if self.tokenizer is None and (isinstance(prompt, str) or sampling.stop):
            raise dt.InputError("a text or a stop string needs an Engine with a tokenizer")
        ids = self.tokenizer(prompt, verbose=False)["input_ids"] if isinstance(prompt, str) else prompt
        ids = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        longest = self._check(ids, sampling)
        before = [] if self._decoder.config.is_encoder_decoder else ids
        detokenizer = None if self.tokenizer is None else Detokenizer(self.tokenizer, before, sampling.stop)
        ends = () if sampling.ignore_eos else self._ends
        sequence = Sequence(ids, sampling, longest, ends, detokenizer, listener)
        with self._changed.lock:
            if self.error is not None or self._closed:
                raise dt.DTorchError(f"the engine has stopped: {self.error or 'it is closed'}")
            if len(self._open) >= self._max_open:
                self._drop_cancelled()
            if len(self._open) >= self._max_open:
                raise queue.Full(f"{len(self._open)} requests are open, which is the most")
            self._open.add(sequence)
            self._arrived.append(sequence)
            self._changed.notify()
        return sequence.reply

    def _check(self, ids: list[int], sampling: Sampling) -> int:
        """The length that a request's text may reach."""
        if not ids:
            raise dt.InputError("the prompt has no tokens: it is empty, or the model has no tokenizer files")
        if len(ids) >= self.context:
            raise dt.InputError(
                f"the prompt has {len(ids)} tokens, and the model takes fewer than {self.context}"
            )
        if len(ids) + (sampling.max_tokens or 0) > self.context:
            raise dt.InputError(
                f"the prompt's {len(ids)} tokens and max_tokens={sampling.max_tokens} are more than "
                f"the context of {self.context}"
            )
        for token in (*ids, *sampling.logit_bias):
            if type(token) is not int or not 0 <= token < self._vocabulary:
                raise dt.InputError(
                    f"a token is an integer from 0 to {self._vocabulary - 1}, not {token!r:.40}"
                )
        return len(ids) + int(sampling.max_tokens) if sampling.max_tokens else self.context

    def stats(self) -> dict[str, int]:
        """The requests that are `running` and `waiting`, and the tokens of `cache_used` and `cache_size`.

        The rest are totals so far: `steps`, `preemptions`, and over the requests that have ended,
        `prompt_tokens`, `cached_tokens`, `generated_tokens` and the count of each finish reason.
        """
        names = "prompt_tokens", "cached_tokens", "generated_tokens", "stop", "length", "cancelled", "error"
        scheduler = self._scheduler
        replicas = scheduler.replicas if scheduler else []
        with self._changed.lock:
            running = len(scheduler.running) if scheduler else len(self._open) - len(self._arrived)
            return {name: self._totals[name] for name in names} | {
                "running": min(running, len(self._open)),
                "waiting": max(len(self._open) - running, 0),
                "cache_used": sum(pages.count - len(pages.free) for pages in replicas) * PAGE,
                "cache_size": sum(pages.count for pages in replicas) * PAGE,
                "steps": scheduler.runner.steps if scheduler else 0,
                "preemptions": scheduler.preemptions if scheduler else 0,
            }

    def is_healthy(self) -> bool:
        """Whether it takes requests and every device answers. If one does not, the engine stops."""
        if self.error is None and not self._closed:
            try:
                for mesh in self._meshes:
                    dt.zeros(1, device_mesh=mesh).local_tensors()
            except dt.DTorchError as error:
                self._stop(error)
        return self.error is None and not self._closed

    def close(self) -> None:
        """Cancel the open requests, wait for the engine's thread, and free the cache."""
        atexit.unregister(self.close)
        self._stop(None)
        if self._thread is not threading.current_thread():
            self._thread.join()
        self._scheduler = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stop(self, error: BaseException | None) -> None:
        with self._changed.lock:
            self._closed, self.error = True, self.error or error
            for sequence in self._open:
                sequence.reply.cancel() if error is None else sequence.fail(error)
            self._changed.notify()

    def _drop_cancelled(self) -> None:
        """Under the lock: make room in the queue, where a cancelled request might stay until its turn."""
        for sequence in [x for x in self._arrived if x.has_ended()]:
            self._arrived.remove(sequence)
            self._announce(sequence)

    def _announce(self, sequence: Sequence) -> None:
        if sequence.reason is not None:
            reply = sequence.reply
            with self._changed.lock:
                self._open.remove(sequence)
                self._totals[sequence.reason] += 1
                self._totals.update(
                    prompt_tokens=len(reply.prompt),
                    cached_tokens=reply.cached_tokens,
                    generated_tokens=len(reply.tokens),
                )
        sequence.announce()

    def _prepare(self, chunk: int, cache_tokens: int | None) -> Scheduler | None:
        try:
            runner = Runner(self.model, self._decoder, self._meshes[0], chunk, self._compile)
            pages = runner.prepare(self._max_batch, self.context, cache_tokens)
        except dt.WorkerError:
            raise
        except dt.CaptureError:
            self.unpaged = "its step reads a value, or draws random numbers"
            return None
        except Exception as error:  # `generate()` will raise any error that is really the model's
            self.unpaged = str(error) if isinstance(error, Uncapturable) else f"its step failed ({error!r})"
            return None
        self.context = min(self.context, pages * PAGE)
        return Scheduler(runner, pages, self._max_batch)

    @torch.no_grad()
    def _serve(self, ready: Future[None], chunk: int, cache_tokens: int | None) -> None:
        """The engine's thread. It records the steps itself, since a recording guards thread-local state."""
        try:
            scheduler = self._scheduler = self._prepare(chunk, cache_tokens)
        except BaseException as error:
            return ready.set_exception(error)
        ready.set_result(None)
        try:
            while self._changed.wait_for(lambda: self._open or self._closed):
                with self._changed.lock:
                    if self._closed and not self._open:
                        return
                    count = len(self._arrived) if scheduler else min(len(self._arrived), 1)
                    taken = [self._arrived.popleft() for _ in range(count)]
                for sequence in scheduler.step(taken) if scheduler else map(self._run_alone, taken):
                    self._announce(sequence)
        except BaseException as error:  # a failed step leaves its error in the cache
            self._stop(error)
            for sequence in [x for x in list(self._open) if x.has_ended()]:
                self._announce(sequence)

    def _run_alone(self, sequence: Sequence) -> Sequence:
        """Requests cannot take turns, since a model may keep state in its modules, as dynamic RoPE does."""
        try:
            if not sequence.has_ended():
                unpaged.generate(self.model, sequence, self._compile)
        except Exception as error:
            sequence.fail(error)
            sequence.has_ended()
            self.is_healthy()
        return sequence
