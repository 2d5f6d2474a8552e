"""Calling `compute`, and each kernel that may replace it, with no executor to mend what they return."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any

import torch

import dtorch_core as dt
from dtorch_testing._call import Call, Inputs
from dtorch_testing._checks.compare import Expected, identical
from dtorch_testing._errors import Fault, blame
from dtorch_testing._memory import duplicates, is_inexact, shares_memory
from dtorch_testing._shards import torch_device

_Kernel = Callable[..., torch.Tensor]


def is_inferred(operator: dt.Operator) -> bool:
    """False for random and data-dependent operators, which run once, on whole tensors, with no inference."""
    return not (operator.random or operator.data_dependent)


def reseed(call: Call) -> None:
    torch.default_generator.manual_seed(call.seed)
    if call.device == "cuda":
        torch.cuda.manual_seed(call.seed)


def shard_info(operator: dt.Operator, device: int) -> dt.ShardInfo:
    mesh = operator.device_mesh
    return dt.ShardInfo(
        torch_device(mesh.device_type),
        mesh.coordinates[device],
        tuple(x and x.ranges(device) for x in operator.inputs),
        tuple(y.ranges(device) for y in operator.outputs),
    )


def with_mutated(
    operator: dt.Operator, inputs: Inputs, outputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """All that a call gives: its outputs, and then the inputs that it wrote."""
    return [*outputs, *(x for index in operator.mutates if (x := inputs[index]) is not None)]


def result_name(operator: dt.Operator, count: int, position: int) -> str:
    """The name of one of the `count` tensors that `with_mutated` lists."""
    written = position - (count - len(operator.mutates))
    return f"output {position}" if written < 0 else f"the mutated input {operator.mutates[written]}"


def param_for(param: dt.OpParam, inputs: Inputs) -> dt.OpParam:
    """The param of a rerun. If that is in float64, so is each dtype that the param names."""

    def widened(value: Any) -> Any:
        if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
            return torch.complex128 if value.is_complex else torch.float64
        if is_dataclass(value) and not isinstance(value, type):
            return replace(
                value, **{f.name: widened(getattr(value, f.name)) for f in fields(value) if f.init}
            )
        return tuple(map(widened, value)) if type(value) is tuple else value

    floats = [x.dtype.to_real() for x in inputs if x is not None and is_inexact(x)]
    return widened(param) if set(floats) <= {torch.float64} else param


def rerun(operator: dt.Operator, shard: dt.ShardInfo, inputs: Inputs) -> list[torch.Tensor]:
    """The results of an inferred operator for other values, which may be of other dtypes."""
    operands = [
        None if y is None else dt.Operand.of(replace(x.meta, dtype=y.dtype), x.device_mesh, x.placements)
        for x, y in zip(operator.inputs, inputs, strict=True)
    ]
    other = type(operator)(param_for(operator.param, inputs), operands, operator.device_mesh)
    other.infer()
    inputs = duplicates(inputs, shard.device)
    with torch.inference_mode():
        outputs = other.compute(list(inputs), shard)
    return with_mutated(other, inputs, outputs if other.outputs else ())


def compute(call: Call, operator: dt.Operator, inputs: Inputs, shard: dt.ShardInfo) -> list[torch.Tensor]:
    """The output tensors, having checked that nothing undeclared happened. The kernel's errors pass."""
    kernels = _replacements(operator, shard)
    before = duplicates(inputs, shard.device) if kernels and operator.mutates else inputs
    outputs = _guarded(operator, lambda: operator.compute(list(inputs), shard), inputs, shard)
    for name, kernel in kernels.items():
        _check_kernel(call, operator, shard, name, kernel, before, with_mutated(operator, inputs, outputs))
        if places := getattr(kernel, "narrow_inputs", ()):
            _check_narrow(call, operator, shard, name, kernel, before, places)
    return outputs


def _replacements(operator: dt.Operator, shard: dt.ShardInfo) -> dict[str, _Kernel]:
    """The functions that an executor may run in the place of `compute`, by where they come from."""
    if len(operator.outputs) != 1:
        return {}
    found = {"specialize": operator.specialize(shard)}
    with blame("kernel", "the hook dtorch_kernel"):
        found["dtorch_kernel"] = dt.OperatorFactory.default().kernel(operator, shard)
    return {name: kernel for name, kernel in found.items() if kernel}


