"""Gather and scatter, which index one dim element by element, and scatter under a mask."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, MaybeInPlace, Shards, aten, overloads
from dtorch_ops_standard._common.shapes import along, broadcast_shapes, partials, wrap_dim
from dtorch_ops_standard._indexing.index import local_indices, sum_identity


class _ByElement(MaybeInPlace):
    """An overload that indexes one dim element by element. Its inputs are x, the index, and any source."""

    probe_value = 0

    def check_input(self) -> None:
        (x, index, *sources), self._dim = self.inputs, wrap_dim(self.options["dim"], self.inputs[0].ndim)
        self.probe()
        if not index.meta.numel:
            return
        for other, skipped in [(x, self._dim), *((source, None) for source in sources)]:
            lengths = enumerate(zip(index.shape or (1,), other.shape or (1,), strict=True))
            if any(needed > length for dim, (needed, length) in lengths if dim != skipped):
                raise dt.InputError(
                    f"Expected index {list(index.shape)} to be no larger than {list(other.shape)}"
                    + f" apart from dimension {skipped}" * (skipped is not None)
                )

    def _other_rows(self) -> Any:
        """An index that is shorter than the others on some dim reads only their start."""
        rules, first = dt.PlacementSignature.builder(), self.inputs[0]
        for dim in range(first.ndim):
            if dim != self._dim and all(
                x.ndim == first.ndim and x.shape[dim] == first.shape[dim] for x in self.inputs
            ):
                rules.add([dt.Shard(dim)] * len(self.inputs), [dt.Shard(dim)], any_split=True)
        return rules

    def _local(self, inputs: Shards, shard: dt.ShardInfo) -> torch.Tensor | None:
        """The index into this shard, with -1 for what it lacks, or None if the index needs no change."""
        whole, dim = self.inputs[0].shape, self._dim
        if not whole or inputs[0].shape[dim] == whole[dim] or not inputs[1].numel():
            return None
        return local_indices(inputs[1], shard.input_ranges[0][dim], whole[dim], wraps=False)


class Gather(_ByElement):
    """`gather`. A device gives zeros for the indices that it lacks, so the result is a Partial."""

    op_type = "standard::gather"
    torch_ops = overloads("gather")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        return [dt.TensorMeta.contiguous(self.inputs[1].shape, self.inputs[0].dtype)]

    def placement_signature(self) -> dt.PlacementSignature:
        (x, index), rules, own = self.inputs, self._other_rows(), dt.Shard(self._dim)
        if index.ndim > self._dim:
            rules.add([dt.Replicate(), own], [own], any_split=True)
        if x.ndim and index.meta.numel <= x.meta.numel:
            rules.add([own, dt.Replicate()], [dt.Partial()], any_split=True)
        for pending in partials(x.dtype):
            rules.add([pending, dt.Replicate()], [pending], safe=True)
        signature: dt.PlacementSignature = rules.finish()
        return signature

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        x, local = inputs[0], self._local(inputs, shard)
        if local is None:
            return [self.call(inputs)]
        if not x.numel():
            return [x.new_full(local.shape, sum_identity(x.dtype))]
        return [x.gather(self._dim, local.clamp(min=0)).masked_fill_(local < 0, sum_identity(x.dtype))]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(
            aten.gather.default, torch.randn(4, 6, 5), 1, torch.tensor([5, 0, 3] * 20).view(4, 3, 5)
        )
        yield cls.example(aten.gather.default, torch.randn(4, 6), -1, torch.tensor([[5], [0], [2]]))


class Scatter(_ByElement):
    """`scatter` and its reducing forms. Each device writes the indices that it holds."""

    op_type = "standard::scatter"
    torch_ops = overloads("""
        scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add scatter_reduce.two
        scatter_.src scatter_.value scatter_.reduce scatter_.value_reduce scatter_add_ scatter_reduce_.two
    """)

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        x = self.inputs[0]
        return [x.meta if self.mutates else dt.TensorMeta.contiguous(x.shape, x.dtype)]

    def placement_signature(self) -> dt.PlacementSignature:
        x, rules, own, whole = self.inputs[0], self._other_rows(), dt.Shard(self._dim), dt.Replicate()
        if x.ndim:
            rules.add([own, whole, whole], [own], any_split=True)
        if "src" in self.options and "reduce" not in self.options:
            for pending in [dt.Partial()] if "add" in self.op_name else partials(x.dtype):
                rules.add([pending, whole, pending], [pending], safe=True)
        signature: dt.PlacementSignature = rules.finish()
        return signature

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        x, dim, local = inputs[0], self._dim, self._local(inputs, shard)
        if local is None:
            return [self.call(inputs)]
        # What belongs to other devices goes to a spare slice in front, which is then dropped.
        padded = torch.cat([x.new_zeros((*x.shape[:dim], 1, *x.shape[dim + 1 :])), x], dim)
        result = self.rerun([padded, local + 1, *inputs[2:]]).narrow(dim, 1, x.shape[dim])
        return [x.copy_(result) if self.mutates else result]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        index = torch.tensor([5, 0, 3] * 4).view(4, 3)
        for op in cls.torch_ops:
            name, variant = op.__name__.split(".")
            rest = [
                2.5 if "value" in variant else torch.randn(4, 3),
                *["mean"] * name.startswith("scatter_reduce"),
            ]
            options = {"reduce": "multiply"} if "reduce" in variant else {}
            yield cls.example(op, torch.randn(4, 6), 1, index, *rest, **options)
        yield cls.example(aten.scatter_add.default, torch.randn(5, 6), -1, index, torch.randn(7, 8))
        yield cls.example(
            aten.scatter_reduce.two,
            torch.randn(4, 6),
            1,
            index,
            torch.randn(4, 3),
            "amin",
            include_self=False,
        )


class MaskedScatter(MaybeInPlace):
    """`masked_scatter`. With dim 0 sharded, a device skips the part of the source that earlier rows take."""

    op_type = "standard::masked_scatter"
    torch_ops = overloads("masked_scatter masked_scatter_")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        x, mask, _ = self.inputs
        self.probe([[1]] * 3)
        shape = broadcast_shapes([x.shape, mask.shape])
        if self.mutates and shape != x.shape:
            raise dt.InputError(f"a mask of shape {list(mask.shape)} does not broadcast to {list(x.shape)}")
        return [x.meta if self.mutates else dt.TensorMeta.contiguous(shape, x.dtype)]

    def placement_signature(self) -> dt.PlacementSignature:
        x, shape, whole = self.inputs[0], self.output_metas[0].shape, dt.Replicate()
        rules = dt.PlacementSignature.builder()
        if shape and along(x, -len(shape), shape[0]).is_shard():
            rules.add([dt.Shard(0), whole, whole], [dt.Shard(0)])
        for pending in partials(x.dtype):
            rules.add([pending, whole, pending], [pending], safe=True)
        return rules.finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        x, mask, source = inputs
        if x.shape != self.inputs[0].shape:
            mask, start = mask.expand(self.output_metas[0].shape), shard.input_ranges[0][0].start
            mask, source = mask.narrow(0, start, len(x)), source.reshape(-1)[int(mask[:start].sum()) :]
        return [self.call([x, mask, source])]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(
            aten.masked_scatter.default, torch.randn(4, 6), torch.rand(6) > 0.5, torch.randn(4, 6)
        )
        yield cls.example(
            aten.masked_scatter_.default, torch.randn(4, 6), torch.rand(4, 6) > 0.5, torch.randn(4, 6)
        )
