"""Plain tensors for a dry run, such as inputs and masks, which hold values only while they are small."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

import dtorch_core as dt
from dtorch_models import _compat
from dtorch_models._dry_run.fake import FakeTensor, meta_result

_MOST_ELEMENTS = 1 << 18
_FACTORIES = {torch.arange, torch.empty, torch.eye, torch.full, torch.linspace, torch.ones, torch.zeros}


class SizingTensor(FakeTensor):
    """A fake of a plain tensor. `value` has its true values while it is small, and is otherwise None."""

    value: torch.Tensor | None

    @staticmethod
    def of(x: torch.Tensor) -> SizingTensor:
        tensor = SizingTensor.shaped_like(x)
        tensor.value = None if x.is_meta else x
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: _compat.OpOverload, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(issubclass(each, dt.Tensor) for each in types):
            return NotImplemented
        kwargs = kwargs or {}
        known = all(
            x.value is not None for x in _compat.tensor_leaves((args, kwargs)) if isinstance(x, SizingTensor)
        )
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
            values, keywords = _compat.tree_map_only(SizingTensor, lambda x: x.value, (args, kwargs))
            result = op(*values, **keywords)
        elif op.overloadpacket is torch.ops.aten.all and not shapes.ndim:
            result = torch.tensor(True)  # a model checks its inputs, which are of the ordinary kind
        else:
            result = shapes
        first = _compat.schema(op).arguments[0].alias_info
        if first and first.is_write and torch.Tag.inplace_view not in op.tags:
            if isinstance(args[0], SizingTensor) and not known:
                args[0].value = None
            return args[0]
        return _compat.tree_map_only(torch.Tensor, SizingTensor.of, result)

    def tolist(self) -> Any:
        if self.value is None:
            raise _no_values()
        return self.value.tolist()


def _no_values() -> dt.InputError:
    return dt.InputError("it reads the values of a large tensor, which has none in a dry run")


def _is_small(value: Any) -> bool:
    return all(x.numel() <= _MOST_ELEMENTS for x in _compat.tensor_leaves(value))


class FakeFactories(TorchFunctionMode):
    """A mode in which torch's factories give SizingTensors, so that large ones take no memory."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            func not in _FACTORIES
            or _compat.tensor_leaves((args, kwargs))
            or str(kwargs.get("device")) == "meta"
        ):
            return func(*args, **kwargs)
        shape = func(*args, **kwargs | {"device": "meta"})
        return SizingTensor.of(func(*args, **kwargs) if _is_small(shape) else shape)
