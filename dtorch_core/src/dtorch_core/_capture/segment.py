"""The part of a recorded call between two live calls, which is replayed as one operator."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch

from dtorch_core._call_site import Site
from dtorch_core._capture.gradients import memory_of
from dtorch_core._capture.live_calls import LiveCall
from dtorch_core._capture.plain_calls import PlainProgram
from dtorch_core._layout.spec import Spec
from dtorch_core._operators.inferred import InferredOp
from dtorch_core._operators.operand import Operand
from dtorch_core._runtime.runtime import Runtime, note_costs
from dtorch_core._runtime.strategy import CallStrategy
from dtorch_core._tensor import aliasing
from dtorch_core._tensor.aliasing import Ref
from dtorch_core._tensor.tensor import Tensor, wrap, wrap_view
from dtorch_core._tracing.trace import note_fusions, open_traces

_MOST_REPLAYS_BETWEEN_PAUSES = 256
GRADIENTS = -1


class Link(NamedTuple):
    """Names an input that is another tensor at each replay, though it is no argument.

    It is an output of an earlier `segment`, or with GRADIENTS one of the gradients that the call finds.
    """

    segment: int
    position: int


class Output(NamedTuple):
    """Where a tensor that a segment gives comes from.

    `same` is the very object, from outside. `given` is the very argument. A `plain` one has a slot in the
    PlainProgram. The others are `views` of the argument, held root or graph output number `source`.
    """

    kind: Literal["same", "given", "plain", "argument", "held", "graph"]
    source: Any
    views: Sequence[tuple[CallStrategy, int]] = ()


def shares_written(arguments: Sequence[Ref], held: Sequence[object], written: Sequence[int]) -> bool:
    """Whether an input that is written lies in the storage of another. The graph takes them to be apart."""
    roots = [*map(aliasing.root_of, arguments), *held]
    if len(set(roots)) == len(roots):
        return False
    counts = Counter(roots)
    return any(counts[roots[k]] > 1 for k in written)


@dataclass
class Segment:
    """One operator, the calls on plain tensors that it needs, and the gradients that are assigned after it.

    `inferred` takes the distributed arguments, the `held` roots, the `constants`, and the uploads.
    `plain_links` fill slots of the `plain_program`.

    `held_specs` has the spec and count of rebinds of each held root that is no Link. `written` pairs a held
    root's position with the output that is its new version, and `bumped` are the tensors in those roots.

    The first `returned` of the `outputs` are the call's results. Each of the `gradients` is a leaf with an
    output's position, or None. Later segments take the `carried` ones, and need the `spent` links no more.
    """

    rt: Runtime
    inferred: InferredOp | None
    causes: dict[int, str]
    held: list[Any]
    held_specs: list[tuple[Spec, int, None]]
    written: list[tuple[int, int]]
    constants: list[Operand]
    uploads: list[int]
    plain_program: PlainProgram
    plain_links: dict[int, Link]
    outputs: list[Output]
    returned: int
    gradients: list[tuple[torch.Tensor, int | None]]
    carried: list[Link]
    bumped: list[torch.Tensor]
    then: LiveCall | None
    spent: Sequence[Link] = ()
    _epoch: object = None  # in which the `held_specs` last held
    _pauses: bool = False
    _replays: int = 0  # counted only if it `_pauses`

    def __post_init__(self) -> None:
        self.all_links = [x for x in self.held if type(x) is Link] + list(self.plain_links.values())
        if self.inferred is not None:
            self.rt.executor.adopt(self.inferred)
            self._pauses = self.rt.executor.needs_pauses and self.inferred.mesh.device_type == "cuda"

    def holds(self) -> bool:
        """Whether the held roots lie as they did."""
        if (epoch := aliasing.Epoch.current) is not self._epoch:
            roots = [root for root in self.held if type(root) is not Link]
            if [(root.operand.spec, root.rebinds, root.parent) for root in roots] != self.held_specs:
                return False
            self._epoch = epoch
        return True

    def _roots(self, linked: dict[Link, Any]) -> list[Any]:
        return [linked.get(x, x) for x in self.held] if self.all_links else self.held

    def takes(self, tensors: Sequence[Any], linked: dict[Link, Any]) -> bool:
        arguments = [x._ref for x in tensors if type(x) is Tensor]
        if not (arguments or linked) or self.inferred is None or not self.inferred.written:
            return True
        return not shares_written(arguments, self._roots(linked), list(self.inferred.written))

    def replay(self, tensors: Sequence[Any], linked: dict[Link, Any], site: Site) -> list[Any]:
        """Return the call's results, if this is its last segment. Update `linked` for the later ones."""
        if self._pauses:
            self._replays = count = self._replays + 1
            if count > 1 and (count.bit_count() == 1 or not count % _MOST_REPLAYS_BETWEEN_PAUSES):
                # CUDA refuses some calls, from any thread, while a device captures a graph.
                with self.rt.executor.pause():
                    result = self._replay(tensors, linked, site)
                    self.rt.eager.catch_up()
                return result
        return self._replay(tensors, linked, site)

    def _replay(self, tensors: Sequence[Any], linked: dict[Link, Any], site: Site) -> list[Any]:
        rt, inferred, held = self.rt, self.inferred, self._roots(linked)
        arguments = [x for x in tensors if type(x) is Tensor]
        given = dict(enumerate([x for x in tensors if type(x) is not Tensor]))
        given.update({slot: linked[link] for slot, link in self.plain_links.items()})
        for link in self.spent:
            del linked[link]
        for leaf, _ in self.gradients:  # so that the old ones are freed before the new ones are made
            leaf.grad = None
        uploaded: dict[int, Operand] = {}
        plains = self.plain_program.run(given, uploaded, site)
        made: list[Ref] = []
        if inferred is not None:
            with rt.lock:
                inputs = [aliasing.current(rt, x._ref, site) for x in arguments]
                inputs += [root.operand for root in held]
                inputs += self.constants + [uploaded[label] for label in self.uploads]
                made = list(map(Ref, self._emit(inferred, arguments, held, inputs, site)))
        results = []
        for kind, source, views in self.outputs:
            if kind == "graph":
                results.append(wrap(rt, _viewed(made[source], views)))
            elif kind == "argument":
                results.append(wrap_view(rt, _viewed(arguments[source]._ref, views), arguments[source]))
            elif kind == "held":
                results.append(wrap(rt, _viewed(held[source], views)))
            else:
                results.append(source if kind == "same" else (tensors if kind == "given" else plains)[source])
        for leaf, position in self.gradients:
            if position is not None:
                leaf.grad = results[position]
        for link in self.carried:
            linked[link] = memory_of(results[link.position])
        return results[: self.returned]

    def _emit(
        self,
        inferred: InferredOp,
        arguments: list[Tensor],
        held: list[Ref],
        inputs: list[Operand],
        site: Site,
    ) -> Sequence[Operand]:
        rt, operator = self.rt, inferred.operator
        if open_traces:
            self._note_inside(operator)
        if not inferred.written:
            return self._disowned(rt.emit(inferred, inputs, site))
        written = {k: x for k, x in enumerate(arguments) if k in inferred.written}
        for x in written.values():
            aliasing.check_writable(x._ref, operator.describe())
        outputs = self._disowned(rt.emit(inferred, inputs, site))
        for k, x in written.items():
            aliasing.commit(rt, x._ref, outputs[inferred.written[k]], site, operator.describe())
        for k, position in self.written:  # as `commit` does, for a root
            root = held[k]
            root.writes += 1
            root.operand = outputs[position]
        torch.autograd.graph.increment_version([*written.values(), *self.bumped])
        return outputs[: len(operator.outputs)]

    @cached_property
    def _bare_op(self) -> Any:
        return copy(self.inferred)  # a copy has no kernels

    def _disowned(self, outputs: Sequence[Operand]) -> Sequence[Operand]:
        """Detach the outputs' handles from the recording's runners, which they would keep alive."""
        inferred = self._bare_op
        for output in outputs:
            output.handle.inferred = inferred
        return outputs

    def _note_inside(self, operator: Any) -> None:
        for step in operator.steps:
            if step.inferred.slow_path:
                note_costs(
                    step.inferred, step.site, self.causes.get(step.outputs[0]) if step.outputs else None
                )
        note_fusions(operator.subgraph)


def _viewed(ref: Ref, views: Sequence[tuple[CallStrategy, int]]) -> Ref:
    """Apply a chain of views. Each starts out outdated, so it is made only if it is used."""
    for strategy, position in views:
        ref = aliasing.view_ref(ref, strategy, position, strategy.operator.outputs[position])
        ref.seen = -1
    return ref
