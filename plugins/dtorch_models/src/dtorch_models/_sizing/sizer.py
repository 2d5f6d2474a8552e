"""The work of `dtorch plan`: the real `parallelize`, and a forward or a training step, under `meta`."""

from __future__ import annotations

import gc
import inspect
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import click
import torch
from torch import nn

import dtorch_core as dt
from dtorch_core import extend
from dtorch_models._api.parallelize import parallelize
from dtorch_models._common.limits import LONGEST_RING
from dtorch_models._common.meshes import mesh_text
from dtorch_models._expert_parallel.install import find_experts
from dtorch_models._sizing.builder import ModelBuilder, sized_inputs
from dtorch_models._sizing.gpus import GPUS
from dtorch_models._sizing.optimizers import OPTIMIZERS
from dtorch_models._sizing.tensors import FakeFactories
from dtorch_models._sizing.timing import NEAREST_FIRST, Machine, collective_dims, estimate
from dtorch_models._sizing.training import Training, state_tensors
from dtorch_models._tensor_parallel.derive.search import sharing_dry_runs

Report = dict[str, Any]
"""What `dtorch plan --json` prints."""

_FEW_MESHES = 12  # so many are all run, promising or not

_Inputs = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Request:
    """The options of `dtorch plan` that hold for every mesh."""

    model: str
    subfolder: str
    batch: int
    seq: int | None
    work: str
    micro_batches: int
    dtype: str | None
    quantize: str | None
    gpu: str
    memory: float | None
    host_size: int
    network: float
    training: Training | None


class _Run(NamedTuple):
    """The trace of a dry run, each device's peak, and by device number the bytes of each kind of tensor."""

    trace: dt.Trace
    peaks: list[int]
    held: dict[str, Counter[int]]


@dataclass(frozen=True)
class _PeakParam(dt.OpParam):
    pass


@dt.register
class _TakePeak(dt.Operator):
    """Answers with a device's memory, and resets its peak. The system pack's own may not be installed."""

    op_type = "models::take_peak"
    param_type = _PeakParam

    def infer_output_size(self) -> int:
        return 0

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        return []

    def compute(self, inputs: Sequence[Any], shard: dt.ShardInfo) -> dt.MemoryStats | None:
        return shard.memory.stats(reset_peak=True) if shard.memory else None


def _take_memory(mesh: dt.DeviceMesh) -> list[dt.MemoryStats]:
    stats: list[dt.MemoryStats] = dt.call(_PeakParam(), device_mesh=mesh).result()
    return stats


def _held_bytes(tensors: Iterable[torch.Tensor]) -> Counter[int]:
    """The bytes of these tensors' shards, by device number. Like tensors are worked out once."""
    kinds: dict[Any, list[dt.Tensor]] = {}
    for x in {id(x): x for x in tensors if isinstance(x, dt.Tensor)}.values():
        kinds.setdefault((x.shape, x.dtype, x.device_mesh, x.placements), []).append(x)
    held = Counter[int]()
    for first, *others in kinds.values():
        for device, shape in zip(first.device_mesh.devices, first.local_shapes, strict=True):
            held[device.id] += math.prod(shape) * first.element_size() * (1 + len(others))
    return held


def _is_cache(value: object) -> bool:
    return any("Cache" in cls.__name__ for cls in type(value).__mro__)


def _caches(output: object) -> dict[str, Any]:
    """The caches in a model's output, by the names under which the model takes them back."""
    return {name: x for name, x in output.items() if _is_cache(x)} if isinstance(output, Mapping) else {}


