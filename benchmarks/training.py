"""One training step of a small Llama on tp=2, beside plain torch: forward, backward and AdamW.

The model is 4 layers of SmolLM2-135M's size with random weights, and the batch 4 rows of 128 tokens.
Each contender takes the same steps from the same weights, and their losses must agree at every step.
"""

import time
from functools import partial
from typing import Any

import torch
import transformers
from timing import Row, Timers, best, measure_apart, row, thread_counts, threads_name, wait_for

import dtorch_core as dt
import dtorch_models as dm
from models import OURS, PLAIN, random_tokens, smol_config, tp_mesh

WORK, VOCABULARY = "Training step", 8192


def stepping(device: str, threads: int | None) -> Timers:
    """Plain torch on so many threads, or else DTorch."""
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(smol_config(num_hidden_layers=4, vocab_size=VOCABULARY)).to(device)
    if threads:
        torch.set_num_threads(threads)
    else:
        model = dm.parallelize(model, tp_mesh(device))
    wait = partial(wait_for, device) if threads else dt.synchronize
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    ids = random_tokens(128, device, batch=4) % VOCABULARY

    @torch.enable_grad()
    def run() -> tuple[float, Any]:
        started = time.perf_counter()
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        wait()
        return (time.perf_counter() - started) * 1000, [loss.item()]

    return {WORK: run}


def run(device: str, rounds: int) -> list[Row]:
    contenders = {
        f"{PLAIN}, {threads_name(n)}": (partial(stepping, device, n),) for n in thread_counts(device)
    }
    contenders[OURS] = (partial(stepping, device, None),)
    times = measure_apart(contenders, rounds, settings_of=[PLAIN])[WORK]
    return [row(WORK, "ms", times, OURS, best(times, PLAIN), None)]
