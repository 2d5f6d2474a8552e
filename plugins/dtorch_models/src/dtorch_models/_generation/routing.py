"""Sending attention over a fixed cache to CacheAttention, whatever model makes the call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import dtorch_core as dt
from dtorch_models._compat import make_wrapper, tree_map_only
from dtorch_models._generation.attention import CacheAttention, CacheAttentionParam

_NEW_AXIS = (slice(None), slice(None), None, slice(None), slice(None))


class CachedStates(torch.Tensor):
    """What a model gets for the keys or values in its cache, and for each step of `repeat_kv` on them.

    `scaled_dot_product_attention` reads `states` themselves, so they are never repeated. Any other call gets
    the tensor that this one stands for, from `make`.
    """

    states: torch.Tensor
    sizes: torch.Size
    make: Callable[[], torch.Tensor]

    @staticmethod
    def of(states: torch.Tensor) -> CachedStates:
        return _stand_in(states, states.shape, lambda: states)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        first = args[0] if args else None
        if func is torch.nn.functional.scaled_dot_product_attention:
            if (output := _attend(*args, **kwargs or {})) is not None:
                return output
        elif isinstance(first, CachedStates) and not kwargs:
            if getattr(func, "__self__", None) is torch.Tensor.shape:
                return first.sizes
            if shape := _repeat_step(func, first, args[1:]):
                return _stand_in(first.states, shape, lambda: func(first.make(), *args[1:]))
        return _with_real_tensors(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return _with_real_tensors(func, args, kwargs)


def _stand_in(states: torch.Tensor, shape: Sequence[int], make: Callable[[], torch.Tensor]) -> CachedStates:
    tensor: CachedStates = make_wrapper(CachedStates, shape, dtype=states.dtype, device=states.device)
    tensor.states, tensor.sizes, tensor.make = states, torch.Size(shape), make
    return tensor


def _with_real_tensors(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Any:
    args, keywords = tree_map_only(CachedStates, lambda x: x.make(), (args, kwargs or {}))
    return func(*args, **keywords)


def _repeat_step(func: Any, x: CachedStates, args: Sequence[Any]) -> tuple[int, ...] | None:
    """The result's shape, if the call is one of `x[:, :, None, :, :].expand(...).reshape(...)`."""
    batch, heads, *rest = x.states.shape
    if func is torch.Tensor.__getitem__:
        whole = type(args[0]) is tuple and all(k is None or type(k) is slice for k in args[0])
        fits = whole and args[0] == _NEW_AXIS and x.sizes == x.states.shape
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
    inputs = query, key.states, value.states, attn_mask
    if (
        not isinstance(key.states, dt.Tensor)  # as in the dry run that proves micro-batches
        or not CacheAttention.fits(*inputs)
        or not (len(key.sizes) == 4 and key.sizes[:3] == value.sizes[:3])
        or (query.shape[1] % key.sizes[1] if enable_gqa else query.shape[1] != key.sizes[1])
        or torch.is_autocast_enabled(query.device.type)
        or len({x.device_mesh for x in inputs if isinstance(x, dt.Tensor)}) > 1
    ):
        return None
    param = CacheAttentionParam(query.shape[-1] ** -0.5 if scale is None else float(scale))
    output: torch.Tensor = dt.call(param, *inputs)
    return output
