"""A call that is captured on some values and replayed on others, by the runner that users get."""

from __future__ import annotations

from dataclasses import replace

import torch

import dtorch_core as dt
from dtorch_core import extend
from dtorch_testing._binding import tensors_in
from dtorch_testing._call import Call
from dtorch_testing._checks.kernels import is_inferred
from dtorch_testing._checks.one_device import Reference, check_one_device
from dtorch_testing._checks.runtime import as_distributed, compare_results, entry_point
from dtorch_testing._errors import NotChecked, Refused, about, blame
from dtorch_testing._memory import is_inexact, laid_out_like

_RECORDINGS = 3  # a capture replays after two, or three if the first fills a cache


def check_replay(call: Call, reference: Reference) -> None:
    """A replay must follow its inputs. It runs a `traceable` operator lowered to its torch calls."""
    operator = reference.operator
    if not is_inferred(operator) or (not operator.outputs and (operator.answers or not operator.mutates)):
        raise NotChecked("it is random or data-dependent, or gives no tensor")
    with about(call), torch.no_grad(), extend.scratch_runtime("threads", fold=True):
        tensors = call.distribute()
        call, reference = as_distributed(call, reference, tensors)
        earlier, step = _with_other_values(call), dt.capture(entry_point(call, reference))
        with blame("replay", "the captured call"):
            try:
                for _ in range(_RECORDINGS):
                    step(*earlier.distribute())
                    dt.synchronize()
                    if step.replays:
                        break
            except dt.CaptureError as error:
                raise NotChecked(str(error)) from None
            outputs = tensors_in(step(*tensors))
            compare_results("replay", "a replay", call, reference, tensors, outputs)
        if not step.replays:
            raise NotChecked("dt.capture never replayed it")


def _with_other_values(call: Call) -> Call:
    """The call with each input's elements in another order and its floats halved, if it takes those."""

    def change(x: torch.Tensor) -> torch.Tensor:
        rolled = x.flatten().roll(1).view(x.shape)
        return laid_out_like((rolled / 2 if is_inexact(x) else rolled), x, "cpu")

    kept = call.hints.keep_values
    inputs = [
        x if x is None or k in kept or (x.dtype.is_floating_point and x.element_size() == 1) else change(x)
        for k, x in enumerate(call.inputs)
    ]
    other = replace(call, inputs=inputs)
    try:
        check_one_device(other)
    except Refused:
        return call
    return other
