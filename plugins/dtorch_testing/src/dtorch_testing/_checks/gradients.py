"""Gradients: an operator's formula against its own values, and on shards against one device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import torch

import dtorch_core as dt
from dtorch_testing._binding import tensors_in, torch_call
from dtorch_testing._call import Call, Inputs
from dtorch_testing._checks.compare import Expected, largest, wide
from dtorch_testing._checks.kernels import is_inferred, shard_info
from dtorch_testing._checks.one_device import Reference, check_one_device
from dtorch_testing._checks.runtime import is_served_by_torch, terms_of, whole
from dtorch_testing._errors import Fault, NotChecked, Refused, about, blame, summary
from dtorch_testing._memory import duplicates, is_inexact
from dtorch_testing._shards import torch_device

_STEPS = (1e-6, 1e-3)  # of finite differences; the larger serves a kernel that computes in float32

_Function = Callable[[Inputs], list[torch.Tensor]]


def has_backward(cls: type[dt.Operator]) -> bool:
    return cls.backward is not dt.Operator.backward


def has_own_formula(cls: type[dt.Operator]) -> bool:
    """Whether its gradient may come from a pack or a library. Torch tests ATen's formulas itself."""
    return has_backward(cls) or any(op.namespace != "aten" for op in cls.torch_ops)


