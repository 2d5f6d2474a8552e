"""llama.cpp as a peer, through the C API of llama-cpp-python, on as many threads as torch takes."""

import ctypes
import logging
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timing import Timers

from models import SMOL

NAME = "llama.cpp"
CONTEXT = 512
SETTINGS = {
    "flash attention": (True, "F16"),
    "no flash attention": (False, "F16"),
    "flash attention, float32 cache": (True, "F32"),
}


class Context:
    """The cache of one sequence or of several, on a loaded model."""

    def __init__(self, api: Any, model: Any, flash: bool, cache_type: str, sequences: int) -> None:
        options = api.llama_context_default_params()
        options.n_ctx = options.n_batch = options.n_ubatch = CONTEXT
        options.n_ctx, options.n_seq_max = CONTEXT * sequences, sequences
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.flash_attn_type = (
            api.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        options.type_k = options.type_v = getattr(api, f"GGML_TYPE_{cache_type}")
        self.api, self.context = api, api.llama_init_from_model(model, options)
        if not self.context:
            raise RuntimeError("llama.cpp could not create a context")
        self.vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def clear(self) -> None:
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)

    def logits_after(self, tokens: list[int]) -> np.ndarray:
        """Append the tokens. The result is valid until the next call."""
        array = (ctypes.c_int32 * len(tokens))(*tokens)
        if code := self.api.llama_decode(self.context, self.api.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError(f"llama_decode returned {code}")
        return np.ctypeslib.as_array(self.api.llama_get_logits_ith(self.context, -1), (self.vocabulary,))

    def logits_of_each(self, texts: list[list[int]], start: int) -> np.ndarray:
        """Append a text to each sequence, which all have `start` tokens. Gives the last logits of each."""
        entries = [(row, k, token) for row, text in enumerate(texts) for k, token in enumerate(text)]
        batch = self.api.llama_batch_init(len(entries), 0, 1)
        batch.n_tokens = len(entries)
        for at, (row, k, token) in enumerate(entries):
            batch.token[at], batch.pos[at], batch.logits[at] = token, start + k, k == len(texts[row]) - 1
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, row
        code = self.api.llama_decode(self.context, batch)
        self.api.llama_batch_free(batch)
        if code:
            raise RuntimeError(f"llama_decode returned {code}")
        return np.ctypeslib.as_array(self.api.llama_get_logits(self.context), (len(texts), self.vocabulary))

    def all_logits(self, tokens: list[int]) -> np.ndarray:
        """The logits after each token of a new sequence. They are valid until the next call."""
        self.clear()
        array = (ctypes.c_int32 * len(tokens))(*tokens)
        batch = self.api.llama_batch_get_one(array, len(tokens))
        batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        if code := self.api.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {code}")
        return np.ctypeslib.as_array(self.api.llama_get_logits(self.context), (len(tokens), self.vocabulary))


def decoding(prompt: list[int], text: list[int], context: Context) -> tuple[float, Any]:
    """Milliseconds a token after the first, and the greedy choice at each step.

    It is fed `text`, not its own choices, so that one rounding does not change every later token.
    """
    context.clear()
    chosen = [int(context.logits_after(prompt).argmax())]
    started = time.perf_counter()
    chosen += [int(context.logits_after([token]).argmax()) for token in text[:-1]]
    return (time.perf_counter() - started) * 1000 / (len(text) - 1), [chosen]


def prefilling(prompt: list[int], context: Context) -> tuple[float, Any]:
    context.clear()
    started = time.perf_counter()
    logits = context.logits_after(prompt).tolist()
    return (time.perf_counter() - started) * 1000, logits


def contexts(file: Path, sequences: int = 1) -> dict[str, Context]:
    """The model of a file, with each of the settings."""
    import llama_cpp as api

    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL + 1)
    api.llama_backend_init()
    options = api.llama_model_default_params()
    options.n_gpu_layers = 0
    if not (model := api.llama_model_load_from_file(bytes(file), options)):
        raise RuntimeError(f"llama.cpp could not load {file}")
    return {name: Context(api, model, *setting, sequences) for name, setting in SETTINGS.items()}


def _timers(work: str, file: Path, run: Callable[[Context], tuple[float, Any]]) -> Timers:
    return {(work, name): partial(run, context) for name, context in contexts(file).items()}


def files(work: str, kinds: list[str]) -> dict[str, Path]:
    """SmolLM2 with weights of each kind. Empty if llama.cpp is not installed."""
    if not (find_spec("llama_cpp") and find_spec("gguf")):
        print(f"Skipped {NAME} in {work}: llama-cpp-python or gguf is not installed\n")
        return {}
    from to_gguf import converted

    return {kind: converted(SMOL, kind) for kind in kinds}


def contenders(
    work: str, kinds: list[str], run: Callable[[Context], tuple[float, Any]]
) -> dict[str, tuple[Any, ...]]:
    """Those of `files`, for `measure_apart`."""
    return {
        f"{NAME} {kind}": (partial(_timers, work, file, run),) for kind, file in files(work, kinds).items()
    }
