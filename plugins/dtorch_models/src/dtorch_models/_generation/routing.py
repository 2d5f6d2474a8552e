"""Sending attention over a fixed cache to CacheAttention, whatever model makes the call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

import dtorch_core as dt
from dtorch_models._compat import make_wrapper, tree_map_only
from dtorch_models._generation.attention import (
    CacheAttention,
    CacheAttentionParam,
    PagedAttention,
    PagedAttentionParam,
)
from dtorch_models._generation.refusal import Uncapturable

_NEW_AXIS = (slice(None), slice(None), None, slice(None), slice(None))


_ATTRIBUTES = (torch.Tensor.ndim, torch.Tensor.dtype, torch.Tensor.device)


class Pages(NamedTuple):
    """What PagedAttention needs besides q, k and v."""

    table: torch.Tensor
    positions: torch.Tensor
    window: int | None


class CachedStates(torch.Tensor):
    """What a model gets for the keys or values in its cache, and for each step of `repeat_kv` on them.

    `scaled_dot_product_attention` reads `states` themselves, so they are never repeated. Any other call gets
    the tensor that this one stands for, from `make`. A paged cache has no such tensor, and refuses.
    """

    states: torch.Tensor
    sizes: torch.Size
    make: Callable[[], torch.Tensor]
    pages: Pages | None

    @staticmethod
    def of(states: torch.Tensor) -> CachedStates:
        return _stand_in(states, states.shape, lambda: states, None)

    @staticmethod
    def paged(pool: torch.Tensor, pages: Pages) -> CachedStates:
        """The keys or values of each row of the table, of which the model sees only as many as are new."""
        (rows, length), (_, heads, _, depth) = pages.positions.shape, pool.shape
        return _stand_in(pool, (rows, heads, length, depth), _refuse, pages)

    @staticmethod
    def mask_for_pages(positions: torch.Tensor) -> CachedStates:
        """The attention mask to give a model with a paged cache. It may only pass that on to attention."""
        rows, length = positions.shape
        return _stand_in(positions, (rows, 1, length, length), _refuse, None)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        first = args[0] if args else None
        if func is torch.nn.functional.scaled_dot_product_attention:
            if (output := _attend(*args, **kwargs or {})) is not None:
                return output
        elif isinstance(first, CachedStates) and not kwargs:
            if (attribute := getattr(func, "__self__", None)) is torch.Tensor.shape:
                return first.sizes
            if any(attribute is each for each in _ATTRIBUTES):
                return super().__torch_function__(func, (), args)  # type: ignore[no-untyped-call]
            if shape := _repeat_step(func, first, args[1:]):
                return _stand_in(first.states, shape, lambda: func(first.make(), *args[1:]), first.pages)
        return _with_real_tensors(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return _with_real_tensors(func, args, kwargs)


def _refuse() -> NoReturn:
    raise Uncapturable("its attention is more than scaled_dot_product_attention on the cache and the mask")


def _stand_in(
    states: torch.Tensor, shape: Sequence[int], make: Callable[[], torch.Tensor], pages: Pages | None
) -> CachedStates:
    tensor: CachedStates = make_wrapper(CachedStates, shape, dtype=states.dtype, device=states.device)
    tensor.states, tensor.sizes, tensor.make, tensor.pages = states, torch.Size(shape), make, pages
    return tensor


def _with_real_tensors(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Any:
    args, keywords = tree_map_only(CachedStates, lambda x: x.make(), (args, kwargs or {}))
    return func(*args, **keywords)


def _repeat_step(func: Any, x: CachedStates, args: Sequence[Any]) -> tuple[int, ...] | None:
    """The result's shape, if the call is one of `x[:, :, None, :, :].expand(...).reshape(...)`."""
    if x.states.ndim != 4:
        return None
    batch, heads, rest = x.sizes[0], x.states.shape[1], x.sizes[-2:]
    if func is torch.Tensor.__getitem__:
        whole = type(args[0]) is tuple and all(k is None or type(k) is slice for k in args[0])
        fits = whole and args[0] == _NEW_AXIS and x.sizes == (batch, heads, *rest)
        return (batch, heads, 1, *rest) if fits else None
    shape = tuple(args)
    if len(x.sizes) != 5 or not all(type(size) is int and size > 0 for size in shape):
        return None
    expands = (
        func is torch.Tensor.expand and x.sizes[2] == 1 and (*shape[:2], *shape[3:]) == (batch, heads, *rest)
    )
    merges = func is torch.Tensor.reshape and shape == (batch, heads * x.sizes[2], *rest)
    return shape if expands or merges else None


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor | None:
    """Call CacheAttention, if it computes just what `scaled_dot_product_attention` would, or give None."""
    if not (isinstance(key, CachedStates) and isinstance(value, CachedStates)) or dropout_p or is_causal:
        return None
    scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
    inputs: tuple[torch.Tensor | None, ...] = query, key.states, value.states
    if key.pages is None:
        operator, inputs = CacheAttention, (*inputs, attn_mask)
        param: dt.OpParam = CacheAttentionParam(scale)
    elif isinstance(attn_mask, CachedStates):
        operator, inputs = PagedAttention, (*inputs, key.pages.table, key.pages.positions)
        param = PagedAttentionParam(scale, key.pages.window)
    else:
        return None
    if (
        not isinstance(key.states, dt.Tensor)  # as in the dry run that proves micro-batches
        or not operator.fits(*inputs)
        or not (len(key.sizes) == 4 and key.sizes[:3] == value.sizes[:3])
        or (query.shape[1] % key.sizes[1] if enable_gqa else query.shape[1] != key.sizes[1])
        or torch.is_autocast_enabled(query.device.type)
        or len({x.device_mesh for x in inputs if isinstance(x, dt.Tensor)}) > 1
    ):
        return None
    output: torch.Tensor = dt.call(param, *inputs)
    return output
