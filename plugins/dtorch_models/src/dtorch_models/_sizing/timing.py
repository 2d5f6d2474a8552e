"""Each device's FLOPs, and the time by the core's cost model, from the operators of a trace."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import dtorch_core as dt
from dtorch_core import extend
from dtorch_models._sizing.gpus import Gpu

NEAREST_FIRST = ("tp", "ulysses", "ring", "ep", "fsdp", "pp", "dp")
"""The order in which mesh dims are taken to fill a host."""

_LATENCY = 10e-6  # seconds, of a collective. It is assumed, not published


@dataclass(frozen=True)
class Machine:
    """Hosts of `host_size` GPUs. Between hosts, each GPU receives `network` bytes a second."""

    gpu: Gpu
    host_size: int
    network: float

    def bandwidths(self, sizes: Mapping[str, int]) -> dict[str, float]:
        """The bytes a second that a GPU receives along each dim of a mesh with these sizes."""
        found, spanned = {}, 1
        for name in NEAREST_FIRST:
            spanned *= sizes.get(name, 1)
            alone = math.prod(sizes.values()) <= self.host_size
            inside = alone or self.host_size % spanned == 0
            found[name] = self.gpu.link if inside else min(self.gpu.link, self.network)
        return found

    def cost_model(self, *, half: bool = False, link: float | None = None) -> extend.CostModel:
        """The GPU's rates in float32 or in 16 bits, and over its own link or a slower one."""
        gpu = self.gpu
        rate = gpu.half_flops if half else gpu.float_flops
        return extend.CostModel(rate, gpu.bandwidth, link or gpu.link, _LATENCY)


class _Work(NamedTuple):
    """One call's FLOPs on each device, and its time on the slowest."""

    flops: list[float]
    seconds: float


def collective_dims(record: Any) -> list[str]:
    """The names of the mesh dims that a traced collective crosses. A send between meshes crosses `pp`."""
    names = record.operator and record.operator.device_mesh.mesh_dim_names
    return ["pp"] if record.kind == "send" else [names[dim] for dim in record.mesh_dims] if names else []


def _work(operator: dt.Operator, machine: Machine) -> _Work:
    """Share a call's cost out. A device's part of the FLOPs is its part of the most finely cut operand."""
    operands = [x for x in (*operator.inputs, *operator.outputs) if x is not None and x.meta.numel]
    count = operator.device_mesh.size()
    if not operands or (len(operator.aliases) == len(operator.outputs) and not operator.mutates):
        return _Work([0] * count, 0)
    cost, whole = operator.cost(), sum(x.meta.nbytes for x in operands)
    model = machine.cost_model(half=operands[0].dtype.itemsize <= 2)
    flops, seconds = [], 0.0
    for index in range(count):
        parts = [math.prod([held.size for held in x.ranges(index)]) / x.meta.numel for x in operands]
        touched = (
            cost.bytes * sum(x.meta.nbytes * part for x, part in zip(operands, parts, strict=True)) / whole
        )
        flops.append(cost.flops * min(parts))
        seconds = max(seconds, model.compute_seconds(flops[-1], touched))
    return _Work(flops, seconds)


def estimate(trace: dt.Trace, sizes: Mapping[str, int], machine: Machine) -> tuple[Counter[int], float]:
    """The FLOPs by device number, and the seconds until the last stage ends.

    Each stage has a clock. A send holds up only its receiver, which is how micro-batches overlap.
    """
    bandwidths = machine.bandwidths(sizes)
    collectives = {record.operator: record for record in trace.collectives if record.operator}
    work = cache(lambda operator: _work(operator, machine))
    clocks: defaultdict[dt.DeviceMesh, float] = defaultdict(float)
    calls = Counter[dt.Operator]()
    for operator in (record.operator for record in trace.operators):
        mesh = operator.device_mesh
        if (moved := collectives.get(operator)) is None:
            clocks[mesh] += work(operator).seconds
            calls[operator] += 1
            continue
        link = min([bandwidths[name] for name in collective_dims(moved)], default=None)
        ready = max(clocks[mesh], clocks[operator.inputs[0].device_mesh])
        clocks[mesh] = ready + machine.cost_model(link=link).collective_seconds(moved.bytes / mesh.size())
    flops = Counter[int]()
    for operator, count in calls.items():
        for device, own in zip(operator.device_mesh.devices, work(operator).flops, strict=True):
            flops[device.id] += round(own * count)
    return flops, max(clocks.values(), default=0.0)
