"""The ATen call that an InferredOp stands for, whichever pack serves it."""

from __future__ import annotations

from typing import Any, NamedTuple

from dtorch_core import extend
from dtorch_ops_fused import _compat


class TorchCall(NamedTuple):
    """An ATen call. `name` is such as "mul.Tensor", and `arguments` has all, with Operands for tensors."""

    name: str
    op: Any
    arguments: dict[str, Any]
    defaults: dict[str, Any]


def torch_call(inferred: extend.InferredOp) -> TorchCall | None:
    """The ATen call that an InferredOp stands for. None if it is none, or does more than compute."""
    if TorchCall not in inferred.memo:
        inferred.memo[TorchCall] = _find(inferred)
    found: TorchCall | None = inferred.memo[TorchCall]
    return found


def _find(inferred: extend.InferredOp) -> TorchCall | None:
    operator = inferred.operator
    if not operator.torch_ops or not operator.outputs or inferred.stream_kind != "compute":
        return None
    if inferred.written or operator.side_effects or operator.fallback:
        return None
    try:
        call = operator.to_torch(operator.param, operator.inputs)
    except Exception:  # a pack may have written it for real tensors only
        return None
    if call is None or not str(call[0]).startswith("aten."):
        return None
    op, args, kwargs = call
    defaults = _compat.defaults(op)
    arguments = defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)
    return TorchCall(str(op).removeprefix("aten.").removesuffix(".default"), op, arguments, defaults)
