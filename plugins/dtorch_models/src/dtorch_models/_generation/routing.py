"""Sending some calls of a decode step to better operators, whatever model makes them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

import dtorch_core as dt
from dtorch_models._compat import tree_map_only
from dtorch_models._generation.attention import CacheAttention, CacheAttentionParam

_NEW_AXIS = (slice(None), slice(None), None, slice(None), slice(None))
_FORM = (torch.Tensor.shape.__get__, torch.Tensor.dtype.__get__, torch.Tensor.size, torch.Tensor.dim)  # type: ignore[attr-defined]


def _has_grouped_mm(device: torch.device) -> bool:
    return device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 0)


def _grouped_mm(tokens: torch.Tensor, experts: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.grouped_mm(tokens, experts, offs=offs)


class _Repeated(NamedTuple):
    """A step of transformers' `repeat_kv` on `states`. `stand_in` has its shape, and `make` computes it."""

    stand_in: torch.Tensor
    states: torch.Tensor
    make: Callable[[], torch.Tensor]


class CacheRouting(TorchFunctionMode):
    """Replaces `scaled_dot_product_attention` where its keys and values are among `states`.

    `repeat_kv` would copy all of a cache before that call, so it gives a stand-in with no values. Any other
    call that uses the stand-in gets the real copy.

    While it is recorded, transformers multiplies by experts with an operator of its own, which would gather
    them. That call goes back to torch's `grouped_mm`.
    """

    def __init__(self, states: Iterable[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._states = {id(x) for x in states}
        self._repeated: dict[int, _Repeated] = {}
        self._experts_product = getattr(torch.ops.transformers, "grouped_mm_fallback", None)

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention:
            if (output := self._attend(*args, **kwargs)) is not None:
                return output
        elif func is self._experts_product and _has_grouped_mm(args[0].device):
            func = _grouped_mm
        elif args and id(args[0]) in self._repeated and func in _FORM:
            return func(*args, **kwargs)
        elif args and not kwargs and (stand_in := self._defer(func, args[0], args[1:])) is not None:
            return stand_in
        if self._repeated:
            args, kwargs = tree_map_only(torch.Tensor, self._real, (args, kwargs))
        return func(*args, **kwargs)

    def _real(self, x: torch.Tensor) -> torch.Tensor:
        return self._repeated[id(x)].make() if id(x) in self._repeated else x

    def _source(self, x: torch.Tensor) -> torch.Tensor:
        return self._repeated[id(x)].states if id(x) in self._repeated else x

    def _defer(self, func: Any, x: Any, args: Sequence[Any]) -> torch.Tensor | None:
        """The result's stand-in, if the call is one of `x[:, :, None, :, :].expand(...).reshape(...)`."""
        earlier = self._repeated.get(id(x))
        if earlier is None:
            if id(x) not in self._states or func is not torch.Tensor.__getitem__:
                return None
            index = args[0]
            if type(index) is not tuple or any(torch.is_tensor(k) for k in index) or index != _NEW_AXIS:  # type: ignore[no-untyped-call]
                return None
            shape = (*x.shape[:2], 1, *x.shape[2:])
        else:
            shape, (batch, heads, *rest) = tuple(args), earlier.states.shape
            expands = func is torch.Tensor.expand and (*shape[:2], *shape[3:]) == (batch, heads, *rest)
            merges = func is torch.Tensor.reshape and shape == (batch, heads * x.shape[2], *rest)
            if x.ndim != 5 or not (expands or merges) or min(shape) < 1:
                return None
        stand_in = torch.empty(shape, dtype=x.dtype, device="meta")
        source = (lambda: x) if earlier is None else earlier.make
        self._repeated[id(stand_in)] = _Repeated(stand_in, self._source(x), lambda: func(source(), *args))
        return stand_in

    def _attend(
        self,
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
        """None unless CacheAttention computes just this."""
        k, v = self._source(key), self._source(value)
        if (
            dropout_p
            or is_causal
            or torch.is_autocast_enabled(query.device.type)
            or not {id(k), id(v)} <= self._states
            or not CacheAttention.fits(query, key, value, attn_mask)
            or not CacheAttention.fits(query, k, v, attn_mask)
            or not (enable_gqa or query.shape[1] == key.shape[1])
            or len({x.device_mesh for x in (query, k, v, attn_mask) if isinstance(x, dt.Tensor)}) > 1
        ):
            return None
        param = CacheAttentionParam(query.shape[-1] ** -0.5 if scale is None else float(scale))
        output: torch.Tensor = dt.call(param, query, k, v, attn_mask)
        return output
