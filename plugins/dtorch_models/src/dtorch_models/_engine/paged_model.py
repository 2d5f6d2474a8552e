"""An unmodified decoder's step over a paged cache."""

from __future__ import annotations

import inspect
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import cache_utils

import dtorch_core as dt
from dtorch_models import _compat
from dtorch_models._generation.attention import PAGE, PagedWriteParam, slots_of
from dtorch_models._generation.cache import Form
from dtorch_models._generation.greedy import argmax
from dtorch_models._generation.refusal import Uncapturable
from dtorch_models._generation.routing import CachedStates, Pages

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
# The settings of a generation config that a request replaces, or that change no token.
_KNOWN_SETTINGS = {
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "num_beams"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "max_length", "max_new_tokens"),
    *("use_cache", "cache_implementation", "transformers_version"),
}


def layer_windows(decoder: Any) -> list[int | None]:
    """Each layer's sliding window. Raises Uncapturable if the class or config rules out pages."""
    config = decoder.config.get_text_config(decoder=True)
    settings = {name for name, value in decoder.generation_config.to_diff_dict().items() if value}
    if unknown := sorted(name for name in settings - _KNOWN_SETTINGS if not name.startswith("_")):
        raise Uncapturable(f"its generation config sets {unknown[0]}")
    if decoder.config.is_encoder_decoder:
        raise Uncapturable("it has an encoder")
    if _compat.has_own_progression(decoder) or _compat.overrides(decoder, "prepare_inputs_for_generation"):
        raise Uncapturable("it has its own way to go from one step to the next")
    if "position_ids" not in inspect.signature(decoder.forward).parameters:
        raise Uncapturable("it takes no positions")
    layers: list[Any] = cache_utils.DynamicCache(config=decoder.config).layers
    if _compat.is_stateful(decoder) or not all(type(layer) in _PLAIN_LAYERS for layer in layers):
        raise Uncapturable("its cache holds more than keys and values")
    windows = [getattr(layer, "sliding_window", None) for layer in layers]
    if (
        not set(getattr(config, "layer_types", None) or ()) <= _LAYER_TYPES
        or getattr(config, "attention_chunk_size", None)
        or getattr(config, "use_bidirectional_attention", None)
        or not all(getattr(x, "is_causal", True) for x in (config, *decoder.modules()))
        or (any(windows) and not _compat.masks_windows(decoder))
    ):
        raise Uncapturable("its mask is neither causal nor a sliding window")
    return windows


class _NoLength:
    """The length of a cache whose texts differ in length. A model may ask for it, but not use it."""

    def _refuse(self, *args: object) -> NoReturn:
        raise Uncapturable("it uses the length of its cache")

    __bool__ = __index__ = __eq__ = __lt__ = __gt__ = __add__ = __radd__ = _refuse


class _StepCache(cache_utils.Cache):
    """What the model takes for its cache during one step."""

    def __init__(self, owner: PagedModel, *addresses: dt.Tensor) -> None:
        super().__init__(layers=[])
        self._owner, self._by_stage = owner, {owner.mesh: addresses}

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        owner = self._owner
        if layer_idx not in owner.pools:
            owner.pools[layer_idx] = [owner.new_pool(x, PAGE) for x in (key_states, value_states)]
        keys, values = owner.pools[layer_idx]
        if (stage := keys.device_mesh) not in self._by_stage:
            self._by_stage[stage] = tuple([_replicated(x, stage) for x in self._by_stage[owner.mesh]])
        table, positions, slots = self._by_stage[stage]
        dt.call(PagedWriteParam(), keys, key_states, slots)
        dt.call(PagedWriteParam(), values, value_states, slots)
        pages = Pages(table, positions, owner.windows[layer_idx])
        return CachedStates.paged(keys, pages), CachedStates.paged(values, pages)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return _NoLength()


def _replicated(x: Any, mesh: dt.DeviceMesh) -> dt.Tensor:
    moved: dt.Tensor = x.redistribute(mesh, [dt.Replicate()] * mesh.ndim)
    return moved


class PagedModel:
    """A model and its cache: for each layer, keys and values [replicas, heads, slots, depth].

    The first step finds how they are sharded, and gives each pool only the page for padding.
    """

    def __init__(self, model: nn.Module, decoder: Any, mesh: dt.DeviceMesh, replicas: int) -> None:
        self.mesh, self.windows, self._model, self._replicas = mesh, layer_windows(decoder), model, replicas
        self.pools: dict[int, list[dt.Tensor]] = {}
        parameters = inspect.signature(decoder.forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        self._constants: dict[str, Any] = {"use_cache": True, "return_dict": True}
        if "logits_to_keep" in parameters:
            self._constants["logits_to_keep"] = 1

    def new_pool(self, states: torch.Tensor, slots: int) -> dt.Tensor:
        """Room for these keys or values, sharded as they are. A slot is written before it is read."""
        if states.ndim != 4:
            raise Uncapturable("its cache holds more than keys and values")
        form = Form.of(states, self.mesh, whole=2).resized(0, self._replicas).resized(2, slots)
        return dt.empty(form.shape, dtype=form.dtype, device_mesh=form.mesh, placements=form.placements)

    def _logits(self, inputs: torch.Tensor, length: int) -> torch.Tensor:
        """Each row of `inputs` has `length` tokens, their positions, which are no padding, and its pages."""
        parts = inputs.split([length] * 3 + [inputs.shape[1] - 3 * length], 1)
        tokens, positions, real, table = (x.contiguous() for x in parts)
        addresses: Any = table, positions, slots_of(table, positions) * real
        logits: torch.Tensor = self._model(
            input_ids=tokens,
            position_ids=positions,
            attention_mask=CachedStates.mask_for_pages(positions),
            **{self._cache_name: _StepCache(self, *addresses)},
            **self._constants,
        ).logits
        return logits[:, -1]

    def prefill_step(self, inputs: torch.Tensor, length: int) -> None:
        """Put each row's piece of a prompt into the cache."""
        self._logits(inputs, length)

    def greedy_step(self, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The logits after each row's one token, the likeliest tokens, and the inputs that feed those."""
        logits = self._logits(inputs, 1)
        tokens = _replicated(argmax(logits.float()), self.mesh)
        return logits, tokens, torch.cat([tokens, inputs[:, 1:2] + inputs[:, 2:3], inputs[:, 2:]], 1)
