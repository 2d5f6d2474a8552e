"""Recording one call as segments, which its live calls separate."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._call_site import Site
from dtorch_core._capture.arguments import settings
from dtorch_core._capture.builder import SegmentBuilder
from dtorch_core._capture.checker import CallChecker
from dtorch_core._capture.gradients import GradientLog
from dtorch_core._capture.guards.code_observer import CodeObserver, unobserved
from dtorch_core._capture.guards.guard import Guard
from dtorch_core._capture.live_calls import LiveCall, arguments_in
from dtorch_core._capture.plain_calls import PlainMode
from dtorch_core._capture.recorder import Recorder
from dtorch_core._runtime.runtime import Runtime
from dtorch_core._tensor.gradients import reduce_waiting

# Activation checkpointing saves and restores the generators with these. They reach no dispatcher.
_GENERATOR_STATES: dict[CodeType, Callable[..., Any]] = {
    function.__code__: function
    for module in (torch, torch.cuda)
    for function in (module.get_rng_state, module.set_rng_state)
}


class CallRecorder:
    """Runs a function on `stand_ins` for its tensor arguments, and collects the `segments` of that call.

    `refusal` is the first reason found why it cannot be replayed.
    """

    def __init__(
        self,
        rt: Runtime,
        tensors: Sequence[torch.Tensor],
        site: Site,
        wrapper: CodeType,
        before: Guard | None,
        random: bool,
    ) -> None:
        """`wrapper` is the code of a captured function's call. `before` has the state at the start."""
        self._before, self._random = before, random
        reduce_waiting()  # or the sums of earlier backward passes would be reduced inside this call
        self.refusal: str | None = None
        self.segments: list[SegmentBuilder] = []
        self.gradients = GradientLog()
        self._rt, self._site, self._tensors = rt, site, tensors
        self._recorder = recorder = Recorder(rt, self.refuse, self._backward, random)
        self.stand_ins = [recorder.stand_in(x, site) for x in tensors]
        self.first_node = _compat.next_node_number()
        self.checker = CallChecker(self.gradients, dict(zip(map(id, self.stand_ins), tensors, strict=True)))
        self.observer = CodeObserver(
            [wrapper, CallChecker.__torch_function__.__code__, *_compat.BACKWARD_WRAPPERS],
            take_over=self._take_over,
        )
        self._mode, self._listening = PlainMode(), ExitStack()
        self._settings = settings(modes=False)

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        before = settings()
        torch.clear_autocast_cache()  # or a weight's cached cast would pass for a tensor from outside
        try:
            with self._mode, self.checker, self._listening:
                self._listen()
                result = self.observer.run(function, args, kwargs)
        finally:
            torch.clear_autocast_cache()
        if settings() != before:
            self.refuse("it changes one of torch's settings")
        return result

    def _listen(self) -> None:
        self.checker.recorder, self._mode.recorder = self._recorder, self._recorder.plain
        self._listening.enter_context(self._rt.recording(self._recorder))
        self._listening.enter_context(_compat.compiling())

    def end_segment(self, results: Sequence[torch.Tensor] = (), then: LiveCall | None = None) -> None:
        self._listening.close()
        self.checker.recorder = self._mode.recorder = None
        with _compat.plain_torch(), self._rt.lock:
            leaves = self.gradients.assigned()
            self.segments.append(SegmentBuilder(self._recorder, leaves, results, self.stand_ins, then))

    def _take_over(self, frame: FrameType) -> Callable[[Any], None] | None:
        """Deal with a frame that is not recorded as ordinary code. Return what is to get its result."""
        if function := _GENERATOR_STATES.get(frame.f_code):
            return partial(self._recorder.plain.note_call, function, arguments_in(frame))
        if (call := LiveCall.starting_in(frame)) is None:
            return None
        defaults = [*(call.function.__defaults__ or ()), *(call.function.__kwdefaults__ or {}).values()]
        if any(x is not None for x in [*arguments_in(frame)[1:], *defaults]):
            self.refuse(f"it calls {call.name} with an argument, such as a closure or a metric")
        intercepted = _compat.is_intercepted(besides=(self.checker, self._mode))
        if intercepted or settings(modes=False) != self._settings:
            self.refuse(f"it calls {call.name} under a mode or a setting of its own")
        change = self._before and self._before.change(settings=False)
        if change:  # even one that is undone afterwards
            self.refuse(f"it changes {change} before it calls {call.name}, which a replay would not")
        reduce_waiting()  # in a hook of a backward pass, some may still wait
        self.end_segment(then=call)
        return partial(self._resume, call)

    def _resume(self, call: LiveCall, result: object) -> None:
        if result is not None:
            self.refuse(f"{call.name} returns a value")
        self._recorder = Recorder(self._rt, self.refuse, self._backward, self._random)
        with _compat.plain_torch():
            if self.gradients.assigned():
                self.refuse(f"{call.name} replaces a tensor's .grad")
        for stand_in in self.stand_ins:
            self._recorder.take_argument(stand_in, self._site)
        self._listen()

    @contextmanager
    def _backward(self, outputs: Sequence[Any]) -> Iterator[None]:
        """Surrounds autograd's engine. Torch has put the checker aside, but hooks and Functions need it."""
        unobserved(self._before_backward, outputs)
        with self.checker:
            yield

    def _before_backward(self, outputs: Sequence[Any]) -> None:
        arguments = set(map(id, self._tensors))
        with _compat.plain_torch():
            for y in outputs:
                if isinstance(y, torch.Tensor) and y.is_leaf:
                    self.gradients.touch(y)
            for node in _compat.graph_behind(outputs):
                if (leaf := _compat.leaf_of(node)) is not None:
                    self.gradients.touch(leaf)
                    self.checker.trains_arguments |= id(leaf) in arguments
                    if _compat.has_node_hooks(node):
                        self.refuse("a leaf's accumulator has a hook. Put the hook on the tensor")
                elif _compat.node_number(node) < self.first_node:
                    self.refuse("its backward pass goes on into a graph that was made before the call")

    def close(self) -> None:
        """Break the cycles through the recorders, which would keep old gradients until a collection."""
        self.segments.clear()
        del self._recorder
