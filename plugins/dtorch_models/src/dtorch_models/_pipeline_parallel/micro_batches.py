"""Cutting the arguments of a call into micro-batches, and joining the results."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from dtorch_models import _compat

# Arguments of transformers and diffusers that hold no rows of the batch, whatever their length.
SHARED = frozenset({"cache_position", "head_mask", "image_rotary_emb", "img_ids", "txt_ids"})
_MAIN_INPUTS = ("input_ids", "inputs_embeds", "hidden_states", "pixel_values", "input_features", "sample")
_SIMPLE = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size, type)


class UnsplittableError(Exception):
    """Micro-batches could change this call's answer. The message says why."""


class Call(NamedTuple):
    """The arguments of a call. Positional ones are named too, since a name tells where the batch dim is."""

    args: dict[str, Any]
    kwargs: dict[str, Any]

    def run(self, forward: Callable[..., Any]) -> Any:
        return forward(*self.args.values(), **self.kwargs)

    def run_with_reports(self, forward: Callable[..., Any]) -> tuple[Any, dict[str, list[Any]]]:
        """Run `forward`. Gives its result, and the hidden states and such that layers reported outward."""
        collector = _compat.output_collector()
        outer = collector and collector.get()
        if not outer:
            return self.run(forward), {}
        own = {name: value[:] if type(value) is list else value for name, value in outer.items()}
        token = collector.set(own)
        try:
            result = self.run(forward)
        finally:
            collector.reset(token)
        return result, {name: value[len(outer[name]) :] for name, value in own.items() if type(value) is list}

    def batch_size(self) -> int:
        named = [(name, x) for name, x in leaves(self) if isinstance(x, torch.Tensor) and x.ndim]
        main = [x for name, x in named if name in _MAIN_INPUTS] or [x for _, x in named]
        return int(main[0].shape[0]) if main else 0


def is_cache(value: object) -> bool:
    """Whether a value is a transformers cache, or a layer of one."""
    return not isinstance(value, type) and any(
        cls.__module__ == "transformers.cache_utils" for cls in type(value).__mro__
    )


def fields_of(value: object) -> dict[Any, Any] | None:
    """The items of a mapping, a sequence, a dataclass or a cache. None for any other value."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return dict(enumerate(value))
    if is_cache(value) or (dataclasses.is_dataclass(value) and hasattr(value, "__dict__")):
        return dict(vars(value))
    return None


def _like(value: Any, fields: dict[Any, Any]) -> Any:
    """A copy of a container, with these items."""
    if isinstance(value, list | tuple):
        return type(value)(*fields.values()) if hasattr(value, "_fields") else type(value)(fields.values())
    result = copy.copy(value)
    for key, item in fields.items():
        (result if isinstance(value, Mapping) else vars(result))[key] = item
    return result


def leaves(value: Any, name: str | None = None) -> list[tuple[str | None, Any]]:
    """Each cache or value that is no container, with the innermost name above it."""
    fields = None if is_cache(value) else fields_of(value)
    if fields is None:
        return [(name, value)]
    return [leaf for key, item in fields.items() for leaf in leaves(item, key if type(key) is str else name)]


def replace_tensors(value: Any, function: Callable[[Any], object], caches: bool = False) -> Any:
    """A copy of the containers with `function` applied to each tensor. By default caches stay as they are."""
    if isinstance(value, torch.Tensor):
        return function(value)
    fields = None if is_cache(value) and not caches else fields_of(value)
    if fields is None:
        return value
    return _like(value, {key: replace_tensors(item, function, caches) for key, item in fields.items()})


def tensors_in(value: object) -> list[torch.Tensor]:
    """The tensors in a value's containers, caches included."""
    if isinstance(value, torch.Tensor):
        return [value]
    return [x for item in (fields_of(value) or {}).values() for x in tensors_in(item)]


def _is_same(old: object, new: object) -> bool:
    if type(old) is not type(new) or isinstance(old, torch.Tensor) or is_cache(old):
        return old is new
    before, after = fields_of(old), fields_of(new)
    if before is None or after is None:
        return old is new
    return before.keys() == after.keys() and all(_is_same(item, after[key]) for key, item in before.items())


