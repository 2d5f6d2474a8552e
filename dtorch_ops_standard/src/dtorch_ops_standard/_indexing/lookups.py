"""Looking up rows of a table, and members of a set."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, Shards, TorchOperator, aten, overloads
from dtorch_ops_standard._common.shapes import partials, wrap_dim
from dtorch_ops_standard._compat import OpOverload
from dtorch_ops_standard._indexing.index import sum_identity


class Embedding(TorchOperator):
    """`embedding` and `index_select`. A device gives zeros for the rows of a sharded table that it lacks."""

    op_type = "standard::embedding"
    torch_ops = overloads("embedding index_select")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        table, index = self.inputs
        if index.dtype not in (torch.int32, torch.int64):
            raise dt.InputError(f"{self.op_name} needs int32 or int64 indices, not {index.dtype}")
        if self.op_name == "embedding" and table.ndim != 2:
            raise dt.InputError("'weight' must be 2-D")
        if self.op_name == "index_select" and (index.ndim > 1 or (not table.ndim and index.meta.numel != 1)):
            raise dt.DimError(
                "index_select(): Index is supposed to be a vector, and of one element for a scalar"
            )
        self._dim = dim = wrap_dim(self.options.get("dim", 0), table.ndim)
        if table.ndim and not table.shape[dim] and index.meta.numel:
            raise dt.InputError(f"{self.op_name} cannot look up indices in a dim of length 0")
        self._picked = index.shape if self.op_name == "embedding" else (index.meta.numel,) * bool(table.ndim)
        return [
            dt.TensorMeta.contiguous(
                (*table.shape[:dim], *self._picked, *table.shape[dim + 1 :]), table.dtype
            )
        ]

    def placement_signature(self) -> dt.PlacementSignature:
        (table, index), rules, whole = self.inputs, dt.PlacementSignature.builder(), dt.Replicate()
        for dim in range(index.ndim if table.ndim else 0):
            rules.add([whole, dt.Shard(dim)], [dt.Shard(self._dim + dim)], any_split=True)
        for dim in range(table.ndim):
            if dim != self._dim:
                rules.add(
                    [dt.Shard(dim), whole],
                    [dt.Shard(dim if dim < self._dim else dim - table.ndim)],
                    any_split=True,
                )
            elif table.shape[dim]:
                rules.add([dt.Shard(dim), whole], [dt.Partial()])
        for pending in partials(table.dtype):
            rules.add([pending, whole], [pending], safe=True)
        return rules.finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        (table, index), dim = inputs, self._dim
        if not table.ndim or table.shape[dim] == self.inputs[0].shape[dim]:
            return [self.call(inputs)]
        held, flat = shard.input_ranges[0][dim], index.reshape(-1)
        local = flat - held.start
        # An index outside the whole table stays outside this shard, so the kernel still refuses it.
        elsewhere = ((local < 0) | (local >= held.size)) & (flat >= 0) & (flat < self.inputs[0].shape[dim])
        if not held:
            table = table.new_zeros((*table.shape[:dim], 1, *table.shape[dim + 1 :]))
        rows = table.index_select(dim, local.masked_fill_(elsewhere, 0))
        rows.masked_fill_(elsewhere.view(-1, *[1] * (table.ndim - dim - 1)), sum_identity(rows.dtype))
        return [rows.view(shard.output_shapes[0])]

    def cost(self) -> dt.Cost:
        return dt.Cost(flops=0, bytes=self.inputs[1].meta.nbytes + 2 * self.output_metas[0].nbytes)

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.embedding.default, torch.randn(8, 5), torch.randint(0, 8, (3, 4)))
        yield cls.example(aten.index_select.default, torch.randn(3, 8, 5), 1, torch.randint(0, 8, (4,)))


class IsIn(TorchOperator):
    op_type = "standard::isin"
    torch_ops = overloads("isin.Tensor_Tensor isin.Tensor_Scalar")

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        """Not a strided matrix of members: whether torch refuses that depends on the size of a shard."""
        members = arguments.get("test_elements")
        meta = members.meta if isinstance(members, dt.Operand) else None
        return meta is None or meta.ndim < 2 or meta.has_order(range(meta.ndim))

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        return [dt.TensorMeta.contiguous(self.inputs[0].shape, self.probe().dtype)]

    def placement_signature(self) -> dt.PlacementSignature:
        rules = dt.PlacementSignature.builder()
        for dim in range(self.inputs[0].ndim):
            rules.add([dt.Shard(dim), dt.Replicate()], [dt.Shard(dim)], any_split=True)
        return rules.finish()

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.isin.Tensor_Tensor, torch.randint(0, 5, (4, 6)), torch.randint(0, 5, (3,)))
        yield cls.example(aten.isin.Tensor_Scalar, torch.randint(0, 5, (4, 6)), 2, invert=True)

    @classmethod
    def check_hints(cls, param: dt.OpParam) -> dt.CheckHints:
        return dt.CheckHints(params={"assume_unique": ()})  # which the kit's values would belie
