"""Why a call of `generate()` cannot take the captured step."""

from __future__ import annotations

from torch import nn
from transformers import GenerationConfig

import dtorch_core as dt
from dtorch_models import _compat


class Uncapturable(Exception):
    """A captured step might give other results. The message says why."""


def note_uncaptured(reason: object) -> None:
    dt.note_fallback("generate", f"it ran uncaptured, since {reason}")


def check_request(model: nn.Module, config: GenerationConfig, cache: object) -> None:
    """Raise Uncapturable for what is known before the prompt has run."""
    if not _compat.has_known_loop():
        raise Uncapturable("transformers is older than 5.17")
    if _compat.has_own_progression(model):
        raise Uncapturable(f"{type(model).__name__} has its own way to go from one step to the next")
    if cache is None or not config.use_cache:
        raise Uncapturable("it uses no KV cache")
    if config.cache_implementation not in (None, "dynamic"):
        raise Uncapturable(f"it asks for the {config.cache_implementation} cache")
    if config.is_assistant:
        raise Uncapturable("it drafts for another model")
    if config.output_attentions or config.output_hidden_states:
        raise Uncapturable("it asks for attentions or hidden states")
    if not _compat.has_static_step(model):
        raise Uncapturable(f"{type(model).__name__} does not declare that it can run with fixed shapes")
    if _compat.has_global_forward_hooks():
        raise Uncapturable("a global forward hook must see every token")
    for name, module in model.named_modules():
        if _compat.has_foreign_hooks(module):
            raise Uncapturable(f"a hook on {name or 'the model'} must see every token")
