"""A tensor that holds a source and no values. transformers renames, converts and ties it like any other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from dtorch_models import _compat
from dtorch_models._checkpoint.sources import Cast, Computed, Joined, Source, Viewed

_aten = torch.ops.aten
_SAME = (_aten.alias.default, _aten.clone.default, _aten.detach.default)


class NeedsValuesError(Exception):
    """A weight is changed in place, which a source cannot express."""


class Deferred(torch.Tensor):
    """A weight that has not been read yet. It passes for a contiguous CPU tensor.

    A call on it gives another Deferred where a Source can express the result, and otherwise reads it at once.
    """

    source: Source
    __torch_function__ = _compat.disabled_torch_function

    def __new__(cls, source: Source) -> Deferred:
        with torch.inference_mode(False):  # a view and its base must be of one mode
            tensor: Deferred = _compat.make_wrapper(cls, source.shape, dtype=source.dtype, device="cpu")
        tensor.source = source
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({self.source})"

    def tolist(self) -> Any:
        return self.source.read().tolist()

    def is_pinned(self, device: object = None) -> bool:
        return False

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.source.read().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: _compat.OpOverload, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op in _SAME:
            return Deferred(args[0].source)
        if op is _compat.TO_COPY and str(kwargs.get("device") or "cpu") == "cpu":
            source, dtype = args[0].source, kwargs.get("dtype") or args[0].dtype
            return Deferred(source if dtype == source.dtype else Cast(source.shape, dtype, source))
        name, tensors = op.overloadpacket.__name__, _compat.tensor_leaves((args, kwargs))
        if name.endswith("_like") or name.startswith("new_"):  # they read no values
            return op(_meta(args[0]), *args[1:], **kwargs | {"device": kwargs.get("device") or "cpu"})
        if str(kwargs.get("device")) == "meta" or any(x.is_meta for x in tensors):
            return _call(op, args, kwargs, _meta)
        if _compat.schema(op).is_mutable:
            if isinstance(kwargs.get("out", args[0]), Deferred | list):
                raise NeedsValuesError(f"{op} changes a weight in place")
        elif (
            all(isinstance(x, Deferred) for x in tensors) and torch.Tag.nondeterministic_seeded not in op.tags
        ):
            if op is _aten.equal.default:  # transformers compares tied weights that a file holds twice
                a, b = args[0].source, args[1].source
                return a.shape == b.shape and all(map(torch.equal, a.blocks(), b.blocks()))
            if (result := _defer(op, args, kwargs)) is not None:
                return result
        return _call(op, args, kwargs, lambda x: x.source.read())


def _meta(x: torch.Tensor) -> torch.Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def _call(op: _compat.OpOverload, args: Any, kwargs: Any, convert: Any) -> Any:
    args, kwargs = _compat.tree_map_only(Deferred, convert, (args, kwargs))
    return op(*args, **kwargs)


def _defer(op: _compat.OpOverload, args: Any, kwargs: Any) -> Any:
    """The call's result as deferred tensors, or None if even its form depends on values."""
    try:
        found = _call(op, args, kwargs, _meta)
    except RuntimeError:
        return None
    several = isinstance(found, list | tuple)
    if not all(isinstance(meta, torch.Tensor) for meta in (found if several else [found])):
        return None
    if several:
        return type(found)([Deferred(_source(op, args, kwargs, meta, k)) for k, meta in enumerate(found)])
    return Deferred(_source(op, args, kwargs, found, None))


def _source(
    op: _compat.OpOverload, args: Any, kwargs: Any, meta: torch.Tensor, position: int | None
) -> Source:
    """The Source of a call's result, or of the one at `position` if it has several."""
    shape = tuple(meta.shape)
    if op.is_view and (viewed := _viewed(args[0].source, meta)):
        return viewed
    if op in (_aten.cat.default, _aten.stack.default):
        dim = (args[1] if args[1:] else kwargs.get("dim", 0)) % meta.ndim
        parts = [x.unsqueeze(dim) if op is _aten.stack.default else x for x in args[0]]
        if all((x.ndim, x.dtype) == (meta.ndim, meta.dtype) for x in parts):
            return Joined(shape, meta.dtype, tuple([x.source for x in parts]), dim)
    named = tuple([(name, _frozen(value)) for name, value in kwargs.items()])
    return Computed(shape, meta.dtype, str(op), _frozen(args), named, position)


def _frozen(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple([_frozen(item) for item in value])
    return value.source if isinstance(value, Deferred) else value


def _viewed(inner: Source, view: torch.Tensor) -> Viewed | None:
    """Tell from a view's strides whether it only slices, reorders, adds and drops dims."""
    if view.dtype != inner.dtype or view.is_conj() or view.is_neg() or not view.numel():
        return None
    strides: Sequence[int] = torch.empty(inner.shape, device="meta").stride()
    corner = [
        int(view.storage_offset()) // step % size for step, size in zip(strides, inner.shape, strict=True)
    ]
    by_stride = {step: dim for dim, step in enumerate(strides) if inner.shape[dim] > 1}
    along: list[int | None] = [None] * len(strides)
    for own, (size, step) in enumerate(zip(view.shape, view.stride(), strict=True)):
        if size > 1:
            dim = by_stride.pop(step, None)
            if dim is None or corner[dim] + size > inner.shape[dim]:
                return None
            along[dim] = own
    return Viewed(tuple(view.shape), view.dtype, inner, tuple(corner), tuple(along))
