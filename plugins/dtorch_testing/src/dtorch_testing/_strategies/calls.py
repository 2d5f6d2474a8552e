"""Calls of one operator: an example, the changes to it that the operator takes, and placements."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from hypothesis import strategies as st

import dtorch_core as dt
from dtorch_testing._call import Call, Printer
from dtorch_testing._checks.call import check_unplaced
from dtorch_testing._checks.one_device import Reference
from dtorch_testing._errors import ConformanceError, Fault, Refused, blame
from dtorch_testing._session import Target, as_call, check_device, examples_of, select_one
from dtorch_testing._strategies.changes import Change, Kind, Variations
from dtorch_testing._strategies.placements import MESH_SHAPES, anywhere, on_rows
from dtorch_testing._strategies.shapes import chance, pick
from dtorch_testing._strategies.tensors import seeds


@dataclass(repr=False)
class Drawn:
    """A call, and what drawing it found out by running it on one device.

    `outcome` is its Reference, or its Fault, or Refused if even the unchanged example is refused.
    """

    call: Call
    outcome: Reference | Fault | Refused
    tried: set[Kind] = field(default_factory=set)
    kept: set[Kind] = field(default_factory=set)
    refusal: str | None = None  # of the call with all the changes

    def __repr__(self) -> str:
        return repr(self.call)

    def _repr_pretty_(self, printer: Printer, cycle: bool) -> None:
        printer.text(repr(self))


def _attempt(call: Call) -> Drawn:
    try:
        return Drawn(call, check_unplaced(call))
    except (Fault, Refused) as outcome:
        return Drawn(call, outcome)


def _attempt_with(variations: Variations, changes: Sequence[Change], seed: int) -> Drawn:
    try:
        with blame("contract", "making a param with other values"):
            call = variations.apply(changes, seed)
    except (Fault, Refused) as outcome:
        return Drawn(variations.example, outcome)
    drawn = _attempt(call)
    drawn.kept = {change.kind for change in changes}
    if list(map(dt.TensorMeta.of, call.tensors)) == list(map(dt.TensorMeta.of, variations.example.tensors)):
        drawn.kept &= {"param", "values"}  # any other changed nothing
    return drawn


@st.composite
def varied(draw: st.DrawFn, variations: Variations, kinds: Collection[Kind] | None = None) -> Drawn:
    """The example with all the changes drawn, or if the operator refuses that, with those that it takes."""
    changes, seed = variations.draw(draw, kinds), draw(seeds)
    drawn = first = _attempt_with(variations, changes, seed)
    if isinstance(first.outcome, Refused):
        kept: list[Change] = []
        for change in changes if len(changes) > 1 else ():
            if not isinstance((attempt := _attempt_with(variations, [*kept, change], seed)).outcome, Refused):
                drawn, kept = attempt, [*kept, change]
            if isinstance(drawn.outcome, Fault):
                break
        drawn = drawn if kept else _attempt_with(variations, [], seed)
        drawn.refusal = str(first.outcome)
    drawn.tried = {change.kind for change in changes}
    return drawn


@st.composite
def _offered(draw: st.DrawFn, example: Call, strategies: Sequence[st.SearchStrategy[object]]) -> Drawn:
    """A call from a strategy of the hook `dtorch_test_strategies`."""
    pair, seed = draw(pick(draw, strategies)), draw(seeds)
    try:
        return _attempt(replace(as_call(example.operator, pair, example.device), seed=seed))
    except Fault as fault:
        return Drawn(example, fault)


@st.composite
def placed(
    draw: st.DrawFn, examples: Sequence[Variations], offered: Sequence[st.SearchStrategy[object]] = ()
) -> Drawn:
    """A call on a row for each mesh dim, or placed anywhere. It shrinks to one that is not placed."""
    if len(offered) > 0 and draw(st.booleans()):
        drawn = draw(_offered(examples[0].example, offered))
    else:
        drawn = draw(varied(examples[draw(_indices(len(examples)))]))
    if not isinstance(drawn.outcome, Reference) or not (mesh := pick(draw, [(), *MESH_SHAPES])):
        return drawn
    rows = drawn.outcome.operator.rows
    if len(rows) < 2 or draw(
        chance(2 if dt.OperatorFactory.default().decompositions(drawn.call.operator) else 4)
    ):
        return replace(drawn, call=draw(anywhere(drawn.call, mesh)))
    chosen = [pick(draw, [*rows[1:], rows[0]] if dim else rows[1:]) for dim in range(len(mesh))]
    return replace(drawn, call=draw(on_rows(drawn.call, mesh, chosen)))


def _indices(count: int) -> st.SearchStrategy[int]:
    """Evenly spread, which `st.integers` is only over a short range."""
    return st.integers(0, count - 1) if count <= 64 else seeds.map(lambda n: n % count)


def variations_of(examples: Sequence[Call]) -> list[Variations]:
    found: list[Variations] = []
    found += [Variations(example, found) for example in examples]
    return found


def calls(operator: Target, *, device: str = "cpu") -> st.SearchStrategy[Call]:
    """Calls of a registered operator, given as its class or `op_type`, that vary its examples.

    Calls that the operator rightly refuses are left out. Those that it fails on are not.
    """
    check_device(device)
    cls = select_one(operator)
    try:
        examples = examples_of(cls, device)
    except Fault as fault:
        raise ConformanceError(f"{cls.op_type}: {fault.problem}") from fault.__cause__
    if not examples:
        raise dt.InputError(f"{cls.op_type} has no examples to vary: define the classmethod examples()")
    drawn = placed(variations_of(examples), dt.OperatorFactory.default().test_strategies(cls))
    taken = drawn.filter(lambda each: not isinstance(each.outcome, Refused)).map(lambda each: each.call)
    return taken.map(
        lambda call: (
            call
            if call.placements is not None
            else replace(call, placements=[None if x is None else [dt.Replicate()] for x in call.inputs])
        )
    )
