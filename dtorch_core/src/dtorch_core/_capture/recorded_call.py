"""One real call of a captured function, recorded and compared with the call before it."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter, is_
from types import CodeType
from typing import Any, NamedTuple

import torch

from dtorch_core import _compat
from dtorch_core._call_site import Site
from dtorch_core._capture.arguments import Call, Copies
from dtorch_core._capture.builder import Draft, Unrepeatable, operands_of
from dtorch_core._capture.call_recorder import CallRecorder
from dtorch_core._capture.checker import Readings, still_hold
from dtorch_core._capture.gradients import gradient_memory, memory_of
from dtorch_core._capture.guards.bytecode import names_in
from dtorch_core._capture.guards.guard import Guard, or_absent
from dtorch_core._capture.guards.snapshot import ATOMS, same
from dtorch_core._capture.guards.training import TrainingGuard
from dtorch_core._capture.plain_calls import plain_key
from dtorch_core._capture.recording import Recording
from dtorch_core._capture.results import Template, forbid_backward
from dtorch_core._capture.segment import GRADIENTS, Link
from dtorch_core._errors import CaptureError
from dtorch_core._runtime.runtime import Runtime
from dtorch_core._tensor.tensor import Tensor

_BY_OFFSET = {"storage_offset", "as_strided"}
_KEPT = "it stores a new tensor outside itself. Write into an existing one, with copy_ for example"
_REQUIRES_GRAD: Any = torch.Tensor.requires_grad


class Candidate(NamedTuple):
    """The steps of a call, the constants in its result, and the Python state after it."""

    drafts: list[Draft]
    scalars: tuple[object, ...]
    guard: Guard
    readings: Readings

    def matches(self, other: Candidate) -> bool:
        alike = len(self.drafts) == len(other.drafts) and all(map(Draft.matches, self.drafts, other.drafts))
        return alike and same(self.scalars, other.scalars)


def _flags(tensors: Sequence[torch.Tensor]) -> bytes:
    return bytes(map(_REQUIRES_GRAD.__get__, tensors))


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
        self.is_final = self.disturbed = self.uses_offsets = self.trains_arguments = False
        self.leaves: list[torch.Tensor] = []
        self.gradients: list[object] = []
        self._roots = [function, Tensor]
        self._roots += [x for x in call.values if type(x) not in ATOMS and id(x) not in call.positions]
        self._before = before = earlier and earlier.guard
        self._changed_outside = bool(earlier and (earlier.guard.change() or not still_hold(earlier.readings)))
        if before and (self._changed_outside or not all(map(is_, before.roots, self._roots))):
            self._before = TrainingGuard(self._roots, before.codes, before.getters)

    def run(self, site: Site, wrapper: CodeType, compile: bool, random: bool) -> Any:
        """`wrapper` is the code by which a captured function inside this one is called."""
        call = self._call
        recorder = CallRecorder(self._rt, call.tensors, site, wrapper, self._before, random)
        copies = Copies(call, recorder.stand_ins)
        history = [(x, _compat.version(x)) for x in call.tensors if x.grad_fn and torch.is_grad_enabled()]
        result = recorder.run(self._function, copies.args, copies.kwargs)
        if copies.carry_back():
            recorder.refuse(
                "it changes a list or dict among its arguments, or a tensor's shape, storage or flag"
            )
        if any(_compat.version(x) != version for x, version in history):
            raise CaptureError(f"the captured {self._name} wrote to an argument that has a gradient history")
        change = self._before.change() if self._before else None
        guard = self._guard_after(recorder, bool(change))
        template = Template(result, guard.objects)
        del copies, result
        recorder.end_segment(template.tensors)
        differentiable = self._detach_results(recorder, template, guard)
        readings = recorder.checker.readings_of(guard.objects)
        self._check_effects(recorder, guard, readings)
        recorder.stand_ins.clear()  # so that one which the function has stored can be told
        try:
            self.candidate = candidate = self._candidate(recorder, template, guard, readings)
            if self._confirms(candidate, change):
                self.recording = self._build(recorder, candidate, template, differentiable, compile)
            self.disturbed = any(segment.recorder.interleaved for segment in recorder.segments)
        except Unrepeatable as refusal:
            self.failure, self.is_final = str(refusal), True
        recorder.close()
        tensors = list(template.tensors)
        template.tensors.clear()
        forbid_backward(self._name, tensors, differentiable)
        return template.build(tensors)

    def _guard_after(self, recorder: CallRecorder, changed: bool) -> Guard:
        """The guard from before the call, if that covers all the code that ran and still holds."""
        objection, getters = recorder.observer.conclude()
        codes, guard = recorder.observer.codes, self._before
        if not guard or changed or codes.keys() - guard.codes.keys() or not guard.getters.issuperset(getters):
            guard = TrainingGuard(self._roots, codes, getters)
        if reason := objection or guard.refusal:
            recorder.refuse(reason)
        self.uses_offsets = any(_BY_OFFSET & names_in(code).attributes for code, _ in codes.values())
        return guard

    def _detach_results(self, recorder: CallRecorder, template: Template, guard: Guard) -> list[int]:
        """Put the arguments back among the results, and cut off the histories. Return which had one."""
        if template.opaque:
            recorder.refuse(f"it returns a {template.opaque}, which cannot be built again")
        given = dict(zip(map(id, recorder.stand_ins), self._call.tensors, strict=True))
        differentiable = []
        for position, y in enumerate(template.tensors):
            if id(y) in given:
                template.tensors[position] = given[id(y)]
            elif id(y) not in guard.objects:
                if isinstance(y, Tensor) and type(y) is not Tensor:
                    recorder.refuse("it returns a subclass of Tensor, or a conjugate or negative view")
                if y.requires_grad and y.is_leaf:
                    recorder.refuse("it returns a new leaf that requires a gradient")
                elif y.requires_grad:
                    template.tensors[position] = y.detach()
                    differentiable.append(position)
        return differentiable

    def _check_effects(self, recorder: CallRecorder, guard: Guard, readings: Readings) -> None:
        """Refuse what the call has done to objects from outside, and that no snapshot shows."""
        checker, layouts = recorder.checker, recorder.gradients.layouts
        self.trains_arguments = checker.trains_arguments
        self.leaves = [leaf for leaf in layouts if id(leaf) in guard.objects]
        self.gradients = [layouts[leaf] for leaf in self.leaves]
        if any(id(generator) not in guard.objects for generator in checker.generators):
            recorder.refuse("it makes a random generator. Make it before the call")
        if not still_hold(readings):
            recorder.refuse("it changes a tensor's requires_grad, or a version that it reads")
        for x in [*guard.tensors, *self._call.tensors, *self._grads()] if checker.uses_autograd else ():
            node = or_absent(attrgetter("grad_fn"), x)
            if (
                isinstance(node, torch.autograd.graph.Node)
                and _compat.node_number(node) >= recorder.first_node
            ):
                recorder.refuse("it gives a tensor from outside a gradient history. Use torch.no_grad()")
        for call in filter(None, [segment.then for segment in recorder.segments]):
            if id(call.owner) not in guard.objects:
                recorder.refuse(f"it makes a new {type(call.owner).__name__}. Make it before the call")
            if isinstance(call.owner, torch.optim.lr_scheduler.LRScheduler) and any(
                id(group) in guard.objects for group in call.owner.optimizer.param_groups
            ):
                recorder.refuse(f"it uses the param_groups that {call.name} changes. Call that outside")

    def _grads(self) -> list[Any]:
        return [leaf.grad for leaf in self.leaves if leaf.grad is not None]

    def _leaks(self, recorder: CallRecorder, results: list[torch.Tensor]) -> bool:
        """Whether a tensor that the call made is alive, though no replay would make it."""
        segments, tensors = recorder.segments, results + self._grads()
        refs = [ref for segment in segments for ref in segment.known]
        refs += [y._ref for y in tensors if isinstance(y, Tensor)]
        explained = {operand for ref in refs for operand in operands_of(ref)}
        tensors += [x for segment in segments for x in segment.recorder.plain.held.values()]
        return any(
            not explained.issuperset(each.recorder.labels) or each.recorder.plain.outlives(tensors)
            for each in segments
        )

    def _candidate(
        self, recorder: CallRecorder, template: Template, guard: Guard, readings: Readings
    ) -> Candidate:
        if recorder.refusal:
            raise Unrepeatable(recorder.refusal)
        results = [y for y in template.tensors if id(y) not in guard.objects]
        if self._leaks(recorder, results) and (gc.collect(0) == 0 or self._leaks(recorder, results)):
            raise Unrepeatable(_KEPT)
        if any(
            id(leaf) not in guard.objects and leaf.grad is not None for leaf in recorder.gradients.layouts
        ):
            raise Unrepeatable("it sets the .grad of a tensor that its code cannot be seen to reach")
        links = self._links(recorder, guard, readings)
        drafts = [each.draft(guard.objects, lambda x: links.get(id(x))) for each in recorder.segments]
        plain = {id(x): x for draft in drafts for x in draft.plain_program.held.values()}
        readings += [(partial(plain_key, x), plain_key(x)) for x in plain.values()]
        if recorder.checker.uses_autograd:
            readings.append((partial(_flags, guard.tensors), _flags(guard.tensors)))
        return Candidate(drafts, tuple(template.scalars), guard, readings)

    def _links(self, recorder: CallRecorder, guard: Guard, readings: Readings) -> dict[int, Link]:
        """By id, the roots and plain tensors that segments hold and that are others at the next call.

        A gradient that the code can also reach another way is no link: `readings` gets its identity.
        """
        reached = {id(memory_of(x)) for x in guard.tensors}
        initial = {number: x for x, number in recorder.gradients.initial.items()}
        for leaf, layout in zip(self.leaves, self.gradients, strict=True):
            if isinstance(layout, tuple) and id(memory := initial.get(layout[0])) in reached:
                readings.append((partial(gradient_memory, leaf), memory))
        links = {id(x): Link(GRADIENTS, number) for number, x in initial.items() if id(x) not in reached}
        for later, segment in enumerate(recorder.segments):
            for memory in segment.held:
                for number, earlier in enumerate(recorder.segments[:later]):
                    if (position := earlier.carry(memory)) is not None:
                        links[id(memory)] = Link(number, position)
        return links

    def _confirms(self, candidate: Candidate, change: str | None) -> bool:
        if self._earlier is None:
            return False
        if change:
            self.failure = f"it changes {change}, which a replay would not. Keep such state in a tensor"
            self.is_final = True
        elif candidate.matches(self._earlier):
            return candidate.guard is self._before
        elif not self._changed_outside:
            self.failure = "its steps or constants differ from one call to the next"
        return False

    def _build(
        self,
        recorder: CallRecorder,
        candidate: Candidate,
        template: Template,
        differentiable: list[int],
        compile: bool,
    ) -> Recording:
        segments = [
            builder.build(draft, number, candidate.guard.tensors, self._name, compile)
            for number, (builder, draft) in enumerate(zip(recorder.segments, candidate.drafts, strict=True))
        ]
        later: set[Link] = set()
        for segment in reversed(segments):
            segment.spent = list(set(segment.all_links) - later)
            later.update(segment.all_links)
        return Recording(
            name=self._name,
            segments=segments,
            guard=candidate.guard,
            readings=candidate.readings,
            leaves=self.leaves,
            gradients=self.gradients,
            build=template.build,
            differentiable=differentiable,
        )
