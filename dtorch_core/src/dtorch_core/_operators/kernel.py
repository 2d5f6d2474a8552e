"""Running one InferredOp on one device: choosing its kernel, and checking the results against inference."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from dtorch_core._compat import plain_torch
from dtorch_core._errors import PluginError
from dtorch_core._layout.ranges import Ranges, Region
from dtorch_core._layout.spec import ShardInfo, allocate
from dtorch_core._layout.tensor_meta import TensorMeta
from dtorch_core._operators.factory import OperatorFactory
from dtorch_core._operators.inferred import InferredOp
from dtorch_core._operators.operator import Operator

Function = Callable[[Sequence[Any]], list[torch.Tensor]]
"""From a device's input shards to the shards of the InferredOp's outputs."""

Lowering = Callable[[Function, Sequence[Any]], list[torch.Tensor]]
"""Calls the function on the shards, and may note the torch calls that it makes."""


class Kernel:
    """Runs the kernel that a pack offers, or else the operator's `specialize`, or else its `compute`."""

    def __init__(self, inferred: InferredOp, index: int, device: torch.device, memory: object = None) -> None:
        self.index = index
        self._operator = operator = inferred.operator
        self._shard = inferred.shard_info(index, device)
        if not (inferred.inputs or inferred.outputs):
            self._shard = dataclasses.replace(self._shard, memory=memory)
        self._metas = [y.spec.local_meta(index) for y in operator.outputs]
        self._shared = {position for position, _, _ in inferred.shared}
        self._unreturned = [
            source for source, position in inferred.written.items() if position >= len(self._metas)
        ]
        self._floats = [k for k, x in enumerate(inferred.inputs) if x and x.meta.dtype is torch.float32]
        self._function: Callable[[Sequence[Any]], Any] | None = None
        self.offered = False

    def _choose(self) -> Callable[[Sequence[Any]], Any]:
        operator, shard, metas = self._operator, self._shard, self._metas
        narrow: Collection[int] = operator.narrow_inputs
        direct = None
        if metas and not (self._shared or operator.side_effects or any(meta.numel for meta in metas)):
            # Many kernels refuse empty tensors.
            return lambda inputs: [allocate(meta, shard.device) for meta in metas]
        if len(metas) == 1 and (direct := OperatorFactory.default().kernel(operator, shard)):
            narrow, self.offered = getattr(direct, "narrow_inputs", ()), True
        elif len(metas) == 1:
            direct = operator.specialize(shard)
        self._floats = [k for k in self._floats if k not in narrow]
        return (
            (lambda inputs: [direct(*inputs)]) if direct else lambda inputs: operator.compute(inputs, shard)
        )

    def _prepare(self, inputs: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
        """The function to call. A weight held in 16 bits is widened for good, unless that takes it so."""
        self._function = self._function or self._choose()
        for k in self._floats:
            if inputs[k].dtype is not torch.float32:
                inputs[k].data = inputs[k].float()
        return self._function

    def run(self, inputs: Sequence[Any], lowering: Lowering | None = None) -> list[torch.Tensor]:
        """The InferredOp's outputs. `lowering` makes the call if the kernel works by torch calls alone."""
        function = self._prepare(inputs)
        if lowering and (self.offered or self._operator.traceable):
            return lowering(lambda shards: self._conform(shards, function(shards)), inputs)
        return self._conform(inputs, function(inputs))

    def answer(self, inputs: Sequence[Any]) -> tuple[Any, list[torch.Tensor]]:
        """Run an operator with no output tensor. Returns its Python value, and the inputs that it wrote."""
        return self._prepare(inputs)(inputs), [inputs[source] for source in self._unreturned]

    def _conform(self, inputs: Sequence[Any], outputs: object) -> list[torch.Tensor]:
        """Check shapes and dtypes, and copy an output whose memory is not as inference declared."""
        name, device = self._operator.op_type, self._shard.device
        if not self._metas:  # nobody waits for its answer
            outputs = []
        if not isinstance(outputs, list | tuple) or len(outputs) != len(self._metas):
            raise PluginError(f"{name}.compute must return a list of {len(self._metas)} tensors")
        results, taken = list(outputs), None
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
            taken = taken or {x.untyped_storage().data_ptr() for x in inputs if x is not None}
            address = local.untyped_storage().data_ptr()
            in_order = local.stride() == meta.stride or TensorMeta.of(local).has_order(meta.dim_order)
            if (address and address in taken) or not in_order or local.device != device:
                results[position] = allocate(meta, device).copy_(local)
            taken.add(address)
        return results + [inputs[source] for source in self._unreturned]


def compute_unsharded(operator: Operator, inputs: Sequence[Any], device: torch.device) -> Any:
    """Call the operator's `compute` on plain tensors, as a device that holds all of each would."""

    def region(shape: Sequence[int]) -> Region:
        return tuple([Ranges.span(0, length) for length in shape])

    held = tuple([None if x is None else region(x.shape) for x in inputs])
    made = tuple([region(meta.shape) for meta in operator.output_metas])
    with plain_torch():
        return operator.compute(inputs, ShardInfo(device, (0,) * operator.device_mesh.ndim, held, made))
