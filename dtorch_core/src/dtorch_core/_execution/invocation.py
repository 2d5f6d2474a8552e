"""From the entries of a batch to the Programs that the devices run."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from dtorch_core._graph.graph import Node
from dtorch_core._graph.program import Program
from dtorch_core._graph.subgraph_op import SubGraphOp


class Invocation(NamedTuple):
    """A Program to run, with the handles under which a device keeps its inputs and results.

    The `released` handles are dropped as it starts. `runners` caches each device's runner for a Program that
    runs again, and is None if the core must run it.
    """

    program: Program
    inputs: Sequence[Hashable]
    results: Sequence[Hashable]
    released: Collection[Hashable]
    runners: dict[Any, Any] | None


def _of_entries(entries: Sequence[Any]) -> Invocation:
    program = Program.of_batch(entries)
    released = set(program.inputs).intersection([entry for entry in entries if type(entry) is not Node])
    return Invocation(program, program.inputs, program.results, released, {})


def invocations(entries: Sequence[Any]) -> Iterator[Invocation]:
    """Split a batch into Programs. A replayed capture brings its own, and the entries between make one."""
    start = 0
    for at, entry in enumerate(entries):
        if type(entry) is Node and type(operator := entry[0].operator) is SubGraphOp:
            if start < at:
                yield _of_entries(entries[start:at])
            runners = entry.inferred.kernels if operator.param.compile else None
            yield Invocation(operator.program, entry.inputs, entry.outputs, (), runners)
            start = at + 1
    if start < len(entries):
        yield _of_entries(entries[start:])
