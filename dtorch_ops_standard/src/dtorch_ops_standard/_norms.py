"""Layer norm and RMS norm."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

import dtorch_core as dt
from dtorch_ops_standard._base import Example, TorchOperator, aten, overloads
from dtorch_ops_standard._shapes import is_half, suggested_meta


class Norm(TorchOperator):
    """Normalises over the last dims, so the leading ones may be sharded."""

    op_type = "standard::norm"
    torch_ops = overloads("layer_norm native_layer_norm rms_norm")

    def check_input(self) -> None:
        shape = tuple(self.options["normalized_shape"])
        x, *affine = self.inputs
        if not shape or x.shape[-len(shape) :] != shape or any(other.shape != shape for other in affine):
            given = " and ".join(str(list(other.shape)) for other in self.inputs)
            raise dt.InputError(
                f"normalized_shape={list(shape)} does not fit an input and weights of {given}"
            )

    def infer_output_size(self) -> int:
        return 3 if self.op_name == "native_layer_norm" else 1

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        x, count = self.inputs[0], len(self.options["normalized_shape"])
        self._leading = x.ndim - count
        probed = self.probe([[1] * other.ndim for other in self.inputs], normalized_shape=[1] * count)
        if self.op_name == "rms_norm":
            return [suggested_meta(x.shape, probed.dtype, [x])]
        metas = [dt.TensorMeta.contiguous(x.shape, x.dtype)]
        if self.op_name == "native_layer_norm":
            wide = self.device_mesh.device_type == "cuda" and is_half(x.dtype)
            shape = x.shape[: self._leading] + (1,) * count
            metas += [dt.TensorMeta.contiguous(shape, torch.float32 if wide else probed[1].dtype)] * 2
        return metas

    def placement_signature(self) -> dt.PlacementSignature:
        rules = dt.PlacementSignature.builder()
        for dim in range(self._leading):
            outputs = [dt.Shard(dim)] * self.infer_output_size()
            rules.add([dt.Shard(dim), dt.Replicate(), dt.Replicate()], outputs, any_split=True)
        return rules.finish()

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.layer_norm.default, torch.randn(3, 4, 6), [6], torch.randn(6), torch.randn(6))
        yield cls.example(aten.layer_norm.default, torch.randn(3, 4, 6), [4, 6])
        yield cls.example(
            aten.native_layer_norm.default, torch.randn(3, 4, 6), [6], None, torch.randn(6), 1e-5
        )
        yield cls.example(aten.rms_norm.default, torch.randn(3, 4, 6), [6], torch.randn(6), 1e-6)
