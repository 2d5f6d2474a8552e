"""Views and writes: keeping every alias of a storage at its newest version.

A tensor's Ref points at its current Operand. A view's Ref also knows its parent and the call that made it,
so a view that a write has outdated is simply made again. If that call had to redistribute the parent, the
view lives in a copy, and a write through it is carried back.
"""

from __future__ import annotations

from typing import Any

from dtorch_core._call_site import Site
from dtorch_core._errors import PlacementError
from dtorch_core._layout.transfer import transfers
from dtorch_core._operators.movement_ops import Assign, Touch, write_op
from dtorch_core._operators.operand import Operand
from dtorch_core._runtime.data_movement import convert, reduce
from dtorch_core._runtime.runtime import Runtime
from dtorch_core._runtime.strategy import CallStrategy, strategy_for
from dtorch_core._tracing.trace import strictness


class Ref:
    """The state that a tensor shares with its aliases: its current Operand, and how a view was made.

    The root is the Ref that owns the storage, and has no `parent`.
    """

    parent: Any = None
    writes = 0  # counted on the root
    recordings = 0  # of those writes, the ones by which a capture only outdated the views
    rebinds = 0  # counted on the root: how often a tensor in this storage was pointed elsewhere
    saved: Any = None  # of a root: see saving.py
    borrowers: tuple[Any, ...] = ()  # of a root: weak methods that copy its value before a write

    # Of a view only:
    root: Ref
    seen: int  # the root's writes when `operand` was made
    strategy: CallStrategy
    position: int
    copy: Operand | None = None
    above: Ref | None = None  # the nearest of its bases that has a copy
    depth = 0
    offset: int | None = None  # see addresses.py

    def __init__(self, operand: Operand) -> None:
        self.operand = operand


class Epoch:
    """A token that changes when any root gets another spec, a parent or a rebind. Captures guard on it."""

    current = object()


def new_epoch() -> None:
    Epoch.current = object()


def view_ref(parent: Ref, strategy: CallStrategy, position: int, operand: Operand) -> Ref:
    """The Ref of a view: output `position` of a call on `parent`."""
    ref = Ref(operand)
    ref.parent = parent
    ref.root = root = parent if parent.parent is None else parent.root
    ref.seen = root.writes
    ref.strategy = strategy
    ref.position = position
    ref.depth = parent.depth + 1
    if parent is not root:
        ref.above = parent if parent.copy is not None else parent.above
    return ref


class _Outgrown(Ref):
    """A former root whose storage has grown. Its views still name it, so it forwards their writes."""

    @property
    def writes(self) -> int:
        return self.root.writes

    @writes.setter
    def writes(self, count: int) -> None:
        self.root.writes = count


def root_of(ref: Ref) -> Ref:
    """The Ref that owns the storage."""
    while ref.parent is not None:
        ref = ref.root
    return ref


def outgrow(root: Ref, view: Ref) -> None:
    """Turn a root into `view`, which has its value and lies in a larger storage."""
    view.root.writes = view.seen = max(view.root.writes, root.writes) + 1
    vars(root).update(vars(view))
    root.__class__ = _Outgrown
    new_epoch()


def is_copied(ref: Ref) -> bool:
    """Whether a view lives in a redistributed copy of some base."""
    return ref.copy is not None or ref.above is not None


def _lies_in_root(ref: Ref) -> bool:
    """Whether a view's shards are in the memory that its root has now."""
    return not is_copied(ref) and ref.operand.storage is root_of(ref).operand.storage


def has_moved(ref: Ref) -> bool:
    """Whether a base of an outdated view now lies otherwise than when the view was made."""
    if _lies_in_root(ref):
        return False
    while ref.parent is not None and ref.parent.operand.spec in ref.strategy.given:
        ref = ref.parent
    return ref.parent is not None


