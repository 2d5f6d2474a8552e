"""One plan on one device: calling `compute`, and holding it to what inference declared."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dtorch_core._errors import PluginError
from dtorch_core._execution import streams
from dtorch_core._layout.meta import TensorMeta, dim_order
from dtorch_core._layout.spec import allocate
from dtorch_core._operators.factory import OperatorFactory
from dtorch_core._operators.plan import Plan

_QUICK_SECONDS = 500e-6  # this decides which thread runs a kernel, never what it gives


class Kernel:
    """Outputs are checked in full once, then briefly. Of `specialize`, only strides are rechecked."""

    def __init__(self, plan: Plan, index: int, device: torch.device, memory: Any = None) -> None:
        operator = plan.operator
        self.index = index
        self._operator = operator
        self.compute = operator.compute
        self.shard = plan.shard_info(index, device)
        if not (plan.inputs or plan.outputs):
            self.shard = dataclasses.replace(self.shard, memory=memory)
        self._metas = [y.spec.local_meta(index) for y in operator.outputs]
        self._shared = {position for position, _, _ in plan.shared}
        self._unreturned = [
            source for source, position in plan.written.items() if position >= len(self._metas)
        ]
        self.passed = False  # it has one output, which was as declared
        self.stride: tuple[int, ...] | None = None  # of that output, unless it is a view
        self.quick = False  # it has been seen to end sooner than another thread could be woken
        self._small = plan.weight == 1 and not operator.side_effects
        self._empty = not (plan.shared or operator.side_effects or any(meta.numel for meta in self._metas))
        if self._empty and self._metas:  # many kernels refuse, or crash on, an empty shard
            self.compute = self._allocate
        self._specialized: Callable[..., torch.Tensor] | None = None
        # A piece of a capture has many inputs, and its calls are fixed, so later its strides are enough.
        self._full_checks: float = getattr(operator, "_full_checks", math.inf)
        self._strides: list[tuple[int, ...]] | None = None  # of all outputs, once those checks have passed

    def run(self, inputs: Sequence[Any]) -> Any:
        if not self.passed and len(self._metas) == 1 and not self._empty:
            offered = OperatorFactory.default().kernel(self._operator, self.shard)
            self._specialized = offered or self._operator.specialize(self.shard)
        started = time.perf_counter()
        outputs = [self._specialized(*inputs)] if self._specialized else self.compute(inputs, self.shard)
        self.quick = self._small and time.perf_counter() - started < _QUICK_SECONDS
        if self._strides and [y.stride() for y in outputs] == self._strides:
            return [*outputs, *[inputs[source] for source in self._unreturned]]
        return outputs if self.passed and self._fits(inputs, outputs[0]) else self.conform(inputs, outputs)

    def _fits(self, inputs: Sequence[Any], output: torch.Tensor) -> bool:
        """The short check, for a kernel that has passed. What it returns may still depend on values."""
        if self.stride is None:
            return True
        meta, address = self._metas[0], output.untyped_storage().data_ptr()
        if output.stride() != self.stride or output.shape != meta.shape or output.dtype != meta.dtype:
            return False
        return not any(x is not None and x.untyped_storage().data_ptr() == address for x in inputs)

    def direct(self) -> Callable[..., torch.Tensor] | None:
        """Once it has passed: the shortest way from input shards to the output, which must have `stride`."""
        if not self.passed:
            return None

        def run(*inputs: Any) -> Any:
            outputs = self.compute(inputs, self.shard)
            return outputs[0] if self._fits(inputs, outputs[0]) else self.conform(inputs, outputs)[0]

        return self._specialized or run

    def answer(self, inputs: Sequence[Any]) -> tuple[Any, list[torch.Tensor]]:
        """For an operator with no output tensor: its value, and the inputs that it wrote."""
        started = time.perf_counter()
        value = self.compute(inputs, self.shard)
        if self._operator.answers:
            streams.drain(self.shard.device)  # the caller's thread may use the value at once
        else:
            self.quick = time.perf_counter() - started < _QUICK_SECONDS
        return value, [inputs[source] for source in self._unreturned]

    def _allocate(self, inputs: Sequence[Any], shard: Any) -> Any:
        return [allocate(meta, self.shard.device) for meta in self._metas]

    def conform(self, inputs: Sequence[Any], outputs: Any) -> list[torch.Tensor]:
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
            in_order = local.stride() == meta.stride or TensorMeta.of(local).has_order(dim_order(meta.stride))
            if (address and address in taken) or not in_order or local.device != self.shard.device:
                results[position], untouched = allocate(meta, self.shard.device).copy_(local), False
            taken.add(address)
        if untouched and len(results) == 1 and not self._unreturned:
            self.stride, self.passed = None if self._shared else results[0].stride(), True
        self._full_checks -= untouched
        if untouched and self._full_checks <= 0:
            self._strides = [y.stride() for y in results]
        return results + [inputs[source] for source in self._unreturned]
