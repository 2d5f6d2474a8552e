"""The operators that pack rows into a padded buffer, and add them back. Each is the other's gradient."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import dtorch_core as dt


@dataclass(frozen=True)
class TakeRowsParam(dt.OpParam):
    pass


@dataclass(frozen=True)
class AddRowsParam(dt.OpParam):
    rows: int


def take_rows(x: torch.Tensor, index: torch.Tensor) -> Any:
    """`y[..., m, :] = x[..., index[..., m], :]`. An index that names no row is padding, and gives zeros."""
    return dt.call(TakeRowsParam(), x, index)


def add_rows(x: torch.Tensor, index: torch.Tensor, rows: int) -> Any:
    """`y[..., index[..., m], :] += x[..., m, :]`, from `rows` rows of zeros. Padding is left out."""
    return dt.call(AddRowsParam(rows), x, index)


def _flat_index(index: torch.Tensor, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The row of each index among those of all matrices, and a column that says which are padding."""
    index = index.reshape(math.prod(index.shape[:-1]), index.shape[-1])
    padding = (index < 0) | (index >= rows)
    # Padding goes to all rows in turn, since a GPU adds the terms of one row one by one.
    spread = torch.arange(index.shape[1], device=index.device) % rows
    starts = torch.arange(len(index), device=index.device)[:, None] * rows
    return (torch.where(padding, spread, index) + starts).flatten(), padding.reshape(-1, 1)


class _RowOperator(dt.Operator):
    traceable = True

    def check_input(self) -> None:
        x, index = self.inputs
        if not x.dtype.is_floating_point or index.dtype != torch.int64:
            raise dt.InputError(f"{self.op_type} needs floats and int64, not {x.dtype} and {index.dtype}")
        if x.ndim < 2 or index.ndim != x.ndim - 1 or x.shape[:-2] != index.shape[:-1]:
            raise dt.InputError(f"{self.op_type} cannot index {x.shape} by {index.shape}")

    def placement_signature(self) -> dt.PlacementSignature:
        rules = dt.PlacementSignature.builder()
        for dim in range(self.inputs[0].ndim - 2):
            rules.add([dt.Shard(dim)] * 2, [dt.Shard(dim)], any_split=True)
        rules.add([dt.Shard(-1), dt.Replicate()], [dt.Shard(-1)], any_split=True)
        return rules.add([dt.Partial(), dt.Replicate()], [dt.Partial()], safe=True).finish()


class TakeRows(_RowOperator):
    """The rows of each matrix that its index names, with zeros for padding."""

    op_type = "models::take_rows"
    param_type = TakeRowsParam

    def infer_output_meta(self) -> list[dt.TensorMeta]:
        x, index = self.inputs
        if not x.shape[-2]:
            raise dt.InputError(f"{self.op_type} has no rows to take from {x.shape}")
        return [dt.TensorMeta.contiguous((*index.shape, x.shape[-1]), x.dtype)]

    def compute(self, inputs: Sequence[torch.Tensor], shard: dt.ShardInfo) -> list[torch.Tensor]:
        x, index = inputs
        flat, padding = _flat_index(index, x.shape[-2])
        taken = x.flatten(0, -2).index_select(0, flat).masked_fill_(padding, 0)
        return [taken.view(shard.output_shapes[0])]

    def backward(self, grads: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        return [add_rows(grads[0], inputs[1], inputs[0].shape[-2]), None]

    @classmethod
    def examples(cls) -> Iterator[tuple[TakeRowsParam, list[torch.Tensor]]]:
        yield TakeRowsParam(), [torch.randn(4, 3, 6), torch.randint(-1, 3, (4, 5))]


class AddRows(_RowOperator):
    """The sums of the rows of each matrix that have the same index, in float32 for half types."""

    op_type = "models::add_rows"
    param_type = AddRowsParam

    def infer_output_meta(self) -> list[dt.TensorMeta]:
        x, index = self.inputs
        if self.param.rows < 1 or not 0 < x.shape[-2] == index.shape[-1]:
            raise dt.InputError(
                f"{self.op_type} cannot add {x.shape} into {self.param.rows} rows by {index.shape}"
            )
        return [dt.TensorMeta.contiguous((*x.shape[:-2], self.param.rows, x.shape[-1]), x.dtype)]

    def compute(self, inputs: Sequence[torch.Tensor], shard: dt.ShardInfo) -> list[torch.Tensor]:
        (x, index), (shape,) = inputs, shard.output_shapes
        flat, padding = _flat_index(index, self.param.rows)
        terms = x.flatten(0, -2).masked_fill(padding, 0).to(torch.promote_types(x.dtype, torch.float32))
        total = terms.new_zeros(math.prod(shape[:-1]), shape[-1])
        # On each kind of device, only one of the two adds in a fixed order.
        if total.is_cuda:
            total.index_put_((flat,), terms, accumulate=True)
        else:
            total.index_add_(0, flat, terms)
        return [total.to(x.dtype).view(shape)]

    def backward(self, grads: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        return [take_rows(grads[0], inputs[1]), None]

    @classmethod
    def examples(cls) -> Iterator[tuple[AddRowsParam, list[torch.Tensor]]]:
        yield AddRowsParam(3), [torch.randn(4, 5, 6), torch.randint(-1, 3, (4, 5))]
