"""Decoding in float32 on a model from `dm.parallelize`: its own `generate()`, and a user's loop."""

import time
from functools import partial
from typing import Any

import products
import torch
from timing import Row, Timer, Timers, best, measure_apart, row, wait_for, with_each_thread_count

import dtorch_models as dm
from models import (
    A_TOKEN,
    GPT2,
    NEW_TOKENS,
    OURS,
    PLAIN,
    PROMPT_TOKENS,
    SMOL,
    generating,
    load,
    random_tokens,
    tp_mesh,
)

GREEDY, SAMPLED, BATCH = "`generate()`", "`generate()`, sampled", "`generate()`, a batch of 4"
LOOP, OTHER_MODEL = "A user's own decode loop", "`generate()`, GPT-2"
CLIENT = "client time"


def own_loop(model: Any, prompt: torch.Tensor) -> Timer:
    def run() -> tuple[float, Any]:
        started, ids, cache, tokens = time.perf_counter(), prompt, None, []
        for _ in range(NEW_TOKENS):
            output = model(ids, past_key_values=cache, use_cache=True)
            ids, cache = output.logits[:, -1].argmax(-1, keepdim=True), output.past_key_values
            tokens.append(ids.item())
        return (time.perf_counter() - started) * 1000 / NEW_TOKENS, tokens

    return run


def client_time(model: Any, ids: torch.Tensor) -> Timer:
    """The calling thread's CPU time for a step. A shorter call is subtracted, to leave the prompt out."""
    few = NEW_TOKENS // 4

    def cpu_seconds(tokens: int) -> float:
        started = time.thread_time()
        generating(model.generate, ids, tokens)()
        return time.thread_time() - started

    return lambda: ((cpu_seconds(NEW_TOKENS) - cpu_seconds(few)) * 1000 / (NEW_TOKENS - few), None)


def works(model: Any, name: str, device: str) -> dict[str, Timer]:
    ids = random_tokens(PROMPT_TOKENS, device)
    if name == GPT2:
        return {OTHER_MODEL: generating(model.generate, ids)}
    return {
        GREEDY: generating(model.generate, ids),
        SAMPLED: generating(model.generate, ids, do_sample=True),
        BATCH: generating(model.generate, random_tokens(PROMPT_TOKENS, device, batch=4)),
        LOOP: own_loop(model, ids),
    }


def plain(device: str, name: str) -> Timers:
    return with_each_thread_count(works(load(device, name), name, device), device)


def dtorch(device: str, name: str) -> Timers:
    model = dm.parallelize(load(device, name), tp_mesh(device))
    timers: Timers = {**works(model, name, device)}
    if GREEDY in timers:
        timers[GREEDY, CLIENT] = client_time(model, random_tokens(PROMPT_TOKENS, device))
    return timers


def reading_weights(device: str) -> Timers:
    """The limit on a GPU."""
    weights = torch.cat([p.flatten() for p in load(device).parameters()])

    def run() -> tuple[float, Any]:
        started = time.perf_counter()
        weights.sum()
        wait_for(device)
        return (time.perf_counter() - started) * 1000, None

    return {GREEDY: run}


def run(device: str, rounds: int) -> list[Row]:
    if device == "cpu":
        limit = products.contenders(GREEDY, ["float32"])
    else:
        limit = {"reading the weights once": (partial(reading_weights, device),)}
    times = {}
    for name, others in ((SMOL, limit), (GPT2, {})):
        contenders = {PLAIN: (partial(plain, device, name),), OURS: (partial(dtorch, device, name),)}
        times |= measure_apart(contenders | others, rounds, settings_of=[PLAIN], warm_ups=1)
    speedups = {GREEDY: 2.5 if device == "cpu" else 2, SAMPLED: 2, BATCH: 2, OTHER_MODEL: 1.5, LOOP: 1}
    rows = [
        row(work, A_TOKEN, times[work], OURS, best(times[work], PLAIN), 1 / speedup)
        for work, speedup in speedups.items()
    ]
    greedy = times[GREEDY]
    return [*rows, row(f"{GREEDY}, {CLIENT}", A_TOKEN, greedy, f"{OURS}, {CLIENT}", best(greedy, PLAIN), 0.1)]
