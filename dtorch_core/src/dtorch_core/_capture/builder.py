"""Validating recorded nodes, and building a Segment from them. Raises Unrepeatable if there can be none."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from operator import is_
from typing import Any, NamedTuple

import torch

from dtorch_core import _compat
from dtorch_core._capture.guards.snapshot import same
from dtorch_core._capture.live_calls import LiveCall
from dtorch_core._capture.plain_calls import PlainProgram, plain_key
from dtorch_core._capture.recorder import Recorder
from dtorch_core._capture.segment import Link, Output, Segment, shares_written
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


class Unrepeatable(Exception):
    """The call has run, but replaying it would not do all that it did."""


def operands_of(ref: Ref | None) -> Iterator[Operand | None]:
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
    """A valid segment before the rewrites: enough to tell whether two calls did the same."""

    steps: list[Node]
    inputs: list[int]
    written: dict[int, int]
    results: list[int]
    held: list[Ref | Link]
    constants: list[tuple[torch.Tensor, Spec]]
    uploads: list[int]
    plain_program: PlainProgram
    plain_links: dict[int, Link]
    outputs: list[Output]
    gradients: list[tuple[torch.Tensor, int | None]]
    then: LiveCall | None

    def matches(self, other: Draft) -> bool:
        return (
            _links(self) == _links(other)
            and all(_alike(a.inferred, b.inferred) for a, b in zip(self.steps, other.steps, strict=True))
            and _alike(
                [self.constants, self.plain_program.steps], [other.constants, other.plain_program.steps]
            )
            and all(map(is_, self.plain_program.held.values(), other.plain_program.held.values()))
            and _alike(
                [y for y in self.outputs if y.kind != "same"], [y for y in other.outputs if y.kind != "same"]
            )
        )


def _links(draft: Draft) -> object:
    steps = [(step.inputs, step.outputs) for step in draft.steps]
    plain = list(draft.plain_program.held), draft.plain_links
    reused = [y.kind == "same" and id(y.source) for y in draft.outputs]
    gradients = [(id(leaf), position) for leaf, position in draft.gradients]
    then = draft.then and draft.then._replace(owner=id(draft.then.owner))
    return steps, draft.inputs, draft.written, draft.results, draft.held, plain, reused, gradients, then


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


class SegmentBuilder:
    """Turns what a Recorder collected into a Draft, and a confirmed Draft into a Segment.

    Make it where the segment ends, with the `leaves` whose `.grad` it has assigned and the call's `results`.
    It keeps none of those alive.
    """

    def __init__(
        self,
        recorder: Recorder,
        leaves: Sequence[Any],
        results: Sequence[Any],
        stand_ins: Sequence[Any],
        then: LiveCall | None,
    ) -> None:
        self.recorder, self.then, self._returned = recorder, then, len(results)
        grads = [leaf.grad for leaf in leaves]
        tensors = list({id(y): y for y in (*results, *grads) if y is not None}.values())
        positions = {id(y): k for k, y in enumerate(tensors)}
        self._gradients = [(weakref.ref(x), positions.get(id(y))) for x, y in zip(leaves, grads, strict=True)]
        for y in tensors:
            if isinstance(y, Tensor):
                recorder.see(y._ref)
        self._outside = recorder.arguments | recorder.held
        self._results: dict[int, int] = {}  # the position of each label that the graph returns
        self._outputs: list[tuple[weakref.ref[torch.Tensor] | None, Output]] = []
        self._carried: dict[Output, int] = {}
        self._roots = self._roots_made() if then else {}
        given = {id(x): k for k, x in enumerate(stand_ins)}
        sharing = Counter([root_of(y._ref) for y in tensors if isinstance(y, Tensor)])
        sharing.update([root_of(y._ref) for y in grads if isinstance(y, Tensor)])  # they keep their views
        self._held = {root: k for k, root in enumerate(recorder.held)}
        try:
            for y in tensors:
                output = Output("given", given[id(y)]) if id(y) in given else self._output(y, sharing)
                self._outputs.append((weakref.ref(y), output))
            self._written = self._last_versions()
        except Unrepeatable as refusal:
            recorder.refuse(str(refusal))

    def _roots_made(self) -> dict[object, int]:
        """The label of the last version of each storage that the segment has made, and that is alive."""
        others = set(self._outside.values())
        for step in self.recorder.steps:
            for position, source, written in step.inferred.shared:
                if not written or step.inputs[source] in others:
                    others.add(step.outputs[position])
        return {x.storage: label for x, label in self.recorder.labels.items() if label not in others}

    def carry(self, memory: Any) -> int | None:
        """If this segment made that root or plain tensor, give it as an output, and return its position."""
        if isinstance(memory, Ref) and memory.operand.storage in self._roots:
            output = Output("graph", self._roots[memory.operand.storage])
        elif isinstance(memory, torch.Tensor) and self.recorder.plain.derived(memory):
            output = Output("plain", self.recorder.plain.slot(memory))
        else:
            return None
        if output not in self._carried:
            self._carried[output] = len(self._outputs)
            self._outputs.append((None, output))
        return self._carried[output]

    @property
    def held(self) -> list[Any]:
        """The roots and plain tensors that it takes from outside, other than the arguments."""
        return [*self.recorder.held, *self.recorder.plain.held.values()]

    @property
    def known(self) -> Iterable[Ref]:
        return [*self._outside, *self.recorder.refreshed]

    def _label(self, ref: Ref) -> int:
        if ref.operand not in self.recorder.labels:
            raise Unrepeatable(_UNTRACED)
        return self.recorder.labels[ref.operand]

    def _output(self, tensor: Any, sharing: Counter[Ref]) -> Output:
        """The source of an output of the graph is still its label."""
        recorder = self.recorder
        if not isinstance(tensor, Tensor):
            return Output("plain", recorder.plain.slot(tensor))
        base, views = tensor._ref, list[Any]()
        while base.parent is not None and base not in recorder.arguments:
            views.insert(0, (base.strategy, base.position))
            base = base.parent
        if base in recorder.arguments:
            return Output("argument", list(recorder.arguments).index(base), views)
        if base in self._held:
            return Output("held", self._held[base], views)
        if sharing[base] == 1 and _covers(tensor._ref, base):
            base, views = tensor._ref, []
        return Output("graph", self._label(base), views)

    def _last_versions(self) -> dict[int, int]:
        """The label of the last version of each input that is written, by the input's position."""
        recorder = self.recorder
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
        recorder = self.recorder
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
        self, steps: list[Any], inputs: list[int], written: dict[int, int], name: str, compile: bool
    ) -> tuple[InferredOp, dict[int, str]]:
        """Rewrite the graph, and make it one operator. Also return the causes of its collectives."""
        recorder = self.recorder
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
        param = SubGraphParam(name, program, tuple(written), compile)
        inferred = InferredOp(SubGraphOp.of(param, specs))
        inferred.weight = sum(call.inferred.weight for call in program.calls)
        return inferred, causes

    def _final_outputs(self, existed: Container[int]) -> tuple[list[Output], list[tuple[Any, int | None]]]:
        """The outputs and the gradients, without those of the leaves that the call itself made."""
        gradients = [(ref(), position) for ref, position in self._gradients if id(ref()) in existed]
        wanted = {*range(self._returned), *(position for _, position in gradients), *self._carried.values()}
        outputs = []
        for position, (ref, output) in enumerate(self._outputs):
            tensor = ref and ref()
            if position not in wanted:
                output = Output("same", None)
            elif tensor is not None and id(tensor) in existed:
                output = Output("same", tensor)
            elif output.kind == "graph":
                output = output._replace(source=self._results.setdefault(output.source, len(self._results)))
            outputs.append(output)
        return outputs, gradients

    def draft(self, existed: Container[int], link: Callable[[Any], Link | None]) -> Draft:
        """`existed` has the ids of the objects from outside. `link` names a held one that will differ."""
        recorder = self.recorder
        outputs, gradients = self._final_outputs(existed)
        steps, merged = self._uploads()
        fixed = {key: label for key, label in merged.items() if key in recorder.constants}
        firsts = {key: label for label, key in reversed(recorder.uploads.items())}
        varying = [key for key in merged if key not in fixed]
        uploads = [firsts[key] for key in varying]
        plain_program, slots = recorder.plain.finish(
            [y.source for y in outputs if y.kind == "plain"], uploads
        )
        plain_links = {slot: found for slot, x in plain_program.held.items() if (found := link(x))}
        for slot in plain_links:
            del plain_program.held[slot]
        return Draft(
            steps=steps,
            inputs=[*self._outside.values(), *fixed.values(), *(merged[key] for key in varying)],
            written=self._written,
            results=list(self._results),
            held=[link(root) or root for root in recorder.held],
            constants=[(recorder.constants[key], recorder.specs[label]) for key, label in fixed.items()],
            uploads=uploads,
            plain_program=plain_program,
            plain_links=plain_links,
            outputs=[Output("plain", slots[y.source]) if y.kind == "plain" else y for y in outputs],
            gradients=gradients,
            then=self.then,
        )

    def build(self, draft: Draft, number: int, outside: Iterable[Any], name: str, compile: bool) -> Segment:
        """The Segment that has this `number` in its call. `outside` are the tensors that the call reaches."""
        rt = self.recorder.rt
        steps, inputs = draft.steps, draft.inputs
        inferred, causes = (
            self._inferred(steps, inputs, draft.written, name, compile) if steps else (None, {})
        )
        versions, first = inferred.written if inferred else {}, len(self.recorder.arguments)
        written = [(k - first, output) for k, output in versions.items() if k >= first]
        targets = {draft.held[k] for k, _ in written}
        with rt.lock:
            constants = [data_movement.upload(rt, value, spec, None) for value, spec in draft.constants]
        return Segment(
            rt=rt,
            inferred=inferred,
            causes=causes,
            held=draft.held,
            held_specs=[(x.operand.spec, x.rebinds, None) for x in draft.held if isinstance(x, Ref)],
            written=written,
            constants=constants,
            uploads=draft.uploads,
            plain_program=draft.plain_program.fold(),
            plain_links=draft.plain_links,
            outputs=draft.outputs,
            returned=self._returned,
            gradients=draft.gradients,
            carried=[Link(number, position) for position in self._carried.values()],
            bumped=[x for x in outside if isinstance(x, Tensor) and root_of(x._ref) in targets],
            then=draft.then,
        )
