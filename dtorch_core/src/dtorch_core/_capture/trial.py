"""One real call of a captured function, recorded and compared with the call before it."""

from __future__ import annotations

from collections.abc import Callable
from operator import is_
from types import CodeType
from typing import Any, NamedTuple

import torch

from dtorch_core import _compat
from dtorch_core._call_site import Site
from dtorch_core._capture.autograd_flags import AutogradFlags
from dtorch_core._capture.bytecode import names_in
from dtorch_core._capture.call import Call, Copies, settings
from dtorch_core._capture.checker import CallChecker, Readings, still_hold
from dtorch_core._capture.recorder import Recorder
from dtorch_core._capture.recording import Recording
from dtorch_core._capture.results import Template, seal
from dtorch_core._capture.sealing import Draft, Sealer, Unrepeatable
from dtorch_core._capture.snapshot import ATOMS
from dtorch_core._capture.usage import Usage
from dtorch_core._capture.watch import Watch
from dtorch_core._errors import CaptureError
from dtorch_core._runtime.runtime import Runtime
from dtorch_core._tensor.tensor import Tensor

_BY_OFFSET = {"storage_offset", "as_strided"}


class Evidence(NamedTuple):
    """The steps of a call, and the Python state after it."""

    draft: Draft
    watch: Watch
    readings: Readings


class Trial:
    """`run` gives the call's result, and sets the attributes.

    There is a `recording` if the call made the same steps as the `earlier` one, and changed no Python state.
    A `failure` says why not, unless this call only came too early to tell. It `is_final` unless outside
    changes could explain it, and `disturbed` if another thread's recording could.
    """

    def __init__(
        self, rt: Runtime, function: Callable[..., Any], name: str, call: Call, earlier: Evidence | None
    ) -> None:
        self._rt, self._function, self._name, self._call, self._earlier = rt, function, name, call, earlier
        self.evidence: Evidence | None = None
        self.recording: Recording | None = None
        self.failure: str | None = None
        self.is_final = self.disturbed = self.uses_offsets = False
        self._roots = [function, Tensor]
        self._roots += [x for x in call.values if type(x) not in ATOMS and not isinstance(x, torch.Tensor)]
        self._before = before = earlier and earlier.watch
        self._changed_outside = bool(earlier and (earlier.watch.change() or not still_hold(earlier.readings)))
        if before and (self._changed_outside or not all(map(is_, before.roots, self._roots))):
            self._before = Watch(self._roots, before.codes, before.getters)

    def run(self, site: Site, wrapper: CodeType, compile: bool) -> Any:
        """`wrapper` is the code by which a captured function inside this one is called."""
        call, recorder = self._call, Recorder(self._rt)
        stand_ins = [recorder.stand_in(x, site) for x in call.tensors]
        copies = Copies(call, stand_ins)
        checker = CallChecker(recorder, list(zip(stand_ins, call.tensors, strict=True)))
        usage = Usage([wrapper, CallChecker.__torch_function__.__code__, AutogradFlags.call.__code__])
        history = [(x, _compat.version(x)) for x in call.tensors if x.grad_fn and torch.is_grad_enabled()]
        with self._rt.recording(recorder), recorder.plain, checker, _compat.compiling():
            switches = settings()
            result = usage.run(self._function, copies.args, copies.kwargs)
            if settings() != switches:
                recorder.refuse("it changes one of torch's settings")
        if copies.carry_back():
            recorder.refuse("it changes a list or dict among its arguments, or a tensor's shape or storage")
        if any(_compat.version(x) != version for x, version in history):
            raise CaptureError(f"the captured {self._name} wrote to an argument that has a gradient history")
        change = self._before.change() if self._before else None
        watch = self._watch_after(usage, recorder, bool(change))
        if any(id(generator) not in watch.objects for generator in checker.generators):
            recorder.refuse("it makes a random generator. Make it before the call")
        template = Template(result, watch.objects)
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
        readings = checker.readings_of(watch.objects)
        sealer = Sealer(recorder, self._name, compile)
        try:
            draft = sealer.draft(template, given, watch)
            self.evidence = Evidence(draft, watch, readings)
            if self._confirms(draft, watch, change):
                self.recording = sealer.seal(draft, template, watch, readings, grad)
            self.disturbed = recorder.overheard
        except Unrepeatable as refusal:
            self.failure, self.is_final = str(refusal), True
        if grad and torch.is_grad_enabled():
            arguments = set(map(id, call.tensors))
            made = [
                id(y) not in arguments and (id(y) not in watch.objects or recorder.made(y)) for y in tensors
            ]
            seal(self._name, tensors, [k for k, fresh in enumerate(made) if fresh])
        return template.build(tensors)

    def _watch_after(self, usage: Usage, recorder: Recorder, changed: bool) -> Watch:
        """The watch from before the call, if that covers all the code that ran and still holds."""
        objection, getters = usage.conclude()
        codes, watch = usage.codes, self._before
        if not watch or changed or codes.keys() - watch.codes.keys() or not watch.getters.issuperset(getters):
            watch = Watch(self._roots, codes, getters)
        if reason := objection or watch.refusal:
            recorder.refuse(reason)
        self.uses_offsets = any(_BY_OFFSET & names_in(code).attributes for code, _ in codes.values())
        return watch

    def _confirms(self, draft: Draft, watch: Watch, change: str | None) -> bool:
        if self._earlier is None:
            return False
        if change:
            self.failure = f"it changes {change}, which a replay would not. Keep such state in a tensor"
            self.is_final = True
        elif draft.matches(self._earlier.draft):
            return watch is self._before
        elif not self._changed_outside:
            self.failure = "its steps or constants differ from one call to the next"
        return False