class MicroBatches:
    """One call's cut into runs of rows. Each run gets a cache of its own, whose tensors are views."""

    def __init__(self, batch: int, sizes: Sequence[int]) -> None:
        self._batch, self._sizes = batch, sizes
        self._starts = [0, *accumulate(sizes)]
        self._origins: dict[int, tuple[Any, Any]] = {}  # by the id of a piece: the piece, and what it is of
        self._pieces: dict[int, list[Any]] = {}
        self._caches: dict[int, tuple[Any, list[Any]]] = {}
        self._joined: dict[tuple[int, ...], Any] = {}
        self._updates: list[tuple[Any, dict[str, Any]]] = []
        self._lengths: list[tuple[torch.Tensor, torch.Tensor]] = []

    def split(self, value: Any, name: str | None = None, cached: bool = False) -> list[Any]:
        """Each micro-batch's part of a value. `cached` says that the value lies in a cache."""
        if name in SHARED or isinstance(value, _SIMPLE):
            return [value] * len(self._sizes)
        if isinstance(value, torch.Tensor):
            if id(value) in self._pieces:  # attention takes another path if it is given one tensor twice
                return self._pieces[id(value)]
            pieces = self._pieces[id(value)] = self._split_tensor(value, name, cached)
            self._origins.update({id(piece): (piece, value) for piece in pieces})
            return pieces
        fields = fields_of(value)
        if fields is None and not (cached or callable(value)):
            raise UnsplittableError(
                f"{name or 'an argument'} is a {type(value).__name__}, which may hold rows"
            )
        if fields is None:
            return [value] * len(self._sizes)
        if id(value) in self._caches:
            return self._caches[id(value)][1]
        inside = cached or is_cache(value)
        parts = {k: self.split(item, k if type(k) is str else name, inside) for k, item in fields.items()}
        if inside and parts.get("batch_size", [None])[0] == self._batch:
            parts["batch_size"] = list(self._sizes)
        pieces = [_like(value, {k: part[n] for k, part in parts.items()}) for n in range(len(self._sizes))]
        if is_cache(value):
            self._caches[id(value)] = value, pieces
        return pieces

    def _split_tensor(self, tensor: torch.Tensor, name: str | None, cached: bool) -> list[torch.Tensor]:
        dim = int(name == "position_ids" and tensor.ndim == 3)  # several kinds of position, then the batch
        if tensor.ndim and tensor.shape[dim] == self._batch:
            return [tensor.narrow(dim, start, n) for start, n in zip(self._starts, self._sizes, strict=False)]
        if cached and tensor.numel() <= 1:  # a length, which each micro-batch advances
            return [tensor.clone() for _ in self._sizes]
        if not cached and (not tensor.ndim or tensor.shape[dim] == 1):
            return [tensor] * len(self._sizes)
        raise UnsplittableError(
            f"{name or 'an argument'} has shape {tuple(tensor.shape)}, which does not start with the batch"
        )

    def join(self, pieces: Sequence[Any], name: str | None = None, cached: bool = False) -> Any:
        """The whole batch's value, from the micro-batches'. A caller's cache changes only in `finish`."""
        first = pieces[0]
        key = tuple(map(id, pieces))
        if isinstance(first, torch.Tensor):
            if key not in self._joined:
                self._joined[key] = self._join_tensors(pieces, cached)
            return self._joined[key]
        fields = [fields_of(piece) for piece in pieces]
        if fields[0] is None:
            return self._batch if cached and name == "batch_size" else first
        if key in self._joined:
            return self._joined[key]
        inside = cached or is_cache(first)
        joined = {
            k: self.join([each[k] for each in fields if each], k if type(k) is str else name, inside)
            for k in fields[0]
        }
        given = next((cache for cache, own in self._caches.values() if own[0] is first), None)
        if given is not None:
            self._updates.append((given, joined))
        self._joined[key] = result = _like(first, joined) if given is None else given
        return result

    def _join_tensors(self, pieces: Sequence[torch.Tensor], cached: bool) -> torch.Tensor:
        first, origins = pieces[0], [self._origins.get(id(piece), (None, None))[1] for piece in pieces]
        origin = origins[0] if all(each is origins[0] for each in origins) else None
        if cached and first.numel() <= 1 and first.shape[:1] != (self._sizes[0],):
            if origin is not None:
                self._lengths.append((origin, first))
            return first if origin is None else origin
        if origin is not None or all(piece is first for piece in pieces):
            return first if origin is None else origin
        return torch.cat(list(pieces))

    def finish(self, outputs: Sequence[Any]) -> Any:
        """Join the outputs, and bring the caller's caches up to date."""
        result = self.join(outputs)
        for _, pieces in self._caches.values():
            self.join(pieces)
        for cache, fields in self._updates:  # only what changed, or a captured step would never repeat
            own = vars(cache)
            own.update(
                {name: x for name, x in fields.items() if name not in own or not _is_same(own[name], x)}
            )
        for length, value in self._lengths:
            length.copy_(value)
        return result
