"""Plain tensors for a dry run, such as inputs and masks, which hold values only while they are small."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

import dtorch_core as dt
from dtorch_models import _compat
from dtorch_models._pipeline_parallel.tracing import call_key, meta_result, tensors_of

_MOST_ELEMENTS = 1 << 18
_FACTORIES = {torch.arange, torch.empty, torch.eye, torch.full, torch.linspace, torch.ones, torch.zeros}


class _Sparing(torch.Tensor):
    value: torch.Tensor | None
    __torch_function__ = _compat.disabled_torch_function

    @staticmethod
    def of(x: torch.Tensor) -> _Sparing:
        tensor: _Sparing = _compat.hollow(_Sparing, x.shape, x.stride(), x.dtype)
        tensor.value = None if x.is_meta else x
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(issubclass(each, dt.Tensor) for each in types):
            return NotImplemented
        kwargs = kwargs or {}
        known = all(x.value is not None for x in tensors_of((args, kwargs)) if isinstance(x, _Sparing))
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(op.tags):
            shapes = meta_result(op, args, kwargs)
        elif known:
            shapes = None
        else:
            try:
                shapes = meta_result(op, args, kwargs)
            except RuntimeError:
                raise _no_values() from None
        if known and _is_small(shapes):
            values, keywords = _compat.tree_map_only(_Sparing, lambda x: x.value, (args, kwargs))
            result = op(*values, **keywords)
        elif op.overloadpacket is torch.ops.aten.all and not shapes.ndim:
            result = torch.tensor(True)  # a model checks its inputs, which are of the ordinary kind
        else:
            result = shapes
        first = _compat.schema(op).arguments[0].alias_info
        if first and first.is_write and torch.Tag.inplace_view not in op.tags:
            if isinstance(args[0], _Sparing) and not known:
                args[0].value = None
            return args[0]
        return _compat.tree_map_only(torch.Tensor, _Sparing.of, result)

    def tolist(self) -> Any:
        if self.value is None:
            raise _no_values()
        return self.value.tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor{call_key(self)}"


def _no_values() -> dt.InputError:
    return dt.InputError("it reads the values of a large tensor, which has none in a dry run")


def _is_small(value: Any) -> bool:
    return all(x.numel() <= _MOST_ELEMENTS for x in tensors_of(value))


class NoData(TorchFunctionMode):
    """Inside it, torch's factories and all that follows from them take next to no memory."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _FACTORIES or tensors_of((args, kwargs)) or str(kwargs.get("device")) == "meta":
            return func(*args, **kwargs)
        shape = func(*args, **kwargs | {"device": "meta"})
        return _Sparing.of(func(*args, **kwargs) if _is_small(shape) else shape)
