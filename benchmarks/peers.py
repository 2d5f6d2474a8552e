"""Greedy `generate()` in float32, beside torch's own ways to split a model and to speed it up."""

from functools import partial, wraps
from typing import Any

import torch
from timing import Row, Timers, device_count, measure_apart, row

import dtorch_models as dm
from models import A_TOKEN, OURS, PROMPT_TOKENS, generating, load, random_tokens, tp_mesh

WORK, DTENSOR, COMPILED = "`generate()`", "DTensor", "`torch.compile`"


def greedy(model: Any, device: str, **options: Any) -> Timers:
    return {WORK: generating(model.generate, random_tokens(PROMPT_TOKENS, device), **options)}


def dtorch(device: str) -> Timers:
    return greedy(dm.parallelize(load(device), tp_mesh(device)), device)


def compiled(device: str) -> Timers:
    """The step is compiled, with a static cache, and the prompt is not: as `generate()` does on a GPU."""
    model = load(device)
    eager = model.forward
    step = torch.compile(
        eager, fullgraph=True, dynamic=False, mode="reduce-overhead" if device == "cuda" else None
    )

    @wraps(eager)
    def forward(**inputs: Any) -> Any:
        return (step if inputs["input_ids"].shape[1] == 1 else eager)(**inputs)

    model.forward = forward
    return greedy(model, device, cache_implementation="static", disable_compile=True)


def dtensor(device: str) -> Timers:
    """SmolLM2's 3 KV heads do not divide by 2, so DTensor shards only the MLPs and the head."""
    from torch.distributed.tensor import Replicate, init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {
        "model.layers.*.mlp.gate_proj": ColwiseParallel(),
        "model.layers.*.mlp.up_proj": ColwiseParallel(),
        "model.layers.*.mlp.down_proj": RowwiseParallel(),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    return greedy(
        parallelize_module(load(device), init_device_mesh(device, (device_count(device),)), plan), device
    )


def run(device: str, rounds: int) -> list[Row]:
    contenders = {
        COMPILED: (partial(compiled, device),),
        DTENSOR: (partial(dtensor, device), device_count(device), device),
        OURS: (partial(dtorch, device),),
    }
    times = measure_apart(contenders, rounds, warm_ups=1 if device == "cpu" else 2)[WORK]
    return [row(WORK, A_TOKEN, times, OURS, DTENSOR, 1 / 2.5), row(WORK, A_TOKEN, times, OURS, COMPILED, 1)]
