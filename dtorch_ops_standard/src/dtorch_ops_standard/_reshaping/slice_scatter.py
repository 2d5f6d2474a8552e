"""Writing a window of a tensor: the inverses of `slice` and `select`, and their gradients."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, Shards, TorchOperator, as_input_errors, aten, overloads
from dtorch_ops_standard._common.shapes import (
    broadcast_shapes,
    count_before,
    formatted_meta,
    partials,
    wrap_dim,
)


class _Window(TorchOperator):
    """The last input fills the indices `_picked` of the result's dim `_dim`, which a select drops."""

    def _locate(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Find the window in a result of this shape, and return the window's own shape."""
        options, self._selects = self.options, "index" in self.options
        with as_input_errors():
            whole = torch.empty(tuple(shape), device="meta")
            if self._selects:
                window = whole.select(options["dim"], options["index"])
            else:
                window = aten.slice(whole, *[options[name] for name in ("dim", "start", "end", "step")])
        self._dim = wrap_dim(options["dim"], len(shape))
        indices = range(shape[self._dim])
        if self._selects:
            self._picked = range(indices[options["index"]], indices[options["index"]] + 1)
        else:
            self._picked = indices[options["start"] : options["end"] : options["step"]]
        return tuple(window.shape)

    def _other_dims(self) -> Iterator[tuple[dt.Shard, dt.Shard]]:
        """Each other dim, in the result and in the window."""
        for dim in range(self.output_metas[0].ndim):
            if dim != self._dim:
                yield dt.Shard(dim), dt.Shard(dim - (self._selects and dim > self._dim))

    def _inside(self, held: dt.Ranges) -> dt.Ranges:
        """The indices of a window without a step that lie among these of the result."""
        return held.shift(-self._picked.start) & dt.Ranges.span(0, len(self._picked))

    def _fill(self, result: torch.Tensor, source: torch.Tensor, shard: dt.ShardInfo) -> list[torch.Tensor]:
        dim, picked, held = self._dim, self._picked, shard.output_ranges[0][self._dim]
        source = source.unsqueeze(dim) if self._selects else source
        if picked.step != 1:
            aten.slice(result, dim, picked.start, picked.stop, picked.step).copy_(source)
        elif inside := self._inside(held):
            if source.shape[dim] != inside.size:
                source = source.index_select(dim, inside.indices(shard.device))
            result.narrow(dim, count_before(held, picked.start), inside.size).copy_(source)
        return [result]


class WindowScatter(_Window):
    """`slice_scatter` and `select_scatter`."""

    op_type = "standard::window_scatter"
    torch_ops = overloads("slice_scatter select_scatter")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        x, source = self.inputs
        if (window := self._locate(x.shape)) != source.shape:
            raise dt.InputError(
                f"expected src to have a size equal to the slice of self. src size = {list(source.shape)}, "
                f"slice size = {list(window)}"
            )
        return [formatted_meta(x, x.dtype, None) if x.meta.overlaps else x.meta]

    def placement_signature(self) -> dt.PlacementSignature:
        (x, source), rules, own = self.inputs, dt.PlacementSignature.builder(), dt.Shard(self._dim)
        for outer, inner in self._other_dims():
            rules.add([outer, inner], [outer], any_split=True)
        if self._picked.step == 1:
            rules.add([own, dt.Replicate()], [own], any_split=True)
        if self._picked.step == 1 and not self._selects:
            rules.add(
                [own, own],
                [own],
                any_split=True,
                derive=lambda held, given: [held] if self._inside(held) == given else None,
            )
        for pending in partials(x.dtype) if x.dtype == source.dtype else ():
            rules.add([pending, pending], [pending])
        return rules.finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        if all(x.shape == whole.shape for x, whole in zip(inputs, self.inputs, strict=True)):
            return [self.call(inputs)]
        return self._fill(inputs[0].clone(), inputs[1], shard)

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.slice_scatter.default, torch.randn(5, 6), torch.randn(5, 4), 1, 1, -1)
        yield cls.example(aten.slice_scatter.default, torch.randn(5, 6), torch.randn(2, 6), 0, 1, None, 2)
        yield cls.example(aten.select_scatter.default, torch.randn(3, 5, 6), torch.randn(3, 6), 1, -2)
        yield cls.example(aten.select_scatter.default, torch.randn(5), torch.randn(()), 0, 1)


class WindowBackward(_Window):
    """The gradient of `slice` or `select`. The zeros on each side go to the device that holds that end."""

    op_type = "standard::window_backward"
    torch_ops = overloads("slice_backward select_backward")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        (grad,), shape = self.inputs, self.options["input_sizes"]
        self._window = self._locate(shape)
        if broadcast_shapes([grad.shape, self._window]) != self._window:
            raise dt.InputError(f"a gradient of shape {list(grad.shape)} does not fit {list(self._window)}")
        return [dt.TensorMeta.contiguous(shape, grad.dtype)]

    def placement_signature(self) -> dt.PlacementSignature:
        (grad,), rules, picked = self.inputs, dt.PlacementSignature.builder(), self._picked
        length = self.output_metas[0].shape[self._dim]

        def widen(held: dt.Ranges) -> list[dt.Ranges]:
            pairs = held.shift(picked.start)
            return [
                dt.Ranges(
                    (0 if a == picked.start else a, length if b == picked.stop else b) for a, b in pairs
                )
            ]

        if grad.shape == self._window:
            for outer, inner in self._other_dims():
                rules.add([inner], [outer], any_split=True)
            if picked and picked.step == 1 and not self._selects:
                rules.add([dt.Shard(self._dim)], [dt.Shard(self._dim)], any_split=True, derive=widen)
        for pending in partials(grad.dtype):
            rules.add([pending], [pending])
        return rules.finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        grad = inputs[0] if self.inputs[0].shape == self._window else inputs[0].expand(self._window)
        return self._fill(grad.new_zeros(shard.output_shapes[0]), grad, shard)

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.slice_backward.default, torch.randn(5, 4), [5, 6], 1, 1, -1, 1)
        yield cls.example(aten.slice_backward.default, torch.randn(2, 6), [5, 6], 0, 1, 99, 2)
        yield cls.example(aten.select_backward.default, torch.randn(3, 6), [3, 5, 6], 1, -2)
