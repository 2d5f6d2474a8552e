"""What `dt.capture` returns: a callable that keeps a recording for each signature."""

from __future__ import annotations

import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import update_wrapper
from operator import is_
from types import MethodType
from typing import Any, ParamSpec, Protocol, TypeVar

import torch

from dtorch_core import _compat
from dtorch_core._call_site import Site, current_site
from dtorch_core._capture.arguments import Call
from dtorch_core._capture.gradients import gradient_layouts
from dtorch_core._capture.guards.code_observer import can_observe, collector_paused
from dtorch_core._capture.guards.guard import Transparent
from dtorch_core._capture.recorded_call import Candidate, RecordedCall
from dtorch_core._capture.recording import Recording
from dtorch_core._errors import InputError
from dtorch_core._runtime.runtime import Runtime, runtime
from dtorch_core._tracing.trace import note_fallback

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result", covariant=True)

_SIGNATURES = 64
_VARIANTS = 4  # of one signature; each keeps its object arguments alive, such as a KV cache
_TRIES = 2  # a first call often builds state that later ones only use
_OFTEN = 16
_PAUSE = 256  # calls that run uncaptured before a function that failed is tried again


@dataclass
class _Variant:
    """What is known of the calls that have one signature, and these very `objects` among their arguments.

    They also find the `gradients` of its `leaves` alike: the first of several micro-batches finds none.
    """

    rt: Runtime
    objects: list[Any]
    leaves: list[torch.Tensor] = field(default_factory=list)
    gradients: list[object] = field(default_factory=list)
    recording: Recording | None = None
    candidate: Candidate | None = None  # of the last recording, for the next one to confirm
    failures: int = 0  # since the last replay, as are the `attempts`
    attempts: int = 0
    pause: int = 0
    reason: str = ""

    def fits(self, call: Call) -> bool:
        alike = all(map(is_, self.objects, call.objects))
        return alike and (not self.leaves or gradient_layouts(self.leaves) == self.gradients)


class CapturedFunction(Protocol[_Arguments, _Result]):
    replays: int
    """How many calls have been replays. The function itself cannot count its runs, as that is a change."""

    def __call__(self, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result: ...


class Captured(Transparent):
    def __init__(self, function: Callable[..., Any], compile: bool, random: bool = True) -> None:
        update_wrapper(self, function, updated=())
        self._name = getattr(function, "__name__", type(function).__name__)
        self._compile, self._random = compile, random
        self.replays = 0
        self._lock = threading.Lock()
        self._variants: OrderedDict[Any, list[_Variant]] = OrderedDict()
        self._by_offset = False  # whether the signature includes where a tensor starts in its storage
        self._as_weights = False  # whether leaves that require a gradient count by identity
        self._streak = 0  # recordings in a row that no replay has followed
        self._warned: set[str] = set()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        return Captured, (self.__wrapped__, self._compile, self._random)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        rt, site = runtime(), current_site(2)
        if rt.tape is not None or (rt.recorders and rt.recorder()):  # it becomes part of the outer graph
            return self.__wrapped__(*args, **kwargs)
        if _compat.is_intercepted() or _compat.watches_autograd():
            reason = "it is called under a mode or a transform of torch's, which would miss the calls inside"
        elif (call := Call(args, kwargs, self._by_offset, self._as_weights)).obstacle:
            reason = call.obstacle
        elif (recording := (variant := self._variant(rt, call)).recording) and recording.holds():
            if recording.takes(call.tensors):
                self._streak = variant.attempts = variant.failures = 0
                self.replays += 1
                return recording.replay(call.tensors, site)
            reason = "it writes to a tensor that shares memory with another of its inputs"
        elif variant.pause > 0:
            variant.pause -= 1
            reason = variant.reason
        elif can_observe():
            return self._record(variant, call, site)
        else:
            reason = "it cannot be recorded under this profiler"
        self._note_uncaptured(reason, site)
        return self.__wrapped__(*args, **kwargs)

    def _note_uncaptured(self, reason: str, site: Site) -> None:
        note_fallback(f"captured {self._name}", f"it ran uncaptured, since {reason}", site)

    def _variant(self, rt: Runtime, call: Call) -> _Variant:
        with self._lock:
            variants = self._variants.setdefault(call.key, [])
            self._variants.move_to_end(call.key)
            for variant in variants:
                if variant.rt is rt and variant.fits(call):
                    return variant
            variants[:] = [_Variant(rt, call.objects), *(x for x in variants if x.rt is rt)][:_VARIANTS]
            if len(self._variants) > _SIGNATURES:
                self._variants.popitem(last=False)
            return variants[0]

    def _record(self, variant: _Variant, call: Call, site: Site) -> Any:
        with collector_paused():
            recorded = RecordedCall(variant.rt, self.__wrapped__, self._name, call, variant.candidate)
            result = recorded.run(site, Captured.__call__.__code__, self._compile, self._random)
        if recorded.trains_arguments and not self._as_weights:
            self._as_weights = True
            self._note_uncaptured("it has turned out to take weights as arguments", site)
            return result
        if recorded.uses_offsets and not self._by_offset:
            self._by_offset = True
            variant = self._variant(variant.rt, Call(call.args, call.kwargs, True, self._as_weights))
        variant.leaves, variant.gradients = recorded.leaves, recorded.gradients
        variant.candidate, variant.recording = recorded.candidate, recorded.recording or variant.recording
        variant.attempts += 1
        self._streak += 1
        if recorded.failure:
            self._note_uncaptured(recorded.failure, site)
            variant.failures += not recorded.disturbed
        if variant.failures >= _TRIES + (not recorded.is_final) or variant.attempts >= _OFTEN:
            variant.reason = (
                recorded.failure or "the Python state that it reaches keeps changing between calls"
            )
            variant.recording, variant.candidate = None, None
            variant.pause, variant.failures, variant.attempts = _PAUSE, 0, 0
            self._warn(f"dt.capture runs {self._name} uncaptured, since {variant.reason}.")
        elif self._streak == _OFTEN:
            self._warn(
                f"dt.capture has recorded {self._name} {_OFTEN} times in a row with no replay. Its shapes, "
                "its arguments other than tensors, or the Python state that it reaches keep changing."
            )
        return result

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=4)


def capture(
    function: Callable[_Arguments, _Result], *, compile: bool = True, random: bool = True
) -> CapturedFunction[_Arguments, _Result]:
    """Record a function or module for each signature, and replay it as one operator.

    The signature is the shapes, dtypes and placements of the tensors among the arguments, and the other
    arguments. Replays start once two calls have made the same steps, and the second has changed no Python
    state. A function that does change some runs uncaptured. It cannot read a tensor's value.

    It may be a whole training step. The `step` of an optimizer or a scheduler inside it runs at every replay.
    A backward pass that starts outside cannot enter it.

    With `compile=False` devices replay it call by call in Python, where a debugger can follow the kernels.
    With `random=False` a recording raises CaptureError before it draws numbers for a distributed tensor.
    """
    if not callable(function):
        raise InputError(f"dt.capture takes a function or a module, not {type(function).__name__}")
    return Captured(function, bool(compile), bool(random))
