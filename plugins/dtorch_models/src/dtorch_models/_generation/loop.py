"""What runs in place of transformers' loop of greedy or sampled decoding."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from transformers import Cache, GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList
from transformers.generation.streamers import BaseStreamer
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput
from transformers.utils.generic import ModelOutput

import dtorch_core as dt
from dtorch_models import _compat
from dtorch_models._generation.cache import Form
from dtorch_models._generation.greedy import Rules
from dtorch_models._generation.pool import Pool
from dtorch_models._generation.refusal import Uncapturable, note_uncaptured
from dtorch_models._generation.steps import CapturedSteps, PlainSteps
from dtorch_models._generation.text import Text

_FEW_LOGITS = 500_000

step_options = ContextVar("dtorch_step_options", default=(0, True))
"""The `reserve` and `compile` of the `CapturedGenerate` that is at work."""


@contextmanager
def one_thread(wanted: bool) -> Iterator[None]:
    """Give the client one intra-op thread, since idle OpenMP threads would spin on the devices' cores."""
    threads = torch.get_num_threads()
    _compat.set_own_threads(1 if wanted else threads)
    try:
        yield
    finally:
        _compat.set_own_threads(threads)


def cache_name(arguments: dict[str, Any]) -> str | None:
    return next((name for name, value in arguments.items() if isinstance(value, Cache)), None)


def decode(
    model: PreTrainedModel,
    pool: Pool,
    ids: torch.Tensor,
    processors: LogitsProcessorList,
    criteria: StoppingCriteriaList,
    config: GenerationConfig,
    streamer: BaseStreamer | None,
    arguments: dict[str, Any],
) -> torch.Tensor | ModelOutput:
    """Generate a text. The prompt runs as transformers has it, and later steps are captured if possible."""
    name = cache_name(arguments)
    assert name is not None
    shows_cache = config.return_dict_in_generate or _compat.is_callers(arguments[name])
    text = Text(ids, processors, criteria, config, streamer)
    steps = PlainSteps(model, arguments, ids.shape[1])
    outputs = _compat.prefill(model, ids, config, arguments)
    steps.note(outputs)
    logits = Form.of(outputs.logits[:, -1], next(model.parameters()).device_mesh)  # type: ignore[attr-defined]
    with one_thread(logits.shape[0] * logits.shape[-1] < _FEW_LOGITS):
        text.choose(outputs.logits[:, -1])
        del outputs
        # On the devices a row that has ended is not given padding, which only its cache would show.
        on_client = config.do_sample or text.scores or text.logits or (shows_cache and len(ids) > 1)
        rules = None if on_client else Rules.of(processors, text.ids.shape[1])
        try:
            if not text.finished:
                longest = criteria.max_length or config.max_length
                with torch.inference_mode(False), torch.no_grad():  # the state outlives the caller's mode
                    captured = CapturedSteps(steps, text, pool, logits, longest, *step_options.get())
                _run(captured, rules, shows_cache)
        except Uncapturable as reason:
            note_uncaptured(reason)
    steps.run(text)
    if streamer is not None:
        streamer.end()
    cache = {name: steps.arguments.get(name)} if config.return_dict_in_generate else None
    return _result(model, text, logits.mesh, cache)


def _run(captured: CapturedSteps, rules: Rules | None, shows_cache: bool) -> None:
    """Run the captured steps. After an error the Decoder may be damaged, so it is not reused."""
    try:
        if rules is None:
            captured.run()
        else:
            captured.run_greedy(rules)
    except Uncapturable:
        shows_cache = True
        raise
    finally:
        if shows_cache:
            captured.restore_cache()
    captured.release()


def _result(
    model: PreTrainedModel, text: Text, mesh: dt.DeviceMesh, cache: dict[str, Any] | None
) -> torch.Tensor | ModelOutput:
    """What `generate()` returns: distributed, as all of a model's outputs are."""

    def spread(x: torch.Tensor) -> torch.Tensor:
        return x if isinstance(x, dt.Tensor) else dt.distribute_tensor(x, mesh, [dt.Replicate()] * mesh.ndim)

    if cache is None:
        return spread(text.ids)
    kind = GenerateEncoderDecoderOutput if model.config.is_encoder_decoder else GenerateDecoderOnlyOutput
    fields = {"sequences": text.ids, "scores": text.scores, "logits": text.logits}
    return kind(**_compat.tree_map_only(torch.Tensor, spread, fields), **cache)