@dataclass(frozen=True)
class Gradients:
    """The gradients of a call in float64, for fixed random cotangents. Make one with `of`."""

    call: Call
    reference: Reference

    @classmethod
    def of(cls, call: Call, reference: Reference) -> Gradients:
        """Raises NotChecked if the call has no gradient."""
        operator, results = reference.operator, reference.expected.results
        if not (any(map(is_inexact, call.tensors)) and any(map(is_inexact, results))):
            raise NotChecked("it maps no floats to floats")
        if not (has_backward(call.operator) or is_served_by_torch(call, reference)):
            raise NotChecked("it defines no backward()")
        if not is_inferred(operator) or operator.mutates or call.hints.uninitialized:
            raise NotChecked("it writes in place, or its values are random, data-dependent or arbitrary")
        if not all(x.numel() and wide(x).isfinite().all() for x in call.tensors):
            raise NotChecked("no call had finite values")
        for widen in (wide, lambda x: x if x.is_complex() else x.float()):
            inputs = [x if x is None else (widen(x) if is_inexact(x) else x).clone() for x in call.inputs]
            widened = replace(call, inputs=inputs, mesh_shape=(1,), placements=None)
            try:
                return cls(widened, check_one_device(widened, given=True))
            except Refused:
                continue
        raise NotChecked("it takes neither float64 nor float32")

    @cached_property
    def _cotangents(self) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(self.call.seed)
        outputs = filter(is_inexact, self.reference.expected.results)
        return [torch.randn(y.shape, generator=generator).to(y) for y in outputs]

    def _forward(self, inputs: Inputs) -> list[torch.Tensor]:
        bound = None if has_backward(self.call.operator) else torch_call(self.call, inputs)
        return bound.run() if bound else tensors_in(dt.call(self.reference.operator.param, *inputs))

    def _compute(self, inputs: Inputs) -> list[torch.Tensor]:
        operator = self.reference.operator
        return tensors_in(operator.compute(list(inputs), shard_info(operator, 0)))

    def _differentiate(
        self, function: _Function, inputs: Inputs, places: Sequence[int], cotangents: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """The gradients of the inputs at `places`, with zeros for None."""
        with torch.enable_grad():
            leaves = [x.requires_grad_() for k, x in enumerate(inputs) if x is not None and k in places]
            outputs = map(whole, filter(is_inexact, function(inputs)))
            pairs = [(y, w.to(y)) for y, w in zip(outputs, cotangents, strict=True) if y.requires_grad]
            if not pairs:
                raise NotChecked("its outputs require no gradient")
            grads = torch.autograd.grad(
                [y for y, _ in pairs], leaves, [w for _, w in pairs], allow_unused=True
            )
        if any(grad is not None and grad.is_sparse for grad in grads):
            raise NotChecked("its gradient is sparse")
        return [torch.zeros_like(x) if grad is None else grad for x, grad in zip(leaves, grads, strict=True)]

    def _copies(self, inputs: Inputs | None = None) -> Inputs:
        return duplicates(self.call.inputs if inputs is None else inputs, torch_device(self.call.device))

    @cached_property
    def _on_one_device(self) -> tuple[list[int], Expected]:
        """The inputs that have a gradient, and those gradients."""
        count = len(self.call.inputs)
        floats = [k for k, x in enumerate(self.call.inputs) if x is not None and is_inexact(x)]
        for places in (floats, floats[:1]):  # torch refuses a gradient for some, such as running statistics

            def run(values: Inputs, places: list[int] = places) -> list[torch.Tensor]:
                cotangents = [w for w in values[count:] if w is not None]
                return self._differentiate(self._forward, self._copies(values[:count]), places, cotangents)

            given = [*self.call.inputs, *self._cotangents]
            try:
                return places, Expected(self.call, given, run(given), run)
            except NotChecked:
                raise
            except Exception as error:
                if has_backward(self.call.operator):
                    raise Fault("gradient", f"backward raised {summary(error)}") from error
                problem = summary(error)
        raise NotChecked(f"torch has no formula for it: {problem}")

    def check_formula(self) -> None:
        """Each gradient must equal that of autograd through `compute`, or else finite differences."""
        if self.call.hints.surrogate_gradient:
            raise NotChecked("a hint says that its gradient is a surrogate")
        with about(self.call):
            places, formula = self._on_one_device
            traced: Sequence[torch.Tensor | None] = [None] * len(places)
            if has_backward(self.call.operator):  # otherwise `compute` would use the very same formula
                with suppress(Exception):  # `compute` need not be differentiable
                    traced = self._differentiate(self._compute, self._copies(), places, self._cotangents)
            for index, grad, other in zip(places, formula.results, traced, strict=True):
                if other is None or not torch.allclose(
                    grad, other, 1e-5, 1e-7 * largest(other), equal_nan=True
                ):
                    self._check_differences(index, grad, other)

    def _check_differences(self, index: int, grad: torch.Tensor, traced: torch.Tensor | None) -> None:
        """Compare the derivative along one random direction, unless a kink or rounding hides it."""
        x, generator = self._copies()[index], torch.Generator().manual_seed(self.call.seed + 1 + index)
        assert x is not None
        direction = torch.randn(x.shape, dtype=x.dtype, generator=generator).to(x) * (largest(x) or 1)
        products = wide(grad.conj() * direction).real
        claimed, eps = float(products.sum()), max(torch.finfo(y.dtype).eps for y in (x, *self._cotangents))

        def at(step: float) -> torch.Tensor:
            inputs = [x + step * direction if k == index else y for k, y in enumerate(self._copies())]
            outputs = filter(is_inexact, self._compute(inputs))
            pairs = zip(outputs, self._cotangents, strict=True)
            return torch.cat([(wide(y) * wide(w).conj()).real.flatten() for y, w in pairs])

        disagreeing, middle = [], at(0)
        for step in _STEPS:
            try:
                ahead, behind = (at(step) - middle) / step, (middle - at(-step)) / step
            except Exception:  # the step left the operator's domain
                return
            slope = float((ahead + behind).sum()) / 2
            doubt = float((ahead - behind).abs().sum() + 16 * eps * middle.abs().sum() / step)
            if not doubt <= float(ahead.norm()) / 10:
                continue
            if abs(claimed - slope) <= doubt + 1e-4 * float(products.nan_to_num(0, 0, 0).norm()):
                return
            # A step that changes nothing may be below the kernel's precision.
            disagreeing += [slope] if ahead.any() or step == _STEPS[-1] else []
        if not disagreeing:
            return
        raise Fault(
            "gradient",
            f"the gradient of input {index} is wrong: along a random direction its slope is "
            f"{claimed:.6g}, and finite differences of compute give {disagreeing[0]:.6g}",
            gradient=grad,
            **({} if traced is None else {"autograd through compute": traced}),
        )

    def check_placed(self, placed: Call) -> None:
        """With the placements of `placed`, the gradients must be those of one device."""
        call = replace(placed, inputs=self.call.inputs)
        with about(self.call):
            places, expected = self._on_one_device
        if not all(wide(y).isfinite().all() for y in (*expected.results, *self.reference.expected.results)):
            raise NotChecked("no call had a finite gradient")
        with about(call), blame("gradient", "differentiating on distributed tensors"):
            grads = self._differentiate(self._forward, call.distribute(), places, self._cotangents)
            for position, (index, grad) in enumerate(zip(places, grads, strict=True)):
                what = f"against one device, the gradient of input {index}"
                expected.compare("gradient", what, position, whole(grad), terms=terms_of(grad))