def _cached(value: object) -> Iterator[torch.Tensor]:
    """The tensors in a transformers cache, whose layers keep them in attributes, lists and dicts."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _cached(item)
    elif _is_cache(value):
        yield from _cached(vars(value))


def _collectives(trace: dt.Trace) -> list[dict[str, Any]]:
    """The count and bytes of a trace's collectives, by kind and mesh dims, the largest first."""
    rows: dict[Any, dict[str, Any]] = {}
    for record in trace.collectives:
        dims = collective_dims(record)
        row = rows.setdefault(
            (record.kind, *dims), {"kind": record.kind, "dims": dims, "count": 0, "bytes": 0}
        )
        row["count"] += 1
        row["bytes"] += record.bytes
    return sorted(rows.values(), key=lambda row: -row["bytes"])


def _meshes(count: int, names: Sequence[str]) -> Iterator[dict[str, int]]:
    """Every way to spread `count` devices over these dims. Those of size 1 are left out."""
    if count == 1:
        yield {}
    elif names:
        for size in (size for size in range(1, count + 1) if count % size == 0):
            for rest in _meshes(count // size, names[1:]):
                yield {names[0]: size, **rest} if size > 1 else rest


@contextmanager
def _reporting_errors(doing: str) -> Iterator[None]:
    """Turn any error into the command's own. The hub client, configs and models each have their types."""
    try:
        yield
    except click.ClickException:
        raise
    except Exception as error:
        cause = error if isinstance(error, dt.DTorchError) else f"{type(error).__name__}: {error}"
        raise click.ClickException(f"cannot {doing}: {cause}") from error


@contextmanager
def _no_full_collections() -> Iterator[None]:
    """Put off full garbage collections, each of which walks all of torch, transformers and the model."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 2**30)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


class Sizer:
    """Dry-runs one model on meshes, and reports its memory, traffic and time on each."""

    def __init__(self, request: Request) -> None:
        self._request = request
        # This machine's compilers say nothing about the one that is being planned for.
        warnings.filterwarnings("ignore", "DTorch runs fused operators")
        gpu = GPUS[request.gpu]
        gpu = gpu._replace(memory=request.memory or gpu.memory)
        self._machine = Machine(gpu, request.host_size, request.network)
        with _reporting_errors(f"read the model {request.model!r}"):
            self._builder = ModelBuilder(request.model, request.subfolder, request.dtype)
            self._seq = self._builder.length(request.seq)
            model = self._builder.build()
        self._class_name = type(model).__name__
        self._parameters = sum(weight.numel() for weight in model.parameters())
        takes = inspect.signature(model.forward).parameters
        if request.work != "forward" and not {"input_ids", "logits_to_keep"} <= takes.keys():
            raise click.ClickException(
                f"--work {request.work} needs a decoder of text, not {self._class_name}"
            )
        layers = find_experts(model).values()
        self._most_ep = min([len(layer.down_proj) for layer in layers], default=1)
        with _reporting_errors(f"size {self._class_name}"):
            self._input_guesses = list(sized_inputs(model, request.batch, self._seq))
            self._spare = [model := self._prepared(model)]
        least = self._least_bytes
        self._expert_bytes = sum(least(weight) for layer in layers for weight in layer.parameters())
        self._other_bytes = sum(map(least, model.parameters())) - self._expert_bytes
        self._trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        self._position, self._step, self._calls = "", "starting", dt.Trace()

    def status(self) -> str:
        """What the sizer is doing, for the progress line. Any thread may ask."""
        calls = len(self._calls.operators)
        return f"{self._position}{self._step}{f', {calls:,} calls so far' if calls else ''}"

    def _least_bytes(self, weight: torch.Tensor) -> int:
        """A lower bound on what a weight takes, which rules a mesh out before it is run."""
        if (training := self._request.training) and weight.requires_grad:
            return weight.nbytes * (2 + OPTIMIZERS[training.optimizer].states)
        return weight.numel() // 2 if self._request.quantize else weight.nbytes

    def _prepared(self, model: nn.Module) -> nn.Module:
        return self._request.training.prepare(model) if self._request.training else model

    @torch.no_grad()
    def _infer(self, model: nn.Module, mesh: dt.DeviceMesh, inputs: dict[str, Any]) -> _Run:
        if self._request.work != "forward":
            inputs = inputs | {"logits_to_keep": 1, "use_cache": True}
        with FakeFactories():
            if self._request.work == "decode":
                inputs |= _caches(model(**inputs)) | {"input_ids": inputs["input_ids"][:, -1:].clone()}
            _take_memory(mesh)
            with dt.trace() as self._calls:
                output = model(**inputs)
        peaks = [stats.peak_allocated for stats in _take_memory(mesh)]
        return _Run(self._calls, peaks, {"kv_cache": _held_bytes(_cached(_caches(output)))})

    def _train(self, model: nn.Module, mesh: dt.DeviceMesh, inputs: _Inputs, training: Training) -> _Run:
        optimizer = training.started_optimizer(model)
        before = _take_memory(mesh)
        with dt.trace() as self._calls:
            with FakeFactories():
                loss = training.loss(model, inputs, mesh)
            forward = _take_memory(mesh)
            loss.backward()
            optimizer.step()
        rest = _take_memory(mesh)
        peaks = [max(a.peak_allocated, b.peak_allocated) for a, b in zip(forward, rest, strict=True)]
        held = {
            "gradient": _held_bytes(x.grad for x in model.parameters() if x.grad is not None),
            "optimizer": _held_bytes(state_tensors(optimizer)),
            "activation": Counter({k: x.allocated - before[k].allocated for k, x in enumerate(forward)}),
        }
        return _Run(self._calls, peaks, held)

    def _run_any(self, model: nn.Module, mesh: dt.DeviceMesh) -> tuple[_Inputs, _Run]:
        """Run on the first of the guessed inputs that the model takes."""
        failures, training = [], self._request.training
        for inputs in self._input_guesses:
            try:
                with _reporting_errors(f"dry-run {self._class_name} on {', '.join(inputs)}"):
                    if training:
                        return inputs, self._train(model, mesh, inputs, training)
                    return inputs, self._infer(model, mesh, inputs)
            except click.ClickException as error:
                failures.append(error.message)  # its traceback would keep the failed run's tensors
        raise click.ClickException(next(iter(failures), f"cannot tell what inputs {self._class_name} takes"))

    def size(self, sizes: Mapping[str, int]) -> Report:
        """The report for the mesh with these sizes."""
        request, gpu = self._request, self._machine.gpu
        micro_batches = request.micro_batches if "pp" in sizes else 1
        self._step, self._calls = f"placing the weights on {mesh_text(sizes)}", dt.Trace()
        with (
            extend.scratch_runtime("meta"),
            _no_full_collections(),
            _reporting_errors(f"size {self._class_name}"),
        ):
            model = self._spare.pop() if self._spare else self._prepared(self._builder.build())
            mesh = dt.init_device_mesh("cuda", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
            parallelize(model, mesh, micro_batches=micro_batches, quantize=request.quantize)
            self._step = f"running on {mesh_text(sizes)}"
            inputs, (trace, peaks, held) = self._run_any(model, mesh)
            self._step, self._calls = f"adding up the figures of {mesh_text(sizes)}", dt.Trace()
            held = {"weight": _held_bytes(model.parameters()), **held}
            flops, seconds = estimate(trace, sizes, self._machine)
        devices = [
            {
                "device": index,
                "coordinate": dict(zip(sizes, mesh.coordinates[index], strict=True)),
                **{f"{kind}_bytes": counts[index] for kind, counts in held.items()},
                "peak_bytes": peak,
                "fits": peak <= gpu.memory,
                "flops": flops[index],
            }
            for index, peak in enumerate(peaks)
        ]
        return {
            "model": request.model,
            "class": self._class_name,
            "parameters": self._parameters,
            "dtype": str(self._builder.dtype).removeprefix("torch."),
            "quantize": request.quantize,
            "work": "train" if request.training else request.work,
            "training": request.training and asdict(request.training) | {"parameters": self._trained},
            "inputs": {name: list(x.shape) for name, x in inputs.items()},
            "mesh": dict(sizes),
            "micro_batches": micro_batches,
            "gpu": gpu.name,
            "memory_bytes": round(gpu.memory),
            "fits": max(peaks) <= gpu.memory,
            "devices": devices,
            "collectives": _collectives(trace),
            "fallbacks": dict(Counter(record.name for record in trace.fallbacks)),
            "flops": trace.flops,
            "estimated_seconds": seconds,
        }

    def _candidates(self, count: int, dims: Sequence[str]) -> list[dict[str, int]]:
        """The meshes that are worth a dry run."""
        names, batch = [name for name in reversed(NEAREST_FIRST) if name in dims], self._request.batch
        most = {"ring": LONGEST_RING, "ep": self._most_ep, **self._builder.widest()}

        def span(sizes: Mapping[str, int], *names: str) -> int:
            return math.prod(sizes.get(name, 1) for name in names)

        def is_sensible(sizes: Mapping[str, int]) -> bool:
            """Beside `fsdp`, `dp` is for keeping its gathers within a host."""
            inner = span(sizes, *NEAREST_FIRST[: NEAREST_FIRST.index("fsdp") + 1])
            return not {"dp", "fsdp"} <= sizes.keys() or inner == self._machine.host_size

        def least_bytes(sizes: Mapping[str, int]) -> float:
            held: float = self._other_bytes + self._expert_bytes / span(sizes, "ep")
            return held / span(sizes, "fsdp", "tp", "pp")

        meshes = [sizes or {names[-1]: 1} for sizes in _meshes(count, names) if is_sensible(sizes)]
        meshes = [sizes for sizes in meshes if span(sizes, "dp", "fsdp") <= batch] or meshes
        meshes = [sizes for sizes in meshes if all(sizes.get(name, 1) <= n for name, n in most.items())]
        if not meshes:
            limits = {name: most.get(name, batch) for name in names}
            raise click.ClickException(
                f"no mesh of {', '.join(names)} gives all {count:,} devices work, since the most is "
                f"{mesh_text(limits)}. Raise --batch, or give --mesh."
            )
        room = max(self._machine.gpu.memory, min(map(least_bytes, meshes)))
        return [sizes for sizes in meshes if least_bytes(sizes) <= room]

    def _is_unpromising(self, sizes: Mapping[str, int]) -> bool:
        """Whether `tp` would use the network, or each stage would wait for over half of the time."""
        return (
            sizes.get("tp", 1) > self._machine.host_size or sizes.get("pp", 1) > self._request.micro_batches
        )

    def rank(self, count: int, dims: Sequence[str]) -> Report:
        """The report of the best mesh, with `ranking`: those that ran and fit, the fastest first.

        If none fits, the report is of the one that comes nearest.
        """
        candidates = self._candidates(count, dims)
        spare = list(filter(self._is_unpromising, candidates)) if len(candidates) > _FEW_MESHES else []
        first = [sizes for sizes in candidates if sizes not in spare]
        reports: list[Report] = []
        failures = []
        with sharing_dry_runs():
            for number, sizes in enumerate(first + spare, 1):
                if number == len(first) + 1 and any(each["fits"] for each in reports):
                    break
                self._position = f"mesh {number} of {len(first if number <= len(first) else candidates)}: "
                try:
                    reports.append(self.size(sizes))
                except click.ClickException as error:
                    failures.append((sizes, error.message))
        if not reports:
            raise click.ClickException(failures[0][1])
        for sizes, message in failures:
            warnings.warn(f"left out the mesh {mesh_text(sizes)}: {message}", stacklevel=2)
        ranking = sorted(
            [each for each in reports if each["fits"]], key=lambda each: each["estimated_seconds"]
        )
        nearest = min(reports, key=lambda each: max(device["peak_bytes"] for device in each["devices"]))
        return {**(ranking or [nearest])[0], "ranking": ranking}
