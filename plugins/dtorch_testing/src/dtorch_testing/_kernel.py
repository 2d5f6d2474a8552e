"""Calling `compute` directly. An executor would mend wrong strides and aliasing, and so hide them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

import dtorch_core as dt
from dtorch_testing._case import Case, Fault, blame
from dtorch_testing._compare import expect_same, identical, show
from dtorch_testing._memory import duplicate, shares_memory

_Shortcut = Callable[..., torch.Tensor]


def is_inferred(operator: dt.Operator) -> bool:
    """Random and data-dependent operators run once, on whole tensors, with no inference."""
    return not (operator.random or operator.data_dependent)


def torch_device(case: Case) -> torch.device:
    return torch.device("cuda", 0) if case.device == "cuda" else torch.device("cpu")


def reseed(case: Case) -> None:
    torch.default_generator.manual_seed(case.seed)
    if case.device == "cuda":
        torch.cuda.manual_seed(case.seed)


def _generator_state(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def compute(
    case: Case, operator: dt.Operator, inputs: Sequence[Any], shard: dt.ShardInfo
) -> list[torch.Tensor]:
    """The output tensors, having checked that nothing undeclared happened. The kernel's errors pass."""
    shortcuts = {
        name: (shortcut, [None if x is None else duplicate(x, x.device) for x in inputs])
        for name, shortcut in _shortcuts(operator, shard).items()
    }
    outputs = _guarded(operator, lambda: operator.compute(list(inputs), shard), inputs, shard)
    for name, (shortcut, spare) in shortcuts.items():
        _check_shortcut(case, operator, shard, name, shortcut, spare, outputs[0])
        if places := getattr(shortcut, "narrow_inputs", ()):
            narrow, wanted = _narrowed(case, operator, shard, spare, places)
            _check_shortcut(case, operator, shard, f"{name}, on narrow inputs,", shortcut, narrow, wanted)
    return outputs


def _shortcuts(operator: dt.Operator, shard: dt.ShardInfo) -> dict[str, _Shortcut]:
    """The functions that an executor may run in the place of `compute`, by where they come from."""
    if len(operator.outputs) != 1:
        return {}
    found = {"specialize": operator.specialize(shard)}
    with blame("contract", "the hook dtorch_kernel"):
        found["dtorch_kernel"] = dt.OperatorFactory.default().kernel(operator, shard)
    return {name: shortcut for name, shortcut in found.items() if shortcut}


def _check_shortcut(
    case: Case,
    operator: dt.Operator,
    shard: dt.ShardInfo,
    name: str,
    shortcut: _Shortcut,
    inputs: Sequence[Any],
    wanted: torch.Tensor,
) -> None:
    with blame("contract", f"the function that {name} gave"):
        (quick,) = _guarded(operator, lambda: [shortcut(*inputs)], inputs, shard)
    expect_same("contract", f"unlike compute's, the output of {name}", case, quick, wanted)
    base = operator.aliases.get(0)
    if base is not None and quick.numel() and not shares_memory(quick, inputs[base]):
        raise Fault("contract", f"the output of {name} is no view of input {base}")


def _narrowed(
    case: Case, operator: dt.Operator, shard: dt.ShardInfo, inputs: Sequence[Any], places: Sequence[int]
) -> tuple[list[Any], torch.Tensor]:
    """The inputs with the float32 ones at `places` in 16 bits, and what `compute` gives on them widened."""
    places = [k for k in places if getattr(inputs[k], "dtype", None) == torch.float32]
    dtype = torch.float16 if case.seed % 2 else torch.bfloat16
    narrow = [x.to(dtype) if k in places else x for k, x in enumerate(inputs)]
    wide = [x.float() if k in places else x for k, x in enumerate(narrow)]
    (wanted,) = _guarded(operator, lambda: operator.compute(wide, shard), wide, shard)
    return narrow, wanted


def _guarded(
    operator: dt.Operator, kernel: Callable[[], Any], inputs: Sequence[Any], shard: dt.ShardInfo
) -> list[torch.Tensor]:
    before = [None if x is None or k in operator.mutates else x.clone() for k, x in enumerate(inputs)]
    metas = [None if x is None else dt.TensorMeta.of(x) for x in inputs]
    state = _generator_state(shard.device)
    with torch.inference_mode():
        outputs = kernel()
    for index, (old, new) in enumerate(zip(before, inputs, strict=True)):
        if old is not None and dt.TensorMeta.of(new) != metas[index]:
            raise Fault("contract", f"compute changed the shape or strides of input {index}")
        if old is not None and not identical(old, new):
            problem = f"compute wrote to input {index}, which `mutates` does not list"
            raise Fault("contract", problem, show("before", old), show("after", new))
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
    check: str, who: str, operator: dt.Operator, inputs: Sequence[Any], outputs: Sequence[torch.Tensor]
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
