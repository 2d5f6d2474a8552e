"""One plan on one device: calling `compute`, and holding it to what inference declared."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from dtorch_core._errors import PluginError
from dtorch_core._layout.meta import TensorMeta, dim_order
from dtorch_core._layout.spec import allocate
from dtorch_core._operators.plan import Plan


class Kernel:
    """Outputs are checked in full the first time. After that only the strides of new tensors are compared."""

    def __init__(self, plan: Plan, index: int, device: torch.device) -> None:
        operator = plan.operator
        self.index = index
        self._operator = operator
        self._compute = operator.compute
        self._shard = plan.shard_info(index, device)
        self._metas = [y.spec.local_meta(index) for y in operator.outputs]
        self._shared = {position for position, _, _ in plan.shared}
        self._unreturned = [
            source for source, position in plan.written.items() if position >= len(self._metas)
        ]
        self._stride: tuple[int, ...] | None = None  # of a lone new output, once it has passed
        self._trusted = False  # all outputs share memory with inputs, and have passed
        if self._metas and not (
            plan.shared or operator.side_effects or any(meta.numel for meta in self._metas)
        ):
            self._compute = self._empty  # many kernels refuse, or crash on, an empty shard

    def run(self, inputs: Sequence[Any]) -> Any:
        outputs = self._compute(inputs, self._shard)
        if self._trusted or (self._stride is not None and outputs[0].stride() == self._stride):
            return outputs
        return self._conform(inputs, outputs)

    def answer(self, inputs: Sequence[Any]) -> tuple[Any, list[torch.Tensor]]:
        """For an operator with no output tensor: its value, and the inputs that it wrote."""
        return self._compute(inputs, self._shard), [inputs[source] for source in self._unreturned]

    def _empty(self, inputs: Sequence[Any], shard: Any) -> Any:
        return [allocate(meta, shard.device) for meta in self._metas]

    def _conform(self, inputs: Sequence[Any], outputs: Any) -> list[torch.Tensor]:
        name = self._operator.op_type
        if not isinstance(outputs, list | tuple) or len(outputs) != len(self._metas):
            raise PluginError(f"{name}.compute must return a list of {len(self._metas)} tensors")
        results, untouched = list(outputs), True
        taken = {x.untyped_storage().data_ptr() for x in inputs if x is not None}
        for position, (local, meta) in enumerate(zip(outputs, self._metas, strict=True)):
            if not isinstance(local, torch.Tensor) or local.shape != meta.shape or local.dtype != meta.dtype:
                got = (
                    f"{local.dtype} {tuple(local.shape)}" if isinstance(local, torch.Tensor) else repr(local)
                )
                raise PluginError(
                    f"{name}.compute gave {got} as output {position}, not {meta.dtype} {meta.shape}"
                )
            if position in self._shared:
                continue
            # Later views and writes rely on a new tensor having its own memory, in the declared order.
            address = local.untyped_storage().data_ptr()
            in_order = TensorMeta.of(local).has_order(dim_order(meta.stride))
            if (address and address in taken) or not in_order or local.device != self._shard.device:
                results[position], untouched = allocate(meta, self._shard.device).copy_(local), False
            taken.add(address)
        if untouched and not self._unreturned:
            self._trusted = len(self._shared) == len(results)
            self._stride = results[0].stride() if len(results) == 1 else None
        return results + [inputs[source] for source in self._unreturned]
