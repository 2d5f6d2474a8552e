"""A training step of SmolLM2-135M on 2 devices, beside plain torch and FSDP2: forward, backward and AdamW.

The batch is 4 rows of 128 tokens. Each contender takes the same steps from the same weights, and their losses
must agree at every step. A peak is the process's resident memory over its steps, less that before the model.
"""

import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from timing import Row, Timers, best, device_count, measure_apart, row, wait_for, within

import dtorch_core as dt
import dtorch_models as dm
from models import OURS, PLAIN, load, random_tokens

STEP, PEAK, HELD = "Training step", "Peak of a device in training", "Weights, gradients and state on a device"
FSDP2 = "FSDP2"


def resident(field: str) -> float:
    """The process's memory in MB: VmRSS now, or VmHWM at most."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def step(model: Any, optimizer: torch.optim.Optimizer, ids: torch.Tensor) -> torch.Tensor:
    optimizer.zero_grad()
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    optimizer.step()
    return loss.detach()


def timers(make: Callable[[], Any], device: str, run: Any = step, share: int = 1) -> Timers:
    """`share` devices lie in this process. A rank of a process group takes its own rows."""
    assert transformers.LlamaForCausalLM  # which imports it
    before, model = resident("VmRSS"), make().train()
    optimizer, ids = torch.optim.AdamW(model.parameters(), lr=1e-5), random_tokens(128, device, batch=4)
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    ids = ids.chunk(ranks)[torch.distributed.get_rank()] if ranks > 1 else ids
    Path("/proc/self/clear_refs").write_text("5")

    @torch.enable_grad()
    def timed() -> tuple[float, Any]:
        started = time.perf_counter()
        loss = run(model, optimizer, ids)
        dt.synchronize()
        wait_for(device)
        taken = time.perf_counter() - started
        if ranks > 1:
            torch.distributed.all_reduce(loss)
        return taken * 1000, [loss.item() / ranks]

    peak = {PEAK: lambda: ((resident("VmHWM") - before) / share, None)}
    return {STEP: timed} | (peak if device == "cpu" else {})


def plain(device: str) -> Timers:
    return timers(partial(load, device), device)


def fsdp2(device: str) -> Timers:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def make() -> Any:
        model, mesh = load(device), init_device_mesh(device, (torch.distributed.get_world_size(),))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        return model

    return timers(make, device)


def ours(device: str, dim: str, captured: bool = False) -> Timers:
    mesh = dt.init_device_mesh(device, (device_count(device),), mesh_dim_names=(dim,))
    run = dt.capture(step) if captured else step
    return timers(lambda: dm.parallelize(load(device), mesh), device, run, mesh.size())


def held() -> dict[str, Any]:
    """The MB of one device of `fsdp=4` that has most, and of a single device. It needs only the shapes."""
    dt.init("meta")
    model = dm.parallelize(load("cpu"), dt.init_device_mesh("cpu", (4,), mesh_dim_names=("fsdp",))).train()
    step(model, optimizer := torch.optim.AdamW(model.parameters()), random_tokens(8, "cpu", batch=4))
    tensors = [x for p in model.parameters() for x in (p, p.grad, *optimizer.state[p].values()) if x.ndim]
    counts = torch.tensor([[torch.Size(shape).numel() for shape in x.local_shapes] for x in tensors]).sum(0)
    found = {f"{OURS}, fsdp=4": counts.max().item(), "one device": sum(x.numel() for x in tensors)}
    return {
        name: dict.fromkeys(["median", "least", "most"], 4 * n / 1e6) | {"rounds": 1}
        for name, n in found.items()
    }


def run(device: str, rounds: int) -> list[Row]:
    fsdp = f"{OURS}, fsdp=2"
    contenders: dict[str, tuple[Any, ...]] = {
        PLAIN: (partial(plain, device),),
        FSDP2: (partial(fsdp2, device), device_count(device), device),
        fsdp: (partial(ours, device, "fsdp"),),
        f"{OURS}, tp=2": (partial(ours, device, "tp"),),
    }
    times = measure_apart(contenders, rounds, check=within(1e-3))
    rows = [
        row(STEP, "ms", times[STEP], fsdp, FSDP2, 1 / 1.5),
        row(f"{STEP}, best mesh", "ms", times[STEP], best(times[STEP], OURS), PLAIN, 1 / 1.25),
    ]
    if device == "cpu":
        rows.append(row(PEAK, "MB", times[PEAK], fsdp, FSDP2, 1))
        rows.append(row(HELD, "MB", held(), f"{OURS}, fsdp=4", "one device", 0.27))
    return rows
