"""An operator of the pack's own, whose kernel has to know where its shard lies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import dtorch_core as dt


@dataclass(frozen=True)
class DecayParam(dt.OpParam):
    rate: float


class Decay(dt.Operator):
    """y[..., i] = x[..., i] * rate ** i"""

    op_type = "example::decay"
    param_type = DecayParam

    def check_input(self) -> None:
        (x,) = self.inputs
        if not x.ndim or not x.dtype.is_floating_point:
            raise dt.InputError(f"decay needs floats with at least one dim, not {x.dtype} {x.shape}")

    def infer_output_meta(self) -> list[dt.TensorMeta]:
        (x,) = self.inputs
        return [dt.TensorMeta.contiguous(x.shape, x.dtype)]

    def placement_signature(self) -> dt.PlacementSignature:
        rules = dt.PlacementSignature.builder()
        for dim in range(self.inputs[0].ndim):
            rules.add(inputs=[dt.Shard(dim)], outputs=[dt.Shard(dim)], any_split=True)
        rules.add(inputs=[dt.Partial()], outputs=[dt.Partial()], safe=abs(self.param.rate) <= 1)
        return rules.finish()

    def compute(self, inputs: Sequence[torch.Tensor], shard: dt.ShardInfo) -> list[torch.Tensor]:
        (x,) = inputs
        positions = shard.input_ranges[0][-1].indices(shard.device)
        weights = self.param.rate ** positions.double()
        return [(x * weights.to(x.dtype)).contiguous()]

    def backward(self, grads: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        return [dt.call(self.param, grads[0])]

    @classmethod
    def examples(cls) -> Iterator[tuple[DecayParam, list[torch.Tensor]]]:
        yield DecayParam(rate=0.5), [torch.randn(4, 6)]


def decay(x: torch.Tensor, rate: float) -> torch.Tensor:
    """Scale position i of the last dim by `rate ** i`."""
    result: torch.Tensor = dt.call(DecayParam(rate), x)
    return result
