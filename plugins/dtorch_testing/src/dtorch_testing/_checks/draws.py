"""`draw_sharded` of a random operator: other numbers than `compute` draws, from the same distribution."""

from __future__ import annotations

import math

import torch

import dtorch_core as dt
from dtorch_testing._binding import stand_ins, tensors_in
from dtorch_testing._call import Call
from dtorch_testing._checks.compare import identical, wide
from dtorch_testing._checks.kernels import reseed, shard_info
from dtorch_testing._checks.one_device import Reference
from dtorch_testing._checks.runtime import as_distributed, whole
from dtorch_testing._errors import Fault, NotChecked, about, blame
from dtorch_testing._memory import duplicates
from dtorch_testing._shards import term_of_each_device

_SAMPLES = 2000
_MAX_CALLS = 6
_FALSE_ALARMS = 1e-9


def draws_sharded(operator: dt.Operator) -> bool:
    return operator.random and type(operator).draw_sharded is not dt.Operator.draw_sharded


def check_draws(call: Call, reference: Reference) -> None:
    """Its results must have `compute`'s metas and distribution, with no shard or call repeating another."""
    with about(call), torch.no_grad(), blame("draws", "draw_sharded"):
        call, reference = as_distributed(call, reference, call.distribute())
        operator, shard = reference.operator, shard_info(reference.operator, 0)
        count = max(1, *(y.numel() for y in reference.expected.results))
        calls = range(max(2, min(_MAX_CALLS, _SAMPLES // count)))
        reseed(call)
        drawn = [_draw(call, operator.param) for _ in calls]
        computed = [tensors_in(operator.compute(duplicates(call.inputs, shard.device), shard)) for _ in calls]
        if [(y.dtype, y.shape) for y in drawn[0]] != [(y.dtype, y.shape) for y in computed[0]]:
            metas = [[f"{y.dtype} {tuple(y.shape)}" for y in each[0]] for each in (drawn, computed)]
            raise Fault("draws", f"draw_sharded gives {metas[0]}, and compute {metas[1]}")
        for position in range(len(computed[0])):
            _compare_samples(
                position, *(torch.stack([each[position] for each in side]) for side in (drawn, computed))
            )


def _draw(call: Call, param: dt.OpParam) -> list[torch.Tensor]:
    tensors, mesh = call.distribute(), call.mesh
    result = call.operator(param, stand_ins(tensors, mesh), mesh).draw_sharded(tensors)
    if result is None:
        raise NotChecked("it returned None for every call")
    for position, y in enumerate(tensors_in(result)):
        if isinstance(y, dt.Tensor):
            operand = dt.Operand.of(dt.TensorMeta.of(y), mesh, y.placements)
            first: dict[object, torch.Tensor] = {}
            for k, (term, shard) in enumerate(
                zip(term_of_each_device(operand), y.local_tensors(), strict=True)
            ):
                if not identical(shard.cpu(), first.setdefault((term, operand.ranges(k)), shard.cpu())):
                    raise Fault("draws", f"the replicas of output {position} of draw_sharded differ")
    return [whole(y) for y in tensors_in(result)]


def _compare_samples(position: int, drawn: torch.Tensor, computed: torch.Tensor) -> None:
    if not drawn.numel():
        return
    a, b = (torch.view_as_real(x) if x.is_complex() else x for x in (wide(drawn), wide(computed)))
    a, b = (x.nan_to_num().flatten().sort().values for x in (a, b))
    count, distinct = len(a), [len(x.unique_consecutive()) for x in (a, b)]
    # Kernels round to a narrow float at different steps, which moves whole runs of equal samples.
    coarse = drawn.is_floating_point() and drawn.element_size() < 4
    if not coarse and distinct[1] > 0.9 * count and distinct[0] < 0.6 * distinct[1] - 5:
        problem = f"of {count} samples in output {position}, draw_sharded gives {distinct[0]} distinct ones"
        raise Fault("draws", f"{problem} and compute {distinct[1]}: shards or calls repeat each other")
    # The two-sample Kolmogorov-Smirnov test, with a sample free to move by its rounding error.
    slack = 2 * torch.finfo(drawn.dtype).eps if drawn.is_floating_point() else 0
    gap = max(
        float(
            (
                torch.searchsorted(x, x, right=True) - torch.searchsorted(y, x + slack * x.abs(), right=True)
            ).max()
        )
        for x, y in ((a, b), (b, a))
    )
    if gap / count > math.sqrt(math.log(2 / _FALSE_ALARMS) / count) + 0.02 * coarse:
        raise Fault(
            "draws",
            f"output {position} of draw_sharded has another distribution than compute's: over {count} "
            f"samples their cumulative distributions are {gap / count:.2f} apart",
            drawn=drawn[0],
            computed=computed[0],
        )
