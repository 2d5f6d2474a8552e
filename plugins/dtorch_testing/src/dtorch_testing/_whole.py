"""A case on one device: inference against a real run, and both against torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

import dtorch_core as dt
from dtorch_testing._binding import read_call, stand_ins, torch_call
from dtorch_testing._case import Case, Fault, Inputs, Refused, about, blame, summary
from dtorch_testing._compare import expect_same, is_inexact
from dtorch_testing._contract import check_declarations
from dtorch_testing._kernel import check_aliasing, compute, is_inferred, reseed, torch_device
from dtorch_testing._memory import duplicate, laid_out_like, same_strides


@dataclass(frozen=True)
class Reference:
    """The one-device run. `results` are the outputs and then the mutated inputs."""

    operator: dt.Operator
    results: Sequence[torch.Tensor]
    bound: bool


class BadValues(Refused):
    """Inference took the shapes and dtypes, and the kernel rightly refused the values."""

    def __init__(self, reason: str, operator: dt.Operator) -> None:
        super().__init__(reason)
        self.operator = operator


def is_refusal(error: Exception) -> bool:
    """Errors such as KeyError and AttributeError are crashes, not the way that anything refuses."""
    return isinstance(error, RuntimeError | ValueError) and not isinstance(error, dt.PluginError)


def with_mutated(operator: dt.Operator, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    return [*outputs, *(inputs[index] for index in operator.mutates)]


def result_name(operator: dt.Operator, count: int, position: int) -> str:
    """The name of one of `count` results."""
    written = position - (count - len(operator.mutates))
    return f"output {position}" if written < 0 else f"the mutated input {operator.mutates[written]}"


def run_whole(case: Case, *, given: bool = False) -> Reference:
    """Check a case on one device. Raises Refused if the operator, and torch if it is bound, refuse it.

    A call that `from_torch` leaves to others is refused too, unless it is `given` as an example.
    """
    with about(replace(case, mesh_shape=(1,), placements=None)):
        if case.device == "cuda" and not given:
            _rehearse_on_cpu(case)
        try:
            operator = _infer(case, given)
        except (Fault, Refused):
            raise
        except Exception as error:
            raise _judge_early_error(case, error) from error
        try:
            inputs, outputs = _run(case, operator, case.inputs)
        except Fault:
            raise
        except Exception as error:
            raise _judge_late_error(case, operator, error) from error
        if is_inferred(operator):
            check_declarations(operator)
            _check_meta("meta", "compute", operator, outputs)
        check_aliasing("meta", "compute", operator, inputs, outputs)
        results = with_mutated(operator, inputs, outputs)
        return Reference(operator, results, _compare_with_torch(case, operator, results))


def _copies(case: Case, inputs: Inputs) -> list[Any]:
    return [None if x is None else duplicate(x, torch_device(case)) for x in inputs]


def _infer(case: Case, given: bool) -> dt.Operator:
    param, call = case.param, torch_call(case, case.inputs)
    if call and call.op in case.cls.torch_ops:
        # The param that a real call would get may depend on the inputs.
        read = read_call(case, call, case.inputs)
        if read and type(read[0]) is type(param) and list(map(id, read[1])) == list(map(id, case.inputs)):
            param = read[0]
        elif not given:
            raise Refused("from_torch leaves this call to others")
    mesh = dt.DeviceMesh(case.device, [0])
    operator = case.cls(param, stand_ins(case.inputs, mesh), mesh)
    if any(x and x.meta.overlaps for index, x in enumerate(operator.inputs) if index in operator.mutates):
        raise Refused("nothing may write to a broadcast tensor")
    if is_inferred(operator):
        operator.infer()
    else:
        operator.check_input()
    return operator


def _run(case: Case, operator: dt.Operator, values: Inputs) -> tuple[list[Any], list[torch.Tensor]]:
    inputs = _copies(case, values)
    held = tuple(x and x.ranges(0) for x in operator.inputs)
    shard = dt.ShardInfo(torch_device(case), (0,), held, tuple(y.ranges(0) for y in operator.outputs))
    reseed(case)
    return inputs, compute(case, operator, inputs, shard)


def _error_of(function: Callable[..., Any], *args: Any) -> Exception | None:
    try:
        function(*args)
    except Exception as error:
        return error
    return None


def _rehearse_on_cpu(case: Case) -> None:
    """A CUDA kernel meets a bad index with an assertion that ends the process's use of the GPU."""
    inputs = [x.float() if x is not None and x.is_floating_point() else x for x in case.inputs]
    on_cpu = replace(case, device="cpu", inputs=inputs)
    try:
        _infer(on_cpu, False)
    except Refused:  # the kernel of a call that the operator declines may write out of bounds
        raise
    except Exception:  # judged on CUDA
        pass
    call = torch_call(on_cpu, _copies(on_cpu, inputs))
    error = _error_of(call.run) if call else _error_of(lambda: _run(on_cpu, _infer(on_cpu, True), inputs))
    if error and _takes_other_values(on_cpu, None):  # otherwise it is the metas, or it has no CPU kernel
        raise Refused(f"on the CPU these values raise {summary(error)}")


