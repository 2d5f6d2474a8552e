"""The gradient of an embedding table. Where the table is sharded, each device builds only its own part."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard import _compat
from dtorch_ops_standard._common.base import Example, Shards, aten, overloads
from dtorch_ops_standard._common.layers import Layer, is_split


class EmbeddingBackward(Layer):
    """`embedding_dense_backward`. Each device sums its own tokens' rows, so sharded tokens give a Partial."""

    op_type = "standard::embedding_backward"
    torch_ops = overloads("embedding_dense_backward")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        (grad, index), rows = self.inputs, self.options["num_weights"]
        if not grad.ndim or grad.shape[:-1] != index.shape or rows < 0:
            raise dt.InputError(
                f"a gradient of {grad.shape} does not fit lookups of {index.shape} in a table of {rows} rows"
            )
        (meta,) = self.dry_run(num_weights=1, padding_idx=-1)
        return [dt.TensorMeta.contiguous((rows, grad.shape[-1]), meta.dtype)]

    def placement_signature(self) -> dt.PlacementSignature:
        rules, whole = dt.PlacementSignature.builder(), dt.Replicate()
        if not self.options["scale_grad_by_freq"]:  # which counts over all the tokens
            for dim in range(self.inputs[1].ndim):
                rules.add([dt.Shard(dim)] * 2, [dt.Partial()], any_split=True)
        rules.add([dt.Shard(-1), whole], [dt.Shard(1)], any_split=True)
        return rules.add([dt.Partial(), whole], [dt.Partial()], safe=True).finish()

    @classmethod
    def examples(cls) -> Iterator[Example]:
        (op,) = cls.torch_ops
        yield cls.example(op, torch.randn(3, 4, 6), torch.randint(0, 6, (3, 4)), 13, -1, False)
        yield cls.example(op, torch.randn(4, 6), torch.randint(0, 6, (4,)), 13, 2, True)

    @classmethod
    def check_hints(cls, param: object) -> dt.CheckHints:
        """The kernel trusts the indices to lie in the table, as they did in the forward pass."""
        return dt.CheckHints(keep_values=[1], params={"num_weights": range(6, 18)})


@dataclass(frozen=True)
class TableGradientParam(dt.OpParam):
    padding_idx: int = -1


class TableGradient(dt.Operator):
    """`embedding_dense_backward` with a third input, the table or a vector of its rows, to shard it by."""

    op_type = "standard::table_gradient"
    param_type = TableGradientParam
    ignores = (2,)
    traceable = True

    def check_input(self) -> None:
        grad, index, table = self.inputs
        shapes = grad.ndim and grad.shape[:-1] == index.shape and table.shape[1:] in ((), grad.shape[-1:])
        if not (
            shapes
            and table.ndim
            and grad.dtype.is_floating_point
            and index.dtype in (torch.int32, torch.int64)
        ):
            raise dt.InputError(f"{grad} is no gradient of lookups of {index} in {table}")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        grad, _, table = self.inputs
        return [dt.TensorMeta.contiguous((table.shape[0], grad.shape[-1]), grad.dtype)]

    def placement_signature(self) -> dt.PlacementSignature:
        (_, index, table), rules, whole = self.inputs, dt.PlacementSignature.builder(), dt.Replicate()
        rules.add([whole, whole, dt.Shard(0)], [dt.Shard(0)])
        for dim in range(index.ndim):
            rules.add([dt.Shard(dim), dt.Shard(dim), whole], [dt.Partial()], any_split=True)
        if table.ndim == 2:
            rules.add([dt.Shard(-1), whole, dt.Shard(1)], [dt.Shard(1)], any_split=True)
        rules.add([dt.Shard(-1), whole, whole], [dt.Shard(1)], any_split=True)
        return rules.add([dt.Partial(), whole, whole], [dt.Partial()], safe=True).finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        (grad, index, _), held = inputs, shard.output_ranges[0][0]
        local = index.long() - held.start
        elsewhere = (local < 0) | (local >= held.size) | (index == self.param.padding_idx)
        # The kernel skips its padding row, so all other devices' lookups go to one more row.
        local.masked_fill_(elsewhere, held.size)
        return [aten.embedding_dense_backward(grad, local, held.size + 1, held.size, False)[:-1]]

    @classmethod
    def examples(cls) -> Iterator[tuple[dt.OpParam, Sequence[torch.Tensor]]]:
        yield TableGradientParam(), (torch.randn(3, 4, 6), torch.randint(0, 8, (3, 4)), torch.randn(8, 6))
        yield TableGradientParam(2), (torch.randn(9, 6), torch.randint(0, 5, (9,)), torch.randn(5))


def _whole_on(x: torch.Tensor, mesh_dims: Sequence[int]) -> torch.Tensor:
    if not isinstance(x, dt.Tensor) or not mesh_dims:
        return x
    return x.redistribute(
        x.device_mesh, [dt.Replicate() if k in mesh_dims else p for k, p in enumerate(x.placements)]
    )


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: dt.Tensor, index: torch.Tensor, padding_idx: int) -> torch.Tensor:
        ctx.table, ctx.padding_idx = table.detach(), padding_idx  # whose values may change meanwhile
        ctx.save_for_backward(index)
        return torch.embedding(table, index, padding_idx)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (grad,), (index,), table = grads, ctx.saved_tensors, ctx.table
        mesh, placements = table.device_mesh, table.placements
        spread = [x for x in (grad, index) if isinstance(x, dt.Tensor)]
        if torch.is_grad_enabled() or any(x.device_mesh != mesh for x in spread):
            return aten.embedding_dense_backward(grad, index, len(table), ctx.padding_idx, False), None, None
        # Where a mesh dim cuts both the tokens and the table, the smaller of the two becomes whole.
        both = [
            k
            for k, p in enumerate(placements)
            if p.is_shard() and any(x.placements[k].is_shard(0) for x in spread)
        ]
        if index.numel() < len(table):
            grad, index = _whole_on(grad, both), _whole_on(index, both)
        elif both:
            cutting = [k for k, p in enumerate(placements) if p.is_shard(0)]
            kept = [] if set(cutting) & set(both) else cutting
            rows = [p if k in kept else dt.Replicate() for k, p in enumerate(placements)]
            table = dt.empty(len(table), dtype=torch.bool, device_mesh=mesh, placements=rows)
        return dt.call(TableGradientParam(ctx.padding_idx), grad, index, table), None, None


def look_up(
    proceed: Callable[..., torch.Tensor],
    table: torch.Tensor,
    index: torch.Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> torch.Tensor:
    """Serve `embedding`. Its own backward is not told how the table lies."""
    trains = table.requires_grad and torch.is_grad_enabled() and table.is_floating_point()
    ordinary = trains and table.ndim == 2 and not (scale_grad_by_freq or sparse or _compat.is_transformed())
    if ordinary and isinstance(table, dt.Tensor) and is_split(table, [0, 1]):
        return _Lookup.apply(table, index, padding_idx)  # type: ignore[no-any-return,no-untyped-call]
    return proceed(table, index, padding_idx, scale_grad_by_freq, sparse)
