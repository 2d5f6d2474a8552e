"""The torch call that an operator is bound to, and must equal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

import dtorch_core as dt
from dtorch_testing import _compat
from dtorch_testing._call import Call, Inputs
from dtorch_testing._errors import blame


class TorchCall(NamedTuple):
    op: _compat.Overload
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def run(self) -> list[torch.Tensor]:
        return tensors_in(self.op(*self.args, **self.kwargs))


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def stand_ins(tensors: Inputs, mesh: dt.DeviceMesh) -> list[dt.Operand | None]:
    """Replicated operands with the tensors' metas, to run inference on."""
    return [None if x is None else dt.Operand.of(dt.TensorMeta.of(x), mesh) for x in tensors]


def param_of(call: Call, bound: TorchCall, tensors: Inputs) -> dt.OpParam | None:
    """The param that `from_torch` makes of a torch call, or None if it declines or takes other inputs."""
    operands = stand_ins(tensors, dt.DeviceMesh(call.device, [0]))
    by_id = {id(x): y for x, y in zip(tensors, operands, strict=True) if y}

    def shown(value: object) -> object:
        if isinstance(value, list | tuple):
            return [shown(item) for item in value]
        return by_id.get(id(value), value)

    args, kwargs = [shown(x) for x in bound.args], {name: shown(x) for name, x in bound.kwargs.items()}
    read = call.operator.from_torch(bound.op, args, kwargs)
    same_inputs = read and list(read[1]) == [None if x is None else by_id[id(x)] for x in tensors]
    return read[0] if read and same_inputs and type(read[0]) is type(call.param) else None


def torch_call(call: Call, tensors: Inputs) -> TorchCall | None:
    """The torch call on these tensors, from `to_torch` or else from the schemas of `torch_ops`."""
    with blame("contract", "to_torch"):
        named = call.operator.to_torch(call.param, tensors)
        if named is not None:
            return TorchCall(*named)
    for op in call.operator.torch_ops:
        guess = _fill_schema(op, call.param, tensors)
        try:
            if guess and param_of(call, guess, tensors) == call.param:
                return guess
        except Exception:
            continue
    return None


def _fill_schema(op: _compat.Overload, param: dt.OpParam, tensors: Inputs) -> TorchCall | None:
    """Give the tensor arguments the inputs, in order, and the others the param's fields of their names."""
    remaining, args, kwargs = list(tensors), [], {}
    value: object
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
