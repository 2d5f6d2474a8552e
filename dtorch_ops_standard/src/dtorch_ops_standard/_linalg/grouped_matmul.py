"""The grouped matrix product that a mixture of experts calls."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, Shards, TorchCall, overloads
from dtorch_ops_standard._common.layers import Layer
from dtorch_ops_standard._compat import OpOverload

_ALIGNMENT = 16  # bytes, of every row or column that the kernels read or write


class GroupedMatmul(Layer):
    """`_grouped_mm`, in which a 3-D factor has one matrix for each group.

    `offs` ends each group along a dim of the 2-D factors. That ragged dim stays whole, and the others are
    cut where alignment allows.
    """

    op_type = "standard::grouped_mm"
    torch_ops = overloads("_grouped_mm")

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        """Decline a result whose rows torch would pad."""
        a, b = arguments["self"], arguments["mat2"]
        if arguments["bias"] is not None or not {a.ndim, b.ndim} <= {2, 3} or 0 in a.shape + b.shape:
            return False
        return arguments["out_dtype"] in (None, a.dtype) and not b.shape[-1] * a.dtype.itemsize % _ALIGNMENT

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        a, b, offsets = self.given("self mat2 offs")
        self._block = block = max(_ALIGNMENT // a.dtype.itemsize, 1)
        counts = {x.shape[0] for x in (a, b) if x.ndim == 3} | ({offsets.meta.numel} if offsets else set())
        if len(counts) != 1 or (a.shape[-1] != b.shape[-2] and 3 in (a.ndim, b.ndim)):
            raise dt.InputError(f"_grouped_mm: {[list(x.shape) for x in self.inputs]} do not fit together")
        for x in (a, b):
            (inner, extent), (outer, _) = sorted(zip(x.stride[-2:], x.shape[-2:], strict=True))
            if inner != 1 or outer % block or outer < extent:
                raise dt.InputError(
                    f"_grouped_mm needs rows or columns {_ALIGNMENT}-byte aligned, not {x.meta}"
                )
        self.probe(
            [[1] * (x.ndim - 2) + [block] * 2 for x in (a, b)] + [[1] * x.ndim for x in self.inputs[2:]]
        )
        groups = [*counts] if a.ndim == b.ndim else []
        return [dt.TensorMeta.contiguous((*groups, a.shape[-2], b.shape[-1]), a.dtype)]

    def placement_signature(self) -> dt.PlacementSignature:
        (a, b), rules, whole = self.inputs[:2], dt.PlacementSignature.builder(), dt.Replicate()
        rows, columns = dt.Shard(-2, block=self._block), dt.Shard(-1, block=self._block)
        if any(x.meta.compact() is not x.meta for x in (a, b)):  # a copy would close the gaps that align it
            return rules.finish()
        if (a.ndim, b.ndim) != (2, 3):
            rules.add([rows, whole, whole], [rows], any_split=True)
        if (a.ndim, b.ndim) != (3, 2):
            rules.add([whole, columns, whole], [columns], any_split=True)
        if (a.ndim, b.ndim) != (2, 2):
            rules.add([columns, rows, whole], [dt.Partial()], any_split=True)
        if a.ndim == b.ndim == 3:
            rules.add([dt.Shard(0)] * 2, [dt.Shard(0)], any_split=True)
        if (a.ndim, b.ndim) == (2, 3):
            rules.add([whole, dt.Shard(0), whole], [dt.Partial()])
        return rules.finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        if (
            inputs[0].ndim == 3
            or inputs[1].shape[:-2] == self.inputs[1].shape[:-2]
            or self.has_empty_shard(inputs)
        ):
            return super().compute(inputs, shard)
        # This device has some of the experts, and gives zeros for the tokens of the others.
        (tokens, experts, offsets), (result,) = inputs, self.zeros(shard)
        ends = [0, *offsets.tolist()]
        for index, expert in enumerate(experts, shard.input_ranges[1][0].start):
            rows = slice(ends[index], ends[index + 1])
            torch.mm(tokens[rows], expert, out=result[rows])
        return [result]

    def cost(self) -> dt.Cost:
        a, b = self.inputs[:2]
        groups = a.shape[0] if a.ndim == b.ndim == 3 else 1
        return super().cost()._replace(flops=2 * groups * a.shape[-2] * a.shape[-1] * b.shape[-1])

    @classmethod
    def examples(cls) -> Iterator[Example]:
        (op,), ends = cls.torch_ops, torch.tensor([8, 8, 24], dtype=torch.int32)
        yield cls.example(op, torch.randn(24, 16), torch.randn(3, 32, 16).mT, ends)
        yield cls.example(op, torch.randn(24, 16).T, torch.randn(24, 32), ends)
        yield cls.example(op, torch.randn(3, 8, 16), torch.randn(16, 24), ends)
        yield cls.example(op, torch.randn(3, 8, 16), torch.randn(3, 16, 24))
        yield cls.example(op, torch.randn(2, 16, 8).mT, torch.randn(2, 16, 16))
        yield cls.example(op, torch.randn(4, 16, 8), torch.randn(4, 16, 8).mT)
        yield cls.example(op, torch.randn(1, 5, 24), torch.randn(1, 24, 8))

    @classmethod
    def check_hints(cls, param: TorchCall) -> dt.CheckHints:
        return dt.CheckHints(keep_values=range(3), keep_layouts=range(3))
