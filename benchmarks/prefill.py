"""A prompt of 512 tokens through SmolLM2-135M, up to the last token's logits, in float32 and in bfloat16."""

import time
from functools import partial
from typing import Any

import llama
import torch
from timing import Row, Timer, Timers, best, measure_apart, row, with_each_thread_count

import dtorch_models as dm
from models import OURS, PLAIN, load, random_tokens, tp_mesh

TOKENS, WORK = 512, "prefill"


def prefilling(model: Any, device: str) -> Timer:
    ids = random_tokens(TOKENS, device)

    def run() -> tuple[float, Any]:
        started = time.perf_counter()
        logits = model(ids, logits_to_keep=1).logits[0, 0].tolist()
        return (time.perf_counter() - started) * 1000, logits

    return run


def plain(device: str, dtype: torch.dtype) -> Timers:
    return with_each_thread_count({WORK: prefilling(load(device, dtype=dtype), device)}, device)


def dtorch(device: str, dtype: torch.dtype) -> Timers:
    return {WORK: prefilling(dm.parallelize(load(device, dtype=dtype), tp_mesh(device)), device)}


def check(kind: str, name: str, output: Any, expected: Any) -> tuple[bool, str]:
    """The error of the logits over the spread of plain float32's. llama.cpp's cache may be float16."""
    found, wanted = torch.tensor(output), torch.tensor(expected)
    error = float((found - wanted).norm() / (wanted - wanted.mean()).norm())
    allowed = 0.1 if kind == "bfloat16" else 0.01 if name.startswith(llama.NAME) else 1e-4
    return error <= allowed, f"logits off by {error:.1e} of their spread"


@torch.no_grad()
def run(device: str, rounds: int) -> list[Row]:
    _, expected = prefilling(load(device), device)()
    ids, rows = random_tokens(TOKENS, "cpu")[0].tolist(), []
    for kind in ("float32", "bfloat16"):
        dtype, work = getattr(torch, kind), f"Prefill of {TOKENS} tokens in {kind}"
        peer = llama.contenders(WORK, [kind], partial(llama.prefilling, ids)) if device == "cpu" else {}
        contenders = {PLAIN: (partial(plain, device, dtype),), OURS: (partial(dtorch, device, dtype),)} | peer
        options = {"check": partial(check, kind), "expected": expected, "settings_of": [PLAIN, llama.NAME]}
        times = measure_apart(contenders, rounds, **options)[WORK]
        rows.append(row(work, "ms", times, OURS, best(times, PLAIN), 1 / 1.5 if device == "cpu" else 1))
        rows += [row(work, "ms", times, OURS, best(times, name), 1) for name in peer]
    return rows
