"""Putting FuseOps into a batch, in a form that can be repeated on another batch of the same structure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

from dtorch_core import extend

_new_tuple: Any = tuple.__new__


def operands(nodes: Sequence[extend.Node]) -> list[Any]:
    """The inputs and then the outputs of all these nodes."""
    return [*chain.from_iterable(map(itemgetter(1), nodes)), *chain.from_iterable(map(itemgetter(2), nodes))]


class Edit:
    """A change to a batch: it fuses the matches `found`, last first, and holds back nodes from `held` on."""

    def __init__(self, entries: list[Any], nodes: list[extend.Node], found: list[Any], held: int) -> None:
        places = [place for place, entry in enumerate(entries) if type(entry) is not extend.Handle]
        frees = {entry: place for place, entry in enumerate(entries) if type(entry) is extend.Handle}
        stream = operands(nodes)
        uses, index = Counter(stream), dict(zip(stream, range(len(stream)), strict=True))
        self._fused: list[tuple[int, extend.InferredOp, list[int]]] = []
        order: list[Any] = list(range(len(entries)))
        delayed = []
        for fusion, handles, seen in found:
            # An operand's one use as an output is not a read.
            needed = [
                k for k, reads in fusion.inner if uses[handles[k]] > reads + 1 or handles[k] not in frees
            ]
            inferred, slots, dropped = fusion.replacement(tuple(needed))
            for visit in dropped:
                order[places[seen[visit]]] = None
                for output in nodes[seen[visit]].outputs:
                    order[frees[output]] = None
            place, inputs = places[seen[0]], [handles[slot] for slot in slots]
            self._fused.append((place, inferred, [index[handle] for handle in inputs]))
            for handle in inputs:
                if frees.get(handle, place) < place:  # it is now read later than it was
                    order[frees[handle]] = None
                    delayed.append((place + 1, frees.pop(handle)))
        for place, free in delayed:
            order.insert(place, free)
        self._order = [place for place in order if place is not None]
        self._cut = self._order.index(places[held]) if held < len(nodes) else None

    def apply(self, graph: extend.LogicalGraph, stream: list[Any]) -> None:
        """Change a graph of this edit's structure. `stream` is what `operands` gives for its nodes."""
        entries: list[Any] = graph.entries
        for place, inferred, inputs in self._fused:
            _, _, outputs, site, _ = entries[place]
            entries[place] = _new_tuple(
                extend.Node, (inferred, [stream[k] for k in inputs], outputs, site, None)
            )
        entries[:] = [entries[place] for place in self._order]
        if self._cut is not None:
            graph.hold(self._cut)
