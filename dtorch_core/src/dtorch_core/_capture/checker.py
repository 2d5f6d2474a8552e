"""What a captured function does to tensors without reaching torch's dispatcher."""

from __future__ import annotations

from collections.abc import Callable, Container
from functools import partial
from types import FunctionType
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._call_site import current_site
from dtorch_core._capture.gradients import GradientLog
from dtorch_core._capture.guards.code_observer import unobserved
from dtorch_core._capture.guards.snapshot import same
from dtorch_core._capture.plain_calls import plain_key, read_error, tensors_in
from dtorch_core._capture.recorder import Recorder
from dtorch_core._capture.weak_map import WeakMap
from dtorch_core._tensor.tensor import Tensor

_SHARES_MEMORY = {torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.__dlpack__}
_READS = {torch.Tensor.tolist, torch.Tensor.__repr__, torch.Tensor.__format__, torch.Tensor.__reduce_ex__}
_READS_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor}
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
_ORDINARY = _PLAIN | {Tensor}
_GRAD: Any = torch.Tensor.grad
_GRAD_ACCESS = {_GRAD.__get__, _GRAD.__set__, _GRAD.__delete__}
_DATA: Any = torch.Tensor.data
_REQUIRES_GRAD: Any = torch.Tensor.requires_grad
_FLAGS = {_REQUIRES_GRAD.__get__, _compat.VERSION.__get__}
_HISTORY = {getattr(torch.Tensor, name).__get__ for name in ("grad_fn", "is_leaf")}
_HISTORY |= {
    torch.Tensor.register_hook,
    torch.Tensor.register_post_accumulate_grad_hook,
    torch.Tensor.retain_grad,
}
_SETS_FLAG = {_REQUIRES_GRAD.__set__, torch.Tensor.requires_grad_}

Readings = list[tuple[Callable[[], object], object]]
"""Ways to read what a tensor keeps outside its values and its `__dict__`, and what each gave."""


def still_hold(readings: Readings) -> bool:
    return all(same(read(), value) for read, value in readings)


class CallChecker(_compat.FunctionMode):
    """Checks each torch function that a recorded call makes, while it has a `recorder`.

    `arguments` has the tensor for each stand-in's id. It notes whether any call `uses_autograd`, whether the
    function `trains_arguments`, and the random `generators` that calls are given.
    """

    def __init__(self, gradients: GradientLog, arguments: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self.recorder: Recorder | None = None
        self._gradients, self._arguments = gradients, arguments
        self.uses_autograd = self.trains_arguments = False
        self.generators: list[torch.Generator] = []
        self._readings: WeakMap[torch.Tensor, dict[Any, object]] = WeakMap()

    def readings_of(self, outside: Container[int]) -> Readings:
        """The readings of the tensors with these ids."""
        kept = [(x, readings) for x, readings in self._readings.items() if id(x) in outside]
        return [(partial(read, x), value) for x, readings in kept for read, value in readings.items()]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, recorder = kwargs or {}, self.recorder
        if recorder is None:
            return function(*args, **kwargs)
        if args and id(args[0]) in self._arguments and (function in _GRAD_ACCESS or function in _HISTORY):
            return self._of_argument(recorder, function, *args, **kwargs)
        if function in _GRAD_ACCESS:
            return self._gradient(recorder, function, *args)
        if type(function) is FunctionType or _compat.dispatch_modes() > 1 or not _ORDINARY.issuperset(types):
            self._check(recorder, function, args, kwargs)
            return function(*args, **kwargs)
        # Only torch and the core run beneath it.
        return unobserved(self._checked_call, recorder, function, args, kwargs)

    def _checked_call(self, recorder: Recorder, function: Any, args: Any, kwargs: Any) -> Any:
        self._check(recorder, function, args, kwargs)
        return function(*args, **kwargs)

    def _check(self, recorder: Recorder, function: Any, args: Any, kwargs: Any) -> None:
        self.uses_autograd = self.uses_autograd or torch.is_grad_enabled()
        if function == _DATA.__set__ and recorder.plain.varies(args[0]) and not recorder.rt.is_busy():
            recorder.refuse("it changes the shape or storage of a tensor from outside")
        if kwargs.get("generator") not in (None, torch.default_generator):
            self.generators.append(kwargs["generator"])
        if function in _FLAGS or function in _SETS_FLAG:
            self._read(function if function in _FLAGS else _REQUIRES_GRAD.__get__, args[0])
        for x in (*args, *kwargs.values()):
            if type(x) in _PLAIN and not x.is_nested and not recorder.plain.knows(x):
                self._read(plain_key, x)  # the call may only ask for its shape, which no step would show
        read = []
        if function in _READS or function in _SHARES_MEMORY:
            read = [args[0]]
        elif function in _READS_LISTS:
            read = tensors_in([x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)])
        if read and (function in _SHARES_MEMORY or any(map(recorder.plain.varies, read))):
            raise read_error(current_site())

    def _of_argument(
        self, recorder: Recorder, function: Any, stand_in: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Ask the argument itself, since a stand-in has another history, and no gradient or hooks."""
        tensor = self._arguments[id(stand_in)]
        recorder.refuse("it uses the .grad, the history or the hooks of an argument that is no weight")
        self.trains_arguments |= tensor.requires_grad and tensor.is_leaf
        own = stand_in.requires_grad and not tensor.requires_grad
        return function(stand_in if own else tensor, *args, **kwargs)

    def _gradient(self, recorder: Recorder, access: Any, tensor: torch.Tensor, *value: Any) -> Any:
        """Get, set or delete `grad`."""
        if tensor.is_leaf:
            self._gradients.touch(tensor)
        elif access == _GRAD.__get__:
            return self._read(access, tensor)
        else:
            recorder.refuse("it replaces the .grad of a tensor that is no leaf")
        return access(tensor, *value)

    def _read(self, read: Any, tensor: torch.Tensor) -> object:
        value = read(tensor)
        self._readings.setdefault(tensor, {}).setdefault(read, value)
        return value