def current(rt: Runtime, ref: Ref, site: Site) -> Operand:
    """The Ref's newest Operand. A view that a write has outdated is first made again from its base."""
    if rt.recorders and (recorder := rt.recorder()):
        recorder.see(ref)
    if ref.parent is not None and ref.seen != ref.root.writes:
        with rt.lock:
            if ref.depth > 1 and not rt.recorder() and _lies_in_root(ref):  # the views between can wait
                ref.operand, ref.seen = _touch(rt, ref.operand, root_of(ref).operand, site), ref.root.writes
            else:
                _make_again(rt, ref, site)
    return ref.operand


def _touch(rt: Runtime, operand: Operand, written: Operand, site: Site) -> Operand:
    return rt.emit(write_op(Touch, operand.spec, written.spec), (operand, written), site)[0]


def _make_again(rt: Runtime, ref: Ref, site: Site) -> None:
    stale, link = [], ref
    while link.parent is not None and link.seen != link.root.writes:
        stale.append(link)
        link = link.parent
    for link in reversed(stale):
        source, old = link.parent.operand, link.strategy
        specs = [spec and source.spec for spec in old.given]
        strategy = strategy_for(rt, type(old.operator), old.operator.param, specs, source.spec.mesh)
        strategy.enforce(rt)
        copy = None
        for spec in strategy.redistributions.values():
            source = copy = convert(
                rt, source, spec, site, f"refreshing a view made by {strategy.operator.describe()}"
            )
        assert strategy.inferred is not None
        operand = rt.emit(strategy.inferred, [source if spec else None for spec in specs], site)[
            link.position
        ]
        link.operand, link.copy, link.strategy, link.seen = operand, copy, strategy, link.root.writes
        link.above = link.parent if link.parent.copy is not None else link.parent.above


def settle(rt: Runtime, ref: Ref, site: Site, cause: str | None) -> bool:
    """Turn a Partial base into its reduced value, for a write that cannot be done on the parts."""
    root = root_of(ref)
    if not root.operand.spec.partial:
        return False
    root.operand = reduce(rt, root.operand, site, cause)
    root.writes += 1
    new_epoch()
    return True


def check_writable(ref: Ref, name: str) -> None:
    """Raise now if `commit` could not carry a write back to the base. Let the borrowers take their copies."""
    if (root := root_of(ref)).borrowers:
        borrowers, root.borrowers = root.borrowers, ()
        for copy_out in filter(None, [held() for held in borrowers]):
            copy_out(root)
    while ref.parent is not None:
        base = ref.parent.operand.spec
        if ref.copy is not None and base.meta.may_overlap:
            raise PlacementError(
                f"{name} writes through a view that redistributed an expanded or unfolded tensor, whose "
                "elements share memory. Write to that tensor's base, or clone() it first."
            )
        if (
            ref.copy is not None
            and strictness.get()
            and any(step.bytes for step in transfers(ref.copy.spec, base))
        ):
            raise PlacementError(
                f"{name} writes through a view of {base} that lies as {ref.copy.spec}. Carrying the write "
                "back would communicate, which dt.strict() forbids. Redistribute the base first."
            )
        ref = ref.above or ref.root


def assign(rt: Runtime, target: Operand, value: Operand, site: Site, cause: str) -> Operand:
    """Overwrite `target` with `value`, from any layout, and return its new version."""
    spec = value.spec.moved(target.spec.layout)
    value = convert(rt, value, spec, site, cause)
    return rt.emit(write_op(Assign, target.spec, spec), (target, value), site)[0]


def commit(rt: Runtime, ref: Ref, written: Operand, site: Site, cause: str) -> None:
    """Make `written` the value of an up-to-date `ref`, and give its root a new version.

    Each redistributed copy that the view lives in gets one too. Its other bases become outdated, except in a
    capture, which must see each.
    """
    root, stepwise = ref if ref.parent is None else ref.root, rt.recorder()
    root.writes += 1
    while ref.parent is not None:
        ref.operand, ref.seen = written, root.writes
        if ref.copy is None:
            ref = ref.parent if stepwise else ref.above or ref.root
            written = _touch(rt, ref.operand, written, site)
        else:
            ref.copy = _touch(rt, ref.copy, written, site)
            written, ref = assign(rt, ref.parent.operand, ref.copy, site, cause), ref.parent
    ref.operand = written
