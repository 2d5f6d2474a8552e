"""Clones and casts, and factories such as `zeros_like` that copy a shape or dtype."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, Shards, TorchOperator, aten, overloads
from dtorch_ops_standard._common.shapes import formatted_meta, partials
from dtorch_ops_standard._compat import OpOverload


def stays_on_mesh(arguments: Mapping[str, Any]) -> bool:
    """Whether a call's `device`, `layout` and `pin_memory` ask for what a distributed tensor already is."""
    if arguments.get("layout") not in (None, torch.strided) or arguments.get("pin_memory"):
        return False
    device, mesh = arguments.get("device"), getattr(arguments["self"], "device_mesh", None)
    if device is None or mesh is None:
        return True
    own = mesh.controller_device
    return bool(device.type == own.type and (device.type == "cpu" or device.index in (None, own.index)))


class _SameMesh(TorchOperator):
    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        return stays_on_mesh(arguments)

    def _dtype(self, **changes: Any) -> torch.dtype:
        device: dict[str, Any] = {"device": torch.device("cpu")} if "device" in self.options else {}
        dtype: torch.dtype = self.probe(**device, **changes).dtype
        return dtype


class Copy(_SameMesh):
    """`clone` and casts, which keep the input's sharding."""

    op_type = "standard::copy"
    torch_ops = overloads("clone _to_copy")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        return [formatted_meta(self.inputs[0], self._dtype(), self.options["memory_format"])]

    def placement_signature(self) -> dt.PlacementSignature:
        before, after = self.inputs[0].dtype, self.output_metas[0].dtype
        rules = dt.PlacementSignature.builder().einsum("... -> ...", any_split=True)
        # Rounding the parts is not rounding their sum, and integer parts may rely on wrapping around.
        widens = before.is_floating_point and after.is_floating_point and after.itemsize > before.itemsize
        for partial in partials(after) if before == after or widens else ():
            # In a wider range the parts would hide that their sum overflows.
            rules.add(
                [partial], [partial], safe=not widens or torch.finfo(before).tiny == torch.finfo(after).tiny
            )
        return rules.finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        memory_format = self.options["memory_format"] or torch.preserve_format
        return [inputs[0].to(self.output_metas[0].dtype, copy=True, memory_format=memory_format)]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.clone.default, torch.randn(4, 6))
        yield cls.example(aten.clone.default, torch.randn(4, 6), memory_format=torch.contiguous_format)
        yield cls.example(aten.clone.default, torch.randn(2, 3, 4, 5), memory_format=torch.channels_last)
        for dtype in (torch.float64, torch.bfloat16, torch.bool):
            yield cls.example(aten._to_copy.default, torch.randn(4, 6), dtype=dtype)
        yield cls.example(aten._to_copy.default, torch.randint(-9, 9, (4, 6)), dtype=torch.float32)


class Constant(_SameMesh):
    """`zeros_like`, `new_full` and the like. A result of the input's shape is sharded as the input is."""

    op_type = "standard::constant"
    torch_ops = overloads("""
        empty_like zeros_like ones_like full_like new_empty new_empty_strided new_zeros new_ones new_full
    """)

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        options = self.options
        if "size" not in options:
            return [formatted_meta(self.inputs[0], self._dtype(), options["memory_format"])]
        size, stride = options["size"], options.get("stride")
        if any(length < 0 for length in (*size, *(stride or ()))) or len(stride or size) != len(size):
            raise dt.InputError(
                f"cannot create a tensor of size {size}" + f" and stride {stride}" * bool(stride)
            )
        if stride is None:
            return [dt.TensorMeta.contiguous(size, self._dtype(size=[1]))]
        return [dt.TensorMeta(size, stride, self._dtype(size=[1], stride=[1]))]

    def placement_signature(self) -> dt.PlacementSignature:
        (x,), rules = self.inputs, dt.PlacementSignature.builder()
        shape = self.output_metas[0].shape
        for dim in range(x.ndim):
            # With other features, it is still the same batch and heads.
            alike = shape[:-1] == x.shape[:-1] and shape[dim : dim + 1] == (x.shape[dim],)
            rules.add([dt.Shard(dim)], [dt.Shard(dim) if alike else dt.Replicate()], any_split=True)
        for partial in partials(x.dtype):
            rules.add([partial], [dt.Replicate()])
        return rules.finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        meta = self.output_metas[0]
        local = dt.TensorMeta(shard.output_shapes[0], meta.stride, meta.dtype).compact()
        result = torch.empty_strided(local.shape, local.stride, dtype=local.dtype, device=shard.device)
        # Even `empty` is filled, so that its replicas agree.
        return [result.fill_(self.options.get("fill_value", int("ones" in self.op_name)))]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.zeros_like.default, torch.randn(4, 6))
        yield cls.example(aten.ones_like.default, torch.randn(4, 6), dtype=torch.int32)
        yield cls.example(
            aten.full_like.default, torch.randn(4, 6), 2.5, memory_format=torch.contiguous_format
        )
        yield cls.example(aten.new_zeros.default, torch.randn(4, 6), [4, 6])
        yield cls.example(aten.new_zeros.default, torch.randn(4, 6), [4, 3])
        yield cls.example(aten.new_ones.default, torch.randint(0, 9, (4, 6)), [3])
        yield cls.example(aten.new_full.default, torch.randn(4, 6), [2, 5], 7, dtype=torch.float64)
