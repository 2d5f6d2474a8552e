"""One recorded call, ready to be replayed."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from operator import is_
from typing import Any

import torch

from dtorch_core._call_site import Site
from dtorch_core._capture.checker import Readings, still_hold
from dtorch_core._capture.gradients import gradient_layouts, memory_of
from dtorch_core._capture.guards.guard import Guard
from dtorch_core._capture.live_calls import LiveCall
from dtorch_core._capture.results import Build, forbid_backward
from dtorch_core._capture.segment import GRADIENTS, Link, Segment
from dtorch_core._errors import CaptureError
from dtorch_core._tensor.tensor import Tensor


@dataclass
class Recording:
    """A captured call: its segments, each with the live call that follows it, and what must hold for them.

    `leaves` are the tensors whose `.grad` it uses, and `gradients` how those lay at the start. The results
    at the positions `differentiable` would have had a gradient history.
    """

    name: str
    segments: list[Segment]
    guard: Guard
    readings: Readings
    leaves: list[torch.Tensor]
    gradients: list[object]
    build: Build
    differentiable: list[int]

    def holds(self) -> bool:
        """Whether all that it took from outside, other than values, is as it was."""
        if self.leaves and gradient_layouts(self.leaves) != self.gradients:
            return False
        return self._holds_from(0)

    def _holds_from(self, start: int) -> bool:
        if self.readings and not still_hold(self.readings):
            return False
        return all(map(Segment.holds, self.segments[start:])) and self.guard.change() is None

    def _initial_gradients(self) -> dict[Link, Any]:
        wanted = {link for segment in self.segments for link in segment.all_links} if self.leaves else ()
        grads = [leaf.grad for leaf in self.leaves if wanted and leaf.grad is not None]
        return {Link(GRADIENTS, k): memory_of(x) for k, x in enumerate(grads) if (GRADIENTS, k) in wanted}

    def takes(self, tensors: Sequence[Any]) -> bool:
        linked = self._initial_gradients()
        return all(segment.takes(tensors, linked) for segment in self.segments)

    def replay(self, tensors: Sequence[Any], site: Site) -> Any:
        linked = self._initial_gradients()
        for position, segment in enumerate(self.segments):
            results = segment.replay(tensors, linked, site)
            if segment.then:
                self._run_live(segment.then, position + 1, linked)
        if self.differentiable:
            forbid_backward(self.name, results, self.differentiable)
        return self.build(results)

    def _gradient_state(self, needed: Container[int]) -> list[object]:
        """The gradients, and how the memory lies of those whose roots have these ids."""
        grads = [leaf.grad for leaf in self.leaves]
        roots = [memory_of(x) for x in grads if isinstance(x, Tensor)]
        return [*grads, *(x for root in roots if id(root) in needed for x in (root, root.operand.spec))]

    def _run_live(self, call: LiveCall, following: int, linked: dict[Link, Any]) -> None:
        needed = set(map(id, linked.values()))
        before = self._gradient_state(needed)
        returned = call.run()
        after = self._gradient_state(needed)
        kept = len(after) == len(before) and all(map(is_, before, after))
        if returned is not None or not kept or not self._holds_from(following):
            raise CaptureError(
                f"{call.name} has changed {self.guard.change() or 'a tensor, a gradient or its result'} "
                f"in a replay of {self.name}, which it did not when that was recorded. The rest of the call "
                f"has not run. Call {call.name} outside dt.capture."
            )
