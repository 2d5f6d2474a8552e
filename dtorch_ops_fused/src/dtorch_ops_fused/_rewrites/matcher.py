"""Matching terms against the calls that lead up to a node.

A search is slow, but it learns of the graph only by asking which InferredOp made an operand, and whether two
operands are the same. Its questions stay on the node's InferredOp as a decision tree, so a repeat is a few
lookups.

Operands are known by their slot: the place in a list that gets the inputs and outputs of each node visited.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import dtorch_core as dt
from dtorch_core import extend
from dtorch_ops_fused._rewrites.terms import Call, Either, Input, Number, Term, heads
from dtorch_ops_fused._rewrites.torch_calls import torch_call

_MAX_ANSWERS = 32  # the InferredOps of a growing cache never come back


class VisitedNode(NamedTuple):
    """A node that a search has reached: its number in the order of visits, and its operands' slots."""

    visit: int
    inferred: extend.InferredOp
    inputs: range
    outputs: range


class Match(NamedTuple):
    """The nodes that a term matched.

    Attributes:
        calls: The nodes, in an order that can run.
        sources: For each input's slot, the name of an Input or the slot of the output that it reads.
        bound: The slot of each Input, and the value of each Number.
    """

    calls: tuple[VisitedNode, ...]
    sources: Mapping[int, int | str]
    bound: Mapping[str, Any]


class Fit(NamedTuple):
    """The terms that a call's tensors must still match, and the value of each Number."""

    tensors: list[tuple[Any, Any]]
    numbers: dict[str, float]


def fit(term: Call, inferred: extend.InferredOp) -> Fit | None:
    """Match a call's overload and constants against a term. Its tensors are left to the search."""
    call, tensors, numbers = torch_call(inferred), list[tuple[Any, Any]](), {}
    if call is None or call.name != term.overload:
        return None
    for name, value in call.arguments.items():
        wanted = term.arguments.get(name, call.defaults[name])
        if isinstance(wanted, Input | Call | Either):
            tensors.append((wanted, value))
        elif isinstance(wanted, list) and name in term.arguments:
            if len(wanted) != len(value):
                return None
            tensors += zip(wanted, value, strict=True)
        elif isinstance(wanted, Number):
            if type(value) not in (int, float) or not math.isfinite(value):
                return None
            numbers[wanted.name] = value
        elif not (wanted(value, inferred.operator) if callable(wanted) else value == wanted):
            return None
    return Fit(tensors, numbers) if all(isinstance(x, dt.Operand | None) for _, x in tensors) else None


class Search:
    """Matches terms backward from the node `at`.

    `made` gives the index in `nodes` of each operand's producer. Those before `floor` do not count.
    """

    def __init__(
        self, nodes: Sequence[extend.Node], made: Mapping[extend.Handle, int], at: int, floor: int
    ) -> None:
        self._nodes, self._made, self._floor = nodes, made, floor
        self._handles: list[Any] = []
        self._seen: list[VisitedNode] = []
        self._producers: dict[int, VisitedNode | None] = {}
        self.questions: dict[tuple[int, int | None], Any] = {}
        self.root = self._see(nodes[at])

    def _see(self, node: extend.Node) -> VisitedNode:
        start = len(self._handles)
        self._handles += [*node.inputs, *node.outputs]
        middle = start + len(node.inputs)
        self._seen.append(
            VisitedNode(
                len(self._seen), node.inferred, range(start, middle), range(middle, len(self._handles))
            )
        )
        return self._seen[-1]

    def _same(self, a: int, b: int) -> bool:
        return a == b or bool(self.questions.setdefault((a, b), self._handles[a] is self._handles[b]))

    def _producer(self, slot: int) -> VisitedNode | None:
        """The node that made a slot's operand. One that is reached along two ways is known by the first."""
        if slot not in self._producers:
            at = self._made.get(self._handles[slot], -1)
            self.questions[slot, None] = self._nodes[at].inferred if at >= self._floor else None
            found = self._see(self._nodes[at]) if at >= self._floor else None
            alike = [each for each in self._seen[1:] if found and each.inferred is found.inferred]
            self._producers[slot] = next(
                (x for x in alike if self._same(x.outputs[0], alike[-1].outputs[0])), None
            )
        return self._producers[slot]

    def matches(self, term: Term) -> Iterator[Match]:
        """Each way in which the node is the last call of a term."""
        for call in heads(term):
            yield from self._call(call, self.root, Match((), {}, {}))

    def _call(self, term: Call, found: VisitedNode, state: Match) -> Iterator[Match]:
        fitted = fit(term, found.inferred)
        if fitted is None:
            return
        tensors, state = fitted.tensors, state._replace(bound={**state.bound, **fitted.numbers})
        for done in self._all(tensors, found, state):
            yield done if found in done.calls else done._replace(calls=(*done.calls, found))

    def _all(self, tensors: list[tuple[Any, Any]], reader: VisitedNode, state: Match) -> Iterator[Match]:
        if not tensors:
            yield state
            return
        (term, operand), *rest = tensors
        slot = operand and reader.inputs[reader.inferred.operator.inputs.index(operand)]
        for further in self._tensor(term, operand, slot, state):
            yield from self._all(rest, reader, further)

    def _tensor(self, term: Term | None, operand: Any, slot: int, state: Match) -> Iterator[Match]:
        if isinstance(term, Either):
            for option in term.options:
                yield from self._tensor(option, operand, slot, state)
        elif term is None or operand is None:
            if term is operand:
                yield state
        elif isinstance(term, Input):
            if state.sources.get(slot, term.name) != term.name:
                return  # a call that two terms share, such as a cast, cannot read its operand under two names
            if (not term.where or term.where(operand)) and self._same(state.bound.get(term.name, slot), slot):
                yield Match(state.calls, {**state.sources, slot: term.name}, {term.name: slot, **state.bound})
        elif (found := self._producer(slot)) and term.output < len(found.outputs):
            source = found.outputs[term.output]
            if len(found.outputs) == 1 or self._same(source, slot):
                yield from self._call(term, found, state._replace(sources={**state.sources, slot: source}))


class CachedSearch:
    """Caches what `conclude` makes of a Search, which must depend on nothing else."""

    def __init__(self, conclude: Callable[[Search], Any]) -> None:
        self._conclude = conclude

    def find(
        self, nodes: Sequence[extend.Node], made: Mapping[Any, int], at: int, floor: int
    ) -> tuple[Any, list[Any], list[int]]:
        """The conclusion for a node, the operand in each slot, and the index of each node seen."""
        inferred, inputs, outputs, _, _ = nodes[at]
        step, handles, seen = inferred.memo.get(self, ...), [*inputs, *outputs], [at]
        while type(step) is tuple:
            slot, other, answers = step
            if other is not None:
                step = answers.get(handles[slot] is handles[other], ...)
            elif (index := made.get(handles[slot], -1)) < floor:
                step = answers.get(None, ...)
            else:
                producer, inputs, outputs, _, _ = nodes[index]
                step = answers.get(producer, ...)
                handles += inputs
                handles += outputs
                seen.append(index)
        if step is not ...:
            return step, handles, seen
        search = Search(nodes, made, at, floor)
        conclusion, branches, key = self._conclude(search), inferred.memo, self
        for question, answer in search.questions.items():
            branches, key = branches.setdefault(key, (*question, {}))[2], answer
            if len(branches) > _MAX_ANSWERS:
                branches.clear()
        branches[key] = conclusion
        return self.find(nodes, made, at, floor)
