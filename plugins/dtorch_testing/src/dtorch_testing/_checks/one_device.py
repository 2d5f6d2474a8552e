"""A call on one device: inference against a real run, and both against torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

import dtorch_core as dt
from dtorch_testing._binding import TorchCall, param_of, stand_ins, tensors_in, torch_call
from dtorch_testing._call import Call, Inputs
from dtorch_testing._checks.compare import Expected, expect_unchanged
from dtorch_testing._checks.contract import check_declarations
from dtorch_testing._checks.kernels import (
    check_aliasing,
    compute,
    is_inferred,
    param_for,
    rerun,
    reseed,
    result_name,
    shard_info,
    with_mutated,
)
from dtorch_testing._errors import Fault, Refused, about, blame, summary
from dtorch_testing._memory import duplicates, is_inexact, laid_out_like, same_strides
from dtorch_testing._shards import torch_device
from dtorch_testing._workers import leave_trail

_MAX_OUTPUT = 100_000  # elements; a varied param may multiply sizes
_MAX_FLOPS = 10_000_000


@dataclass(frozen=True)
class Reference:
    """The one-device run of a call. `bound` says whether it was compared with a torch function."""

    operator: dt.Operator
    expected: Expected
    bound: bool


class BadValues(Refused):
    """Inference took the shapes and dtypes, and the kernel rightly refused the values."""

    def __init__(self, reason: str, operator: dt.Operator) -> None:
        super().__init__(reason)
        self.operator = operator


def is_refusal(error: Exception) -> bool:
    """False for crashes such as KeyError and AttributeError, which are not how anything refuses."""
    return isinstance(error, RuntimeError | ValueError) and not isinstance(error, dt.PluginError)


def check_one_device(call: Call, *, given: bool = False) -> Reference:
    """Check a call on one device. Raises Refused if the operator, and torch if it is bound, refuse it.

    Unless the call is `given` by the author, so does one that `from_torch` declines or that is too large.
    """
    leave_trail(call)
    with about(replace(call, mesh_shape=(1,), placements=None)):
        if call.device == "cuda" and not given:
            rehearse_on_cpu(call)
        try:
            operator = _infer(call, given)
        except (Fault, Refused):
            raise
        except Exception as error:
            raise _judge_early_error(call, error) from error
        try:
            inputs, outputs = _run(call, operator, call.inputs)
        except Fault:
            raise
        except Exception as error:
            raise _judge_late_error(call, operator, error) from error
        if is_inferred(operator):
            check_declarations(operator)
            _check_meta("meta", "compute", operator, outputs)
        check_aliasing("meta", "compute", operator, inputs, outputs)
        again = partial(rerun, operator, shard_info(operator, 0)) if is_inferred(operator) else None
        expected = Expected(call, call.inputs, with_mutated(operator, inputs, outputs), again)
        return Reference(operator, expected, _compare_with_torch(call, operator, expected))


def _infer(call: Call, given: bool) -> dt.Operator:
    param, bound = call.param, torch_call(call, call.inputs)
    if bound and bound.op in call.operator.torch_ops:
        read = param_of(call, bound, call.inputs)  # the param of a real call may depend on the inputs
        if read is None and not given:
            raise Refused("from_torch leaves this call to others")
        param = read or param
    mesh = dt.DeviceMesh(call.device, [0])
    operator = call.operator(param, stand_ins(call.inputs, mesh), mesh)
    if any(x and x.meta.overlaps for index, x in enumerate(operator.inputs) if index in operator.mutates):
        raise Refused("nothing may write to a broadcast tensor")
    if is_inferred(operator):
        operator.infer()
    else:
        operator.check_input()
    if not given and is_inferred(operator) and _is_large(operator):
        raise Refused("it is too large to check quickly")
    return operator


def _is_large(operator: dt.Operator) -> bool:
    with blame("contract", "cost"):
        return operator.cost().flops > _MAX_FLOPS or any(y.meta.numel > _MAX_OUTPUT for y in operator.outputs)


def _run(call: Call, operator: dt.Operator, values: Inputs) -> tuple[Inputs, list[torch.Tensor]]:
    inputs = duplicates(values, torch_device(call.device))
    if operator.random:
        reseed(call)
    return inputs, compute(call, operator, inputs, shard_info(operator, 0))


def _error_of(function: Callable[[], object]) -> Exception | None:
    try:
        function()
    except Exception as error:
        return error
    return None


def rehearse_on_cpu(call: Call) -> None:
    """Refuse values that the CPU refuses. On CUDA a bad index would end the process's use of the GPU."""
    inputs = [x.float() if x is not None and x.is_floating_point() else x for x in call.inputs]
    on_cpu = replace(call, device="cpu", inputs=inputs)
    error = _error_of(lambda: _infer(on_cpu, False))
    if isinstance(error, Refused):  # the kernel of a call that the operator declines may write out of bounds
        raise error
    if error and call.hints.trusts_arguments:
        return  # inference on CUDA judges it
    bound = torch_call(on_cpu, duplicates(inputs, torch_device("cpu")))
    error = _error_of(bound.run if bound else lambda: _run(on_cpu, _infer(on_cpu, True), inputs))
    if error is None or isinstance(error, Fault):  # a Fault is no refusal, and the GPU's own run judges it
        return
    if _takes_other_values(on_cpu, None):  # otherwise it is the metas, or it has no CPU kernel
        if not (bound or _is_deliberate(call, error)):
            raise _crash_on_values(error) from error
        raise Refused(f"on the CPU these values raise {summary(error)}")


