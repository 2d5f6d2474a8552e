"""Padding with a constant. On a sharded dim, the devices at its ends grow and nothing moves."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, Shards, overloads
from dtorch_ops_standard._common.layers import Layer, resized
from dtorch_ops_standard._common.shapes import count_before


class ConstantPad(Layer):
    """`constant_pad_nd`. A negative amount crops."""

    op_type = "standard::constant_pad"
    torch_ops = overloads("constant_pad_nd")

    @cached_property
    def _amounts(self) -> dict[int, tuple[int, int]]:
        """What is added before and after each padded dim, from the last dim backwards."""
        pad, ndim = self.options["pad"], self.inputs[0].ndim
        if len(pad) % 2 or len(pad) > 2 * ndim:
            raise dt.InputError(f"a tensor of {ndim} dims takes up to {ndim} pairs of paddings, not {pad}")
        return {ndim - 1 - k: (pad[2 * k], pad[2 * k + 1]) for k in range(len(pad) // 2)}

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        (x,), pad = self.inputs, self.options["pad"]
        shape, kept = list(x.shape), list(x.shape)
        for dim, amounts in self._amounts.items():
            shape[dim] += sum(amounts)
            kept[dim] += sum(min(amount, 0) for amount in amounts)
        if min(kept, default=0) < 0:
            raise dt.InputError(f"padding by {pad} crops more than a tensor of {list(x.shape)} has")
        # Each dim must stay empty, single or longer, as the real one does.
        small = [min(own, min(left, 2) + 1) for own, left in zip(x.shape, kept, strict=True)]
        tiny = []
        for dim in self._amounts:
            tiny += [
                min(kept[dim], 2) - small[dim] if kept[dim] < x.shape[dim] else 0,
                min(shape[dim] - kept[dim], 2),
            ]
        return [resized(self.dry_run({"self": small}, pad=tiny)[0], shape)]

    def _derive(self, dim: int, held: dt.Ranges) -> list[dt.Ranges]:
        before, length, end = (
            self._amounts[dim][0],
            self.inputs[0].shape[dim],
            self.output_metas[0].shape[dim],
        )
        full_size_metas = [
            (a + before if a else min(before, 0), b + before if b < length else end) for a, b in held
        ]
        return [dt.Ranges(full_size_metas) & dt.Ranges.span(0, end)]

    def placement_signature(self) -> dt.PlacementSignature:
        (x,), rules = self.inputs, dt.PlacementSignature.builder()
        for dim, length in enumerate(x.shape):
            if not any(self._amounts.get(dim, ())):
                rules.add([dt.Shard(dim)], [dt.Shard(dim)], any_split=True)
            elif length:
                rules.add([dt.Shard(dim)], [dt.Shard(dim)], any_split=True, derive=partial(self._derive, dim))
        if self.options["value"] == 0:
            rules.add([dt.Partial()], [dt.Partial()])
        return rules.finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        (x,), pad = inputs, []
        for dim, (before, _) in self._amounts.items():
            held, made = shard.input_ranges[0][dim], shard.output_ranges[0][dim]
            start = count_before(made, before) - count_before(held, -before)
            pad += [start, made.size - held.size - start]
        return [torch.constant_pad_nd(x, pad, self.options["value"])]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        (op,) = cls.torch_ops
        yield cls.example(op, torch.randn(4, 6), [1, 2])
        yield cls.example(op, torch.randn(2, 3, 4, 6), [-2, 3, 1, -1], 1.5)
        yield cls.example(op, torch.randint(0, 9, (5, 6)), [0, 0, -1, -2], -100)
