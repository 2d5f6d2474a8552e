"""The checks of an operator that need no values."""

from __future__ import annotations

import pickle

import dtorch_core as dt
from dtorch_testing._errors import Fault, blame


def check_param(cls: type[dt.Operator], param: object) -> None:
    """Inference is cached by the param, and other processes get it by pickle."""
    if not isinstance(param, dt.OpParam) or type(param) is not cls.param_type:
        raise Fault("contract", f"the param {param!r} is not a {cls.param_type.__name__}")
    with blame("contract", "hashing the param"):
        hash(param)
    with blame("contract", "pickling the param"):
        copy = pickle.loads(pickle.dumps(param))
    # A NaN field is unequal to its copy, but prints alike.
    if (copy != param or hash(copy) != hash(param)) and (
        "nan" not in repr(param) or repr(copy) != repr(param)
    ):
        raise Fault(
            "contract", f"the param {param!r} is not equal to its pickled copy, or hashes differently"
        )


def check_declarations(operator: dt.Operator) -> None:
    """What an inferred operator says of itself is well-formed."""
    with blame("contract", "cost"):
        cost = operator.cost()
    if not (isinstance(cost, tuple) and len(cost) == 2 and all(type(n) is int and n >= 0 for n in cost)):
        raise Fault("contract", f"cost must be a dt.Cost of two integers from 0 up, not {cost!r}")
    info = operator.assign_info
    if (
        not isinstance(info, dt.OperatorAssignInfo)
        or tuple(stream.device for stream in info.streams) != operator.device_mesh.devices
        or {stream.kind for stream in info.streams} not in ({"compute"}, {"communicate"})
    ):
        raise Fault("contract", f"the assign info must have a stream, of one kind, on each device: {info!r}")
    present = [index for index, x in enumerate(operator.inputs) if x is not None]
    if any(index not in present for index in operator.mutates):
        raise Fault("contract", f"`mutates` is {operator.mutates}, but the inputs are {present}")
    for position, index in operator.aliases.items():
        if index not in present or position not in range(len(operator.outputs)):
            raise Fault("contract", f"`aliases` is {operator.aliases}, but there is no such output or input")
        if index not in operator.mutates and len(present) > 1:
            raise Fault("contract", "an operator that returns a view must take exactly one tensor")
