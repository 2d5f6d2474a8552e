"""Reading and writing by tensors of indices. On an indexed dim, each device serves the indices it holds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, MaybeInPlace, Shards, aten, overloads
from dtorch_ops_standard._common.shapes import (
    along,
    broadcast_shapes,
    formatted_meta,
    is_safe_factor,
    partials,
    pointwise_meta,
    wrap_dim,
)
from dtorch_ops_standard._compat import OpOverload


def local_indices(index: torch.Tensor, held: dt.Ranges, length: int, *, wraps: bool) -> torch.Tensor:
    """Where global indices lie in a shard, or -1. Like torch, it refuses any outside the whole dim."""
    places = torch.full((length,), -1, device=index.device)
    places[held.indices(index.device)] = torch.arange(held.size, device=index.device)
    flat = index.reshape(-1)
    return (places[flat] if wraps else places.index_select(0, flat)).view(index.shape)


def sum_identity(dtype: torch.dtype) -> complex:
    """The value that a device adds to a Partial sum for an element that it lacks. +0.0 would lose a -0.0."""
    return complex(-0.0, -0.0) if dtype.is_complex else -0.0 if dtype.is_floating_point else 0


def is_mask(index: dt.Operand | torch.Tensor | None) -> bool:
    """Whether an index is a boolean mask."""
    return index is not None and index.dtype in (torch.bool, torch.uint8)


class _Advanced(MaybeInPlace):
    """`x[indices]`, with integer indices. Its dims are x's other dims, with the indices' dims at `_first`."""

    probe_value = 0

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        indices = arguments["indices"]
        return any(index is not None for index in indices) and not any(map(is_mask, indices))

    def _picked_shape(self) -> tuple[int, ...]:
        x, slots = self.inputs[0], self.options["indices"]
        if len(slots) > x.ndim:
            raise dt.DimError(f"too many indices for tensor of dimension {x.ndim} (got {len(slots)})")
        self._dims = dims = [dim for dim, slot in enumerate(slots) if slot is not None]
        self._indices = self.inputs[1 : 1 + len(dims)]
        if any(index.dtype not in (torch.int32, torch.int64) for index in self._indices):
            raise dt.DimError("tensors used as indices must be long, int, byte or bool tensors")
        try:
            self._grid = grid = broadcast_shapes(index.shape for index in self._indices)
        except dt.InputError:
            shapes = ", ".join(str(list(index.shape)) for index in self._indices)
            raise dt.DimError(
                f"shape mismatch: indexing tensors could not be broadcast together with shapes {shapes}"
            ) from None
        if 0 not in grid and any(x.shape[dim] == 0 for dim in dims):
            raise dt.DimError("index is out of bounds for dimension with size 0")
        self._first = first = dims[0] if dims[-1] - dims[0] < len(dims) else 0
        others = [dim for dim in range(x.ndim) if dim not in dims]
        self._kept = {dim: at if at < first else at + len(grid) for at, dim in enumerate(others)}
        lengths = [x.shape[dim] for dim in others]
        return (*lengths[:first], *grid, *lengths[first:])

    def _localise(self, inputs: Shards, shard: dt.ShardInfo) -> tuple[list[Any], Any]:
        """The indices into this shard, and which of them it holds: None if it holds all."""
        indices, mine, lengths = list(inputs[1 : 1 + len(self._dims)]), None, self.inputs[0].shape
        for k, dim in enumerate(self._dims):
            if inputs[0].shape[dim] != lengths[dim] and 0 not in self._grid:
                local = local_indices(indices[k], shard.input_ranges[0][dim], lengths[dim], wraps=True)
                mine = local >= 0 if mine is None else mine & (local >= 0)
                indices[k] = local
        return indices, mine


class Index(_Advanced):
    """`x[indices]`."""

    op_type = "standard::index"
    torch_ops = overloads("index.Tensor _unsafe_index.Tensor")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        x, shape = self.inputs[0], self._picked_shape()
        self._after = len(shape) - self._first - len(self._grid)
        # Torch lays the result out as it would a pointwise one, of x's other dims and the indices.
        stride = [0] * len(shape)
        for dim, at in self._kept.items():
            stride[at] = x.stride[dim]
        ones = (1,) * self._after
        metas = [dt.TensorMeta(shape, tuple(stride), x.dtype)]
        metas += [dt.TensorMeta(i.shape + ones, i.stride + ones, i.dtype) for i in self._indices]
        return [pointwise_meta(shape, x.dtype, [dt.Operand.of(meta, self.device_mesh) for meta in metas])]

    def placement_signature(self) -> dt.PlacementSignature:
        x, rules, grid = self.inputs[0], dt.PlacementSignature.builder(), self._grid
        whole = [dt.Replicate()] * len(self._dims)
        for dim, at in self._kept.items():
            rules.add([dt.Shard(dim), *whole], [dt.Shard(at)], any_split=True)
        for dim in range(-len(grid), 0):
            row = [dt.Replicate(), *(along(index, dim, grid[dim]) for index in self._indices)]
            rules.add(row, [dt.Shard(dim - self._after)], any_split=True)
        # Summing a result that is larger than x would cost more than gathering x.
        for dim in self._dims if self.output_metas[0].numel <= x.meta.numel else ():
            rules.add([dt.Shard(dim), *whole], [dt.Partial()], any_split=True)
        for pending in partials(x.dtype):
            rules.add([pending, *whole], [pending], safe=True)
        return rules.finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        x, (indices, mine) = inputs[0], self._localise(inputs, shard)
        if mine is None:
            return [self.call(inputs)]
        if not x.numel():
            return [x.new_full(shard.output_shapes[0], sum_identity(x.dtype))]
        picked = self.rerun(
            [
                x,
                *(
                    index if index is given else index.clamp(min=0)
                    for index, given in zip(indices, inputs[1:], strict=True)
                ),
            ]
        )
        return [picked.masked_fill_(~mine.reshape(mine.shape + (1,) * self._after), sum_identity(x.dtype))]

    def cost(self) -> dt.Cost:
        return dt.Cost(
            flops=0, bytes=sum(i.meta.nbytes for i in self._indices) + 2 * self.output_metas[0].nbytes
        )

    @classmethod
    def examples(cls) -> Iterator[Example]:
        x, op = torch.randn(5, 6, 7), aten.index.Tensor
        yield cls.example(op, x, [torch.tensor([4, -5, 2])])
        yield cls.example(op, x, [None, torch.tensor([[5], [0]]), torch.tensor([6, -1, 0])])
        yield cls.example(op, x, [torch.tensor([4, 0, 0]), None, torch.tensor([6, 1, -7])])
        yield cls.example(op, x, [None, torch.tensor(5)])
        yield cls.example(aten._unsafe_index.Tensor, torch.randn(4, 6), [None, torch.randint(0, 6, (3, 5))])


class IndexPut(_Advanced):
    """`x[indices] = values`, with or without accumulation."""

    op_type = "standard::index_put"
    torch_ops = overloads("index_put index_put_ _index_put_impl_ _unsafe_index_put")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        x, values = self.inputs[0], self.inputs[-1]
        self._shape = shape = self._picked_shape()
        pairs = zip(values.shape[::-1], shape[::-1], strict=False)
        if values.ndim > len(shape) or any(length not in (1, wanted) for length, wanted in pairs):
            raise dt.InputError(
                f"shape mismatch: value tensor of shape {list(values.shape)} cannot be broadcast to indexing "
                f"result of shape {list(shape)}"
            )
        self.probe()
        return [x.meta if self.mutates else formatted_meta(x, x.dtype, None)]

    def placement_signature(self) -> dt.PlacementSignature:
        x, values, rules = self.inputs[0], self.inputs[-1], dt.PlacementSignature.builder()
        whole = [dt.Replicate()] * len(self._dims)
        for dim, at in self._kept.items():
            row = [dt.Shard(dim), *whole, along(values, at - len(self._shape), x.shape[dim])]
            rules.add(row, [dt.Shard(dim)], any_split=True)
        for dim in self._dims:
            rules.add([dt.Shard(dim), *whole, dt.Replicate()], [dt.Shard(dim)], any_split=True)
        for pending in [dt.Partial()] if self.options["accumulate"] else partials(x.dtype):
            rules.add([pending, *whole, pending], [pending], safe=True)
        return rules.finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        if not self.inputs[0].meta.numel and 0 in self._shape:  # torch does not check these indices
            return [inputs[0] if self.mutates else inputs[0].clone()]
        x, values, (indices, mine) = inputs[0], inputs[-1], self._localise(inputs, shard)
        if mine is None:
            return [self.call(inputs)]
        grid, first, mine = self._grid, self._first, mine.expand(self._grid)
        lengths = [x.shape[dim] for dim in self._kept]
        values = values.expand((*lengths[:first], *grid, *lengths[first:]))[(*[slice(None)] * first, mine)]
        return [self.rerun([x, *(index.expand(grid)[mine] for index in indices), values])]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for op in cls.torch_ops:
            yield cls.example(op, torch.randn(5, 6), [torch.tensor([4, -5, 2])], torch.randn(3, 6))
        op, pairs = aten.index_put_.default, [torch.tensor([4, 0, 0]), None, torch.tensor([6, 1, -6])]
        yield cls.example(op, torch.randn(5, 4, 7), pairs, torch.randn(4), True)
        yield cls.example(
            op, torch.randn(4, 6, 7), [None, torch.tensor([[5], [0]]), pairs[2]], torch.randn(())
        )
        yield cls.example(op, torch.randn(4, 6), [None, torch.tensor(5)], torch.randn(4))


class IndexWrite(MaybeInPlace):
    """Writes the slices of one dim that a vector of indices names."""

    op_type = "standard::index_write"
    torch_ops = overloads("""
        index_copy index_copy_ index_add index_add_ index_reduce index_reduce_
        index_fill.int_Scalar index_fill_.int_Scalar index_fill.int_Tensor index_fill_.int_Tensor
    """)

    probe_value = 0

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        x, index, self._sliced = self.inputs[0], self.inputs[1], "source" in self.options
        self._dim = dim = wrap_dim(self.options["dim"], x.ndim)
        self.probe()
        if self._sliced:
            given = self.inputs[2].shape or (1,)
            if given != (*x.shape[:dim], index.meta.numel, *x.shape[dim + 1 :]):
                raise dt.DimError(
                    f"{self.op_name}(): {index.meta.numel} slices of dim {dim} of {list(x.shape)} cannot "
                    f"come from a source of shape {list(self.inputs[2].shape)}"
                )
        if self.mutates:
            return [x.meta]
        return [
            dt.TensorMeta.contiguous(x.shape, x.dtype) if self._sliced else formatted_meta(x, x.dtype, None)
        ]

    def placement_signature(self) -> dt.PlacementSignature:
        x, rules, whole = self.inputs[0], dt.PlacementSignature.builder(), dt.Replicate()
        for dim in range(x.ndim):
            source = dt.Shard(dim) if self._sliced and dim != self._dim else whole
            rules.add([dt.Shard(dim), whole, source], [dt.Shard(dim)], any_split=True)
        passing = {"index_copy": partials(x.dtype), "index_add": [dt.Partial()]}
        for pending in passing.get(self.op_name.removesuffix("_"), ()):
            rules.add(
                [pending, whole, pending],
                [pending],
                safe=is_safe_factor(self.options.get("alpha", 1), x.dtype),
            )
        return rules.finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        (x, index, *rest), dim = inputs, self._dim
        if not x.ndim or x.shape[dim] == self.inputs[0].shape[dim]:
            return [self.call(inputs)]
        if not self.inputs[0].meta.numel:
            return [x]
        length, held = self.inputs[0].shape[dim], shard.input_ranges[0][dim]
        local = local_indices(index.reshape(-1), held, length, wraps=not self._sliced)
        mine = (local >= 0).nonzero().view(-1)
        if self._sliced:
            rest = [torch.atleast_1d(rest[0]).index_select(dim, mine)]
        return [self.rerun([x, local[mine], *rest])]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for op in cls.torch_ops:
            rest: list[Any] = [torch.randn(4, 3, 5)] + ["amax"] * ("reduce" in op.__name__)
            if "fill" in op.__name__:
                rest = [2.5 if "Scalar" in op.__name__ else torch.randn(())]
            yield cls.example(op, torch.randn(4, 6, 5), 1, torch.tensor([5, 0, 2]), *rest)
        index, source = torch.tensor([5, 0, 5]), torch.randn(3)
        yield cls.example(aten.index_add.default, torch.randn(6), 0, index, source, alpha=2)
        yield cls.example(
            aten.index_reduce.default, torch.randn(6), 0, index, source, "mean", include_self=False
        )
