"""Copies that reorder, repeat or mask out elements. None moves data: a sharded dim only gets a new cut."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, MaybeInPlace, Shards, TorchOperator, aten, overloads
from dtorch_ops_standard._common.shapes import (
    count_before,
    formatted_meta,
    partials,
    suggested_meta,
    wrap_dim,
)
from dtorch_ops_standard._compat import OpOverload

_MAX_REPEATS = 64


class _Rearrangement(TorchOperator):
    def moved(self, dim: int) -> Callable[[dt.Ranges], list[dt.Ranges] | None] | None:
        """Where the indices of a dim go, or None if they stay."""
        raise NotImplementedError

    def placement_signature(self) -> dt.PlacementSignature:
        (x,), rules = self.inputs, dt.PlacementSignature.builder()
        for dim in range(x.ndim):
            rules.add([dt.Shard(dim)], [dt.Shard(dim - x.ndim)], any_split=True, derive=self.moved(dim))
        for pending in partials(x.dtype):
            rules.add([pending], [pending])
        return rules.finish()


class Flip(_Rearrangement):
    op_type = "standard::flip"
    torch_ops = overloads("flip")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        return [formatted_meta(self.inputs[0], self.probe().dtype, None)]

    def moved(self, dim: int) -> Callable[[dt.Ranges], list[dt.Ranges] | None] | None:
        ndim, length = self.inputs[0].ndim, self.inputs[0].shape[dim]
        if dim in [wrap_dim(each, ndim) for each in self.options["dims"]]:
            return lambda held: [dt.Ranges((length - stop, length - start) for start, stop in held)]
        return None

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.flip.default, torch.randn(3, 4, 6), [0, -1])


class Roll(_Rearrangement):
    op_type = "standard::roll"
    torch_ops = overloads("roll")

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        """Without dims, torch rolls the flattened tensor."""
        return bool(arguments["dims"]) and 0 not in arguments["self"].shape

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        x, self._shifts = self.inputs[0], dict[int, int]()
        self.probe()
        meta = x.meta
        for shift, given in zip(self.options["shifts"], self.options["dims"], strict=True):
            dim = wrap_dim(given, x.ndim)
            self._shifts[dim] = (self._shifts.get(dim, 0) + shift) % x.shape[dim]
            # Torch joins the two parts with `cat`, one dim at a time, and that decides the layout.
            lengths = shift % x.shape[dim], -shift % x.shape[dim]
            shapes = [(*x.shape[:dim], length, *x.shape[dim + 1 :]) for length in lengths]
            meta = suggested_meta(x.shape, x.dtype, [dt.TensorMeta(s, meta.stride, x.dtype) for s in shapes])
        return [meta]

    def moved(self, dim: int) -> Callable[[dt.Ranges], list[dt.Ranges] | None] | None:
        length, shift = self.inputs[0].shape[dim], self._shifts.get(dim)
        if shift:
            return lambda held: [(held.shift(shift) | held.shift(shift - length)) & dt.Ranges.span(0, length)]
        return None

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        held, lengths = shard.input_ranges[0], self.inputs[0].shape
        if inputs[0].shape == lengths:
            return [self.call(inputs)]
        shifts = [-count_before(held[dim], lengths[dim] - shift) for dim, shift in self._shifts.items()]
        return [inputs[0].roll(shifts, list(self._shifts))]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.roll.default, torch.randn(3, 4, 6), [1, -8], [0, -1])
        yield cls.example(aten.roll.default, torch.randn(2, 3, 4, 6), [1, 1], [2, 2])


class Repeat(_Rearrangement):
    op_type = "standard::repeat"
    torch_ops = overloads("repeat")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        (x,), repeats = self.inputs, self.options["repeats"]
        self.probe(repeats=[min(count, 1) for count in repeats])
        if any(count < 0 for count in repeats):
            raise dt.InputError(f"repeats cannot be negative, but got {repeats}")
        lengths = zip((1,) * (len(repeats) - x.ndim) + x.shape, repeats, strict=True)
        return [dt.TensorMeta.contiguous([length * count for length, count in lengths], x.dtype)]

    def moved(self, dim: int) -> Callable[[dt.Ranges], list[dt.Ranges] | None] | None:
        def tile(length: int, count: int, held: dt.Ranges) -> list[dt.Ranges] | None:
            if held.size in (0, length):
                return [dt.Ranges.span(0, held.size * count)]
            return [held.tile(length, count)] if count <= _MAX_REPEATS else None

        x = self.inputs[0]
        return partial(tile, x.shape[dim], self.options["repeats"][dim - x.ndim])

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.repeat.default, torch.randn(4, 6), [2, 1, 3])


class Triangle(MaybeInPlace):
    """`tril` and `triu`, with the diagonal shifted by each shard's position."""

    op_type = "standard::triangle"
    torch_ops = overloads("triu triu_ tril tril_")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        x, dtype = self.inputs[0], self.probe().dtype
        return [x.meta if self.mutates else dt.TensorMeta.contiguous(x.shape, dtype)]

    def placement_signature(self) -> dt.PlacementSignature:
        (x,), rules = self.inputs, dt.PlacementSignature.builder()
        for dim in range(x.ndim):
            rules.add([dt.Shard(dim)], [dt.Shard(dim)], any_split=dim < x.ndim - 2)
        for pending in partials(x.dtype):
            rules.add([pending], [pending])
        return rules.finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        rows, columns = shard.input_ranges[0][-2:]
        return [self.rerun(inputs, diagonal=self.options["diagonal"] + rows.start - columns.start)]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for op, diagonal in zip(cls.torch_ops, (0, 1, -2, 3), strict=True):
            yield cls.example(op, torch.randn(3, 4, 6), diagonal)
