"""The torch call that an operator must equal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

import dtorch_core as dt
from dtorch_testing import _compat
from dtorch_testing._case import Case, blame


class TorchCall(NamedTuple):
    op: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def run(self) -> list[torch.Tensor]:
        with torch.no_grad():
            return tensors_in(self.op(*self.args, **self.kwargs))


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def stand_ins(tensors: Sequence[torch.Tensor | None], mesh: dt.DeviceMesh) -> list[dt.Operand | None]:
    return [None if x is None else dt.Operand.of(dt.TensorMeta.of(x), mesh) for x in tensors]


def read_call(case: Case, call: TorchCall, tensors: Sequence[Any]) -> tuple[Any, list[Any]] | None:
    """The param and inputs that `from_torch` makes of a call on `tensors`, or None if it declines."""
    mesh = dt.DeviceMesh(case.device, [0])
    operands = {id(x): y for x, y in zip(tensors, stand_ins(tensors, mesh), strict=True) if y}
    originals = {operands[id(x)]: x for x in tensors if x is not None}

    def shown(value: Any) -> Any:
        return (
            [shown(item) for item in value]
            if type(value) in (list, tuple)
            else operands.get(id(value), value)
        )

    kwargs = {name: shown(value) for name, value in call.kwargs.items()}
    read = case.cls.from_torch(call.op, shown(list(call.args)), kwargs)
    return read and (read[0], [x and originals[x] for x in read[1]])


def torch_call(case: Case, tensors: Sequence[Any]) -> TorchCall | None:
    """The case's call on these tensors, from `to_torch` or else from the schemas of `torch_ops`."""
    with blame("contract", "to_torch"):
        call = case.cls.to_torch(case.param, tensors)
        if call is not None:
            return TorchCall(*call)
    for op in case.cls.torch_ops:
        guess = _fill_schema(op, case.param, tensors)
        try:
            read = guess and read_call(case, guess, tensors)
        except Exception:
            continue
        if read and read[0] == case.param and list(map(id, read[1])) == list(map(id, tensors)):
            return guess
    return None


def _fill_schema(op: Any, param: Any, tensors: Sequence[Any]) -> TorchCall | None:
    """Give the tensor arguments the inputs, in order, and the others the param's fields of their names."""
    remaining, args, kwargs = list(tensors), [], {}
    for argument in _compat.arguments(op):
        if str(argument.type) in ("Tensor", "Optional[Tensor]") and remaining:
            value = remaining.pop(0)
        elif str(argument.type) == "List[Tensor]":
            value, remaining = remaining, []
        elif hasattr(param, argument.name):
            value = getattr(param, argument.name)
        elif argument.has_default_value():
            value = argument.default_value
        else:
            return None
        if argument.kwarg_only:
            kwargs[argument.name] = value
        else:
            args.append(value)
    return None if remaining else TorchCall(op, args, kwargs)
