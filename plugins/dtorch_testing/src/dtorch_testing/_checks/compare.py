"""What "the same answer" means: exact for integers, and for floats as near as rounding can explain."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from dtorch_testing._call import Call, Inputs
from dtorch_testing._errors import Fault
from dtorch_testing._memory import is_inexact, laid_out_like

_MARGIN = 4  # the errors below are typical sizes, not bounds
_NUDGES = 4
_FLOAT64_EPS = 1e-10  # kernels take constants and series that are less exact than the dtype


def identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.dtype == torch.complex32 or (a.element_size() == 1 and a.is_floating_point()):
        a, b = wide(a), wide(b)  # these have no comparison kernels
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def wide(tensor: torch.Tensor) -> torch.Tensor:
    """The values on the CPU, in float64 or complex128."""
    dtype = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.detach().cpu().resolve_conj().to(dtype)


def largest(*tensors: torch.Tensor) -> float:
    """The largest magnitude among the finite elements."""
    return max([0.0, *(wide(x).abs().nan_to_num(0, 0, 0).max().item() for x in tensors if x.numel())])


class _Conditioning(NamedTuple):
    """One result in float64, and how far each element moves when the inputs move by a rounding error."""

    exact: torch.Tensor
    sensitivity: torch.Tensor


@dataclass(frozen=True)
class Expected:
    """The right `results` for these `inputs`. `rerun` computes them from other inputs, in any dtype."""

    call: Call
    inputs: Inputs
    results: Sequence[torch.Tensor]
    rerun: Callable[[Inputs], Sequence[torch.Tensor]] | None = None

    def compare(
        self,
        check: str,
        what: str,
        position: int,
        got: torch.Tensor,
        *,
        terms: Sequence[torch.Tensor] = (),
        exact: bool = False,
    ) -> None:
        """Raise a Fault unless `got` is the same answer as a result. `terms` were added up to give it."""
        wanted = self.results[position]
        if got.shape != wanted.shape or got.dtype != wanted.dtype:
            metas = [f"{x.dtype} {tuple(x.shape)}" for x in (got, wanted)]
            raise Fault(check, f"{what} is {metas[0]}, expected {metas[1]}")
        got = got.to(wanted.device)
        if identical(got, wanted) or self.call.hints.uninitialized:
            return
        if not is_inexact(wanted):
            wrong = (got != wanted).cpu()
        else:
            wrong = ~_close(wide(got), wide(wanted), 0) if exact else self._mismatches(position, got, terms)
        if wrong.any():
            first = tuple(wrong.nonzero()[0].tolist())
            raise Fault(
                check,
                f"{what} differs in {int(wrong.sum())} of {wrong.numel()} elements: at {list(first)} it is "
                f"{got[first].item()}, expected {wanted[first].item()}",
                got=got,
                expected=wanted,
            )

    @cached_property
    def _formats(self) -> list[torch.finfo]:
        tensors = [x for x in (*self.results, *self.inputs) if x is not None and is_inexact(x)]
        return [torch.finfo(dtype) for dtype in {x.dtype.to_real() for x in tensors}]

    @cached_property
    def _rounding(self) -> float:
        """The relative error of a result that suffers no cancellation."""
        eps = max(_FLOAT64_EPS, *(each.eps for each in self._formats))
        if eps > torch.finfo(torch.float32).eps:  # kernels add narrower floats up in float32
            return eps * self.call.hints.tolerance
        fewest = max(1, min(y.numel() for y in self.results))
        length = max([1, *(max(x.numel() // fewest, *x.shape, 1) for x in self.inputs if x is not None)])
        return eps * self.call.hints.tolerance * (2 + math.sqrt(length))

    def _mismatches(self, position: int, result: torch.Tensor, terms: Sequence[torch.Tensor]) -> torch.Tensor:
        got, wanted = wide(result), wide(self.results[position])
        underflow = max(each.tiny * (each.eps if each.max < 1e5 else 1) for each in self._formats)
        scale = largest(wanted, *terms)
        tolerance = _MARGIN * (self._rounding * scale + underflow * (1 + len(terms)))
        close = _close(got, wanted, tolerance)
        if close.all() or self.rerun is None:
            return ~close
        exact, sensitivity = self._conditioning[position]
        drift = min(largest(wanted - exact), max(scale, largest(exact)) / 8)  # one device's own error
        close |= _close(got, exact, tolerance + _MARGIN * (drift + sensitivity))
        if (close | (got.isfinite() & wanted.isfinite())).all():
            return ~close
        return ~(close | self._is_out_of_range(position, got))

    def _is_out_of_range(self, position: int, got: torch.Tensor) -> torch.Tensor:
        """Where a difference in NaN and infinities may only come from the order of a sum or a product.

        No partial sum or product exceeds the result for inputs whose magnitudes are raised to at least 1.
        That run, in float64, tells where some order overflows. On reciprocals it tells where one underflows.
        """
        wanted, (exact, sensitivity) = wide(self.results[position]), self._conditioning[position]
        limit = min(each.max for each in self._formats) / (2 * _MARGIN)

        def result_for(magnitude: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
            # The noise keeps the magnitudes off a pole at 1, and apart from each other.
            results = self._try(self._changed(lambda x, noise: magnitude(x.abs()) * (1 + noise.abs() / 1000)))
            return results[position].abs() if results else torch.full(exact.shape, math.nan)

        overflows = result_for(lambda x: x.nan_to_num(1, 1).clamp(min=1)) > limit
        underflows = result_for(lambda x: x.reciprocal().nan_to_num(1, 1).clamp(min=1)) > limit
        from_finite = exact.isfinite() | result_for(lambda x: x * 0 + 1).isfinite()
        overflows |= exact.isfinite() & (exact.abs() + sensitivity / self._rounding > limit)
        neither_finite = ~got.isfinite() & ~wanted.isfinite()
        # A finite result must be near the float64 one, unless that overflowed too.
        return (overflows & from_finite & ~(got.isfinite() & exact.isfinite())) | (
            neither_finite & (overflows | underflows | exact.isfinite())
        )

    @cached_property
    def _exact(self) -> list[torch.Tensor] | None:
        """The results in float64, or None if the operator takes no float64."""
        return self._try(
            [x if x is None or not is_inexact(x) else _as_input(wide(x), x) for x in self.inputs]
        )

    @cached_property
    def _conditioning(self) -> list[_Conditioning]:
        """Computed only for a result that is not close at first sight, since it takes several runs."""
        exact = self._exact or [wide(y) for y in self.results]
        moves = [torch.zeros(y.shape, dtype=torch.float64) for y in exact]
        for seed in range(_NUDGES):
            nudged = self._changed(lambda x, noise: x * (1 + self._rounding * noise), seed)
            for k, y in enumerate(self._try(nudged) or ()):
                moves[k] = moves[k].maximum((y - exact[k]).abs().nan_to_num(0, 0, 0))
        return list(map(_Conditioning, exact, moves))

    def _changed(self, change: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], seed: int = 0) -> Inputs:
        """The inputs, with `change(x, normal noise)` for each float. They are in float64 if that runs."""
        generator = torch.Generator().manual_seed(seed)

        def changed(x: torch.Tensor) -> torch.Tensor:
            widened, noise = wide(x), torch.randn(x.shape, generator=generator, dtype=torch.float64)
            return _as_input(change(widened, noise).to(widened.dtype if self._exact else x.dtype), x)

        return [changed(x) if x is not None and is_inexact(x) else x for x in self.inputs]

    def _try(self, inputs: Inputs) -> list[torch.Tensor] | None:
        assert self.rerun is not None
        try:
            results = [wide(y) for y in self.rerun(inputs)]
        except Exception:
            return None
        return results if [y.shape for y in results] == [y.shape for y in self.results] else None


def _as_input(values: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """Laid out as `original` is, but never broadcast, so that each element can move by itself."""
    model = torch.empty_like(original) if 0 in original.stride() else original
    return laid_out_like(values, model, original.device)


def _close(a: torch.Tensor, b: torch.Tensor, tolerance: float | torch.Tensor) -> torch.Tensor:
    close = ((a - b).abs() <= tolerance) | (a == b) | (a.isnan() & b.isnan())
    if b.is_complex():  # which part is NaN and which infinite depends on vectorisation
        close |= ~a.isfinite() & ~b.isfinite()
    return close


def expect_unchanged(check: str, what: str, call: Call, got: torch.Tensor, before: torch.Tensor) -> None:
    Expected(call, (), [before]).compare(check, what, 0, got, exact=True)