def _judge_early_error(case: Case, error: Exception) -> Exception:
    call = torch_call(case, _copies(case, case.inputs))
    if call and not _error_of(call.run):
        return Fault("torch", f"{call.op} takes this call, but inference raised {summary(error)}")
    if call or is_refusal(error):
        return Refused(summary(error))
    return Fault("meta", f"inference raised {summary(error)}; to refuse inputs, raise dt.InputError")


def _judge_late_error(case: Case, operator: dt.Operator, error: Exception) -> Exception:
    call = torch_call(case, _copies(case, case.inputs))
    if call and not _error_of(call.run):
        return Fault("torch", f"{call.op} takes this call, but compute raised {summary(error)}")
    # Torch lacks some kernels on CUDA, and no other values can stand in for those that must be kept.
    absent = case.device == "cuda" and isinstance(error, NotImplementedError)
    if absent or case.hints.keep_values or not is_inferred(operator):
        return Refused(summary(error))
    if _takes_other_values(case, operator):
        return BadValues(summary(error), operator)
    if case.hints.late_errors:
        return Refused(summary(error))
    return Fault(
        "torch" if call else "meta",
        f"inference took these shapes and dtypes, but compute raised {summary(error)}; "
        "check_input must refuse them, so that the error comes at the call",
    )


def _harmless_values(case: Case) -> Iterator[Inputs]:
    """Inputs of the same metas that hold no bad index, zero divisor or singular matrix."""

    def eye(x: torch.Tensor) -> torch.Tensor:
        return torch.eye(*x.shape[-2:]).expand(x.shape).to(x.dtype) if x.ndim > 1 else torch.ones_like(x)

    for floats, integers in ((eye, torch.zeros_like), (torch.zeros_like,) * 2, (torch.ones_like,) * 2):
        yield [
            x
            if x is None or index in case.hints.keep_values
            else laid_out_like(floats(x) if is_inexact(x) else integers(x), x, "cpu")
            for index, x in enumerate(case.inputs)
        ]


def _takes_other_values(case: Case, operator: dt.Operator | None) -> bool:
    return any(
        not _error_of(lambda values: _run(case, operator or _infer(case, True), values), values)
        for values in _harmless_values(case)
    )


def _check_meta(check: str, who: str, operator: dt.Operator, outputs: Sequence[torch.Tensor]) -> None:
    for position, (meta, y) in enumerate(zip(operator.output_metas, outputs, strict=True)):
        for name, inferred, real, same in (
            ("shape", meta.shape, tuple(y.shape), meta.shape == y.shape),
            ("dtype", meta.dtype, y.dtype, meta.dtype == y.dtype),
            (
                "stride",
                meta.stride,
                y.stride(),
                meta.shape != y.shape or same_strides(y.shape, meta.stride, y.stride()),
            ),
        ):
            if not same:
                raise Fault(
                    check, f"output {position} has the inferred {name} {inferred}, but {who} gives {real}"
                )


def _compare_with_torch(case: Case, operator: dt.Operator, results: Sequence[torch.Tensor]) -> bool:
    inputs = _copies(case, case.inputs)
    call = torch_call(case, inputs)
    if call is None:
        return False
    reseed(case)
    try:
        outputs = call.run()
    except Exception as error:
        raise Fault(
            "torch", f"the operator takes a call that {call.op} refuses with {summary(error)}"
        ) from error
    wanted = with_mutated(operator, inputs, outputs)
    if len(wanted) != len(results):
        raise Fault("torch", f"{call.op} gives {len(outputs)} tensors, and the operator another number")
    if is_inferred(operator):
        _check_meta("torch", str(call.op), operator, outputs)
    check_aliasing("torch", str(call.op), operator, inputs, outputs)
    with blame("torch", "comparing the results"):
        for position, (got, value) in enumerate(zip(results, wanted, strict=True)):
            name = result_name(operator, len(results), position)
            expect_same("torch", f"against {call.op}, {name}", case, got, value)
        for index, (old, new) in enumerate(zip(case.inputs, inputs, strict=True)):
            if old is not None and index not in operator.mutates and old.shape == new.shape:
                what = f"after {call.op}, input {index}, which `mutates` does not list,"
                expect_same("torch", what, case, old, new, exact=True)
    return True
