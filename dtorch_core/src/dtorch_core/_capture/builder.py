"""Validating recorded nodes, and building a Recording from them. Raises Unrepeatable if there can be none."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from operator import is_
from typing import Any, NamedTuple

import torch

from dtorch_core import _compat
from dtorch_core._capture.checker import Readings
from dtorch_core._capture.guards.guard import Guard
from dtorch_core._capture.guards.snapshot import same
from dtorch_core._capture.plain_calls import PlainProgram, plain_key
from dtorch_core._capture.recorder import Recorder
from dtorch_core._capture.recording import Output, Recording, shares_written
from dtorch_core._capture.results import Template
from dtorch_core._graph.graph import Node
from dtorch_core._graph.program import Program, storages, written_storages
from dtorch_core._graph.subgraph_op import SubGraphOp, SubGraphParam
from dtorch_core._layout.spec import Spec
from dtorch_core._operators.inferred import InferredOp
from dtorch_core._operators.movement_ops import redistribution_ops
from dtorch_core._operators.operand import Operand
from dtorch_core._operators.operator import Operator
from dtorch_core._runtime import data_movement
from dtorch_core._runtime.strategy import CallStrategy, freeze
from dtorch_core._tensor.aliasing import Ref, root_of
from dtorch_core._tensor.tensor import Tensor

_UNTRACED = "it uses a tensor from another thread or from from_local_tensors, or writes to a pending sum"
_KEPT = "it stores a new tensor outside itself. Write into an existing one, with copy_ for example"


class Unrepeatable(Exception):
    """The call has run, but replaying it would not do all that it did."""


def _operands(ref: Ref | None) -> Iterator[Operand | None]:
    while ref is not None:
        for operand in filter(None, (ref.operand, ref.copy)):
            yield from (operand, operand.reduced)
        ref = ref.parent


def _covers(view: Ref, root: Ref) -> bool:
    """Whether a view could be a root: it is all of the storage, with no gaps, on every device."""
    meta, link = view.operand.meta, view
    while link is not root and link.copy is None:
        link = link.parent
    whole = meta.nbytes == root.operand.meta.nbytes and meta.compact() is meta
    return link is root and whole and (view is root or view.seen == root.writes)


class Draft(NamedTuple):
    """A valid recording before the rewrites: enough to tell whether two calls did the same."""

    steps: list[Node]
    inputs: list[int]
    written: dict[int, int]
    results: list[int]
    held: list[Ref]
    constants: list[tuple[torch.Tensor, Spec]]
    uploads: list[int]
    plain_program: PlainProgram
    outputs: list[Output]
    scalars: list[object]

    def matches(self, other: Draft) -> bool:
        return (
            _links(self) == _links(other)
            and all(_alike(a.inferred, b.inferred) for a, b in zip(self.steps, other.steps, strict=True))
            and _alike(
                [self.constants, self.plain_program.steps], [other.constants, other.plain_program.steps]
            )
            and all(map(is_, self.plain_program.held.values(), other.plain_program.held.values()))
            and _alike([self.outputs, self.scalars], [other.outputs, other.scalars])
        )


def _links(draft: Draft) -> object:
    steps = [(step.inputs, step.outputs) for step in draft.steps]
    return steps, draft.inputs, draft.written, draft.results, draft.held, list(draft.plain_program.held)


def _alike(a: Any, b: Any) -> bool:
    """Equality of the parts of two drafts. Plain tensors are compared bit for bit."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_alike, a, b))
    if isinstance(a, dict):
        return _alike(list(a.items()), list(b.items()))
    if isinstance(a, InferredOp | CallStrategy):  # one that a cache has dropped is inferred again
        return _inferred(a.operator) == _inferred(b.operator)
    if isinstance(a, torch.Tensor):
        with _compat.plain_torch():
            return not isinstance(a, Tensor) and plain_key(a) == plain_key(b) and _bits(a).equal(_bits(b))
    return same(a, b) if isinstance(a, float | complex) else bool(a == b)


def _inferred(operator: Operator) -> object:
    specs = [x and x.spec for x in (*operator.inputs, *operator.outputs)]
    return type(operator), freeze(operator.param), specs


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.to_dense().resolve_conj().resolve_neg().reshape(-1)
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)


