"""The work of `dtorch generate`: load, stream the text, and report what it cost."""

from __future__ import annotations

import ctypes
import gc
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import click
import torch
import transformers

import dtorch_core as dt
from dtorch_models._api.from_pretrained import from_pretrained
from dtorch_models._common.meshes import mesh_text
from dtorch_models._compat import drop_vocabulary_copy
from dtorch_models._generation import native
from dtorch_models._generation.reserving import CapturedGenerate

_STARTING_TOKENS = 5  # those of the prompt, of the two recorded steps, and of the first replays


@dataclass(frozen=True)
class Request:
    """The options of `dtorch generate`."""

    model: str
    prompt: str
    mesh: dict[str, int]
    max_new_tokens: int
    temperature: float
    seed: int | None
    device: str | None
    dtype: str | None
    compile: bool
    trace: str | None


class _Streamer(transformers.TextStreamer):
    """Prints the text, notes when each token came, and calls `on_first_token` once."""

    def __init__(self, tokenizer: Any, on_first_token: Callable[[], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []
        self._on_first_token = on_first_token

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.times.append(time.perf_counter())
            if len(self.times) == 1:
                self._on_first_token()
        super().put(value)  # type: ignore[no-untyped-call]


def _timeline_writer(path: str) -> Callable[[dt.Trace], None]:
    """A function that saves a trace to `path`. A bad path fails now, and not after the run."""
    try:
        from dtorch_ops_system import save_timeline
    except ImportError:
        raise click.ClickException("--trace needs the pack dtorch-ops-system") from None
    if not os.access(os.path.dirname(path) or ".", os.W_OK):
        raise click.ClickException(
            f"cannot write the timeline to {path!r}: its folder is missing or read-only"
        )
    return lambda trace: save_timeline(trace, path)


def _load(request: Request, mesh: dt.DeviceMesh) -> tuple[Any, Any]:
    """The distributed model and its tokenizer."""
    dtype = request.dtype or ("float32" if mesh.device_type == "cpu" else "auto")
    name = os.path.expanduser(request.model)
    if name.startswith((".", os.sep)) and not os.path.isdir(name):
        raise click.ClickException(f"cannot load the model {request.model!r}: there is no such folder")
    try:
        model = from_pretrained(name, mesh, dtype=dtype)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except Exception as error:  # the hub client, safetensors and tokenizers each raise types of their own
        raise click.ClickException(f"cannot load the model {request.model!r}: {error}") from error
    if not model.can_generate():
        raise click.ClickException(
            f"{request.model!r} is a {type(model).__name__}, which does not generate text"
        )
    return model, tokenizer


def _encode(request: Request, tokenizer: Any, config: Any) -> tuple[Any, int]:
    """The model's inputs, and how many new tokens fit after them."""
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": request.prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
    else:
        inputs = tokenizer(request.prompt, return_tensors="pt")
    length, limit = (
        inputs["input_ids"].shape[1],
        getattr(config, "max_position_embeddings", None) or sys.maxsize,
    )
    if not length:
        raise click.ClickException(
            "the prompt has no tokens: it is empty, or the model has no tokenizer files"
        )
    if length >= limit:
        raise click.ClickException(f"the prompt has {length} tokens, and the model takes fewer than {limit}")
    return inputs, min(request.max_new_tokens, limit - length)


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
    """The time of the prompt, the rate of all later tokens, and the rate once the step is replayed."""

    def rate(first: int) -> str:
        return f"{(len(times) - first) / (times[-1] - times[first - 1]):.1f}"

    text = f"first token in {times[0] - started:.2f} s"
    if len(times) > 1:
        text += f", then {rate(1)} tokens/s"
    if len(times) > 4 * _STARTING_TOKENS:
        text += f" ({rate(_STARTING_TOKENS)} after the first {_STARTING_TOKENS})"
    return text


def generate(request: Request) -> None:
    """Stream the model's answer to stdout, then report devices, speed, memory and collectives on stderr."""
    save = None if request.trace is None else _timeline_writer(request.trace)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    count = math.prod(request.mesh.values())
    device = request.device or ("cuda" if torch.cuda.device_count() >= count else "cpu")
    mesh = dt.init_device_mesh(device, tuple(request.mesh.values()), mesh_dim_names=tuple(request.mesh))
    model, tokenizer = _load(request, mesh)
    inputs, budget = _encode(request, tokenizer, model.config)
    drop_vocabulary_copy(tokenizer)
    options: dict[str, Any] = {
        "do_sample": bool(request.temperature),
        "max_new_tokens": budget,
        "num_beams": 1,
    }
    if request.temperature:
        options["temperature"] = request.temperature
    if model.generation_config.pad_token_id is None:
        options["pad_token_id"] = tokenizer.eos_token_id
    if request.seed is not None:
        torch.manual_seed(request.seed)
    dt.synchronize()
    megabytes = _weight_megabytes(model, mesh)
    _release_free_memory()

    started, collectives = time.perf_counter(), []
    with _old_objects_frozen(), ExitStack() as tracing:
        trace = tracing.enter_context(dt.trace())

        def after_prompt() -> None:
            collectives.extend(trace.collectives)
            if save is None:  # tracing every step would slow them
                tracing.close()
            _release_free_memory()

        streamer = _Streamer(tokenizer, after_prompt)
        CapturedGenerate(model, compile=request.compile)(
            **inputs.to(model.device), **options, streamer=streamer
        )
        dt.synchronize()
    if save is not None:
        save(trace)
    runner = "" if device != "cpu" else f" {'with' if native.available() else 'without'} the native pack"
    click.echo(
        f"{count} {device} device{'s' * (count > 1)} ({mesh_text(request.mesh)}){runner}, "
        f"{_speed(started, streamer.times)}, {megabytes} MB of weights per device, "
        f"{len(collectives)} collectives per token",
        err=True,
    )
