"""The one operator that the executor contract runs, so that it needs no pack."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

import dtorch_core as dt


@cache
def _param_type() -> Callable[..., dt.OpParam]:
    """Defined in a function, as a script's operator would be: no worker can import it."""

    @dataclass(frozen=True)
    class ProbeParam(dt.OpParam):
        kind: str
        fails_at: tuple[int, ...] | None = None
        seconds: float = 0.0
        stream: Any = "compute"

    class Probe(dt.Operator):
        """`add` gives x + 1, `add_` does that in place, `view` an alias, and `ask` a Python value."""

        op_type = "testing::probe"
        param_type = ProbeParam

        @property
        def mutates(self) -> Sequence[int]:
            return (0,) if self.param.kind == "add_" else ()

        @property
        def aliases(self) -> Mapping[int, int]:
            return {0: 0} if self.param.kind in ("add_", "view") else {}

        def infer_output_size(self) -> int:
            return int(self.param.kind != "ask")

        def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
            if self.param.kind == "ask":
                return []
            return [self.inputs[0].meta if self.aliases else self.inputs[0].meta.compact()]

        def placement_signature(self) -> dt.PlacementSignature:
            rules = dt.PlacementSignature.builder()
            for dim in range(self.inputs[0].ndim if self.inputs else 0):
                rules.add(inputs=[dt.Shard(dim)], outputs=[dt.Shard(dim)] * self.infer_output_size())
            return rules.finish()

        def infer_assign_info(self) -> dt.OperatorAssignInfo:
            return dt.OperatorAssignInfo.on(self.device_mesh, self.param.stream)

        def compute(self, inputs: Sequence[Any], shard: dt.ShardInfo) -> Any:
            if self.param.seconds:
                time.sleep(self.param.seconds)
            if shard.coordinate == self.param.fails_at:
                raise IndexError("the probe was told to fail")
            match self.param.kind:
                case "add":
                    return [inputs[0] + 1]
                case "add_":
                    return [inputs[0].add_(1)]
                case "view":
                    return [inputs[0].detach()]
            return shard.coordinate, shard.memory and shard.memory.stats().allocated

        @classmethod
        def examples(cls) -> Iterable[tuple[dt.OpParam, Sequence[torch.Tensor]]]:
            yield ProbeParam("add"), [torch.randn(4, 3)]

    dt.register(Probe)
    return ProbeParam


def probe(kind: str, *inputs: torch.Tensor, mesh: dt.DeviceMesh | None = None, **options: Any) -> Any:
    return dt.call(_param_type()(kind, **options), *inputs, device_mesh=mesh)