def _is_deliberate(call: Call, error: Exception) -> bool:
    """Whether `compute` meant to refuse. Torch's kernels meet a bad index with RuntimeError or IndexError."""
    may_be_torchs = call.hints.late_errors or not all(map(is_inexact, call.tensors))
    return isinstance(error, dt.InputError) or (
        may_be_torchs and (is_refusal(error) or type(error) is IndexError)
    )


def _crash_on_values(error: Exception) -> Fault:
    return Fault("meta", f"compute raised {summary(error)}; to refuse values, raise dt.InputError")


def _judge_early_error(call: Call, error: Exception) -> Exception:
    bound = None if call.hints.trusts_arguments else _torch_on_copies(call, call.inputs)
    if bound and _gives_tensors(bound) and not _skips_checks_when_empty(call):
        return Fault("torch", f"{bound.op} takes this call, but inference raised {summary(error)}")
    if bound or is_refusal(error):
        return Refused(summary(error))
    return Fault("meta", f"inference raised {summary(error)}; to refuse inputs, raise dt.InputError")


def _gives_tensors(bound: TorchCall) -> bool:
    """Beside a length of 0 torch may let a negative one through, and such a result is no tensor."""
    try:
        return all(length >= 0 for y in bound.run() for length in y.shape)
    except Exception:
        return False


def _torch_on_copies(call: Call, inputs: Inputs) -> TorchCall | None:
    return torch_call(call, duplicates(inputs, torch_device(call.device)))


def _skips_checks_when_empty(call: Call) -> bool:
    """Whether torch takes a malformed call only because it has no elements. An operator may refuse that."""
    if all(x.numel() for x in call.tensors):
        return False
    filled = [x if x is None or x.numel() else x.new_zeros([n or 2 for n in x.shape]) for x in call.inputs]
    bound = _torch_on_copies(call, filled)
    return bound is not None and _error_of(bound.run) is not None


def _judge_late_error(call: Call, operator: dt.Operator, error: Exception) -> Exception:
    bound = _torch_on_copies(call, call.inputs)
    if bound and not _error_of(bound.run):
        return Fault("torch", f"{bound.op} takes this call, but compute raised {summary(error)}")
    if call.device == "cuda" and isinstance(error, NotImplementedError):  # torch lacks some CUDA kernels
        return Refused(summary(error))
    deliberate = bool(bound) or _is_deliberate(call, error)
    if not is_inferred(operator) or _takes_other_values(call, operator):
        return BadValues(summary(error), operator) if deliberate else _crash_on_values(error)
    if deliberate and call.hints.late_errors:
        return Refused(summary(error))
    return Fault(
        "torch" if bound else "meta",
        f"inference took this param and these shapes and dtypes, but compute raised {summary(error)}; "
        "check_input must refuse them, so that the error comes at the call",
    )


