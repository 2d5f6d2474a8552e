"""Fake tensors, and the shapes that a torch call would give.

torch's own FakeTensorMode is private, imports the compiler, and cannot give made-up values or meet a
`dt.Tensor`. Each dry run here has a subclass, which says only what happens when code reads values:

- `derive.tracing.DataflowTensor`, for a tensor-parallel plan, reads as zeros: any plan is correct.
- `_pipeline_parallel.tracing.TracedTensor` raises: a read could let one row of a batch affect another.
- `_sizing.tensors.SizingTensor` has its true values while it is small, as positions and masks need.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import torch

from dtorch_models import _compat


class FakeTensor(torch.Tensor):
    """A tensor with a shape, strides, a dtype and a device, and no memory."""

    __torch_function__ = _compat.disabled_torch_function

    @classmethod
    def shaped_like(cls, tensor: torch.Tensor, device: torch.device | str = "cpu") -> Self:
        """A fake of this tensor. It claims a real device, since model code treats `meta` specially."""
        fake: Self = _compat.make_wrapper(
            cls, tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device
        )
        _compat.forbid_data_access(fake)
        return fake

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({list(self.shape)}, {self.dtype})"


def call_key(value: object) -> Hashable:
    """A cache key for a call's arguments: all of them that the shapes of its results may depend on."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, dict):
        return call_key(list(value.items()))
    return tuple(map(call_key, value)) if isinstance(value, list | tuple) else repr(value)


def _on_meta(value: torch.Tensor | torch.device) -> torch.Tensor | torch.device:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta")


def meta_result(op: _compat.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What a call returns, as tensors on the meta device. Raises RuntimeError if that depends on values."""
    if op.overloadpacket.__name__ == "_grouped_mm" and args[0].ndim == 2:  # its meta kernel wants bfloat16
        return torch.empty(len(args[0]), args[1].shape[-1], dtype=args[0].dtype, device="meta")
    args, keywords = _compat.tree_map_only((torch.Tensor, torch.device), _on_meta, (args, dict(kwargs)))
    if any(each.name == "device" and each.kwarg_only for each in _compat.schema(op).arguments):
        keywords["device"] = "meta"
    return op(*args, **keywords)
