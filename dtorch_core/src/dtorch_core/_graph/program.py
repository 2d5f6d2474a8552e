"""The one form for a list of calls. Batches, captures, decompositions and fusions are all Programs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any

from dtorch_core._graph.graph import LogicalGraph, Node
from dtorch_core._graph.operand import Handle, Operand
from dtorch_core._layout.mesh import Device

if TYPE_CHECKING:
    from dtorch_core._operators.plan import Plan

Step = Any
"""A Node whose operands are slot numbers, or None for an absent input; or the number of a slot to free."""

_new_tuple: Any = tuple.__new__  # a NamedTuple's own constructor is Python code


@dataclass(frozen=True, eq=False)
class Program:
    """Calls, collectives and frees, in order, on `size` numbered slots. Each slot is filled once.

    A runner starts with the `inputs` filled, takes the `steps` in turn, and returns the `results`.
    """

    steps: tuple[Step, ...]
    inputs: tuple[int, ...]
    results: tuple[int, ...]
    size: int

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
        return cls(tuple(reversed(steps)), tuple(range(len(inputs))), returned, len(names))

    @classmethod
    def of_batch(cls, entries: Iterable[Any]) -> tuple[Program, list[Hashable], list[Hashable]]:
        """The Program of entries that bring their own frees, and the names of its slots.

        The third item lists what is freed and was not made here. That includes operands which no call reads.
        """
        slots: dict[Any, Any] = defaultdict(count().__next__, {None: None})
        slot, steps, made, released = slots.__getitem__, list[Step](), dict[Any, None](), list[Hashable]()
        inner = set[int]()
        for entry in entries:
            if type(entry) is Node:
                plan, reads, makes, site, payload = entry
                reads, makes = tuple(map(slot, reads)), tuple(map(slot, makes))
                for each in makes:
                    made[each] = None
                steps.append(_new_tuple(Node, (plan, reads, makes, site, payload)))
                continue
            freed = slots.get(entry)
            if freed in made:
                inner.add(freed)
            else:
                released.append(entry)
            if freed is not None:
                steps.append(freed)
        names = list(slots)[1:]
        inputs, results = set(range(len(names))).difference(made), made.keys() - inner
        return cls(tuple(steps), tuple(inputs), tuple(results), len(names)), names, released

    @cached_property
    def calls(self) -> tuple[Step, ...]:
        """The steps without the frees."""
        return tuple([step for step in self.steps if type(step) is Node])

    @cached_property
    def plans(self) -> frozenset[Plan]:
        return frozenset([call[0] for call in self.calls])

    @cached_property
    def devices(self) -> frozenset[Device]:
        return frozenset[Device]().union(*{plan.devices for plan in self.plans})

    def frame(self, inputs: Iterable[Any]) -> dict[int | None, Any]:
        """The slots as a run starts."""
        return {None: None} | dict(zip(self.inputs, inputs, strict=True))

    def run(self, slots: dict[int | None, Any]) -> Iterator[tuple[Step, list[Any]]]:
        """Yield each call with the values of its inputs, and do the frees. The caller fills the outputs."""
        for step in self.steps:
            if type(step) is int:
                slots.pop(step, None)
            else:
                yield step, list(map(slots.get, step.inputs))

    def graph(self, given: Mapping[int, Any] | None = None) -> tuple[LogicalGraph, dict[Any, Any]]:
        """The steps as a graph, and the handle of each slot. Slots that are not `given` one get a new one."""
        handles: dict[Any, Any] = {None: None}
        for plan, reads, makes, _, _ in self.calls:
            for slot, spec in zip((*reads, *makes), (*plan.inputs, *plan.outputs), strict=True):
                if slot not in handles:
                    handles[slot] = Handle(Operand(spec))
                    handles[slot].plan = plan
        handles.update(given or {})
        handle = handles.__getitem__
        entries = [
            handle(step)
            if type(step) is int
            else step._replace(inputs=list(map(handle, step.inputs)), outputs=list(map(handle, step.outputs)))
            for step in self.steps
        ]
        return LogicalGraph(entries), handles


def storages(calls: Iterable[Step]) -> dict[int, int]:
    """For each view and each new version, the operand that first had its memory."""
    found: dict[int, int] = {}
    for call in calls:
        for position, source, _ in call.plan.shared:
            found[call.outputs[position]] = found.get(call.inputs[source], call.inputs[source])
    return found


def written_storages(calls: Sequence[Step]) -> set[int]:
    first = storages(calls)
    return {first.get(call.inputs[k], call.inputs[k]) for call in calls for k in call.plan.written}
