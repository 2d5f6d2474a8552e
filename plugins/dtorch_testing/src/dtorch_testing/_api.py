"""The kit as plain calls, for pytest and for the snippets that reproduce failures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

import dtorch_core as dt
from dtorch_testing._call import Call, Inputs, Placements
from dtorch_testing._checks.call import check_everything
from dtorch_testing._errors import ConformanceError, Fault, Refused
from dtorch_testing._report import Report
from dtorch_testing._runner import check_operator
from dtorch_testing._session import NO_GPU, Target, as_call, check_device, examples_of, select, session
from dtorch_testing._snippet import failure_of


@dataclass(frozen=True)
class Check:
    """One operator on one device type. Call it in a test."""

    operator: type[dt.Operator]
    device: str
    examples: int | None = None
    seed: int = 0
    shrink: bool = True

    def run(self) -> Report:
        if self.device == "cuda" and not torch.cuda.is_available():
            plugin = dt.OperatorFactory.default().plugin_of(self.operator)
            return Report(self.operator.op_type, plugin, self.device, skipped=NO_GPU)
        return check_operator(
            self.operator, device=self.device, examples=self.examples, seed=self.seed, shrink=self.shrink
        )

    def __call__(self) -> None:
        __tracebackhide__ = True
        report = self.run()
        if report.failures:
            error = ConformanceError(str(report))
            for failure in report.failures:
                if failure.falsifying:
                    error.add_note(failure.falsifying)
            raise error
        if report.skipped:
            import pytest

            pytest.skip(report.skipped)

    def __str__(self) -> str:
        return f"{self.operator.op_type}-{self.device}"


def checks(
    *targets: Target,
    device: str | None = None,
    examples: int | None = None,
    seed: int = 0,
    shrink: bool = True,
) -> list[Check]:
    """A Check for each operator of these plugins, `op_type`s or classes; with none, for all operators.

    By default there is one for the CPU and one for CUDA, which is skipped if there is no GPU.
    """
    if device is not None:
        check_device(device)
    devices = ("cpu", "cuda") if device is None else (device,)
    return [Check(cls, each, examples, seed, shrink) for each in devices for cls in select(targets)]


def example(operator: Target, index: int) -> tuple[dt.OpParam, Inputs]:
    """The param and inputs of one of an operator's examples."""
    found = examples_of(select([operator])[0], "cpu")
    if not 0 <= index < len(found):
        raise dt.InputError(f"{operator} has {len(found)} examples, so none with the index {index}")
    return found[index].param, found[index].inputs


def check_call(
    param: dt.OpParam | Call,
    inputs: Inputs = (),
    mesh_shape: Sequence[int] = (1,),
    placements: Placements | None = None,
    *,
    device: str = "cpu",
    seed: int = 0,
) -> None:
    """Run every check on one call: a `Call`, or a param, plain `inputs` and a list of placements for each.

    With no placements it runs on each of its rows. Raises ConformanceError on a fault. A call that the
    operator rightly refuses raises dt.InputError.
    """
    __tracebackhide__ = True
    cls = param.operator if isinstance(param, Call) else dt.OperatorFactory.default().for_param(param)
    if placements is not None and len(placements) != len(inputs):
        raise dt.InputError(f"{len(inputs)} inputs need as many lists of placements, not {len(placements)}")
    with session(param.device if isinstance(param, Call) else device):
        try:
            if not isinstance(param, Call):
                given = as_call(cls, (param, inputs), device)
                param = replace(given, mesh_shape=tuple(mesh_shape), placements=placements, seed=seed)
            check_everything(param)
        except Refused as refusal:
            raise dt.InputError(f"{cls.op_type} refuses this call: {refusal}") from None
        except Fault as fault:
            failure = replace(failure_of(fault, cls.op_type), snippet="")
            raise ConformanceError(str(failure)) from fault.__cause__
