"""Giving a leaf's gradient the leaf's placements, with few collectives.

A sharded batch leaves a pending sum on each gradient. A parameter's sum waits beside `.grad`, where further
backward passes add to it, until its bucket is reduced. Reading any `.grad` first reduces all that wait.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache, wraps
from typing import Any

import torch
from torch.utils.hooks import unserializable_hook

from dtorch_core import _compat
from dtorch_core._call_site import Site, current_site
from dtorch_core._layout.spec import Spec
from dtorch_core._operators.bucket_ops import bucket_ops, roles
from dtorch_core._runtime import runtime as _runtime
from dtorch_core._tensor.aliasing import Ref, current, root_of
from dtorch_core._tensor.tensor import Tensor, as_gradient, wrap
from dtorch_core._tracing.trace import boundary_hooks

_BUCKET_BYTES = {"cpu": 4 << 20, "cuda": 32 << 20}  # on a device
_ALONE = 4  # a gradient of this fraction of a bucket gains less from company than packing it costs
_grad: Any = torch.Tensor.grad


class _Pass(threading.local):
    accumulates = False  # whether this thread is in a backward pass that adds to `.grad`
    depth = 0


_pass = _Pass()


def _local_bytes(spec: Spec) -> int:
    return max(spec.local_counts) * spec.meta.dtype.itemsize


def _is_small(spec: Spec) -> bool:
    return _local_bytes(spec) * _ALONE < _BUCKET_BYTES[spec.mesh.device_type]


@lru_cache(maxsize=2048)
def _waiting_spec(grad: Spec, target: Spec) -> Spec | None:
    """How a gradient waits, if it does: as `target`, but with the sums that cost little memory to put off."""
    mesh, layout = target.mesh, target.layout
    if grad.mesh != mesh:
        return None
    sums = {dim for dim in grad.layout.mesh_dims("sum") if mesh.shape[dim] > 1}
    if sums.issuperset(layout.stored) and _is_small(target.moved(whole := layout.gathered(mesh))):
        layout = whole
    kinds = tuple(["sum" if kind is None and dim in sums else kind for dim, kind in enumerate(layout.kinds)])
    return Spec.of(grad.meta.compact(), mesh, layout._replace(kinds=kinds)) if "sum" in kinds else None


class GradientPlacer:
    """The first gradient hook of each distributed leaf.

    It holds the leaf's attributes, since the leaf itself would make a cycle that delays freeing it.

    Attributes:
        sum: The pending sum that waits, if any.
        due: Whether it must be reduced before this backward pass ends.
        sent: Whether its collective has started, and the result is not in `.grad` yet.
        passes: The gradients that have come since `.grad` was read.
        expected: How many will have come by the next read, or 0 if that is not known yet.
    """

    sum: Any = None
    due = sent = False
    passes = expected = _last = _most = 0
    leaf: Callable[[], Any]
    target: Spec
    site: Site

    def __init__(self, attributes: dict[str, Any]) -> None:
        self._attributes = attributes
        unserializable_hook(self)

    def __call__(self, grad: torch.Tensor | None) -> torch.Tensor | None:
        if grad is None or grad.layout != torch.strided:
            return grad
        if self.sent:
            _catch_up(everything=False)
        like = self._attributes["_ref"].operand.spec
        if type(grad) is Tensor and grad._spec.partial and (leaf := self._accumulating_leaf()) is not None:
            target = Spec.of(replace(like.meta.compact(), dtype=grad.dtype), like.mesh, like.layout.reduced())
            if waiting := _waiting_spec(grad._spec, target):
                self._keep(
                    leaf, grad if grad._spec.layout == waiting.layout else grad._copy_to(waiting), target
                )
                return grad
        if self.sum is not None or self.sent:
            _catch_up()
        return as_gradient(grad, like)

    def _accumulating_leaf(self) -> Any:
        """The parameter, if nothing but its `.grad` is to see the gradient."""
        if not _pass.accumulates or torch.is_grad_enabled():
            return None
        node = _compat.running_node()
        leaf = getattr(node, "variable", None)
        if leaf is None or vars(leaf) is not self._attributes or not _compat.is_parameter(leaf):
            return None
        before, after = _compat.gradient_hooks(leaf)
        return None if len(before) > 1 or after or _compat.has_node_hooks(node) else leaf

    def _keep(self, leaf: Tensor, grad: Tensor, target: Spec) -> None:
        """Add a gradient to the sum that waits, and keep autograd from accumulating it."""

        def withhold(grads: object) -> tuple[None] | None:
            if threading.get_ident() != thread:  # all passes through a leaf share its node
                return None
            handle.remove()
            return (None,)

        rt, thread = _runtime.runtime(), threading.get_ident()
        with rt.lock:
            handle = _compat.running_node().register_prehook(withhold)
            if self.sum is not None and (self.sum._spec.layout, self.target) != (grad._spec.layout, target):
                reduce_waiting()
            if self.sum is None:  # the program may hold this tensor too, and write to it
                root_of(grad._ref).borrowers += (weakref.WeakMethod(self._copy_sum),)
            self.sum = grad if self.sum is None else self.sum + grad
            self.leaf, self.target, self.site = weakref.ref(leaf), target, current_site()
            recording = rt.recorder() is not None  # a replay could keep neither a count nor a sum
            self.passes += not recording
            # The program may hold the present `.grad`, and would not see a sum that waited.
            self.due = recording or _grad.__get__(leaf) is not None or self.passes == self.expected
            _buckets(rt).add(self)

    def _copy_sum(self, root: Ref) -> None:
        if self.sum is not None and root_of(self.sum._ref) is root:
            spec = self.sum._spec
            self.sum = self.sum._copy_to(Spec.of(spec.meta.compact(), spec.mesh, spec.layout))

    @property
    def awaits_more(self) -> bool:
        """Whether the last step had more passes than this one has had so far."""
        return self.passes < self._last

    def note_read(self) -> None:
        """Learn how many passes make a step, so that the last one's collectives can overlap with it.

        A wrong guess changes the order of a sum. So a short step at the end of an epoch teaches nothing.
        """
        self._most = max(self._most, self.passes)
        self.expected = self.passes if self.passes == self._last == self._most else 0
        self._last, self.passes = self.passes, 0


class _Buckets:
    """The sums that wait, in the order of their last gradients. It keeps no parameter's sum alive."""

    def __init__(self, rt: _runtime.Runtime) -> None:
        self.waiting: dict[weakref.ref[GradientPlacer], None] = {}
        self.deliver: Callable[[], None] | None = None  # ends the last collective that was started
        self._rt = rt
        self._open: dict[object, dict[weakref.ref[GradientPlacer], int]] = {}

    def add(self, placer: GradientPlacer) -> None:
        key = weakref.ref(placer)
        self.waiting.pop(key, None)
        self.waiting[key] = None
        # A sum that is larger than its shard may wait only until a bucket is full.
        if placer.due or placer.sum._spec.local_counts != placer.target.local_counts:
            self._pack(placer)

    def _pack(self, placer: GradientPlacer) -> None:
        source = placer.sum._spec
        if not _is_small(source):
            return self._reduce([placer])
        kind = source.mesh, source.meta.dtype, roles(source, placer.target)
        bucket = self._open.setdefault(kind, {})
        bucket[weakref.ref(placer)] = _local_bytes(source)
        if sum(bucket.values()) >= _BUCKET_BYTES[source.mesh.device_type]:
            self._reduce([held() for held in self._open.pop(kind)])

    def close(self, everything: bool) -> None:
        """Reduce the buckets that hold a sum that is due, or else all sums."""
        for held in list(self.waiting) if everything else ():
            if (placer := held()) is not None and placer.sum is not None:
                self._pack(placer)
        for kind, bucket in list(self._open.items()):
            placers = [held() for held in bucket]
            if everything or any(placer and placer.due for placer in placers):
                del self._open[kind]
                self._reduce(placers)
        self._finish()
        if everything:
            self.waiting.clear()

    def _reduce(self, found: list[GradientPlacer | None]) -> None:
        """Start a collective. Its result is not read until the next one has started, so compute goes on."""
        rt, placers = self._rt, [placer for placer in found if placer and placer.leaf() is not None]
        if not placers:
            return
        site, leaves = placers[0].site, [placer.leaf() for placer in placers]
        operands: Any = [current(rt, placer.sum._ref, site) for placer in placers]
        start, end = bucket_ops(tuple([x.spec for x in operands]), tuple([x.target for x in placers]))
        for placer in placers:
            placer.sent, placer.due, placer.sum = True, False, None  # in this order: see `_before_access`
            self.waiting.pop(weakref.ref(placer), None)
        for inferred in start:
            operands = rt.emit(inferred, operands, site)

        def deliver() -> None:
            results = rt.emit(end, operands, site) if end else operands
            with torch.inference_mode(False), torch.no_grad():
                for placer, leaf, result in zip(placers, leaves, results, strict=True):
                    if (earlier := _grad.__get__(leaf)) is None:
                        _grad.__set__(leaf, wrap(rt, Ref(result)))
                    else:
                        earlier.add_(wrap(rt, Ref(result)))
                    placer.sent = False

        self._finish()
        self.deliver = deliver

    def _finish(self) -> None:
        deliver, self.deliver = self.deliver, None
        if deliver:
            deliver()


