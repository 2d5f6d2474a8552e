"""`find_divergence`: the first module whose output differs between a plain and a distributed run."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

import dtorch_core as dt
from dtorch_models._api.parallelize import parallelize
from dtorch_models._common.modules import Arguments
from dtorch_models._compat import tensor_leaves, tree_map_only
from dtorch_models._dry_run.copying import copy_model
from dtorch_models._dry_run.inputs import ModelInputs, as_arguments
from dtorch_models._tensor_parallel.plan import PLAN_ATTRIBUTE
from dtorch_models._tensor_parallel.styles import Style

_TOLERANCES = {torch.float64: 1e-9, torch.float16: 1e-2, torch.bfloat16: 8e-2, torch.complex128: 1e-9}

_Outputs = list[torch.Tensor]
_Call = tuple[str, _Outputs]


@dataclass(frozen=True, eq=False)
class Divergence:
    """The first output that differs between a plain and a distributed run, from `find_divergence`.

    Attributes:
        module: The module's qualified name, which is empty for the model itself.
        call: Which call of that module, from 0.
        output: Which of the tensors that it returned, from 0.
        difference: In words, how many values differ and by how much.
        expected: The plain run's tensor, or None if that run returned fewer.
        actual: The distributed run's tensor, gathered, or None if that run returned fewer.
    """

    module: str
    call: int
    output: int
    difference: str
    expected: torch.Tensor | None
    actual: torch.Tensor | None

    def __repr__(self) -> str:
        where = f"{self.module or 'the model itself'} (call {self.call}, output {self.output})"
        return f"the first divergence is in {where}: {self.difference}"


def _copy(model: nn.Module, share_weights: bool) -> nn.Module:
    """A copy that can be run and distributed. A run may write to weights, as `max_norm` does."""
    memo: dict[int, object] = {}
    if share_weights:  # new objects on the same memory, since parallelize changes the objects
        memo = {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in model.parameters()}
    for module in model.modules():  # deepcopy refuses a tensor with a history, as weight_norm keeps
        held = [x for x in vars(module).values() if isinstance(x, torch.Tensor) and not x.is_leaf]
        memo |= {id(x): x.detach().clone() for x in held}
    return copy_model(model, memo)


def _record(model: nn.Module, inputs: Arguments) -> list[_Call]:
    """Every module's outputs in the order of their returns, so that a layer comes before its parent."""
    calls: list[_Call] = []

    def note(name: str, module: nn.Module, args: object, output: object) -> None:
        tensors = tensor_leaves(output)
        whole = [x.full_tensor() if isinstance(x, dt.Tensor) else x for x in tensors]
        calls.append((name, [x.to("cpu", copy=True) for x in whole]))

    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with ExitStack() as stack, torch.no_grad(), torch.random.fork_rng(devices=gpus):
        for name, module in model.named_modules():
            stack.enter_context(module.register_forward_hook(partial(note, name)))
        detached = tree_map_only(torch.Tensor, torch.Tensor.detach, inputs)
        args, kwargs = copy.deepcopy(detached)  # the model may write to them
        model(*args, **kwargs)
    return calls


def _difference(expected: torch.Tensor | None, actual: torch.Tensor | None, tolerance: float | None) -> str:
    """How two outputs differ, in words. Empty if they agree."""
    if expected is None or actual is None:
        return f"only the {'plain' if actual is None else 'distributed'} run returned this tensor"
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return f"expected {expected.dtype}{list(expected.shape)}, got {actual.dtype}{list(actual.shape)}"
    wide = torch.complex128 if expected.is_complex() else torch.float64
    if expected.is_floating_point() or expected.is_complex():
        tolerance = _TOLERANCES.get(expected.dtype, 2e-4) if tolerance is None else tolerance
        sizes = expected.abs()
        # A mask's huge values say nothing of the output's scale.
        sizes = sizes[sizes < torch.finfo(sizes.dtype).max / 4].double()
        usual = float(sizes.square().mean().sqrt()) if sizes.numel() else 0.0
        wrong = ~torch.isclose(actual.to(wide), expected.to(wide), tolerance, tolerance * usual, True)
    else:
        wrong = expected != actual
    if not wrong.any():
        return ""
    most = float((actual.to(wide) - expected.to(wide))[wrong].abs().max())
    return f"{int(wrong.sum())} of {wrong.numel()} values differ, by up to {most:.3g}"


def _paired(plain: list[_Call], distributed: list[_Call]) -> Iterator[tuple[str, int, _Outputs, _Outputs]]:
    """Match the two runs' calls by module and number. Modules with unequal counts are left out."""
    ours: dict[str, list[_Outputs]] = defaultdict(list)
    theirs: dict[str, list[_Outputs]] = defaultdict(list)
    for found, calls in ((ours, plain), (theirs, distributed)):
        for name, outputs in calls:
            found[name].append(outputs)
    seen: dict[str, int] = defaultdict(int)
    for name, outputs in plain:
        call, parts = seen[name], theirs[name]
        seen[name] += 1
        if len(parts) == len(ours[name]):
            yield name, call, outputs, parts[call]


def find_divergence(
    model: nn.Module,
    mesh: dt.DeviceMesh | nn.Module,
    inputs: ModelInputs,
    *,
    plan: Mapping[str, Style] | None = None,
    example_inputs: ModelInputs | None = None,
    tolerance: float | None = None,
) -> Divergence | None:
    """Run a model plainly and distributed, and name the first module whose outputs differ.

    Both runs start from the same random state, without gradients. A layer returns before its parent, so the
    innermost module at fault is named.

    Args:
        model: A plain model. It is not changed.
        mesh: The mesh to distribute a copy over, or a copy that is already distributed.
        inputs: The arguments of one call: a tensor, a tuple or a dict.
        plan: As for `parallelize`.
        example_inputs: As for `parallelize`.
        tolerance: A float may differ by this times the sum of its own size and its tensor's root mean square.
            The default depends on the dtype, and is 2e-4 for float32.

    Returns:
        The first divergence, or None if all outputs agree.
    """
    if not isinstance(model, nn.Module) or any(isinstance(p, dt.Tensor) for p in model.parameters()):
        raise dt.InputError("find_divergence compares with a plain torch.nn.Module, which must come first")
    if tolerance is not None and not (isinstance(tolerance, int | float) and 0 <= tolerance < math.inf):
        raise dt.InputError(f"tolerance must be a number from 0 up, not {tolerance!r}")
    given = as_arguments(inputs)
    if isinstance(mesh, nn.Module):
        if plan is not None or dict(model.named_modules()).keys() != dict(mesh.named_modules()).keys():
            raise dt.InputError("a distributed copy must have the plain model's modules, and takes no plan")
        if not any(isinstance(p, dt.Tensor) for p in mesh.parameters()) and PLAN_ATTRIBUTE not in vars(mesh):
            raise dt.InputError("the second model is not distributed: give a mesh, or a parallelized copy")
    plain = _record(_copy(model, False), tree_map_only(dt.Tensor, dt.Tensor.full_tensor, given))
    distributed = (
        mesh
        if isinstance(mesh, nn.Module)
        else parallelize(_copy(model, True), mesh, plan=plan, example_inputs=example_inputs)
    )
    for name, call, expected, actual in _paired(plain, _record(distributed, given)):
        for index in range(max(len(expected), len(actual))):
            ours, theirs = (side[index] if index < len(side) else None for side in (expected, actual))
            if difference := _difference(ours, theirs, tolerance):
                return Divergence(name, call, index, difference, ours, theirs)
    return None
