"""One real call of a captured function, recorded and compared with the call before it."""

from __future__ import annotations

from collections.abc import Callable
from operator import is_
from types import CodeType
from typing import Any, NamedTuple

import torch

from dtorch_core import _compat
from dtorch_core._call_site import Site
from dtorch_core._capture.arguments import Call, Copies, settings
from dtorch_core._capture.autograd_flags import AutogradFlags
from dtorch_core._capture.builder import Draft, RecordingBuilder, Unrepeatable
from dtorch_core._capture.checker import CallChecker, Readings, still_hold
from dtorch_core._capture.guards.bytecode import names_in
from dtorch_core._capture.guards.code_observer import CodeObserver
from dtorch_core._capture.guards.guard import Guard
from dtorch_core._capture.guards.snapshot import ATOMS
from dtorch_core._capture.recorder import Recorder
from dtorch_core._capture.recording import Recording
from dtorch_core._capture.results import Template, forbid_backward
from dtorch_core._errors import CaptureError
from dtorch_core._runtime.runtime import Runtime
from dtorch_core._tensor.tensor import Tensor

_BY_OFFSET = {"storage_offset", "as_strided"}


class Candidate(NamedTuple):
    """The steps of a call, and the Python state after it."""

    draft: Draft
    guard: Guard
    readings: Readings


class RecordedCall:
    """One real call of a captured function, recorded. `run` gives the call's result, and sets the attributes.

    There is a `recording` if the call made the same steps as the `earlier` one, and changed no Python state.
    A `failure` says why not, unless this call only came too early to tell. It `is_final` unless outside
    changes could explain it, and `disturbed` if another thread's recording could.
    """

    def __init__(
        self, rt: Runtime, function: Callable[..., Any], name: str, call: Call, earlier: Candidate | None
    ) -> None:
        self._rt, self._function, self._name, self._call, self._earlier = rt, function, name, call, earlier
        self.candidate: Candidate | None = None
        self.recording: Recording | None = None
        self.failure: str | None = None
        self.is_final = self.disturbed = self.uses_offsets = False
        self._roots = [function, Tensor]
        self._roots += [x for x in call.values if type(x) not in ATOMS and not isinstance(x, torch.Tensor)]
        self._before = before = earlier and earlier.guard
        self._changed_outside = bool(earlier and (earlier.guard.change() or not still_hold(earlier.readings)))
        if before and (self._changed_outside or not all(map(is_, before.roots, self._roots))):
            self._before = Guard(self._roots, before.codes, before.getters)

    def run(self, site: Site, wrapper: CodeType, compile: bool) -> Any:
        """`wrapper` is the code by which a captured function inside this one is called."""
        call, recorder = self._call, Recorder(self._rt)
        stand_ins = [recorder.stand_in(x, site) for x in call.tensors]
        copies = Copies(call, stand_ins)
        checker = CallChecker(recorder, list(zip(stand_ins, call.tensors, strict=True)))
        observer = CodeObserver(
            [wrapper, CallChecker.__torch_function__.__code__, AutogradFlags.call.__code__]
        )
        history = [(x, _compat.version(x)) for x in call.tensors if x.grad_fn and torch.is_grad_enabled()]
        with self._rt.recording(recorder), recorder.plain, checker, _compat.compiling():
            switches = settings()
            result = observer.run(self._function, copies.args, copies.kwargs)
            if settings() != switches:
                recorder.refuse("it changes one of torch's settings")
        if copies.carry_back():
            recorder.refuse("it changes a list or dict among its arguments, or a tensor's shape or storage")
        if any(_compat.version(x) != version for x, version in history):
            raise CaptureError(f"the captured {self._name} wrote to an argument that has a gradient history")
        change = self._before.change() if self._before else None
        guard = self._guard_after(observer, recorder, bool(change))
        if any(id(generator) not in guard.objects for generator in checker.generators):
            recorder.refuse("it makes a random generator. Make it before the call")
        template = Template(result, guard.objects)
        if template.opaque:
            recorder.refuse(f"it returns a {template.opaque}, which cannot be built again")
        with self._rt.lock:
            for y in template.tensors:
                if isinstance(y, Tensor):
                    recorder.see(y._ref)
        given = {id(x): k for k, x in enumerate(stand_ins) if any(x is y for y in template.tensors)}
        tensors = [call.tensors[given[id(y)]] if id(y) in given else y for y in template.tensors]
        grad = checker.needs_grad or any(x.requires_grad for x in call.tensors)
        del copies, stand_ins, result
        readings = checker.readings_of(guard.objects)
        builder = RecordingBuilder(recorder, self._name, compile)
        try:
            draft = builder.draft(template, given, guard)
            self.candidate = Candidate(draft, guard, readings)
            if self._confirms(draft, guard, change):
                self.recording = builder.build(draft, template, guard, readings, grad)
            self.disturbed = recorder.interleaved
        except Unrepeatable as refusal:
            self.failure, self.is_final = str(refusal), True
        if grad and torch.is_grad_enabled():
            arguments = set(map(id, call.tensors))
            made = [
                id(y) not in arguments and (id(y) not in guard.objects or recorder.made(y)) for y in tensors
            ]
            forbid_backward(self._name, tensors, [k for k, fresh in enumerate(made) if fresh])
        return template.build(tensors)

    def _guard_after(self, observer: CodeObserver, recorder: Recorder, changed: bool) -> Guard:
        """The guard from before the call, if that covers all the code that ran and still holds."""
        objection, getters = observer.conclude()
        codes, guard = observer.codes, self._before
        if not guard or changed or codes.keys() - guard.codes.keys() or not guard.getters.issuperset(getters):
            guard = Guard(self._roots, codes, getters)
        if reason := objection or guard.refusal:
            recorder.refuse(reason)
        self.uses_offsets = any(_BY_OFFSET & names_in(code).attributes for code, _ in codes.values())
        return guard

    def _confirms(self, draft: Draft, guard: Guard, change: str | None) -> bool:
        if self._earlier is None:
            return False
        if change:
            self.failure = f"it changes {change}, which a replay would not. Keep such state in a tensor"
            self.is_final = True
        elif draft.matches(self._earlier.draft):
            return guard is self._before
        elif not self._changed_outside:
            self.failure = "its steps or constants differ from one call to the next"
        return False
