"""What "the same answer" means."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from dtorch_testing._case import Case, Fault

# torch.testing.assert_close's relative tolerances, by the width of the mantissa.
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1.3e-6, torch.float16: 1e-3, torch.bfloat16: 1.6e-2}


class Slack(NamedTuple):
    """How a pending sum loosens a comparison: summands may dwarf their total, and overflow."""

    summands: Sequence[torch.Tensor] = ()


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def show(label: str, tensor: torch.Tensor) -> str:
    return f"{label}: " + repr(tensor.cpu()).replace("\n", "\n" + " " * (len(label) + 2))


def identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.dtype == torch.complex32 or (a.element_size() == 1 and a.is_floating_point()):
        a, b = _wide(a), _wide(b)  # these have no comparison kernels
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.detach().cpu().resolve_conj().to(wide)


def _magnitude(tensors: Sequence[torch.Tensor]) -> float:
    sizes = [_wide(x).abs().nan_to_num(0, 0, 0).max().item() for x in tensors if x.numel()]
    return max([1.0, *sizes])


def _mismatches(case: Case, got: torch.Tensor, wanted: torch.Tensor, slack: Slack) -> torch.Tensor:
    if not is_inexact(wanted):
        return (got != wanted).cpu()
    floats = [x for x in (wanted, *case.tensors) if is_inexact(x)]
    unit = max(_TOLERANCES.get(x.dtype.to_real(), 0.125) for x in floats)
    terms = max([1, *(max(x.numel() // wanted.numel(), 1, *x.shape) for x in case.tensors)])
    tolerance = unit * case.hints.tolerance * (1 + math.sqrt(terms))
    a, b = _wide(got), _wide(wanted)
    # Terms may cancel, so the error of any element is measured against the largest of them.
    close = (a - b).abs() <= tolerance * _magnitude([wanted, *slack.summands])
    close |= (a == b) | (a.isnan() & b.isnan())
    if wanted.is_complex():  # which part is NaN and which infinite depends on vectorisation
        close |= ~a.isfinite() & ~b.isfinite()
    if (
        slack.summands
        and wanted.dtype == torch.float16
        and all(_wide(x).isfinite().all() for x in case.tensors)
    ):
        close |= ~a.isfinite()  # a part may overflow where the sum does not
    return ~close


def expect_same(
    check: str,
    what: str,
    case: Case,
    got: torch.Tensor,
    wanted: torch.Tensor,
    slack: Slack = Slack(),  # noqa: B008
    *,
    exact: bool = False,
) -> None:
    """Raise a Fault unless `got` is the same answer as `wanted`."""
    if got.shape != wanted.shape or got.dtype != wanted.dtype:
        raise Fault(
            check, f"{what} is {got.dtype} {tuple(got.shape)}, expected {wanted.dtype} {tuple(wanted.shape)}"
        )
    got = got.to(wanted.device)
    if case.hints.uninitialized or identical(got, wanted):
        return
    if exact and not slack.summands and is_inexact(wanted):
        wrong = _wide(got) != _wide(wanted)
    else:
        wrong = _mismatches(case, got, wanted, slack)
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        raise Fault(
            check,
            f"{what} differs in {int(wrong.sum())} of {wrong.numel()} elements: at {list(first)} it is "
            f"{got[first].item()}, expected {wanted[first].item()}",
            show("got", got),
            show("expected", wanted),
        )
