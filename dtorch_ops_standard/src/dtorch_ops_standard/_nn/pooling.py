"""Pooling, padding by reflection or replication, and interpolation: each treats every channel by itself."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, Shards, TorchCall, aten, overloads
from dtorch_ops_standard._common.layers import Layer, resized, shrunk
from dtorch_ops_standard._common.sliding import Sliding, for_each_dim

# Each name, with the spatial ranks that it comes in. Its backward overload comes with it.
_TABLE = {
    "max_pool{}d_with_indices": (2, 3),
    "avg_pool{}d": (2, 3),
    "adaptive_max_pool{}d": (2, 3),
    "_adaptive_avg_pool{}d": (2, 3),
    "reflection_pad{}d": (1, 2, 3),
    "replication_pad{}d": (1, 2, 3),
    "upsample_nearest{}d": (1, 2, 3),
    "_upsample_nearest_exact{}d": (1, 2, 3),
    "upsample_linear{}d": (1,),
    "upsample_bilinear{}d": (2,),
    "upsample_bicubic{}d": (2,),
    "upsample_trilinear{}d": (3,),
    "_upsample_bilinear{}d_aa": (2,),
    "_upsample_bicubic{}d_aa": (2,),
}
_RANKS = {name.format(rank): rank for name, ranks in _TABLE.items() for rank in ranks}


class _Planewise(Layer):
    """The last dims are spatial. Those before them, a batch and channels, may always be sharded."""

    def check_input(self) -> None:
        self._rank = _RANKS[self.op_name.removesuffix("_backward")]
        self._leading = leading = max(self.inputs[0].ndim - self._rank, 0)
        self._planes = self.inputs[0].shape[:leading]
        others = [x.shape for x in self.inputs] + [tuple(self.options.get("input_size", self._planes))]
        if any(shape[:leading] != self._planes for shape in others):
            raise dt.InputError(f"{self.op_name} needs one batch size and channel count, not {others}")

    def resizing(self, planes: Sequence[int]) -> dict[str, Any]:
        size = self.options.get("input_size")
        return {"input_size": [*planes, *size[self._leading :]]} if size else {}

    @cached_property
    def _metas(self) -> list[dt.TensorMeta]:
        """The outputs' meta, from a dry run on a few whole planes."""
        planes, leading = shrunk(self._planes), self._leading
        shapes = {name: (*planes, *self.inputs[k].shape[leading:]) for name, k in self.slots.items()}
        metas = self.dry_run(shapes, **self.resizing(planes))
        if self.on_cuda and "_pad" in self.op_name:  # only the CPU's kernels keep a channels-last layout
            metas = [dt.TensorMeta.contiguous(meta.shape, meta.dtype) for meta in metas]
        return [resized(meta, self._planes + meta.shape[leading:]) for meta in metas]

    def infer_output_size(self) -> int:
        return len(self._metas)

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        return self._metas

    def shared_rows(self) -> Any:
        rules, (first, *others) = dt.PlacementSignature.builder(), self.inputs
        dims = list(range(self._leading))
        if "upsample" in self.op_name and not first.dtype.is_floating_point:
            dims = dims[:1]  # how bytes are rounded depends on the number of channels
        padding = self.options["padding"] if "_pad" in self.op_name else ()
        dims += [-1 - k for k in range(len(padding) // 2) if padding[2 * k] == padding[2 * k + 1] == 0]
        for dim in dims:
            rules.add([dt.Shard(dim)] * len(self.inputs), [dt.Shard(dim)] * len(self._metas), any_split=True)
        if len(self._metas) == 1 and first.dtype.is_floating_point:
            rules.add(
                [dt.Partial(), *[dt.Replicate()] * len(others)],
                [dt.Partial()],
                safe="cubic" not in self.op_name,
            )
        return rules

    @staticmethod
    def cases() -> Iterator[tuple[str, tuple[Any, ...]]]:
        for name, rank in _RANKS.items():
            x, ones = torch.randn(2, 3, *(6, 8, 4)[:rank]), [1] * rank
            if name.startswith("max"):
                yield name, (x, [2] * rank, [2] * rank, [0] * rank, ones, False)
                yield name, (x[0], [3] * rank, [2] * rank, ones, ones, True)
            elif name.startswith("avg"):
                yield name, (x, [2] * rank, [2] * rank, [0] * rank, False, True, None)
                yield name, (x[0], [3] * rank, ones, ones, False, False, None)
            elif "_pad" in name:
                yield name, (x, [1, 2, 0, 0, 2, -1][: 2 * rank])
            else:
                yield name, (x, [5] * rank, *[False] * ("upsample" in name and "nearest" not in name))


class Planes(_Planewise):
    """The forward of pooling, padding and interpolation."""

    op_type = "standard::planes"
    torch_ops = overloads(" ".join(_RANKS))

    def check_input(self) -> None:
        super().check_input()
        if any(size < 0 for size in self.options.get("output_size", ())):  # torch misses it in an empty batch
            raise dt.InputError(f"{self.op_name}: output_size {self.options['output_size']} is negative")
        if not self.op_name.endswith("_aa") or self.options["align_corners"]:
            return
        # Antialiasing kernels read the first element under each filter, even one that starts past the end.
        radius, lengths = 2 if "cubic" in self.op_name else 1, self.inputs[0].shape[self._leading :]
        scales = self.options["scales_h"], self.options["scales_w"]
        for length, size, scale in zip(lengths, self.options["output_size"], scales, strict=False):
            if scale and scale > 0 and (size - 0.5) / scale - radius / min(scale, 1) + 0.5 >= length:
                raise dt.InputError(
                    f"{self.op_name}: at a scale of {scale}, {size} outputs reach past an input of {length}"
                )

    @cached_property
    def _sliding(self) -> dict[int, Sliding]:
        """Of a pool, the dims along which all windows lie inside the input."""
        options = self.options
        if "kernel_size" not in options or options["ceil_mode"]:
            return {}
        given = (options["kernel_size"], options["stride"] or options["kernel_size"], options["padding"])
        axes = zip(
            *[for_each_dim(each, self._rank) for each in (*given, options.get("dilation", 1))], strict=True
        )
        return {
            dim: Sliding(dilation * (size - 1) + 1, stride, self._metas[0].shape[dim])
            for dim, (size, stride, padding, dilation) in enumerate(axes, self._leading)
            if not padding
        }

    def placement_signature(self) -> dt.PlacementSignature:
        rules, count = self.shared_rows(), len(self._metas)
        for dim, sliding in self._sliding.items():

            def derive(held: dt.Ranges, sliding: Sliding = sliding) -> list[dt.Ranges] | None:
                return (windows := sliding.within(held)) and windows * count

            rules.add([dt.Shard(dim)], [dt.Shard(dim)] * count, derive=derive)
        signature: dt.PlacementSignature = rules.finish()
        return signature

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        (x,), whole, starts = inputs, self.inputs[0].shape, {}
        for dim, sliding in self._sliding.items():
            if x.shape[dim] != whole[dim]:
                windows = shard.output_ranges[0][dim]
                x = x.narrow(dim, *sliding.span(shard.input_ranges[0][dim], windows))
                starts[dim] = windows.start * sliding.stride
        results = super().compute([x], shard)
        if len(results) == 1 or not starts:
            return results
        # The position of a maximum counts through the whole plane.
        values, local = results
        position = torch.zeros_like(local)
        for dim in range(self._leading, x.ndim):
            index = local // math.prod(x.shape[dim + 1 :]) % x.shape[dim]
            position = position * whole[dim] + index + starts.get(dim, 0)
        return [values, position]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for name, args in cls.cases():
            yield cls.example(getattr(aten, name).default, *args)

    @classmethod
    def check_hints(cls, param: TorchCall) -> dt.CheckHints:
        return dt.CheckHints(trusts_arguments="_aa" in param.op)


class PlanesBackward(_Planewise):
    """The backward of pooling, padding and interpolation."""

    op_type = "standard::planes_backward"
    torch_ops = overloads(" ".join(f"{name}_backward" for name in _RANKS))

    def placement_signature(self) -> dt.PlacementSignature:
        signature: dt.PlacementSignature = self.shared_rows().finish()
        return signature

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        return [self.rerun(inputs, **self.resizing(inputs[0].shape[: self._leading]))]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for name, (x, *options) in cls.cases():
            y, *indices = (
                getattr(aten, name)(x, *options) if "max" in name else [getattr(aten, name)(x, *options)]
            )
            if "upsample" in name:
                args = [options[0], list(x.shape), *options[1:]]
            else:
                args = [x, *([] if "adaptive" in name else options), *indices]
            yield cls.example(getattr(aten, f"{name}_backward").default, torch.randn_like(y), *args)

    @classmethod
    def check_hints(cls, param: TorchCall) -> dt.CheckHints:
        """The kernels trust sizes and indices, and the indices' layout, to be the forward pass's."""
        return dt.CheckHints(keep_values=range(3), keep_layouts=[2])
