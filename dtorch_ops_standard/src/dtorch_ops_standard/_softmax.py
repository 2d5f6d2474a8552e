"""Softmax and log-softmax."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard._base import Example, TorchOperator, overloads
from dtorch_ops_standard._shapes import is_half, is_sharded, reduced, wrap_dim


class Softmax(TorchOperator):
    op_type = "standard::softmax"
    torch_ops = overloads("_softmax _log_softmax")

    @classmethod
    def takes(cls, op: Any, arguments: Mapping[str, Any]) -> bool:
        x = arguments["self"]
        return not arguments["half_to_float"] or (
            x.dtype == torch.float16 and x.device_mesh.device_type == "cuda"
        )

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        dtype = self.probe(half_to_float=False).dtype
        self._dim = wrap_dim(self.options["dim"], self.inputs[0].ndim)
        return [
            dt.TensorMeta.contiguous(
                self.inputs[0].shape, torch.float32 if self.options["half_to_float"] else dtype
            )
        ]

    def placement_signature(self) -> dt.PlacementSignature:
        rules = dt.PlacementSignature.builder()
        for dim in range(self.inputs[0].ndim):
            if dim != self._dim:
                rules.add([dt.Shard(dim)], [dt.Shard(dim)], any_split=True)
        return rules.finish()

    def decompose(self, inputs: Sequence[Any]) -> Any:
        """Over a sharded dim, exchange only each row's maximum and sum."""
        (x,), dim = inputs, self._dim
        if not is_sharded(x, [dim]) or not x.numel():
            return None
        x = x.float() if is_half(x.dtype) else x
        shifted = x - reduced(x.amax(dim, keepdim=True))
        powers = shifted.exp()
        total = reduced(powers.sum(dim, keepdim=True))
        result = powers / total if self.op_name == "_softmax" else shifted - total.log()
        return result.to(self.output_metas[0].dtype)

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for op in cls.torch_ops:
            yield cls.example(op, torch.randn(4, 6), -1, False)
            yield cls.example(op, torch.randn(3, 4, 6), 1, False)
