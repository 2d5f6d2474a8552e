"""Calls that have been recorded but not yet handed to the workers."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dtorch_core._call_site import Site, describe_site
from dtorch_core._errors import PluginError
from dtorch_core._operators.inferred import InferredOp
from dtorch_core._operators.operand import Operand
from dtorch_core._operators.operator import Operator

_new = object.__new__


class Handle(weakref.ref[Operand]):
    """The key under which nodes and workers know an operand. It does not keep the operand alive.

    When the operand dies, its handle joins the graph's entries, which is the order to free its shards.
    """

    # The callback that does so is a C function: a `__del__` would swallow Ctrl-C.
    __slots__ = ("inferred", "watcher")
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    inferred: InferredOp
    """The operator that made the operand, which knows its devices."""

    watcher: weakref.ref[Operand]  # of a large operand: see EagerGraphExecutor.watch


class Node(NamedTuple):
    """One call of an operator in the graph.

    Attributes:
        inferred: The operator and its specs, shared by all calls that infer alike.
        inputs: The handle of each input, or None for an absent one.
        outputs: The handle of each of `inferred.outputs`.
        site: Where the user made the call. `location` gives it as text.
        payload: The Future to deliver to, if the operator has no output tensor. For an upload, each device's
            piece of the plain tensor. Otherwise None.
    """

    inferred: InferredOp
    inputs: Sequence[Handle | None]
    outputs: Sequence[Handle]
    site: Site
    payload: Any

    @property
    def operator(self) -> Operator:
        """The Operator that it calls."""
        return self.inferred.operator

    @property
    def location(self) -> str:
        """The user's file and line. It is also a valid `site`, and unlike that one it pickles."""
        return describe_site(self.site)


class LogicalGraph:
    """Nodes in program order, which is always a valid schedule. A rewrite edits its `entries`.

    Attributes:
        entries: Nodes, and Handles to free. A handle joins when its operand dies, after its last use. So an
            output whose handle does not follow may still be read later.
        complete: False if only a full batch cut the graph off here. A rewrite may then `hold` its end.
    """

    def __init__(self, entries: list[Node | Handle] | None = None, *, complete: bool = True) -> None:
        self.entries = [] if entries is None else entries
        self.append = self.entries.append
        self.complete = complete
        self.held: list[Node | Handle] = []

    def hold(self, start: int) -> None:
        """Leave the entries from `start` on to the next batch, except the frees that need not wait."""
        if self.complete:
            raise PluginError("a rewrite can hold nothing back from a complete graph")
        self.entries[start:], self.held = LogicalGraph(self.entries[start:] + self.held).split_idle()

    def split_idle(self) -> tuple[list[Node | Handle], list[Node | Handle]]:
        """Split the entries in two: the frees of operands that no node here touches, and the rest."""
        used = {handle for node in self.nodes for handle in (*node.inputs, *node.outputs)}
        return (
            [entry for entry in self.entries if type(entry) is Handle and entry not in used],
            [entry for entry in self.entries if type(entry) is not Handle or entry in used],
        )

    def add(
        self, inferred: InferredOp, inputs: Sequence[Operand | None], site: Site, payload: Any = None
    ) -> tuple[Node, list[Operand]]:
        """Link one more call into the graph, creating its outputs."""
        outputs, made, append = [], [], self.append
        # Inlined, since a captured step has an output for each tensor that it writes.
        for spec in inferred.outputs:
            output = _new(Operand)
            output.spec = spec
            output.handle = handle = Handle(output, append)
            handle.inferred = inferred
            outputs.append(output)
            made.append(handle)
        for position, source, writes in inferred.shared:
            base: Any = inputs[source]
            output = outputs[position]
            output._storage, output.version = base._storage or base.storage, base.version + writes
        node = Node(inferred, [None if x is None else x.handle for x in inputs], made, site, payload)
        append(node)
        return node, outputs

    @property
    def nodes(self) -> list[Node]:
        """The entries without the frees."""
        return [entry for entry in self.entries if isinstance(entry, Node)]

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)
