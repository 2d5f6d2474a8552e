"""The calls that point a tensor at another part of its storage, or at another storage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._call_site import current_site
from dtorch_core._dispatch.general_path import apply
from dtorch_core._errors import InputError, PluginError
from dtorch_core._layout.tensor_meta import TensorMeta
from dtorch_core._operators.factory import OperatorFactory
from dtorch_core._operators.operand import Operand
from dtorch_core._runtime.runtime import runtime
from dtorch_core._runtime.strategy import strategy_for
from dtorch_core._tensor import aliasing
from dtorch_core._tensor.addresses import Window, extent
from dtorch_core._tensor.tensor import Tensor, rebind, wrap_view

_aten = torch.ops.aten


_known: ContextVar[Tensor | None] = ContextVar("dtorch_known_window", default=None)


def known_window(base: Tensor, view: Tensor) -> torch.Tensor:
    """An alias of `view` that autograd takes to be a direct `as_strided` of `base`."""

    def make() -> torch.Tensor:
        _known.set(view)
        return torch.as_strided(base, view.shape, view.stride(), view.storage_offset())

    return copy_context().run(make)


def _window(base: Tensor, size: Sequence[int], stride: Sequence[int], offset: int) -> Tensor:
    """Call the pack's `as_strided`. It counts the offset from its input, which spans the whole storage."""
    rt, site, op = runtime(), current_site(), _aten.as_strided.default
    cls: Any = OperatorFactory.default().for_torch(op)
    if cls is None:
        raise PluginError(f"no installed pack serves {op}: install dtorch-ops-standard")
    with rt.lock:
        spec = aliasing.current(rt, base._ref, site).spec
        param, _ = cls.from_torch(op, [Operand(spec), list(size), list(stride), offset], {})
        results: Any = apply(rt, strategy_for(rt, cls, param, [spec], spec.mesh), [base], site)
    view: Tensor = results[0]
    return view


def _whole_storage(x: Tensor) -> Tensor:
    """A tensor of `x`'s dtype that spans its storage."""
    base = wrap_view(runtime(), aliasing.root_of(x._ref), x)
    if base.dtype == x.dtype:
        return base
    ratio = max(1, x.dtype.itemsize // base.dtype.itemsize)
    flat: Any = _window(base, [base.numel() // ratio * ratio], [1], 0).view(x.dtype)
    return flat  # type: ignore[no-any-return]


def as_strided(
    x: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    if (known := _known.get()) is not None:
        return wrap_view(runtime(), known._ref, x)
    offset = x.storage_offset() if storage_offset is None else storage_offset
    return wrap_view(runtime(), _window(_whole_storage(x), size, stride, offset)._ref, x)


def _point_at(x: Tensor, value: Any) -> Tensor:
    rebind(x, wrap_view(runtime(), value._ref, x))
    return x


def _restride(x: Tensor, meta: TensorMeta, offset: int) -> Tensor:
    """Make `x` this window of its storage, which grows if it has to. Other views go on sharing it."""
    root = aliasing.root_of(x._ref)
    held = root.operand.meta
    needed = meta.numel and (offset + extent(meta)) * x.dtype.itemsize
    if needed > extent(held) * held.dtype.itemsize:
        rt = runtime()
        with rt.lock:
            old = wrap_view(rt, root, x)
            grown: Any = old.new_empty(-(-needed // held.dtype.itemsize))
            kept = _window(grown, held.shape, held.stride, 0)
            kept.copy_(old)
            aliasing.outgrow(root, kept._ref)
    return _point_at(x, as_strided(x, meta.shape, meta.stride, offset))


def _is_bare(x: Tensor) -> bool:
    """Whether its storage is empty, so that there is nothing to keep."""
    return not aliasing.root_of(x._ref).operand.meta.numel


def _resize(x: Tensor, size: Sequence[int], *, memory_format: torch.memory_format | None = None) -> Tensor:
    try:
        with _compat.plain_torch():
            like = torch.empty(0, dtype=x.dtype, device="meta").resize_(size, memory_format=memory_format)
    except RuntimeError as error:
        raise InputError(str(error)) from None
    if like.shape == x.shape and (memory_format is None or like.stride() == x.stride()):
        return x
    return _restride(x, TensorMeta.of(like), x.storage_offset())


def _resize_as(
    x: torch.Tensor, the_template: torch.Tensor, *, memory_format: torch.memory_format | None = None
) -> torch.Tensor:
    """A tensor with an empty storage also takes the template's placements, which is what `out=` needs."""
    if not isinstance(x, Tensor):
        like = torch.empty_strided(the_template.shape, the_template.stride(), device="meta")
        return x.resize_as_(like, memory_format=memory_format)
    if _is_bare(x) and getattr(the_template, "device_mesh", None) == x.device_mesh:
        form = memory_format or torch.contiguous_format
        return _point_at(x, torch.empty_like(the_template, dtype=x.dtype, memory_format=form))
    if memory_format != torch.preserve_format:
        return _resize(x, the_template.shape, memory_format=memory_format)
    return _restride(x, TensorMeta.of(the_template).compact(), x.storage_offset())


def _set(x: torch.Tensor, source: Any = None, *window: Any) -> Tensor:
    if not isinstance(x, Tensor) or not isinstance(source, Tensor | None):
        raise InputError(
            "set_ cannot make a distributed tensor share memory with a plain tensor or a raw storage. "
            "Give it two distributed tensors, or use copy_."
        )
    if source is None:
        return _point_at(x, x.new_empty(0))
    if source.dtype != x.dtype:
        raise InputError(f"set_ cannot give a tensor of {x.dtype} the storage of one of {source.dtype}")
    _point_at(x, source)
    if not window:
        return x
    offset, size, stride = window[0], window[1], window[2] if window[2:] else ()
    meta = TensorMeta(size, stride, x.dtype) if stride else TensorMeta.contiguous(size, x.dtype)
    return _restride(x, meta, source.storage_offset() + offset)


def _is_set_to(a: torch.Tensor, b: torch.Tensor) -> bool:
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return False
    return aliasing.root_of(a._ref) is aliasing.root_of(b._ref) and Window.of(a._ref) == Window.of(b._ref)


def can_share_data(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether `a.data = b` is allowed. A plain `a` would have no memory, and crash at its next use."""
    return isinstance(a, Tensor) and isinstance(b, Tensor)


CALLS: dict[_compat.OpOverload, Callable[..., Any]] = {
    _aten.as_strided.default: as_strided,
    _aten.as_strided_.default: lambda x, *window: _point_at(x, as_strided(x, *window)),
    _aten.resize_.default: _resize,
    _aten.resize_as_.default: _resize_as,
    _aten.set_.default: _set,
    _aten.set_.source_Tensor: _set,
    _aten.set_.source_Tensor_storage_offset: _set,
    _aten.set_.source_Storage: _set,
    _aten.set_.source_Storage_storage_offset: _set,
    _aten.is_set_to.default: _is_set_to,
    _compat.CAN_SHARE_DATA: can_share_data,
}
