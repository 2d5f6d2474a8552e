"""Taking tensors apart along a dim, and joining them. On a sharded dim each device keeps what it has."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial, reduce
from itertools import accumulate
from operator import methodcaller
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, Results, Shards, TorchOperator, aten, overloads
from dtorch_ops_standard._common.shapes import count_before, partials, suggested_meta, wrap_dim
from dtorch_ops_standard._reshaping.views import View


class Slice(View):
    """`slice` and the `split` overloads."""

    op_type = "standard::slice"
    torch_ops = overloads(
        "slice.Tensor split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes"
    )

    @cached_property
    def _dim(self) -> int:
        return wrap_dim(self.options["dim"], self.inputs[0].ndim)

    @cached_property
    def _windows(self) -> list[tuple[int, int]]:
        """The start and length of each output."""
        lengths = [meta.shape[self._dim] for meta in self._metas]
        start = slice(self.options.get("start"), None).indices(self.inputs[0].shape[self._dim])[0]
        return list(zip(accumulate(lengths, initial=start), lengths, strict=False))

    @cached_property
    def _step(self) -> int:
        step: int = self.options.get("step", 1)
        return step

    @cached_property
    def _bounds(self) -> tuple[int, int]:
        """The slice's start and stop, counted from the front, so that they hold for whole blocks too."""
        start, length = self._windows[0]
        return start, start + length * self._step

    @cached_property
    def _interleaves(self) -> bool:
        """Whether it takes one index from every block of `step`, as `x[1::2]` does."""
        return bool(0 < self._windows[0][1] * self._step == self.inputs[0].shape[self._dim])

    def add_shard_rows(self, rules: Any) -> None:
        def derive(held: dt.Ranges) -> list[dt.Ranges]:
            return [held.shift(-start) & dt.Ranges.span(0, length) for start, length in self._windows]

        for dim in range(self.inputs[0].ndim):
            outputs = [dt.Shard(dim)] * len(self._metas)
            if dim != self._dim:
                rules.add([dt.Shard(dim)], outputs, any_split=True)
            elif self._step == 1:
                rules.add([dt.Shard(dim)], outputs, any_split=True, derive=derive)
            elif (
                self._interleaves
            ):  # other steps leave shards that some legal views of the result cannot take
                rules.add([dt.Shard(dim, block=self._step)], outputs, any_split=True)

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        if self._step != 1:
            return [aten.slice.Tensor(inputs[0], self._dim, *self._bounds, self._step)]
        dim, held = self._dim, shard.input_ranges[0][self._dim]
        parts = zip(self._windows, shard.output_shapes)  # noqa: B905 (the keyword is slow)
        return [inputs[0].narrow(dim, count_before(held, start), shape[dim]) for (start, _), shape in parts]

    def specialize(self, shard: dt.ShardInfo) -> Callable[..., torch.Tensor] | None:
        dim, start = self._dim, count_before(shard.input_ranges[0][self._dim], self._windows[0][0])
        narrows = self.op_name == "slice" and self._step == 1
        return methodcaller("narrow", dim, start, shard.output_shapes[0][dim]) if narrows else None

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.slice.Tensor, torch.randn(5, 6), 0, 1, None)
        yield cls.example(aten.slice.Tensor, torch.randn(5, 6), -1, -4, -1)
        yield cls.example(aten.slice.Tensor, torch.randn(5, 6), 1, 1, 99, 2)
        yield cls.example(aten.slice.Tensor, torch.randn(2, 12), 1, -11, -1, 3)
        yield cls.example(aten.split.Tensor, torch.randn(5, 7), 3, 1)
        yield cls.example(aten.split_with_sizes.default, torch.randn(5, 6), [1, 0, 4])


