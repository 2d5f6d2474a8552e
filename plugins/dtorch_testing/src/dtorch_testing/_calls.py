"""A case through the whole runtime, as a user's call goes: binding, redistribution and decompositions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

import dtorch_core as dt
from dtorch_testing._binding import tensors_in, torch_call
from dtorch_testing._case import Case, Fault, Refused, about, blame
from dtorch_testing._compare import Slack, expect_same
from dtorch_testing._kernel import reseed, torch_device
from dtorch_testing._memory import same_strides, strided
from dtorch_testing._placed import operands_of
from dtorch_testing._shards import reduce_op, split
from dtorch_testing._whole import Reference, result_name, run_whole, with_mutated


def _distribute(case: Case) -> tuple[list[Any], dt.DeviceMesh]:
    operands, mesh = operands_of(case)
    tensors: list[Any] = []
    for index, (x, operand) in enumerate(zip(case.inputs, operands, strict=True)):
        if x is None or operand is None:
            tensors.append(None)
        elif reduce_op(operand):
            shards = split(x, operand, case.seed + index, torch_device(case))
            tensors.append(dt.from_local_tensors(shards, mesh, operand.placements))
        else:
            tensors.append(dt.distribute_tensor(x, mesh, operand.placements))
    return tensors, mesh


def check_through_runtime(case: Case, reference: Reference, *, unmatched: bool) -> set[int]:
    """Check the call, and if no row matches, each decomposition. Returns those that took the case."""
    with about(case), torch.no_grad():
        tensors, mesh = _distribute(case)
        pairs = list(zip(case.inputs, tensors, strict=True))
        if not all(x is None or same_strides(x.shape, x.stride(), y.stride()) for x, y in pairs):
            # Distributing closes gaps, and the strides can decide what an operator does.
            case = replace(case, inputs=[y if x is None else strided(x, y.stride(), "cpu") for x, y in pairs])
            try:
                reference = run_whole(case, given=True)
            except Refused:
                return set()
        taken = set()
        if unmatched and any(not p.is_replicate() for x in tensors if x is not None for p in x.placements):
            for index, function in enumerate(dt.OperatorFactory.default().decompositions(case.cls)):
                if _check_decomposition(case, reference, function):
                    taken.add(index)
        check = "decomposition" if taken else "placement"
        with blame(check, "the call on distributed tensors"):
            call = torch_call(case, tensors) if reference.bound else None
            reseed(case)
            if call and dt.OperatorFactory.default().for_torch(call.op) is case.cls:
                outputs = call.run()
            else:
                result = dt.call(reference.operator.param, *tensors, device_mesh=mesh)
                outputs = tensors_in(result.result() if isinstance(result, dt.Future) else result)
                outputs = [] if isinstance(result, dt.Future) else outputs
            _compare(check, "the call", case, reference, tensors, outputs)
        return taken


def _check_decomposition(case: Case, reference: Reference, function: Any) -> bool:
    name = getattr(function, "__qualname__", repr(function))
    tensors, mesh = _distribute(case)
    with blame("decomposition", name):
        operator = dt.OperatorFactory.default().new_operator(reference.operator.param, tensors, mesh)
        result = function(operator, tensors)
        if result is not None:
            _compare("decomposition", name, case, reference, tensors, tensors_in(result))
    return result is not None


def _compare(
    check: str, who: str, case: Case, reference: Reference, inputs: Sequence[Any], outputs: Sequence[Any]
) -> None:
    operator = reference.operator
    results = with_mutated(operator, inputs, outputs)
    if len(results) != len(reference.results):
        raise Fault(check, f"{who} gave {len(outputs)} tensors, and one device another number")
    pending = [x for x in (*inputs, *outputs) if isinstance(x, dt.Tensor) and reduce_op(x) == "sum"]
    slack = Slack([shard for x in pending for shard in x.local_tensors()])
    for position, (y, wanted) in enumerate(zip(results, reference.results, strict=True)):
        got = y.full_tensor() if isinstance(y, dt.Tensor) else y
        expect_same(
            check, f"{result_name(operator, len(results), position)} of {who}", case, got, wanted, slack
        )
    for index, (old, new) in enumerate(zip(case.inputs, inputs, strict=True)):
        if old is not None and index not in operator.mutates:
            expect_same(check, f"after {who}, input {index}", case, new.full_tensor(), old, exact=True)
