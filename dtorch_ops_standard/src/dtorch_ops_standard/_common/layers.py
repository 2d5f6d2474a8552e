"""Base classes for layers: optional tensors known by name, and inference by a dry run on small tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, cast

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Shards, Slot, TorchOperator, as_input_errors
from dtorch_ops_standard._common.shapes import is_half, reduced
from dtorch_ops_standard._compat import OpOverload

Shape = Sequence[int]


def resized(meta: dt.TensorMeta, shape: Shape) -> dt.TensorMeta:
    """The meta of another shape with the memory layout of `meta`: its order of dims, gaps and broadcasts."""
    stride, reached, step = [0] * meta.ndim, 1, 1
    for dim in sorted(range(meta.ndim), key=lambda dim: (meta.stride[dim], meta.shape[dim] > 1, -dim)):
        if meta.stride[dim]:
            gap = meta.stride[dim] > reached
            stride[dim] = step + gap
            if meta.shape[dim] != 1 or shape[dim] != 1:
                reached, step = meta.stride[dim] * (meta.shape[dim] or 1), stride[dim] * (shape[dim] or 1)
    return dt.TensorMeta(tuple(shape), tuple(stride), meta.dtype)


def shrunk(shape: Shape) -> list[int]:
    """The smallest shape that broadcasts, and orders its dims in memory, as this one does."""
    return [min(length, 2) for length in shape]


def is_split(tensor: torch.Tensor | dt.Operand, dims: Iterable[int]) -> bool:
    """Whether one of these dims is sharded over more than one device."""
    x = cast(dt.Tensor, tensor)
    wanted, placed = set(dims), zip(x.placements, x.device_mesh.shape, strict=True)
    return any(isinstance(p, dt.Shard) and p.dim in wanted and count > 1 for p, count in placed)


def widened(tensor: Any) -> Any:
    """A half-precision tensor as float32, in which torch's kernels do their sums. Any other as it is."""
    return tensor.float() if tensor is not None and is_half(tensor.dtype) else tensor


class Layer(TorchOperator):
    """A family whose overloads have optional tensors, so that its rules go by argument name."""

    @cached_property
    def slots(self) -> dict[str, int]:
        """The position among the inputs of each tensor argument that was given."""
        return {name: value.index for name, value in self.options.items() if isinstance(value, Slot)}

    def given(self, names: str, inputs: Sequence[Any] | None = None) -> list[Any]:
        """The inputs of these names, with None for an absent one."""
        values = self.inputs if inputs is None else inputs
        return [values[self.slots[name]] if name in self.slots else None for name in names.split()]

    def expect(self, names: str, shape: Shape) -> None:
        """Raise `dt.InputError` unless each of these inputs, if it was given, has this shape."""
        for name, x in zip(names.split(), self.given(names), strict=True):
            if x is not None and x.shape != tuple(shape):
                raise dt.InputError(
                    f"{self.op_name}: expected {name} of shape {list(shape)}, not {list(x.shape)}"
                )

    def placed(self, placements: Mapping[str, dt.Placement]) -> list[dt.Placement]:
        """The inputs of a row, from placements such as {"weight bias": Shard(0)}. The rest are replicated."""
        found = {name: placement for names, placement in placements.items() for name in names.split()}
        return [found.get(name, dt.Replicate()) for name in self.slots]

    def dry_run(self, shapes: Mapping[str, Shape] | None = None, **changes: Any) -> list[Any]:
        """Run the CPU kernel on small tensors that lie in memory as the inputs do, and return its metas.

        Unlike a meta kernel, this gives the real dtypes, memory formats and errors. An input that `shapes`
        does not name is `shrunk`. A result that torch leaves out is None.
        """
        found = {name: shape for names, shape in (shapes or {}).items() for name in names.split()}
        small = []
        for name, x in zip(self.slots, self.inputs, strict=True):
            meta = resized(x.meta, found.get(name, shrunk(x.shape)))
            extent = 1 + sum(max(n - 1, 0) * step for n, step in zip(meta.shape, meta.stride, strict=True))
            fill = torch.ones if x.dtype.is_floating_point else torch.zeros  # 0 is always a valid index
            small.append(fill(extent, dtype=x.dtype, device="cpu").as_strided(meta.shape, meta.stride))
        halves = [x.dtype for x in small if is_half(x.dtype)]
        try:
            with as_input_errors():
                results = self.rerun(small, **changes)
        except dt.InputError as error:
            # CUDA has half-precision kernels that the CPU lacks, and saves float32 statistics for them.
            differs = "not implemented for" in str(error) or isinstance(self, Gradients)
            if not (halves and self.on_cuda and differs):
                raise
            with as_input_errors():
                results = self.rerun([widened(x) for x in small], **changes)
            results = [
                y.to(halves[0]) if y is not None and y.is_floating_point() else y for y in _listed(results)
            ]
        return [None if y is None else dt.TensorMeta.of(y) for y in _listed(results)]

    @property
    def on_cuda(self) -> bool:
        return self.device_mesh.device_type == "cuda"

    def expect_cuda_dtypes(self, alike: str, statistics: str = "") -> None:
        """Raise `dt.InputError` for a mix of dtypes that only the CPU's kernels take.

        On CUDA the inputs named in `alike` have one dtype, and `statistics` widen it to at least float32.
        """
        dtype = self.given(alike)[0].dtype
        for names, wanted in (alike, dtype), (statistics, torch.float32 if is_half(dtype) else dtype):
            for name, x in zip(names.split(), self.given(names), strict=True):
                if self.on_cuda and x is not None and x.dtype != wanted:
                    raise dt.InputError(f"{self.op_name}: CUDA takes {name} of {wanted}, not {x.dtype}")

    def has_empty_shard(self, inputs: Shards) -> bool:
        """Whether this device holds none of some input, so that its term of any sum is zero."""
        return any(not x.numel() and whole.meta.numel for x, whole in zip(inputs, self.inputs, strict=True))

    def zeros(self, shard: dt.ShardInfo) -> list[torch.Tensor]:
        """Zeros for each of this device's outputs."""
        pairs = zip(shard.output_shapes, self.output_metas, strict=True)
        return [torch.zeros(shape, dtype=meta.dtype, device=shard.device) for shape, meta in pairs]

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        return self.zeros(shard) if self.has_empty_shard(inputs) else _listed(self.call(inputs))