class Select(View):
    """`select` and `unbind`. On a sharded dim, a result stays whole on the device that held it."""

    op_type = "standard::select"
    torch_ops = overloads("select.int unbind.int")

    @cached_property
    def _dim(self) -> int:
        return wrap_dim(self.options["dim"], self.inputs[0].ndim)

    @cached_property
    def _indices(self) -> Sequence[int]:
        length = self.inputs[0].shape[self._dim]
        return [self.options["index"] % length] if "index" in self.options else range(length)

    def add_shard_rows(self, rules: Any) -> None:
        def derive(length: int, held: dt.Ranges) -> list[dt.Ranges]:
            return [
                dt.Ranges.span(0, length if held & dt.Ranges.span(k, k + 1) else 0) for k in self._indices
            ]

        count, shape = len(self._metas), self.inputs[0].shape
        for target, dim in enumerate(dim for dim in range(len(shape)) if dim != self._dim):
            rules.add([dt.Shard(dim)], [dt.Shard(target)] * count, any_split=True)
            rules.add(
                [dt.Shard(self._dim)],
                [dt.Shard(target)] * count,
                any_split=True,
                derive=partial(derive, shape[dim]),
            )

    def decompose(self, inputs: Sequence[torch.Tensor]) -> Results:
        """Of a vector, move the one element and not all of them."""
        if inputs[0].ndim == 1 and "index" in self.options:
            return inputs[0].narrow(0, self._indices[0], 1).view(())
        return None

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        x, held = inputs[0], shard.input_ranges[0][self._dim]
        return [
            x.as_strided(shape, [1] * len(shape))
            if 0 in shape
            else x.select(self._dim, count_before(held, index))
            for index, shape in zip(self._indices, shard.output_shapes, strict=True)
        ]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.select.int, torch.randn(5, 6), 0, -1)
        yield cls.example(aten.select.int, torch.randn(3, 5, 6), 1, 2)
        yield cls.example(aten.select.int, torch.randn(5), 0, 3)
        yield cls.example(aten.unbind.int, torch.randn(5, 3), 1)


class Cat(TorchOperator):
    op_type = "standard::cat"
    torch_ops = overloads("cat")

    def _counts(self, x: dt.Operand) -> bool:
        """Whether an input takes part. Torch skips an empty vector among tensors of any rank."""
        return bool(x.shape != (0,)) or all(other.ndim == 1 for other in self.inputs)

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        parts = [x for x in self.inputs if self._counts(x)]
        if any(x.ndim == 0 for x in parts):
            raise dt.InputError("a zero-dimensional tensor cannot be concatenated")
        all_skipped = all(x.shape == (0,) for x in self.inputs)
        self._dim = dim = 0 if all_skipped else wrap_dim(self.options["dim"], parts[0].ndim)
        if len({(x.ndim, x.shape[:dim], x.shape[dim + 1 :]) for x in parts}) > 1:
            shapes = ", ".join(str(list(x.shape)) for x in parts)
            raise dt.InputError(f"Sizes of tensors must match except in dimension {dim}, but got {shapes}")
        shape = list(parts[0].shape)
        shape[dim] = sum(x.shape[dim] for x in parts)
        return [
            suggested_meta(shape, reduce(torch.promote_types, [x.dtype for x in self.inputs]), self.inputs)
        ]

    def placement_signature(self) -> dt.PlacementSignature:
        rules, result, counts = (
            dt.PlacementSignature.builder(),
            self.output_metas[0],
            [self._counts(x) for x in self.inputs],
        )
        lengths = [x.shape[self._dim] for x, counted in zip(self.inputs, counts, strict=True) if counted]

        def derive(*held: dt.Ranges) -> list[dt.Ranges]:
            shifted = (
                ranges.shift(start)
                for ranges, start in zip(held, accumulate(lengths, initial=0), strict=False)
            )
            return [dt.Ranges(pair for ranges in shifted for pair in ranges)]

        def row(placement: dt.Placement) -> tuple[list[dt.Placement], list[dt.Placement]]:
            return [placement if counted else dt.Replicate() for counted in counts], [placement]

        for dim in range(result.ndim):
            rules.add(*row(dt.Shard(dim)), any_split=True, derive=derive if dim == self._dim else None)
        for pending in partials(result.dtype) if all(x.dtype == result.dtype for x in self.inputs) else ():
            rules.add(*row(pending))
        return rules.finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        return [torch.cat(list(inputs), self._dim)]

    def specialize(self, shard: dt.ShardInfo) -> Callable[..., torch.Tensor] | None:
        return lambda *inputs: torch.cat(inputs, self._dim)

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.cat.default, [torch.randn(4, 6), torch.randn(3, 6)])
        yield cls.example(
            aten.cat.default, [torch.randn(4, 2), torch.randint(0, 9, (4, 5)), torch.randn(4, 3)], -1
        )
        yield cls.example(aten.cat.default, [torch.randn(0), torch.randn(2, 4, 3)], -2)