def _harmless_values(call: Call) -> Iterator[Inputs]:
    """Inputs of the same metas that hold no bad index, zero divisor or singular matrix."""

    def eye(x: torch.Tensor) -> torch.Tensor:
        return torch.eye(*x.shape[-2:]).expand(x.shape).to(x.dtype) if x.ndim > 1 else torch.ones_like(x)

    for floats, integers in ((eye, torch.zeros_like), (torch.zeros_like,) * 2, (torch.ones_like,) * 2):
        yield [
            x
            if x is None or index in call.hints.keep_values
            else laid_out_like(floats(x) if is_inexact(x) else integers(x), x, "cpu")
            for index, x in enumerate(call.inputs)
        ]


def _takes_other_values(call: Call, operator: dt.Operator | None) -> bool:
    def run(values: Inputs) -> object:
        return _run(call, operator or _infer(call, True), values)

    return any(not _error_of(partial(run, values)) for values in _harmless_values(call))


def _check_meta(check: str, who: str, operator: dt.Operator, outputs: Sequence[torch.Tensor]) -> None:
    for position, (meta, y) in enumerate(zip(operator.output_metas, outputs, strict=True)):
        if meta.shape != y.shape:
            difference = f"shape {meta.shape}, but {who} gives {tuple(y.shape)}"
        elif meta.dtype != y.dtype:
            difference = f"dtype {meta.dtype}, but {who} gives {y.dtype}"
        elif not same_strides(y.shape, meta.stride, y.stride()):
            difference = f"stride {meta.stride}, but {who} gives {y.stride()}"
        else:
            continue
        raise Fault(check, f"output {position} has the inferred {difference}")


def _compare_with_torch(call: Call, operator: dt.Operator, ours: Expected) -> bool:
    inputs = duplicates(call.inputs, torch_device(call.device))
    bound = torch_call(call, inputs)
    if bound is None:
        return False
    if operator.random:
        reseed(call)
    try:
        outputs = _outputs_of(bound, operator)
    except Exception as error:
        problem = f"the operator takes a call that {bound.op} refuses with {summary(error)}"
        raise Fault("torch", problem) from error
    theirs = replace(
        ours, results=with_mutated(operator, inputs, outputs), rerun=partial(_in_torch, call, operator)
    )
    if len(theirs.results) != len(ours.results):
        raise Fault("torch", f"{bound.op} gives {len(outputs)} tensors, and the operator another number")
    if is_inferred(operator):
        _check_meta("torch", str(bound.op), operator, outputs)
    else:
        theirs = replace(theirs, rerun=None)
    check_aliasing("torch", str(bound.op), operator, inputs, outputs)
    with blame("torch", "comparing the results"):
        for position, got in enumerate(ours.results):
            name = result_name(operator, len(ours.results), position)
            theirs.compare("torch", f"against {bound.op}, {name}", position, got)
        for index, (old, new) in enumerate(zip(call.inputs, inputs, strict=True)):
            if old is not None and new is not None and index not in operator.mutates:
                what = f"after {bound.op}, input {index}, which `mutates` does not list,"
                expect_unchanged("torch", what, call, new, old)
    return True


def _outputs_of(bound: TorchCall, operator: dt.Operator) -> list[torch.Tensor]:
    """Torch's results, less those that `to_results` leaves None: some backends compute those too."""
    results, ours = bound.op(*bound.args, **bound.kwargs), operator.to_results(operator.outputs)
    if isinstance(results, tuple) and len(results) == len(ours):
        results = [y for y, own in zip(results, ours, strict=True) if own is not None]
    return tensors_in(results)


def _in_torch(call: Call, operator: dt.Operator, values: Inputs) -> list[torch.Tensor]:
    inputs = duplicates(values, torch_device(call.device))
    bound = torch_call(replace(call, param=param_for(call.param, inputs)), inputs)
    assert bound is not None
    return with_mutated(operator, inputs, _outputs_of(bound, operator))
