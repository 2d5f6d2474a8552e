"""Time a prefill on two pipeline stages, with and without micro-batches, against plain torch on 2 threads.

The model is 12 layers of SmolLM2-135M's size with random weights, and the batch 8 rows of 128 tokens.
"""

import copy
import time
from functools import partial
from typing import Any

import torch
import transformers
from timing import Row, measure, row, within

import dtorch_core as dt
import dtorch_models as dm


def prefill(model: Any, ids: torch.Tensor) -> tuple[float, Any]:
    started = time.perf_counter()
    last = model(ids).last_hidden_state[:, -1].tolist()
    return (time.perf_counter() - started) * 1000, last


@torch.no_grad()
def run(device: str, rounds: int) -> list[Row]:
    if device != "cpu":
        return []
    torch.set_num_threads(2)
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    }
    plain = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=1000, num_hidden_layers=12, **sizes))
    mesh, ids = dt.init_device_mesh("cpu", (2,), mesh_dim_names=("pp",)), torch.randint(1000, (8, 128))
    models = {"plain torch, 2 threads": plain.eval()}
    for count in (1, 4):
        models[f"pp=2, micro_batches={count}"] = dm.parallelize(
            copy.deepcopy(plain), mesh, micro_batches=count
        )
    times = measure(
        {name: partial(prefill, model, ids) for name, model in models.items()}, rounds, within(1e-3)
    )
    return [
        row(
            "Prefill on pp=2, 4 micro-batches",
            "ms",
            times,
            "pp=2, micro_batches=4",
            "pp=2, micro_batches=1",
            1,
        )
    ]