def _check_kernel(
    call: Call,
    operator: dt.Operator,
    shard: dt.ShardInfo,
    name: str,
    kernel: _Kernel,
    inputs: Inputs,
    wanted: Sequence[torch.Tensor],
    widened: Inputs | None = None,
) -> None:
    given = duplicates(inputs, shard.device) if operator.mutates else inputs
    with blame("kernel", f"the function that {name} gave"):
        (output,) = _guarded(operator, lambda: [kernel(*given)], given, shard)
    expected = Expected(call, widened or inputs, wanted, partial(rerun, operator, shard))
    expected.compare("kernel", f"unlike compute's, the output of {name}", 0, output)
    base = given[operator.aliases[0]] if operator.aliases else None
    if base is not None and output.numel() and not shares_memory(output, base):
        raise Fault("kernel", f"the output of {name} is no view of input {operator.aliases[0]}")


def _check_narrow(
    call: Call,
    operator: dt.Operator,
    shard: dt.ShardInfo,
    name: str,
    kernel: _Kernel,
    inputs: Inputs,
    places: Sequence[int],
) -> None:
    """With the inputs at `places` in 16 bits, a kernel must give what `compute` does on them widened."""
    dtype = torch.float16 if call.seed % 2 else torch.bfloat16
    narrow, widened = list(inputs), list(inputs)
    for k in places:
        if (x := inputs[k]) is not None and x.dtype == torch.float32:
            narrow[k], widened[k] = x.to(dtype), x.to(dtype).float()
    wanted = _guarded(operator, lambda: operator.compute(list(widened), shard), widened, shard)
    _check_kernel(call, operator, shard, f"{name}, on narrow inputs,", kernel, narrow, wanted, widened)


def _generator_state(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _guarded(
    operator: dt.Operator, kernel: Callable[[], object], inputs: Inputs, shard: dt.ShardInfo
) -> list[torch.Tensor]:
    """Run a kernel, and check that it writes, draws and returns only what the operator declares."""
    mutates = operator.mutates
    read = [(k, x, x.stride(), x.clone()) for k, x in enumerate(inputs) if x is not None and k not in mutates]
    state = _generator_state(shard.device)
    with torch.inference_mode():
        outputs = kernel()
    for index, x, stride, before in read:
        if (x.shape, x.stride()) != (before.shape, stride):
            raise Fault("contract", f"compute changed the shape or strides of input {index}")
        if not identical(before, x):
            problem = f"compute wrote to input {index}, which `mutates` does not list"
            raise Fault("contract", problem, before=before, after=x)
    if not operator.random and not torch.equal(state, _generator_state(shard.device)):
        raise Fault("contract", "compute drew random numbers, but `random` is false")
    if not is_inferred(operator) and isinstance(outputs, list | tuple):
        outputs = [y for y in outputs if y is not None]
    elif not operator.outputs:
        return []
    if not isinstance(outputs, list | tuple) or not all(isinstance(y, torch.Tensor) for y in outputs):
        raise Fault("meta", f"compute must return a list of tensors, not a {type(outputs).__name__}")
    if is_inferred(operator) and len(outputs) != len(operator.outputs):
        raise Fault("meta", f"compute gave {len(outputs)} outputs, but {len(operator.outputs)} were inferred")
    for position, y in enumerate(outputs):
        if y.device != shard.device and is_inferred(operator):
            raise Fault("meta", f"compute put output {position} on {y.device}, not on {shard.device}")
    return list(outputs)


def check_aliasing(
    check: str, who: str, operator: dt.Operator, inputs: Inputs, outputs: Sequence[torch.Tensor]
) -> None:
    """Each output must share memory with the input that `aliases` names, and with nothing else."""
    for position, y in enumerate(outputs):
        if not y.numel():
            continue
        declared = operator.aliases.get(position)
        found = [index for index, x in enumerate(inputs) if x is not None and shares_memory(x, y)]
        if declared is not None and declared not in found:
            raise Fault(
                check, f"output {position} of {who} is a copy, but `aliases` ties it to input {declared}"
            )
        if declared is None and found:
            problem = (
                f"output {position} of {who} shares memory with input {found[0]}, but `aliases` omits it"
            )
            raise Fault(check, problem)
        if declared is None and any(shares_memory(y, other) for other in outputs[:position]):
            raise Fault(check, f"output {position} of {who} shares memory with an earlier output")
