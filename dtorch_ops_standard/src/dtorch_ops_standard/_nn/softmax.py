"""Softmax and log-softmax, and their gradients. Over a sharded dim, only each row's summaries move."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, Results, TorchOperator, aten, overloads
from dtorch_ops_standard._common.layers import is_split, widened
from dtorch_ops_standard._common.shapes import reduced, wrap_dim
from dtorch_ops_standard._compat import OpOverload


def _other_dims(dim: int, ndim: int, count: int) -> Any:
    rules = dt.PlacementSignature.builder()
    for other in range(ndim):
        if other != dim:
            rules.add([dt.Shard(other)] * count, [dt.Shard(other)], any_split=True)
    return rules


class Softmax(TorchOperator):
    """`softmax`, `log_softmax`, and the form that attention uses for fully masked rows."""

    op_type = "standard::softmax"
    torch_ops = overloads("_softmax _log_softmax _safe_softmax")

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        x = arguments["self"]
        return not arguments.get("half_to_float") or (
            x.dtype == torch.float16 and x.device_mesh.device_type == "cuda"
        )

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        (x,) = self.inputs
        self._dim = wrap_dim(self.options["dim"], x.ndim)
        dtype = torch.float32 if self.options.get("half_to_float") else self.probe().dtype
        return [dt.TensorMeta.contiguous(x.shape, dtype)]

    def placement_signature(self) -> dt.PlacementSignature:
        signature: dt.PlacementSignature = _other_dims(self._dim, self.inputs[0].ndim, 1).finish()
        return signature

    def decompose(self, inputs: Sequence[torch.Tensor]) -> Results:
        (x,), dim, dtype = inputs, self._dim, self.output_metas[0].dtype
        if not is_split(x, [dim]) or not x.numel():
            return None
        x = widened(x.to(dtype))
        largest = reduced(x.amax(dim, keepdim=True))
        shifted = x - largest
        powers = shifted.exp()
        total = reduced(powers.sum(dim, keepdim=True))
        result: torch.Tensor = shifted - total.log() if self.op_name == "_log_softmax" else powers / total
        if self.op_name == "_safe_softmax":  # a row that is all masked gives zeros, not NaN
            result = result.masked_fill(largest == -math.inf, 0)
        return result.to(dtype)

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for op in overloads("_softmax _log_softmax"):
            yield cls.example(op, torch.randn(4, 6), -1, False)
            yield cls.example(op, torch.randn(3, 4, 6), 1, False)
        masked = torch.randn(4, 6).masked_fill(torch.ones(4, 6).triu() > 0, -math.inf)
        yield cls.example(aten._safe_softmax.default, masked, -1)
        yield cls.example(aten._safe_softmax.default, masked, 0, torch.float64)


class SoftmaxBackward(TorchOperator):
    """The gradient of `softmax` or `log_softmax`."""

    op_type = "standard::softmax_backward"
    torch_ops = overloads("_softmax_backward_data _log_softmax_backward_data")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        grad, output = self.inputs
        if grad.shape != output.shape:
            raise dt.InputError(f"{self.op_name}: a gradient of {grad.shape} does not fit {output.shape}")
        self._dim = wrap_dim(self.options["dim"], grad.ndim)
        # Only CUDA has the backward of `half_to_float`.
        narrows = self.device_mesh.device_type == "cuda" and self.options["input_dtype"] == torch.float16
        given = grad.dtype, self.options["input_dtype"]
        if (
            self.device_mesh.device_type == "cuda"
            and given[0] != given[1]
            and given != (torch.float32, torch.float16)
        ):
            raise dt.InputError(
                f"{self.op_name}: CUDA takes no gradient of {given[0]} for an input of {given[1]}"
            )
        dtype = self.probe(input_dtype=grad.dtype).dtype if narrows else self.probe().dtype
        return [dt.TensorMeta.contiguous(grad.shape, torch.float16 if narrows else dtype)]

    def placement_signature(self) -> dt.PlacementSignature:
        rules = _other_dims(self._dim, self.inputs[0].ndim, 2)
        if self.inputs[0].dtype == self.output_metas[0].dtype:
            rules.add([dt.Partial(), dt.Replicate()], [dt.Partial()])
        signature: dt.PlacementSignature = rules.finish()
        return signature

    def decompose(self, inputs: Sequence[torch.Tensor]) -> Results:
        dim = self._dim
        if not is_split(inputs[1], [dim]) or not inputs[1].numel():
            return None
        grad, output = map(widened, inputs)
        if self.op_name == "_softmax_backward_data":
            result = output * (grad - reduced((grad * output).sum(dim, keepdim=True)))
        else:
            result = grad - output.exp() * reduced(grad.sum(dim, keepdim=True))
        return cast(torch.Tensor, result.to(self.output_metas[0].dtype))

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for op, forward in zip(cls.torch_ops, (torch.softmax, torch.log_softmax), strict=True):
            for shape in ((4, 6), (3, 4, 6)):
                yield cls.example(op, torch.randn(shape), forward(torch.randn(shape), 1), 1, torch.float32)

    @classmethod
    def check_hints(cls, param: dt.OpParam) -> dt.CheckHints:
        return dt.CheckHints(trusts_arguments=True)
