"""One recorded call, ready to be replayed."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch

from dtorch_core import _compat
from dtorch_core._call_site import Site
from dtorch_core._capture.checker import Readings, still_hold
from dtorch_core._capture.guards.guard import Guard
from dtorch_core._capture.plain_calls import PlainProgram
from dtorch_core._capture.results import Build, forbid_backward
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


class Output(NamedTuple):
    """Where a tensor of the result comes from.

    `same` is the very object, from outside. `given` is the very argument. A `plain` one has a slot in the
    PlainProgram. The others are `views` of the argument, held root or graph output number `source`.
    """

    kind: Literal["same", "given", "plain", "argument", "held", "graph"]
    source: Any
    views: Sequence[tuple[CallStrategy, int]] = ()


def shares_written(arguments: Sequence[Ref], held: Sequence[Ref], written: Sequence[int]) -> bool:
    """Whether an input that is written lies in the storage of another. The graph takes them to be apart."""
    roots = [*map(aliasing.root_of, arguments)]
    if len(set(roots)) == len(roots) and set(roots).isdisjoint(held):
        return False
    roots += held
    return any(roots.count(roots[k]) > 1 for k in written)


@dataclass
class Recording:
    """A captured call, ready to replay as one operator.

    `inferred` takes the distributed arguments, the `held` roots, the `constants`, and the uploads.

    `held_specs` has each held root's spec and count of rebinds. The `written` ones come with the output
    that is their new version, and `bumped` are the tensors in them. If one of the `frozen` comes to require a
    gradient, so would the results.
    """

    rt: Runtime
    name: str
    inferred: InferredOp | None
    causes: dict[int, str]
    held: list[Ref]
    held_specs: list[tuple[Spec, int, None]]
    written: list[tuple[Ref, int]]
    constants: list[Operand]
    uploads: list[int]
    plain_program: PlainProgram
    guard: Guard
    outputs: list[Output]
    build: Build
    bumped: list[torch.Tensor]
    needs_grad: bool
    frozen: list[torch.Tensor]
    readings: Readings
    _epoch: object = None  # in which the `held_specs` last held
    _pauses: bool = False
    _replays: int = 0  # counted only if it `_pauses`

    def __post_init__(self) -> None:
        if self.inferred is not None:
            self.rt.executor.adopt(self.inferred)
            self._pauses = self.rt.executor.needs_pauses and self.inferred.mesh.device_type == "cuda"

    def holds(self) -> bool:
        """Whether all that it took from outside, other than values, is as it was."""
        if self.readings and not still_hold(self.readings):
            return False
        if self.frozen and _compat.any_requires_grad(*self.frozen):
            return False
        if (epoch := aliasing.Epoch.current) is not self._epoch:
            if [(root.operand.spec, root.rebinds, root.parent) for root in self.held] != self.held_specs:
                return False
            self._epoch = epoch
        return self.guard.change() is None

    def takes(self, tensors: Sequence[Any]) -> bool:
        arguments = [x._ref for x in tensors if type(x) is Tensor]
        if not arguments or self.inferred is None or not self.inferred.written:
            return True
        return not shares_written(arguments, self.held, list(self.inferred.written))

    def replay(self, tensors: Sequence[Any], site: Site) -> Any:
        if self._pauses:
            self._replays = count = self._replays + 1
            if count > 1 and (count.bit_count() == 1 or not count % _MOST_REPLAYS_BETWEEN_PAUSES):
                # CUDA refuses some calls, from any thread, while a device captures a graph.
                with self.rt.executor.pause():
                    result = self._replay(tensors, site)
                    self.rt.eager.catch_up()
                return result
        return self._replay(tensors, site)

    def _replay(self, tensors: Sequence[Any], site: Site) -> Any:
        rt, inferred = self.rt, self.inferred
        arguments = [x for x in tensors if type(x) is Tensor]
        uploaded: dict[int, Operand] = {}
        plains = self.plain_program.run([x for x in tensors if type(x) is not Tensor], uploaded, site)
        made: list[Ref] = []
        if inferred is not None:
            with rt.lock:
                inputs = [aliasing.current(rt, x._ref, site) for x in arguments]
                inputs += [root.operand for root in self.held]
                inputs += self.constants + [uploaded[label] for label in self.uploads]
                made = list(map(Ref, self._emit(inferred, arguments, inputs, site)))
        results = []
        for kind, source, views in self.outputs:
            if kind == "graph":
                results.append(wrap(rt, _viewed(made[source], views)))
            elif kind == "argument":
                results.append(wrap_view(rt, _viewed(arguments[source]._ref, views), arguments[source]))
            elif kind == "held":
                results.append(wrap(rt, _viewed(self.held[source], views)))
            else:
                results.append(source if kind == "same" else (tensors if kind == "given" else plains)[source])
        return self.result(results)

    def _emit(
        self, inferred: InferredOp, arguments: list[Tensor], inputs: list[Operand], site: Site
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
        for root, position in self.written:  # as `commit` does, for a root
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

    def result(self, tensors: list[Any]) -> Any:
        if self.needs_grad:
            forbid_backward(
                self.name, tensors, [k for k, y in enumerate(self.outputs) if y.kind not in ("same", "given")]
            )
        return self.build(tensors)


def _viewed(ref: Ref, views: Sequence[tuple[CallStrategy, int]]) -> Ref:
    """Apply a chain of views. Each starts out outdated, so it is made only if it is used."""
    for strategy, position in views:
        ref = aliasing.view_ref(ref, strategy, position, strategy.operator.outputs[position])
        ref.seen = -1
    return ref
