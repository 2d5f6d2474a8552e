"""Running an operator once on the controller, on gathered tensors, and scattering its results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from dtorch_core import _compat
from dtorch_core._call_site import Site, describe_site
from dtorch_core._errors import CaptureError, PlacementError
from dtorch_core._layout.spec import Spec, allocate
from dtorch_core._layout.tensor_meta import TensorMeta
from dtorch_core._operators.kernel import compute_unsharded
from dtorch_core._operators.operand import Operand
from dtorch_core._runtime import data_movement
from dtorch_core._runtime.runtime import Runtime
from dtorch_core._runtime.strategy import CallStrategy
from dtorch_core._tensor import aliasing, overlap
from dtorch_core._tensor.tensor import Tensor, gather, wrap
from dtorch_core._tracing.trace import note_fallback, strictness


def check_plain_write(name: str, site: Site) -> None:
    """Raise under `strict`, or else note the fallback, for a write into a plain tensor."""
    if strictness.get():
        raise PlacementError(
            f"{name} writes a distributed value into a plain tensor, which has to gather and wait, and "
            "dt.strict() forbids that. Distribute the target, or write value.full_tensor() into it."
        )
    note_fallback(name, "it writes into a plain tensor, so it ran on the controller", site)


def _as_on_one_device(meta: TensorMeta, value: torch.Tensor | None, device: torch.device) -> torch.Tensor:
    """A tensor with exactly these strides, which decide the order in which a kernel draws its numbers."""
    if value is not None and value.stride() == meta.stride:
        return value
    with _compat.plain_torch():
        result = allocate(meta, device)
        if value is not None:
            once = tuple([slice(None if step else 1) for step in meta.stride])
            result[once].copy_(value[once])
    return result


class _WholeCall(NamedTuple):
    """Calls an operator on whole tensors. Returns its results, and its inputs as it has left them.

    Those of the inputs that have `metas` get these strides first, and may be given as None.
    """

    strategy: CallStrategy
    metas: list[TensorMeta | None]
    device: torch.device
    site: str

    def __call__(self, *values: Any) -> tuple[Any, list[Any]]:
        operator = self.strategy.operator
        if self.strategy.inferred is None:
            reason = "draws random numbers" if operator.random else "gives results that cannot be inferred"
            note_fallback(operator.describe(), f"it {reason}, so it ran on the controller", self.site)
        inputs = [
            value if meta is None else _as_on_one_device(meta, value, self.device)
            for meta, value in zip(self.metas, values, strict=True)
        ]
        return compute_unsharded(operator, inputs, self.device), [inputs[k] for k in operator.mutates]


def run_on_controller(rt: Runtime, strategy: CallStrategy, tensors: Sequence[Any], site: Site) -> list[Any]:
    """Run an operator that is random, has data-dependent shapes, or writes to a plain tensor.

    It may wait for the devices, so the caller must not hold the lock.
    """
    operator, mesh = strategy.operator, strategy.operator.device_mesh
    name = operator.describe()
    if (recorder := rt.recorder()) and not (operator.random and recorder.random):
        doing = "draws random numbers" if operator.random else "needs its inputs' values on the controller"
        raise CaptureError(
            f"{name} at {describe_site(site)} {doing}, which this capture cannot record. Move it outside."
        )
    if operator.random and rt.rng == "sharded" and (drawn := operator.draw_sharded(tensors)) is not None:
        return [drawn] if isinstance(drawn, torch.Tensor) else list(drawn)
    written = [index for index in operator.mutates if isinstance(tensors[index], Tensor)]
    with rt.lock:
        if strategy.inferred is not None:
            check_plain_write(name, site)
        else:
            strategy.enforce(rt)
        for index in written:
            aliasing.current(rt, tensors[index]._ref, site)
            aliasing.check_writable(tensors[index]._ref, name)
        overlap.check(strategy, tensors)
    device = mesh.controller_device if rt.executor.holds_values else torch.device("meta")
    needed = [None if k in operator.ignores and isinstance(x, Tensor) else x for k, x in enumerate(tensors)]
    values = gather(rt, needed, site, name)
    metas = [TensorMeta.of(x) if operator.random and isinstance(x, Tensor) else None for x in tensors]
    call = _WholeCall(strategy, metas, device, describe_site(site))
    results, changed = call(*values)
    if recorder:  # it has read no distributed value, so each replay can draw again before the devices start
        recorder.plain.note_call(call, values, [results, changed], [values[k] for k in operator.mutates])
    inputs = dict(zip(operator.mutates, changed, strict=True))

    def scatter(value: torch.Tensor, like: Spec | None) -> Operand:
        layout = like.layout.reduced() if like and like.meta.shape == value.shape else None
        spec = Spec.of(TensorMeta.of(value).compact(), mesh, layout)
        data_movement.note_shards("scatter", spec, name, site)
        return data_movement.upload(rt, value, spec, site)

    def distributed(result: Any) -> Any:
        """A tensor that a CUDA kernel leaves on the host is read there by later kernels, so it stays."""
        if isinstance(result, list | tuple):
            return [distributed(item) for item in result]
        if not isinstance(result, torch.Tensor) or (result.is_cpu and device.type == "cuda"):
            return result
        return wrap(rt, aliasing.Ref(scatter(result, first)))

    first = next(filter(None, strategy.given), None)
    with rt.lock:
        for index in written:
            ref = tensors[index]._ref
            target = aliasing.current(rt, ref, site)
            value = aliasing.assign(rt, target, scatter(inputs[index], target.spec), site, name)
            aliasing.commit(rt, ref, value, site, name)
        return [
            tensors[operator.aliases[k]] if k in operator.aliases else distributed(value)
            for k, value in enumerate(results)
        ]


def needs_controller(strategy: CallStrategy, tensors: Sequence[Any]) -> bool:
    """Whether the call cannot run on the devices, and must go to `run_on_controller`."""
    return strategy.inferred is None or any(
        not isinstance(tensors[k], Tensor) for k in strategy.inferred.written
    )