class RecordingBuilder:
    """Turns what a Recorder collected into a Draft, and a confirmed Draft into a Recording."""

    def __init__(self, recorder: Recorder, name: str, compile: bool) -> None:
        self._recorder, self._name, self._compile = recorder, name, compile
        self._outside = recorder.arguments | recorder.held
        self._results: dict[int, int] = {}  # the position of each label that the graph returns

    def _label(self, ref: Ref) -> int:
        if ref.operand not in self._recorder.labels:
            raise Unrepeatable(_UNTRACED)
        return self._recorder.labels[ref.operand]

    def _output(self, tensor: Any, tensors: Sequence[Any]) -> Output:
        recorder = self._recorder
        if not isinstance(tensor, Tensor):
            return Output("plain", recorder.plain.slot(tensor))
        if type(tensor) is not Tensor:
            raise Unrepeatable("it returns a subclass of Tensor, or a conjugate or negative view")
        base, views = tensor._ref, list[Any]()
        while base.parent is not None and base not in recorder.arguments:
            views.insert(0, (base.strategy, base.position))
            base = base.parent
        if base in recorder.arguments:
            return Output("argument", list(recorder.arguments).index(base), views)
        if base in recorder.held:
            return Output("held", list(recorder.held).index(base), views)
        alone = sum(isinstance(y, Tensor) and root_of(y._ref) is base for y in tensors) == 1
        if alone and _covers(tensor._ref, base):
            base, views = tensor._ref, []
        return Output("graph", self._results.setdefault(self._label(base), len(self._results)), views)

    def _leaks(self, tensors: Sequence[Any]) -> bool:
        recorder = self._recorder
        chains = [*self._outside, *recorder.refreshed, *(y._ref for y in tensors if isinstance(y, Tensor))]
        explained = {operand for ref in chains for operand in _operands(ref)}
        return not explained.issuperset(recorder.labels) or recorder.plain.outlives(tensors)

    def _written(self) -> dict[int, int]:
        """The label of the last version of each input that is written, by the input's position."""
        recorder = self._recorder
        if any(root.rebinds != count or root.parent for root, count in recorder.rebinds.items()):
            raise Unrepeatable("it changes the shape or storage of a tensor from outside")
        first, changed = storages(recorder.steps), written_storages(recorder.steps)
        written = {k: ref for k, (ref, label) in enumerate(self._outside.items()) if label in changed}
        if shares_written(list(recorder.arguments), list(recorder.held), list(written)):
            raise Unrepeatable("it writes to a tensor that shares memory with another of its inputs")
        for ref, label in self._outside.items():
            outdated = ref.parent is not None and ref.seen != ref.root.writes
            if outdated or first.get(self._label(ref), self._label(ref)) != label:
                raise Unrepeatable(_UNTRACED)
        return {position: self._label(ref) for position, ref in written.items()}

    def _uploads(self) -> tuple[list[Any], dict[Any, int]]:
        """The steps with equal uploads merged, and the label of each by its key.

        One that is written or returned is copied first, since it may serve again.
        """
        recorder = self._recorder
        first = storages(recorder.steps)
        owned = written_storages(recorder.steps) | {first.get(label, label) for label in self._results}
        merged: dict[Any, int] = {}
        names: dict[Any, int] = {}
        copies = []
        for label, key in recorder.uploads.items():
            spec = recorder.specs[label]
            if key not in merged:
                merged[key] = recorder.new_label(spec)
            if label in owned:
                links: Any = (merged[key],), (label,)
                copies.append(Node(redistribution_ops(spec, spec)[0], links[0], links[1], None, None))
            else:
                names[label] = merged[key]
        steps = [
            step
            if names.keys().isdisjoint(step.inputs)
            else step._replace(inputs=[names.get(k, k) for k in step.inputs])
            for step in recorder.steps
        ]
        return copies + steps, merged

    def _inferred(
        self, steps: list[Any], inputs: list[int], written: dict[int, int]
    ) -> tuple[InferredOp, dict[int, str]]:
        """Rewrite the graph, and make it one operator. Also return the causes of its collectives."""
        recorder = self._recorder
        specs = [recorder.specs[label] for label in inputs]
        if len({spec.mesh.device_type for spec in recorder.specs.values()}) > 1:
            raise Unrepeatable("it uses both CPU and GPU meshes")
        recorded = Program.of(steps, inputs, [*self._results, *written.values()])
        graph, handles = recorded.graph()
        recorder.rt.eager.rewrite(graph)
        outer = [[handles.get(slot) for slot in slots] for slots in (recorded.inputs, recorded.results)]
        program = Program.of(graph.nodes, *outer)
        labels = {
            handles[call.outputs[0]]: step.outputs[0]
            for call, step in zip(recorded.calls, steps, strict=True)
            if step.inferred.transfer
        }
        causes = {
            call.outputs[0]: recorder.causes[label]
            for call, node in zip(program.calls, graph.nodes, strict=True)
            if node.inferred.transfer and (label := labels.get(node.outputs[0])) in recorder.causes
        }
        param = SubGraphParam(self._name, program, tuple(written), self._compile)
        inferred = InferredOp(SubGraphOp.of(param, specs))
        inferred.weight = sum(call.inferred.weight for call in program.calls)
        return inferred, causes

    def draft(self, template: Template, given: dict[int, int], guard: Guard) -> Draft:
        """Validate the nodes. `given` has each returned argument's position, by its stand-in's id."""
        recorder, tensors = self._recorder, template.tensors
        if recorder.refusal:
            raise Unrepeatable(recorder.refusal)
        outputs = [
            Output("given", given[id(y)])
            if id(y) in given
            else Output("same", y)
            if id(y) in guard.objects
            else self._output(y, tensors)
            for y in tensors
        ]
        written = self._written()
        returned = [y for y in tensors if id(y) not in guard.objects]
        if self._leaks(returned) and (gc.collect(0) == 0 or self._leaks(returned)):
            raise Unrepeatable(_KEPT)
        steps, merged = self._uploads()
        fixed = {key: label for key, label in merged.items() if key in recorder.constants}
        firsts = {key: label for label, key in reversed(recorder.uploads.items())}
        varying = [key for key in merged if key not in fixed]
        uploads = [firsts[key] for key in varying]
        plain_program, slots = recorder.plain.finish(
            [y.source for y in outputs if y.kind == "plain"], uploads
        )
        return Draft(
            steps=steps,
            inputs=[*self._outside.values(), *fixed.values(), *(merged[key] for key in varying)],
            written=written,
            results=list(self._results),
            held=list(recorder.held),
            constants=[(recorder.constants[key], recorder.specs[label]) for key, label in fixed.items()],
            uploads=uploads,
            plain_program=plain_program,
            scalars=template.scalars,
            outputs=[Output("plain", slots[y.source]) if y.kind == "plain" else y for y in outputs],
        )

    def build(
        self, draft: Draft, template: Template, guard: Guard, readings: Readings, grad: bool
    ) -> Recording:
        rt = self._recorder.rt
        steps, inputs, written = draft.steps, draft.inputs, draft.written
        inferred, causes = self._inferred(steps, inputs, written) if steps else (None, {})
        versions = inferred.written if inferred else {}
        held = enumerate(draft.held, len(self._recorder.arguments))
        targets = {root: versions[k] for k, root in held if k in versions}
        with rt.lock:
            constants = [data_movement.upload(rt, value, spec, None) for value, spec in draft.constants]
        return Recording(
            rt=rt,
            name=self._name,
            inferred=inferred,
            causes=causes,
            held=draft.held,
            held_specs=[(root.operand.spec, root.rebinds, None) for root in draft.held],
            written=list(targets.items()),
            constants=constants,
            uploads=draft.uploads,
            plain_program=draft.plain_program.fold(),
            guard=guard,
            outputs=draft.outputs,
            build=template.build,
            bumped=[x for x in guard.tensors if isinstance(x, Tensor) and root_of(x._ref) in targets],
            frozen=[x for x in guard.tensors if not x.requires_grad]
            if torch.is_grad_enabled() and not grad
            else [],
            needs_grad=grad and torch.is_grad_enabled(),
            readings=readings,
        )
