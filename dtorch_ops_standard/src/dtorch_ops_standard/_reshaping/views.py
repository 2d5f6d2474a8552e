"""Views that rearrange dims: reshapes, permutations and broadcasts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from operator import methodcaller
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, InferredOnMeta, Shards, aten, overloads
from dtorch_ops_standard._common.shapes import partials, wrap_dim

_MAX_REPEATS = 1024


class View(InferredOnMeta):
    """A family of views. Torch's meta kernels are quick and exact for these, so they give the outputs."""

    @property
    def aliases(self) -> Mapping[int, int]:
        return dict.fromkeys(range(self.infer_output_size()), 0)

    def placement_signature(self) -> dt.PlacementSignature:
        rules = dt.PlacementSignature.builder()
        self.add_shard_rows(rules)
        for pending in partials(self.inputs[0].dtype):
            rules.add([pending], [pending] * len(self._metas))
        return rules.finish()

    def add_shard_rows(self, rules: Any) -> None:
        """Add the family's rows for sharded inputs to a signature's builder."""
        raise NotImplementedError


def _reshape_ranges(
    source: tuple[int, int], target: tuple[int, int], held: dt.Ranges
) -> list[dt.Ranges] | None:
    """The indices of one dim that pick the same elements as `held` does of another, if any do.

    A dim is given as its length and the number of elements inside one of its indices.
    """
    (length, inner), (new_length, new_inner) = source, target
    unit, period = math.gcd(inner, new_inner), math.lcm(length * inner, new_length * new_inner)
    if not held or held.size == length:
        return [dt.Ranges.span(0, new_length if held else 0)]
    repeats, new_repeats = period // (length * inner), period // (new_length * new_inner)
    if max(repeats, new_repeats) > _MAX_REPEATS:
        return None
    flat = held.scale(inner // unit).tile(length * inner // unit, repeats).blocks(new_inner // unit)
    if flat is None:
        return None
    found = flat & dt.Ranges.span(0, new_length)
    return [found] if found.tile(new_length, new_repeats) == flat else None


def _extents(shape: Sequence[int]) -> list[tuple[int, int]]:
    return [(length, math.prod(shape[dim + 1 :])) for dim, length in enumerate(shape)]


class Reshape(View):
    """`view`, `squeeze` and the other views that only regroup dims."""

    op_type = "standard::reshape"
    torch_ops = overloads("view _unsafe_view _reshape_alias squeeze squeeze.dim squeeze.dims unsqueeze")

    def add_shard_rows(self, rules: Any) -> None:
        before, after = _extents(self.inputs[0].shape), _extents(self._metas[0].shape)
        if not after or not self.inputs[0].meta.numel:
            return
        for dim, (length, inner) in enumerate(before):
            if length == 1:  # one device holds everything, which any dim can express: take the most alike
                distance = [
                    (after[k] != (1, inner), after[k][0] * after[k][1] != inner, abs(k - dim))
                    for k in range(len(after))
                ]
                targets = [distance.index(min(distance))]
            else:
                targets = [
                    k
                    for k, (n, step) in enumerate(after)
                    if n > 1 and step < length * inner and inner < n * step and n * step % inner == 0
                ]
            for target in targets:
                block = after[target][1] // math.gcd(inner, after[target][1])
                if length % block == 0 or length == 1:
                    derive = partial(_reshape_ranges, before[dim], after[target])
                    source = dt.Shard(dim, block=block if length > 1 else 1)
                    rules.add([source], [dt.Shard(target)], any_split=True, derive=derive)

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        return [inputs[0].view(shard.output_shapes[0])]

    def specialize(self, shard: dt.ShardInfo) -> Callable[..., torch.Tensor] | None:
        return methodcaller("view", shard.output_shapes[0])

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.view.default, torch.randn(4, 6), [-1])
        yield cls.example(aten.view.default, torch.randn(3, 12), [3, -1, 4])
        yield cls.example(aten.view.default, torch.randn(6, 4), [4, 6])
        yield cls.example(aten._unsafe_view.default, torch.randn(2, 5, 3), [-1, 3])
        yield cls.example(aten.squeeze.default, torch.randn(1, 4, 1, 3))
        yield cls.example(aten.squeeze.dim, torch.randn(1, 4), 0)
        yield cls.example(aten.squeeze.dims, torch.randn(4, 1, 3), [0, 1])
        yield cls.example(aten.unsqueeze.default, torch.randn(4, 6), -2)


