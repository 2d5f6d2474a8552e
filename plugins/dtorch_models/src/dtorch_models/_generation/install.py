"""Making a distributed model's own `generate()` take the captured step.

transformers looks its decoding loops up on the model's class, and wrappers such as peft's and Whisper's call
them from their own `generate()`. So the loops of `GenerationMixin` are wrapped, once. For a model that has no
Pool the wrappers only call the originals.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import nn

import dtorch_core as dt
from dtorch_models import _compat
from dtorch_models._generation.pool import Pool, PoolOwner

POOL_ATTRIBUTE = "_dtorch_decoders"


def generating_parts(model: nn.Module) -> list[Any]:
    """The models that can generate, inner ones too, as in a PeftModel. It does not import transformers."""
    mixin = _compat.generation_mixin()
    return [part for part in model.modules() if mixin and isinstance(part, mixin)]


def install_generation(model: nn.Module) -> None:
    for part in generating_parts(model):
        vars(part)[POOL_ATTRIBUTE] = PoolOwner()
        _wrap_loops()


def _pool_of(model: nn.Module) -> Pool | None:
    """A model's pool of Decoders. None for a plain model."""
    owner: PoolOwner | None = vars(model).get(POOL_ATTRIBUTE)
    return owner.pool() if owner and isinstance(next(model.parameters(), None), dt.Tensor) else None


@cache
def _wrap_loops() -> None:
    mixin = _compat.generation_mixin()
    setattr(mixin, _compat.SAMPLING_LOOP, _capturing(getattr(mixin, _compat.SAMPLING_LOOP)))
    for name, mode in _compat.OTHER_LOOPS.items():
        setattr(mixin, name, _noting(getattr(mixin, name), f"{mode} reorders or crops the cache"))


def _noting(loop: Callable[..., Any], reason: str) -> Callable[..., Any]:
    @wraps(loop)
    def noting(model: Any, *args: Any, **kwargs: Any) -> Any:
        if _pool_of(model):
            from dtorch_models._generation.refusal import note_uncaptured

            note_uncaptured(reason)
        return loop(model, *args, **kwargs)

    return noting


def _capturing(loop: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(loop)
    def capturing(
        model: Any,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **arguments: Any,
    ) -> Any:
        request = input_ids, logits_processor, stopping_criteria, generation_config
        if (pool := _pool_of(model)) and not synced_gpus and input_ids.ndim == 2:
            from dtorch_models._generation.loop import cache_name, decode
            from dtorch_models._generation.refusal import Uncapturable, check_request, note_uncaptured

            try:
                check_request(model, generation_config, cache_name(arguments))
            except Uncapturable as reason:
                note_uncaptured(reason)
            else:
                return decode(model, pool, *request, streamer, arguments)
        return loop(model, *request, synced_gpus=synced_gpus, streamer=streamer, **arguments)

    return capturing
