"""`as_strided`: any window of a storage. The core passes a tensor that spans the storage as the input."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from operator import mul
from typing import Any, cast

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, Results, Shards, TorchCall, aten, overloads
from dtorch_ops_standard._compat import OpOverload
from dtorch_ops_standard._reshaping.views import View


def _extent(shape: Sequence[int], stride: Sequence[int]) -> int:
    return 0 if 0 in shape else 1 + sum((n - 1) * step for n, step in zip(shape, stride, strict=True))


def _index_at(x: dt.Operand, address: int) -> list[int] | None:
    """The index of `x` that lies at an address, with the outermost dim unbounded."""
    index = [0] * x.ndim
    for dim in x.meta.dim_order:
        if x.shape[dim] > 1 and x.stride[dim]:
            index[dim], address = divmod(address, x.stride[dim])
    return None if address else index


class AsStrided(View):
    """`as_strided`. Most windows are slices, permutations, broadcasts or diagonals, and move no shard."""

    op_type = "standard::as_strided"
    torch_ops = overloads("as_strided")

    @cached_property
    def _offset(self) -> int:
        return self.options["storage_offset"] or 0

    @cached_property
    def _metas(self) -> list[dt.TensorMeta]:
        (x,), size, stride = self.inputs, self.options["size"], self.options["stride"]
        if len(size) != len(stride) or min((*size, *stride, self._offset)) < 0:
            raise dt.InputError(
                f"as_strided needs as many strides as sizes, and no negative numbers, not size {size}, "
                f"stride {stride} and offset {self._offset}"
            )
        held = _extent(x.shape, x.stride)
        if 0 not in size and self._offset + _extent(size, stride) > held:
            raise dt.InputError(
                f"size {size}, stride {stride} and offset {self._offset} are out of bounds for a storage "
                f"of {held} elements"
            )
        if 0 not in size and x.meta.compact() is not x.meta and self._walk is None:
            raise dt.InputError("as_strided reaches into the gaps of a storage, which no device holds")
        return [dt.TensorMeta(size, stride, x.dtype)]

    @cached_property
    def _walk(self) -> tuple[list[int], list[list[int]]] | None:
        """The input's index of the first element, and how it changes along each dim of the output.

        None if the window runs over the end of a dim into the next.
        """
        (x,), size, stride = self.inputs, self.options["size"], self.options["stride"]
        first = _index_at(x, self._offset)
        steps: list[Any] = [_index_at(x, step if n > 1 else 0) for n, step in zip(size, stride, strict=True)]
        if 0 in size or first is None or None in steps:
            return None
        for dim, length in enumerate(x.shape):
            if first[dim] + sum((n - 1) * step[dim] for n, step in zip(size, steps, strict=True)) >= length:
                return None
        return first, steps

    def add_shard_rows(self, rules: Any) -> None:
        def derive(start: int, length: int, held: dt.Ranges) -> list[dt.Ranges]:
            return [held.shift(-start) & dt.Ranges.span(0, length)]

        size = self._metas[0].shape
        for dim in range(self.inputs[0].ndim):
            if 0 in size:
                rules.add([dt.Shard(dim)], [dt.Replicate()], any_split=True)
            elif self._walk:
                first, steps = self._walk
                along = [k for k, step in enumerate(steps) if step[dim]]
                if len(along) == 1 and sum(steps[along[0]]) == 1:
                    cut = partial(derive, first[dim], size[along[0]])
                    rules.add([dt.Shard(dim)], [dt.Shard(along[0])], any_split=True, derive=cut)

    def decompose(self, inputs: Sequence[torch.Tensor]) -> Results:
        """A window without gaps is a reshaped run of the storage."""
        (x,), (meta,) = inputs, self._metas
        if meta.compact() is not meta or self.inputs[0].meta.compact() is not self.inputs[0].meta:
            return None
        order = meta.dim_order
        run = x.permute(dt.TensorMeta.of(x).dim_order).view(-1).narrow(0, self._offset, meta.numel)
        view = run.view([meta.shape[dim] for dim in order]).permute(
            [order.index(k) for k in range(meta.ndim)]
        )
        return view if view.stride() == meta.stride else None

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        (x,), (shape,) = inputs, shard.output_shapes
        offset, *stride = self._offset, *self._metas[0].stride
        if self._walk:
            first, steps = self._walk
            held = zip(shard.input_ranges[0], first, strict=True)
            start = [(ranges & dt.Ranges.span(0, at)).size for ranges, at in held]
            offset, *stride = [sum(map(mul, index, x.stride())) for index in (start, *steps)]
        return [x.as_strided(shape, stride, x.storage_offset() + offset)]

    @classmethod
    def check_hints(cls, param: TorchCall) -> dt.CheckHints:
        return dt.CheckHints(keep_layouts=(0,))

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.as_strided.default, torch.randn(5, 6), [3, 4], [1, 6], 7)
        yield cls.example(aten.as_strided.default, torch.randn(5, 6), [2, 5, 3], [0, 6, 2], 0)
        yield cls.example(aten.as_strided.default, torch.randn(5, 6), [4], [7], 1)
        yield cls.example(aten.as_strided.default, torch.randn(5, 6), [4, 7], [7, 1], 2)
        yield cls.example(aten.as_strided.default, torch.randn(5, 6), [4, 5], [5, 2], 3)
        yield cls.example(aten.as_strided.default, torch.randn(5, 6), [0, 2], [2, 1], 0)


def _scatter(
    x: torch.Tensor,
    source: torch.Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None = None,
) -> Any:
    """Like torch, copy the storage and not only `x`, since the window may reach outside it."""
    if list(source.shape) != list(size):
        raise dt.InputError(f"expected src to have the window's size {size}, not {list(source.shape)}")
    if not isinstance(x, dt.Tensor):
        return torch.as_strided_scatter(
            x, cast(dt.Tensor, source).full_tensor(), size, stride, storage_offset
        )
    meta, own = dt.TensorMeta.of(x), x.storage_offset()
    offset = own if storage_offset is None else storage_offset
    end = offset + _extent(size, stride)
    if meta.overlaps or (meta.compact() is meta and not own and end <= meta.numel):
        result = x.clone()
        offset = storage_offset or 0
    else:
        copied = x.as_strided([max(end, own + _extent(meta.shape, meta.stride))], [1], 0).clone()
        result = copied.as_strided(meta.shape, meta.stride, own)
    result.as_strided(size, stride, offset).copy_(source)
    return result


DERIVED: dict[OpOverload, Callable[..., Any]] = {
    aten.as_strided_copy.default: lambda x, *window: x.as_strided(*window).clone(
        memory_format=torch.contiguous_format
    ),
    aten.as_strided_scatter.default: _scatter,
}