def _listed(result: Any) -> Sequence[Any]:
    return [result] if isinstance(result, torch.Tensor) else result


class Gradients(Layer):
    """A backward overload whose `output_mask` picks the results. Only those are outputs."""

    packed: ClassVar[Sequence[str]] = ()
    """The arguments that the kernel reads as contiguous without checking, even past their end."""

    def wanted(self, results: Sequence[Any]) -> list[Any]:
        """The results that `output_mask` asks for."""
        return [y for y, asked in zip(results, self.options["output_mask"], strict=True) if asked]

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        return any(arguments["output_mask"])

    def infer_output_size(self) -> int:
        return sum(self.options["output_mask"])

    def full_size_metas(self, metas: Sequence[Any], shapes: Sequence[Shape]) -> list[dt.TensorMeta]:
        """The outputs' meta, from that of a dry run and the real shapes."""
        pairs = self.wanted(list(zip(metas, shapes, strict=True)))
        if any(meta is None for meta, _ in pairs):
            raise dt.InputError(f"{self.op_name}: output_mask asks for the gradient of an absent input")
        return [resized(meta, shape) for meta, shape in pairs]

    def local_changes(self, inputs: Shards) -> dict[str, Any]:
        """The arguments that repeat the inputs' sizes, with the values that they take on these shards."""
        return {}

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        if self.has_empty_shard(inputs):
            return self.zeros(shard)
        packed = {name: inputs[k].contiguous() for name, k in self.slots.items() if name in self.packed}
        return self.wanted(self.rerun(inputs, **packed, **self.local_changes(inputs)))

    def as_declared(self, results: Sequence[Any]) -> list[torch.Tensor]:
        """A decomposition's results, less those not asked for, in the outputs' dtypes."""
        return [
            cast_to_declared(y, meta) for y, meta in zip(self.wanted(results), self.output_metas, strict=True)
        ]

    def to_results(self, outputs: Sequence[Any]) -> Sequence[Any]:
        remaining = iter(outputs)
        return [next(remaining) if asked else None for asked in self.options["output_mask"]]


def cast_to_declared(result: torch.Tensor, meta: dt.TensorMeta) -> torch.Tensor:
    """A decomposition's result in its declared dtype. A pending sum is done before it is rounded."""
    return result if result.dtype == meta.dtype else reduced(result).to(meta.dtype)
