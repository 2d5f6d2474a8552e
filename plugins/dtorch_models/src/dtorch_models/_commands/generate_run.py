"""The work of `dtorch generate`: stream one request of an Engine, and report what it cost."""

from __future__ import annotations

import ctypes
import gc
import math
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import click

import dtorch_core as dt
from dtorch_models._common.meshes import mesh_text
from dtorch_models._engine.engine import Engine
from dtorch_models._engine.reply import Reply
from dtorch_models._generation import native

_LONGEST_CHUNK = 2048
_TOP_K = 50  # transformers' own default


@dataclass(frozen=True)
class Request:
    """The options of `dtorch generate`, but for those that load the model."""

    prompt: str
    max_new_tokens: int
    temperature: float
    seed: int | None
    compile: bool
    trace: str | None


def _encode(prompt: str, tokenizer: Any) -> list[int]:
    if not tokenizer.chat_template:
        return list(tokenizer(prompt, verbose=False)["input_ids"])
    chat = [{"role": "user", "content": prompt}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))


def _release_free_memory() -> None:
    """Give back to the system what glibc keeps after parsing a tokenizer or running the prompt."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """Keep the garbage collector off existing objects. One pass over them takes dozens of tokens' time."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _weight_megabytes(model: Any, mesh: dt.DeviceMesh) -> str:
    """The least and most MB of weights on a device. Only the system pack sees those held in 16 bits."""
    try:
        from dtorch_ops_system import memory_stats
    except ImportError:
        held = [[math.prod(shape) * p.element_size() for shape in p.local_shapes] for p in model.parameters()]
        totals = [sum(sizes) / 1e6 for sizes in zip(*held, strict=True)]
    else:
        totals = [stats.allocated / 1e6 for stats in memory_stats(mesh)]
    least, most = f"{min(totals):.0f}", f"{max(totals):.0f}"
    return most if least == most else f"{least}-{most}"


def _speed(started: float, times: list[float]) -> str:
    text = f"first token in {times[0] - started:.2f} s"
    return f"{text}, then {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s" if times[1:] else text


def generate(request: Request, model: Any, tokenizer: Any, mesh: dt.DeviceMesh) -> None:
    """Stream the model's answer to stdout, then report devices, speed, memory and collectives on stderr."""
    ids, top_k = _encode(request.prompt, tokenizer), model.generation_config.top_k
    sampling: dict[str, Any] = {"temperature": request.temperature, "seed": request.seed}
    sampling["top_k"] = _TOP_K if top_k is None else top_k
    chunks = max(math.ceil(len(ids) / _LONGEST_CHUNK), 1)
    sizes = {"cache_tokens": len(ids) + request.max_new_tokens + (not ids), "chunk": len(ids) // chunks + 1}
    dt.synchronize()
    megabytes = _weight_megabytes(model, mesh)
    _release_free_memory()

    started = time.perf_counter()
    collectives: list[int] = []
    with _old_objects_frozen(), ExitStack() as tracing:
        whole = None if request.trace is None else tracing.enter_context(dt.trace())
        with Engine(model, tokenizer, max_batch=1, compile=request.compile, **sizes) as engine:
            first, steps = ExitStack(), engine.stats()["steps"]
            trace = tracing.enter_context(first).enter_context(dt.trace())

            def count_collectives(reply: Reply) -> None:
                if not collectives:
                    collectives.append(len(trace.collectives) // max(engine.stats()["steps"] - steps, 1))
                    first.close()  # tracing every step would slow them
                    _release_free_memory()

            reply = engine.submit(ids, listener=count_collectives, **sampling)
            for token in reply:
                print(token.text, end="", flush=True)
            print()
        dt.synchronize()
    if whole is not None and request.trace is not None:
        from dtorch_ops_system import save_timeline

        save_timeline(whole, request.trace)
    count, device = mesh.size(), mesh.device_type
    sizes = dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=True))
    runner = "" if device != "cpu" else f" {'with' if native.available() else 'without'} the native pack"
    click.echo(
        f"{count} {device} device{'s' * (count > 1)} ({mesh_text(sizes)}){runner}, "
        f"{_speed(started, [token.time for token in reply.tokens])}, {megabytes} MB of weights per device, "
        f"{collectives[0]} collectives per token",
        err=True,
    )
