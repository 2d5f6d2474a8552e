"""The one form for a list of calls. Batches, captures, decompositions and fusions are all Programs."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from operator import itemgetter
from typing import Any

from dtorch_core._graph.graph import Handle, LogicalGraph, Node
from dtorch_core._layout.mesh import Device
from dtorch_core._operators.inferred import InferredOp
from dtorch_core._operators.operand import Operand

Slot = Any
"""A number, or in a batch's Program the operand's handle."""

Step = Any
"""A Node whose operands are slots, or None for an absent input; or a slot to free."""


@dataclass(frozen=True, eq=False)
class Program:
    """An immutable list of calls, collectives and frees on slots. Each slot is filled once.

    A runner starts with the `inputs` filled, takes the `steps` in turn, and returns the `results`. A slot is
    a number, or in a batch's Program an operand's handle. A step is a Node whose operands are slots, or a
    slot to free. A batch's Program runs only `once`.
    """

    steps: tuple[Step, ...]
    inputs: tuple[Slot, ...]
    results: tuple[Slot, ...]
    once: bool = False

    @classmethod
    def of(cls, nodes: Sequence[Node], inputs: Sequence[Hashable], results: Iterable[Hashable]) -> Program:
        """Number the operands of `nodes`, whatever names them: the inputs first, then each output.

        What is neither an input nor a result is freed after its last use.
        """
        names = [*inputs, *(y for node in nodes for y in node.outputs)]
        slots: dict[Hashable, Any] = {name: slot for slot, name in enumerate(names)} | {None: None}
        returned = tuple([slots[name] for name in results])
        needed, steps = {None, *range(len(inputs)), *returned}, list[Step]()
        for node in reversed(nodes):
            reads, makes = (tuple([slots[name] for name in each]) for each in (node.inputs, node.outputs))
            steps += [slot for slot in dict.fromkeys(reads + makes) if slot not in needed]
            steps.append(node._replace(inputs=reads, outputs=makes))
            needed.update(reads)
        return cls(tuple(reversed(steps)), tuple(range(len(inputs))), returned)

    @classmethod
    def of_batch(cls, entries: Sequence[Step]) -> Program:
        """The Program of entries that bring their own frees. Its inputs include what it only frees.

        It makes no object for each entry, which would set off Python's garbage collection.
        """
        nodes = [entry for entry in entries if type(entry) is Node]
        freed = {entry for entry in entries if type(entry) is not Node}
        made = set(chain.from_iterable(map(itemgetter(2), nodes)))
        used = freed.union(chain.from_iterable(map(itemgetter(1), nodes)))
        return cls(tuple(entries), tuple(used.difference(made, [None])), tuple(made - freed), once=True)

    @cached_property
    def calls(self) -> tuple[Step, ...]:
        """The steps without the frees."""
        return tuple([step for step in self.steps if type(step) is Node])

    @cached_property
    def inferred_ops(self) -> frozenset[InferredOp]:
        """The distinct InferredOps of its calls."""
        return frozenset([call[0] for call in self.calls])

    @cached_property
    def devices(self) -> frozenset[Device]:
        """The devices that have a part in it."""
        return frozenset[Device]().union(*{inferred.devices for inferred in self.inferred_ops})

    def frame(self, inputs: Iterable[Any]) -> dict[Slot, Any]:
        """A new table of slots for one run, with the inputs filled."""
        return {None: None} | dict(zip(self.inputs, inputs, strict=True))

    def run(self, slots: dict[Slot, Any]) -> Iterator[tuple[Step, list[Any]]]:
        """Yield each call with the values of its inputs, and do the frees. The caller fills the outputs."""
        for step in self.steps:
            if type(step) is not Node:
                slots.pop(step, None)
            else:
                yield step, list(map(slots.get, step.inputs))

    def graph(self, given: Mapping[Slot, Any] | None = None) -> tuple[LogicalGraph, dict[Any, Any]]:
        """The steps as a graph, and the handle of each slot. Slots that are not `given` one get a new one."""
        handles: dict[Any, Any] = {None: None}
        for inferred, reads, makes, _, _ in self.calls:
            for slot, spec in zip((*reads, *makes), (*inferred.inputs, *inferred.outputs), strict=True):
                if slot not in handles:
                    handles[slot] = Handle(Operand(spec))
                    handles[slot].inferred = inferred
        handles.update(given or {})
        handle = handles.__getitem__
        entries = [
            handle(step)
            if type(step) is not Node
            else step._replace(inputs=list(map(handle, step.inputs)), outputs=list(map(handle, step.outputs)))
            for step in self.steps
        ]
        return LogicalGraph(entries), handles


def storages(calls: Iterable[Step]) -> dict[int, int]:
    """For the slot of each view and each new version, the slot that first had its memory."""
    found: dict[int, int] = {}
    for call in calls:
        for position, source, _ in call.inferred.shared:
            found[call.outputs[position]] = found.get(call.inputs[source], call.inputs[source])
    return found


def written_storages(calls: Sequence[Step]) -> set[int]:
    """The slots whose memory the calls write, each named as in `storages`."""
    first = storages(calls)
    return {first.get(call.inputs[k], call.inputs[k]) for call in calls for k in call.inferred.written}