class Permute(View):
    """`permute`, `transpose` and the like."""

    op_type = "standard::permute"
    torch_ops = overloads("t transpose.int permute")

    @cached_property
    def _order(self) -> list[int]:
        ndim, options = self.inputs[0].ndim, self.options
        order = [wrap_dim(dim, ndim) for dim in options.get("dims", range(ndim))]
        if "dims" not in options and order:
            a, b = wrap_dim(options.get("dim0", 0), ndim), wrap_dim(options.get("dim1", -1), ndim)
            order[a], order[b] = b, a
        return order

    def add_shard_rows(self, rules: Any) -> None:
        for target, dim in enumerate(self._order):
            rules.add([dt.Shard(dim)], [dt.Shard(target)], any_split=True)

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        return [inputs[0].permute(self._order)]

    def specialize(self, shard: dt.ShardInfo) -> Callable[..., torch.Tensor] | None:
        return methodcaller("permute", self._order)

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.t.default, torch.randn(4, 6))
        yield cls.example(aten.t.default, torch.randn(4))
        yield cls.example(aten.transpose.int, torch.randn(2, 4, 6), 1, -1)
        yield cls.example(aten.permute.default, torch.randn(2, 4, 6), [2, 0, 1])


class Expand(View):
    op_type = "standard::expand"
    torch_ops = overloads("expand")

    def add_shard_rows(self, rules: Any) -> None:
        before, after = self.inputs[0].shape, self._metas[0].shape
        for dim in range(-len(before), 0):
            if before[dim] == after[dim]:
                rules.add([dt.Shard(dim)], [dt.Shard(dim)], any_split=True)

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        return [inputs[0].expand(shard.output_shapes[0])]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.expand.default, torch.randn(4, 1, 6), [2, -1, 3, -1])


class Restride(View):
    """Views that rework one or two dims, which must be whole, and leave the others alone."""

    op_type = "standard::restride"
    torch_ops = overloads("diagonal unfold view.dtype view_as_real view_as_complex")

    def _kept(self) -> Iterator[tuple[int, int]]:
        """Each untouched dim, and where it lies in the result."""
        x, options = self.inputs[0], self.options
        touched = [
            wrap_dim(options[name], x.ndim) for name in ("dim1", "dim2", "dimension") if name in options
        ]
        if self.op_name == "diagonal":
            return ((dim, at) for at, dim in enumerate(dim for dim in range(x.ndim) if dim not in touched))
        if self._metas[0].dtype.itemsize != x.dtype.itemsize and self.op_name != "view_as_real":
            touched = [x.ndim - 1]
        return ((dim, dim) for dim in range(x.ndim) if dim not in touched)

    def placement_signature(self) -> dt.PlacementSignature:
        rules, dtype = dt.PlacementSignature.builder(), self.inputs[0].dtype
        for dim, at in self._kept():
            rules.add([dt.Shard(dim)], [dt.Shard(at)], any_split=True)
        if self.op_name != "view":
            for pending in partials(dtype) if self._metas[0].dtype == dtype else [dt.Partial()]:
                rules.add([pending], [pending])
        return rules.finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        if not inputs[0].numel():  # an empty shard's strides may not pass torch's checks
            return [inputs[0].new_empty(shard.output_shapes[0], dtype=self._metas[0].dtype)]
        (x,) = inputs
        if 1 in x.shape:  # nor may the stride of a dim of length 1, which is arbitrary
            steps = [x.stride(dim) if n > 1 else int(dim == x.ndim - 1) for dim, n in enumerate(x.shape)]
            x = x.as_strided(x.shape, steps)
        return [self.call([x])]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.diagonal.default, torch.randn(4, 3, 6), 1, 0, -1)
        yield cls.example(aten.unfold.default, torch.randn(4, 7), 1, 3, 2)
        yield cls.example(aten.view.dtype, torch.randint(0, 99, (4, 6), dtype=torch.int32), torch.uint8)
        yield cls.example(aten.view.dtype, torch.randn(4, 6), torch.int32)
        yield cls.example(aten.view_as_real.default, torch.randn(4, 6, dtype=torch.complex64))
        yield cls.example(aten.view_as_complex.default, torch.randn(4, 6, 2))
