"""The rewrite that replaces composites with FuseOps.

A composite is fused whether or not its intermediate values are still needed: their calls then stay. So what
fires depends on the calls alone, and not on when the garbage collector frees something.
"""

from __future__ import annotations

import sys
from bisect import bisect_left
from itertools import count
from operator import itemgetter
from typing import Any, NamedTuple

from dtorch_core import extend
from dtorch_ops_fused._rewrites.edits import Edit, operands
from dtorch_ops_fused._rewrites.matcher import CachedSearch, Search, fit
from dtorch_ops_fused._rewrites.patterns import PATTERNS
from dtorch_ops_fused._rewrites.replacement import Fusion
from dtorch_ops_fused._rewrites.terms import heads, parts
from dtorch_ops_fused._rewrites.torch_calls import torch_call

SPAN = 32  # a composite's calls lie within this many nodes, with no write among them
_REMEMBERED = 8

_PARTS = parts(*(pattern.root for pattern in PATTERNS))
_ROOTS = [call for pattern in PATTERNS for call in heads(pattern.root)]
_DOMINANT = {overload for pattern in PATTERNS for overload in pattern.dominant}
_OVERLOADS = {call.overload for call in _PARTS + _ROOTS}


class _Role(NamedTuple):
    """What an InferredOp could be in a composite: an `inner` call, the `last`, or the `dominant` one.

    Batches with equal marks and wiring take the same Edit.
    """

    inner: bool
    last: bool
    dominant: bool
    mark: object


def _role(inferred: extend.InferredOp) -> _Role:
    role: _Role | None = inferred.memo.get(_Role)
    if role is None:
        call, inner, last = torch_call(inferred), False, False
        if call and call.name in _OVERLOADS and inferred.operator.outputs[0].dtype.is_floating_point:
            inner, last = (
                any(term.overload == call.name and fit(term, inferred) for term in terms)
                for terms in (_PARTS, _ROOTS)
            )
        dominant = call is not None and call.name in _DOMINANT and (inner or last)
        facts = len(inferred.inputs), len(inferred.outputs), inferred.written, inferred.long
        mark = inferred if inner or last else sys.intern(str(facts))
        role = inferred.memo[_Role] = _Role(inner, last, dominant, mark)
    return role


class _Prefix(NamedTuple):
    """The first calls of a composite, which the next batch may complete."""

    visits: set[int]
    outlasts_kernel: bool


def _first_fusion(search: Search) -> Fusion | None:
    fusions = (Fusion(pattern, match) for pattern in PATTERNS for match in search.matches(pattern.root))
    return next((fusion for fusion in fusions if fusion.is_sound), None)


def _prefix(search: Search) -> _Prefix | None:
    found = {part: match for part in _PARTS if (match := next(search.matches(part), None))}
    visits = {call.visit for match in found.values() for call in match.calls}
    return _Prefix(visits, any(part.outlasts_kernel for part in found)) if found else None


_fusions, _prefixes = CachedSearch(_first_fusion), CachedSearch(_prefix)


def fuse(graph: extend.LogicalGraph) -> None:
    """Fuse the composites of a batch, and hold back one that its end may have cut."""
    entries: list[Any] = graph.entries
    nodes = [entry for entry in entries if type(entry) is not extend.Handle]
    inferred_ops = list(map(itemgetter(0), nodes))
    roles = {inferred: _role(inferred) for inferred in dict.fromkeys(inferred_ops)}
    dominant = next((inferred for inferred, role in roles.items() if role.dominant), None)
    if dominant is None and (graph.complete or not any(role.inner for role in roles.values())):
        return
    if dominant is None:
        if edit := _make_edit(graph, nodes, roles):
            edit.apply(graph, operands(nodes))
        return
    # A model's steps differ only in calls that are no part of a composite. Seeing that takes loops in C.
    stream, marks = operands(nodes), {inferred: role.mark for inferred, role in roles.items()}
    frees = [entry if type(entry) is extend.Handle else None for entry in entries]
    first_seen = dict[Any, int]().setdefault
    structure = (
        graph.complete,
        list(map(marks.get, inferred_ops)),
        list(map(first_seen, stream + frees, count())),
    )
    known: list[tuple[object, Edit | None]] = dominant.memo.setdefault(Edit, [])
    entry = next((entry for entry in known if entry[0] == structure), None)
    if entry is None:
        entry = structure, _make_edit(graph, nodes, roles)
        known[:] = [entry, *known[: _REMEMBERED - 1]]
    if edit := entry[1]:
        edit.apply(graph, stream)


def _make_edit(
    graph: extend.LogicalGraph, nodes: list[extend.Node], roles: dict[extend.InferredOp, _Role]
) -> Edit | None:
    """The Edit for a batch, or None if there is nothing to fuse or hold back."""
    promising = any(role.dominant for role in roles.values())
    first = 0 if promising else max(0, len(nodes) - SPAN)
    inner = {inferred for inferred, role in roles.items() if role.inner}
    made = {y: at for at, node in enumerate(nodes[first:], first) if node[0] in inner for y in node[2]}
    writes = [-1, *(at for at, node in enumerate(nodes[first:], first) if node[0].written)]
    held = len(nodes) if graph.complete else _start_of_hold(nodes, made, writes[-1])

    found, claimed = [], set[int]()
    last = {inferred for inferred, role in roles.items() if role.last}
    for at in reversed([at for at, node in enumerate(nodes) if node[0] in last] if promising else []):
        if at not in claimed:
            floor = max(at - SPAN, writes[bisect_left(writes, at) - 1] + 1)
            fusion, handles, seen = _fusions.find(nodes, made, at, floor)
            if fusion is not None:
                members = [seen[visit] for visit in fusion.visits]
                claimed.update(members)
                if at < held or at < len(nodes) - 4 * SPAN:  # the second ends a chain of overlapping ones
                    found.append((fusion, handles, seen))
                else:
                    held = min([held, *members])
    return Edit(graph.entries, nodes, found, held) if found or held < len(nodes) else None


def _start_of_hold(nodes: list[extend.Node], made: dict[extend.Handle, int], last_write: int) -> int:
    """The first node of any composite that may go on in the next batch.

    A long kernel that is no part of one should start at once. So it ends the wait, except for a call that
    `outlasts_kernel`.
    """
    floor, start, long = max(len(nodes) - SPAN, last_write + 1), len(nodes), 0
    for at in reversed(range(floor, len(nodes))):
        if long > 1:
            break
        role = _role(nodes[at].inferred)
        prefix, _, seen = _prefixes.find(nodes, made, at, floor) if role.inner else (None, [], [])
        if prefix is None:
            ends_one = role.last and _fusions.find(nodes, made, at, floor)[0] is not None
            long += nodes[at].inferred.long and not ends_one
        elif prefix.outlasts_kernel or not long:
            start = min(start, *[seen[visit] for visit in prefix.visits])
    return start
