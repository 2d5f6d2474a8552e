"""The kit as plain calls, for pytest and for the snippets that reproduce failures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

import dtorch_core as dt
from dtorch_testing._case import Fault, Inputs, Placements, Refused, about
from dtorch_testing._contract import check_param
from dtorch_testing._placed import check_rows_refuse, place
from dtorch_testing._report import ConformanceError, Report
from dtorch_testing._runner import check_operator
from dtorch_testing._session import NO_GPU, Target, as_case, check_device, examples_of, select, session
from dtorch_testing._snippet import failure_of
from dtorch_testing._tally import check_placed
from dtorch_testing._whole import BadValues, run_whole


@dataclass(frozen=True)
class Check:
    """One operator on one device type. Call it in a test."""

    operator: type[dt.Operator]
    device: str
    examples: int | None = None
    seed: int = 0

    def run(self) -> Report:
        if self.device == "cuda" and not torch.cuda.is_available():
            plugin = dt.OperatorFactory.default().plugin_of(self.operator)
            return Report(self.operator.op_type, plugin, self.device, skipped=NO_GPU)
        return check_operator(self.operator, device=self.device, examples=self.examples, seed=self.seed)

    def __call__(self) -> None:
        __tracebackhide__ = True
        report = self.run()
        if report.failures:
            raise ConformanceError(str(report))
        if report.skipped:
            import pytest

            pytest.skip(report.skipped)

    def __str__(self) -> str:
        return f"{self.operator.op_type}-{self.device}"


def checks(
    *targets: Target, device: str | None = None, examples: int | None = None, seed: int = 0
) -> list[Check]:
    """A Check for each operator of these plugins, `op_type`s or classes; with none, for all operators.

    By default there is one for the CPU and one for CUDA, which is skipped if there is no GPU.
    """
    if device is not None:
        check_device(device)
    devices = ("cpu", "cuda") if device is None else (device,)
    return [Check(cls, each, examples, seed) for each in devices for cls in select(targets)]


def example(operator: Target, index: int) -> tuple[Any, Inputs]:
    """The param and inputs of one of an operator's examples."""
    found = examples_of(select([operator])[0], "cpu")
    if not 0 <= index < len(found):
        raise dt.InputError(f"{operator} has {len(found)} examples, so none with the index {index}")
    return found[index].param, found[index].inputs


def check_call(
    param: dt.OpParam,
    inputs: Inputs,
    mesh_shape: Sequence[int] = (1,),
    placements: Placements | None = None,
    *,
    device: str = "cpu",
    seed: int = 0,
) -> None:
    """Run every check on one call, with a list of placements for each of the plain `inputs`.

    Raises ConformanceError on a fault. A call that the operator rightly refuses raises dt.InputError.
    """
    __tracebackhide__ = True
    cls = dt.OperatorFactory.default().for_param(param)
    if placements is not None and len(placements) != len(inputs):
        raise dt.InputError(f"{len(inputs)} inputs need as many lists of placements, not {len(placements)}")
    with session(device):
        try:
            case = as_case(cls, (param, inputs), device)
            case = replace(case, mesh_shape=tuple(mesh_shape), placements=placements, seed=seed)
            with about(case):
                check_param(cls, param)
            try:
                reference = run_whole(case, given=True)
            except BadValues as refusal:
                check_rows_refuse(case, place(case, refusal.operator.param), str(refusal))
                raise
            check_placed(case, reference, through_runtime=True)
        except Refused as refusal:
            raise dt.InputError(f"{cls.op_type} refuses this call: {refusal}") from None
        except Fault as fault:
            failure = replace(failure_of(fault, cls.op_type), snippet="")
            raise ConformanceError(str(failure)) from fault.__cause__
