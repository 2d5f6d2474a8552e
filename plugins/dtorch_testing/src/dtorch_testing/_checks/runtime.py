"""A call through the whole runtime, as a user's goes: binding, redistribution and decompositions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

import dtorch_core as dt
from dtorch_testing._binding import tensors_in, torch_call
from dtorch_testing._call import Call, Inputs
from dtorch_testing._checks.compare import expect_unchanged
from dtorch_testing._checks.kernels import reseed, result_name, with_mutated
from dtorch_testing._checks.one_device import Reference, check_one_device
from dtorch_testing._errors import Fault, about, blame
from dtorch_testing._memory import same_strides, strided
from dtorch_testing._shards import reduce_op

Decomposition = Callable[[dt.Operator, Inputs], object]


def name_of(function: Decomposition) -> str:
    return getattr(function, "__qualname__", repr(function))


def as_distributed(call: Call, reference: Reference, tensors: Inputs) -> tuple[Call, Reference]:
    """The call with the strides that distributing gave its inputs, which can decide what an operator does."""
    pairs = [(x, y) for x, y in zip(call.inputs, tensors, strict=True)]
    if all(x is None or y is None or same_strides(x.shape, x.stride(), y.stride()) for x, y in pairs):
        return call, reference
    call = replace(
        call, inputs=[None if x is None or y is None else strided(x, y.stride(), "cpu") for x, y in pairs]
    )
    return call, check_one_device(call, given=True)


def is_served_by_torch(call: Call, reference: Reference) -> bool:
    """Whether users reach the operator by a torch call, and not by `dt.call`."""
    bound = torch_call(call, call.inputs) if reference.bound else None
    return bound is not None and dt.OperatorFactory.default().for_torch(bound.op) is call.operator


def entry_point(call: Call, reference: Reference) -> Callable[..., object]:
    """The function of the input tensors by which a user makes this call."""
    if not is_served_by_torch(call, reference):
        param, mesh = reference.operator.param, call.mesh
        return lambda *tensors: dt.call(param, *tensors, device_mesh=mesh)

    def run(*tensors: torch.Tensor | None) -> object:
        bound = torch_call(call, tensors)
        return bound and bound.run()

    return run


def check_through_runtime(call: Call, reference: Reference, *, unmatched: bool) -> list[Decomposition]:
    """Check the call, and if no row matches, each decomposition. Returns those that took the call."""
    with about(call), torch.no_grad():
        tensors = call.distribute()
        call, reference = as_distributed(call, reference, tensors)
        spread = any(not p.is_replicate() for x in tensors if x is not None for p in x.placements)
        offered = dt.OperatorFactory.default().decompositions(call.operator) if unmatched and spread else []
        taken: list[Decomposition] = [each for each in offered if _check_decomposition(call, reference, each)]
        check = "decomposition" if taken else "placement"
        with blame(check, "the call on distributed tensors"):
            reseed(call)
            result = entry_point(call, reference)(*tensors)
            if isinstance(result, dt.Future):
                result.result()
            compare_results(check, "the call", call, reference, tensors, tensors_in(result))
        return taken


def _check_decomposition(call: Call, reference: Reference, function: Decomposition) -> bool:
    tensors = call.distribute()
    with blame("decomposition", name_of(function)):
        operator = dt.OperatorFactory.default().new_operator(reference.operator.param, tensors, call.mesh)
        result = function(operator, tensors)
        if result is not None:
            compare_results("decomposition", name_of(function), call, reference, tensors, tensors_in(result))
    return result is not None


def whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, dt.Tensor) else tensor


def terms_of(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """The terms of a pending sum, or none."""
    return tensor.local_tensors() if isinstance(tensor, dt.Tensor) and reduce_op(tensor) == "sum" else ()


def compare_results(
    check: str, who: str, call: Call, reference: Reference, inputs: Inputs, outputs: Sequence[torch.Tensor]
) -> None:
    """Distributed outputs must equal the reference, and inputs that are not mutated must be unchanged."""
    operator = reference.operator
    results = with_mutated(operator, inputs, outputs)
    if len(results) != len(reference.expected.results):
        raise Fault(check, f"{who} gave {len(outputs)} tensors, and one device another number")
    for position, y in enumerate(results):
        what, terms = f"{result_name(operator, len(results), position)} of {who}", terms_of(y)
        reference.expected.compare(check, what, position, whole(y), terms=terms)
    for index, (old, new) in enumerate(zip(call.inputs, inputs, strict=True)):
        if old is not None and new is not None and index not in operator.mutates:
            expect_unchanged(check, f"after {who}, input {index}", call, whole(new), old)
