"""The calls whose Python runs at every replay: the `step` of an optimizer or of a scheduler.

They compute with Python numbers that change at each step, and keep counts. Running them is what leaves their
state, their hooks and their warnings as in a plain loop, whichever class they belong to.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple

import torch

from dtorch_core import _compat
from dtorch_core._capture.guards.training import STEPPERS


class LiveCall(NamedTuple):
    """A call of `function(owner)`, with the grad mode and the autocast state that it was made in."""

    function: Callable[[Any], object]
    owner: Any
    grad: bool
    autocast: Any

    @classmethod
    def starting_in(cls, frame: FrameType) -> LiveCall | None:
        """The live call whose frame this is, if it is one."""
        code = frame.f_code
        if code.co_name != "step" and code is not _compat.STEP_WRAPPER_CODE:
            return None
        given = arguments_in(frame)
        if not given or not issubclass(type(given[0]), STEPPERS):
            return None
        for function in _step_functions(type(given[0])):
            cells = zip(code.co_freevars, function.__closure__ or (), strict=False)
            if function.__code__ is code and all(frame.f_locals.get(k) is x.cell_contents for k, x in cells):
                return cls(function, given[0], torch.is_grad_enabled(), _compat.autocast_state())
        return None

    @property
    def name(self) -> str:
        return f"{type(self.owner).__name__}.step"

    def run(self) -> object:
        with ExitStack() as modes:
            modes.enter_context(torch.set_grad_enabled(self.grad))
            if self.autocast != _compat.autocast_state():
                for device, dtype in zip(("cpu", "cuda"), self.autocast or (None, None), strict=True):
                    modes.enter_context(torch.autocast(device, dtype or None, enabled=bool(dtype)))
            return self.function(self.owner)


def arguments_in(frame: FrameType) -> list[Any]:
    """The values of all arguments of a frame that has just started."""
    names, rest, keywords, values = inspect.getargvalues(frame)
    return [*map(values.get, names), *values.get(rest or "", ()), *values.get(keywords or "", {}).values()]


def _step_functions(kind: type) -> Iterator[Any]:
    for base in kind.__mro__:
        function = vars(base).get("step")
        while inspect.isfunction(function):
            yield function
            function = getattr(function, "__wrapped__", None)
