"""What one call costs: chains of tiny operators beside plain torch, DTensor and JAX, and one large matmul."""

import importlib.util
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from timing import Row, Timer, device_count, measure_apart, row, wait_for

import dtorch_core as dt

CALLS, SHORT = 5000, 200  # a captured chain is SHORT calls, replayed
ADD, CLIENT, LINEAR, CAPTURED, MATMUL = "add", "add, client", "linear", "captured add", "matmul"


def adds(x: Any, step: Any, calls: int = CALLS) -> Any:
    for _ in range(calls):
        x = x + step
    return x


def linears(x: Any, weight: Any) -> Any:
    for _ in range(CALLS):
        x = torch.nn.functional.linear(x, weight)
    return x


def repeated(chain: Callable[..., Any], x: Any, step: Any) -> Any:
    for _ in range(CALLS // SHORT):
        x = chain(x, step)
    return x


def inputs() -> tuple[torch.Tensor, ...]:
    """Small integers and a permutation, so that every contender's result is exact."""
    x = torch.arange(64.0).view(2, 4, 8)
    return x, x % 3, torch.eye(8).roll(1, 0)


def timer(
    work: Callable[[], Any], wait: Any, read: Any, client: bool = False, scale: float = 1e6 / CALLS
) -> Timer:
    """A client's time is its thread's CPU time, which leaves out waiting for room in the workers' queue."""

    def run() -> tuple[float, Any]:
        clock = time.thread_time if client else time.perf_counter
        started = clock()
        result = work()
        if not client:
            wait(result)
        return (clock() - started) * scale, read(result)[:2, :8].tolist()

    return run


def chains(x: Any, step: Any, weight: Any, wait: Any, read: Any) -> dict[str, Timer]:
    return {
        CLIENT: timer(partial(adds, x, step), wait, read, client=True),
        ADD: timer(partial(adds, x, step), wait, read),
        LINEAR: timer(partial(linears, x, weight), wait, read),
    }


def square(device: str) -> torch.Tensor:
    torch.manual_seed(0)
    side = 2048 if device == "cpu" else 8192
    return (torch.randn(side, side) / side**0.5).to(device)


def plain(device: str) -> dict[str, Timer]:
    x, step, weight = (each.to(device) for each in inputs())
    ends = (lambda _: wait_for(device)), torch.Tensor.cpu
    a = square(device)
    return chains(x, step, weight, *ends) | {
        CAPTURED: timer(partial(repeated, partial(adds, calls=SHORT), x, step), *ends),
        MATMUL: timer(lambda: a @ a, *ends, scale=1e3),
    }


def dtorch(device: str) -> dict[str, Timer]:
    mesh = dt.init_device_mesh(device, (device_count(device),))
    placements = dt.Shard(0), dt.Shard(0), dt.Replicate()
    x, step, weight = (dt.distribute_tensor(t, mesh, [p]) for t, p in zip(inputs(), placements, strict=True))
    ends = (lambda _: dt.synchronize()), dt.Tensor.full_tensor
    chain = dt.capture(partial(adds, calls=SHORT))
    a = dt.distribute_tensor(square(device), dt.DeviceMesh(device, [0]))
    return chains(x, step, weight, *ends) | {
        CAPTURED: timer(partial(repeated, chain, x, step), *ends),
        MATMUL: timer(lambda: a @ a, *ends, scale=1e3),
    }


def dtensor(device: str) -> dict[str, Timer]:
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh(device, (device_count(device),))
    placed = [
        distribute_tensor(t, mesh, [p])
        for t, p in zip(inputs(), (Shard(0), Shard(0), Replicate()), strict=True)
    ]
    return chains(*placed, lambda _: wait_for(device), DTensor.full_tensor)


def jax_add() -> dict[str, Timer]:
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    split = jax.sharding.NamedSharding(jax.make_mesh((2,), ("x",)), jax.sharding.PartitionSpec("x"))
    x, step, _ = (jax.device_put(each.numpy(), split) for each in inputs())
    return {ADD: timer(partial(adds, x, step), jax.block_until_ready, jax.device_get)}


def run(device: str, rounds: int) -> list[Row]:
    contenders: dict[str, tuple[Any, ...]] = {
        "plain torch": (partial(plain, device),),
        "DTorch": (partial(dtorch, device),),
        "DTensor": (partial(dtensor, device), device_count(device), device),
    }
    if device == "cpu":
        if importlib.util.find_spec("jax"):
            contenders["JAX"] = (jax_add,)
        else:
            print("Skipped JAX: it is not installed\n")
    times = measure_apart(contenders, 3 * rounds)
    rows = [
        ("Tiny `add` chain, client time", "µs a call", CLIENT, "DTorch", "DTensor", 1),
        ("Tiny `add` chain", "µs a call", ADD, "DTorch", "JAX", 1),
        ("Tiny 3-D `linear` chain", "µs a call", LINEAR, "DTorch", "DTensor", 0.5),
        ("Tiny `add` chain, captured", "µs a call", CAPTURED, "DTorch", "plain torch", 1),
        ("Large matmul on one device", "ms", MATMUL, "DTorch", "plain torch", 1.03),
    ]
    return [
        row(title, unit, times[work], ours, peer, most)
        for title, unit, work, ours, peer, most in rows
        if {ours, peer} <= contenders.keys()
    ]