def _buckets(rt: _runtime.Runtime) -> _Buckets:
    rt.gradients = buckets = rt.gradients or _Buckets(rt)
    return buckets


def reduce_waiting(everything: bool = True) -> None:
    """Bring every parameter's `.grad` up to date, or only those that are due."""
    if (
        (rt := _runtime.active) is not None
        and rt.gradients
        and (rt.gradients.waiting or rt.gradients.deliver)
    ):
        with rt.lock:
            rt.gradients.close(everything)


def _catch_up(everything: bool = True) -> None:
    """As `reduce_waiting`, once any other thread has ended the reduction that it is in."""
    if (rt := _runtime.active) is not None:
        with rt.lock:
            reduce_waiting(everything)


def _at_trace_boundary() -> None:
    """Keep a backward pass's collectives in the trace that it ran in, unless its step is known to go on."""
    if (rt := _runtime.active) is not None and rt.gradients and not _pass.depth:
        placers = filter(None, [held() for held in rt.gradients.waiting])
        if not all(placer.awaits_more for placer in placers):
            reduce_waiting()


def _before_access(leaf: Tensor) -> None:
    hooks, _ = _compat.gradient_hooks(leaf)
    if hooks and type(placer := next(iter(hooks.values()))) is GradientPlacer:
        if placer.sum is not None or placer.sent:  # one of them holds while another thread reduces it
            _catch_up()
        if placer.passes:
            placer.note_read()


def _get_grad(leaf: Tensor) -> Any:
    _before_access(leaf)
    return _grad.__get__(leaf)


def _set_grad(leaf: Tensor, value: torch.Tensor | None = None) -> None:
    _before_access(leaf)
    _grad.__set__(leaf, value)


def _closing_buckets(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run_backward)
    def run(*args: Any, **kwargs: Any) -> Any:
        outer = _pass.accumulates, _pass.depth
        try:
            _pass.accumulates, _pass.depth = kwargs.get("accumulate_grad", False), _pass.depth + 1
            return run_backward(*args, **kwargs)
        finally:
            _pass.accumulates, _pass.depth = outer
            if not _pass.depth:
                reduce_waiting(everything=False)

    return run


@cache
def install() -> None:
    _compat.wrap_backward(_closing_buckets)


Tensor._gradient_hook = GradientPlacer
Tensor.grad = property(_get_grad, _set_grad, _set_grad, "As in torch.")  # type: ignore[assignment]
setattr(Tensor, _compat.GRAD_ALIAS, Tensor.grad)
_runtime.start_hooks.append(install)
boundary_hooks.insert(0, _at_trace_boundary)
