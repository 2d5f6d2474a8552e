"""A KV cache of fixed capacity, and moving transformers' growing cache into it and back."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from transformers import cache_utils

import dtorch_core as dt
from dtorch_models._generation.refusal import Uncapturable
from dtorch_models._generation.routing import CachedStates

_SEQUENCE = 2
_GROWING = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_MOST_GATHERED_BYTES = 256 << 20


@dataclass(frozen=True)
class Form:
    """A distributed tensor without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    mesh: dt.DeviceMesh
    placements: tuple[dt.Placement, ...]

    @classmethod
    def of(cls, x: torch.Tensor, mesh: dt.DeviceMesh, whole: int | None = None) -> Form:
        """The Form of `x`, not split along the dim `whole`. A plain tensor is replicated on `mesh`."""
        if not isinstance(x, dt.Tensor):
            return cls(tuple(x.shape), x.dtype, mesh, (dt.Replicate(),) * mesh.ndim)
        kept = [p if isinstance(p, dt.Shard) and p.dim != whole else dt.Replicate() for p in x.placements]
        return cls(tuple(x.shape), x.dtype, x.device_mesh, tuple(kept))

    def resized(self, dim: int, length: int) -> Form:
        return replace(self, shape=(*self.shape[:dim], length, *self.shape[dim + 1 :]))

    def zeros(self) -> dt.Tensor:
        return dt.zeros(self.shape, dtype=self.dtype, device_mesh=self.mesh, placements=self.placements)


def put(target: torch.Tensor, value: torch.Tensor) -> None:
    """`target.copy_(value)`, with any communication explicit."""
    if isinstance(value, dt.Tensor) and isinstance(target, dt.Tensor):
        value = value.redistribute(target.device_mesh, target.placements)
    target.copy_(value)


def _filled(cache: cache_utils.Cache) -> list[Any]:
    """A cache's layers, less those at the end that the model did not use."""
    layers: list[Any] = list(cache.layers)
    if type(cache) is not cache_utils.DynamicCache or not all(type(layer) in _GROWING for layer in layers):
        raise Uncapturable("the model's cache holds more than keys and values")
    if cache.offloading or any(getattr(layer, "record_past", False) for layer in layers):
        raise Uncapturable("the cache is offloaded, or keeps states to roll back to")
    while layers and not layers[-1].get_seq_length():
        layers.pop()
    if not layers or not all(isinstance(x, dt.Tensor) and x.ndim == 4 for x in states_of(layers)):
        raise Uncapturable("a layer of the model's cache holds no distributed keys and values")
    return layers


def states_of(layers: list[Any]) -> list[dt.Tensor]:
    return [states for layer in layers for states in (layer.keys, layer.values)]


class GrowingCache:
    """The cache that transformers made for a request: `layers` for the text, and `cross` for an encoder's."""

    def __init__(self, cache: cache_utils.Cache) -> None:
        self.cross: list[Any] = []
        if type(cache) is cache_utils.EncoderDecoderCache:
            self.cross, cache = _filled(cache.cross_attention_cache), cache.self_attention_cache
        self.layers = _filled(cache)
        if len({layer.get_seq_length() for layer in self.layers}) > 1:
            raise Uncapturable("the layers of the model's cache differ in length")
        spread = [x for x in states_of(self.layers + self.cross) if any(p.is_shard(2) for p in x.placements)]
        if sum(x.nbytes for x in spread) > _MOST_GATHERED_BYTES:
            raise Uncapturable("a long cache that is split along the text would have to be gathered")

    @property
    def windows(self) -> list[int | None]:
        return [getattr(layer, "sliding_window", None) for layer in self.layers]

    def drop_states(self, length: int) -> None:
        """Drop the keys and values, and report this length."""
        empty = torch.empty(1, 1, length, 1, device="meta")
        for layer in self.layers:
            layer.keys = layer.values = empty
            if layer.is_sliding:
                layer.cumulative_length = length

    def refill(self, states: list[dt.Tensor], length: int) -> None:
        """Take copies of the first `length` tokens of a fixed cache's `states`."""
        self.drop_states(length)
        for k, (layer, window) in enumerate(zip(self.layers, self.windows, strict=True)):
            kept = min(length, window - 1) if window else length
            layer.keys, layer.values = (
                x.narrow(_SEQUENCE, length - kept, kept).clone() for x in states[2 * k : 2 * k + 2]
            )


class Cursor:
    """The number of tokens in a fixed cache, on each stage that holds some of it."""

    def __init__(self, meshes: list[dt.DeviceMesh]) -> None:
        self.counts = {
            mesh: dt.zeros(1, dtype=torch.int64, device_mesh=mesh) for mesh in dict.fromkeys(meshes)
        }

    def set(self, length: int) -> None:
        for count in self.counts.values():
            count.fill_(length)

    def advance(self) -> None:
        for count in self.counts.values():
            count.add_(1)


class FixedLayer(cache_utils.StaticLayer):
    """A layer of a fixed cache, which takes one token at the cursor. A sliding window is left to the mask."""

    def __init__(self, keys: dt.Tensor, values: dt.Tensor, cursor: Cursor) -> None:
        super().__init__(keys.shape[_SEQUENCE])
        del self.cumulative_length
        self.keys, self.values, self.is_initialized, self._cursor = keys, values, True, cursor

    def _count(self) -> dt.Tensor:
        return self._cursor.counts[cast(dt.Tensor, self.keys).device_mesh]

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: object, **kwargs: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        (keys, values), count = states_of([self]), self._count()
        keys.index_copy_(_SEQUENCE, count, key_states)
        values.index_copy_(_SEQUENCE, count, value_states)
        return CachedStates.of(keys), CachedStates.of(values)

    def get_seq_length(self) -> Any:
        return self._count().view(())


def fixed_cache(states: list[dt.Tensor], cross: list[dt.Tensor], cursor: Cursor) -> cache_utils.Cache:
    """The cache to give the model. Both lists hold each layer's keys and then its values."""
    cache = cache_utils.Cache(
        [FixedLayer(k, v, cursor) for k, v in zip(states[::2], states[1::2], strict=True)]
    )
    if not cross:
        return cache
    layers: list[Any] = [cache_utils.DynamicLayer() for _ in cross[::2]]
    for layer, k, v in zip(layers, cross[::2], cross[1::2], strict=True):
        layer.keys, layer.values, layer.is_initialized = k, v, True
    return cache_utils.EncoderDecoderCache(cache, cache_utils.Cache(layers))
