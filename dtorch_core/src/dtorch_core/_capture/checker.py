"""What a captured function does to tensors without reaching torch's dispatcher."""

from __future__ import annotations

from collections.abc import Callable, Container
from functools import partial
from types import FunctionType
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._call_site import current_site, describe_site
from dtorch_core._capture.autograd_flags import AutogradFlags
from dtorch_core._capture.guards.code_observer import unobserved
from dtorch_core._capture.guards.snapshot import same
from dtorch_core._capture.plain_calls import plain_key, read_error, tensors_in
from dtorch_core._capture.recorder import Recorder
from dtorch_core._errors import CaptureError
from dtorch_core._tensor.tensor import Tensor

_SHARES_MEMORY = {torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.__dlpack__}
_READS = {torch.Tensor.tolist, torch.Tensor.__repr__, torch.Tensor.__format__, torch.Tensor.__reduce_ex__}
_READS_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor}
_BACKWARD = {torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
_ORDINARY = _PLAIN | {Tensor}
_GRAD: Any = torch.Tensor.grad
_GRAD_ACCESS = {_GRAD.__get__, _GRAD.__set__, _GRAD.__delete__}
_DATA: Any = torch.Tensor.data
_REQUIRES_GRAD: Any = torch.Tensor.requires_grad
_FLAGS = {_REQUIRES_GRAD.__get__, _compat.VERSION.__get__}
_HISTORY = {getattr(torch.Tensor, name).__get__ for name in ("requires_grad", "grad_fn", "is_leaf")}
_SETS_FLAG = {_REQUIRES_GRAD.__set__, torch.Tensor.requires_grad_}

Readings = list[tuple[Callable[[], object], object]]
"""Ways to read what a tensor keeps outside its values and its `__dict__`, and what each gave."""


def still_hold(readings: Readings) -> bool:
    return all(same(read(), value) for read, value in readings)


class CallChecker(_compat.FunctionMode):
    """Checks each torch function that a recorded call makes. `arguments` pairs stand-ins with tensors.

    It keeps autograd out of each call, and leaves the grad mode as the function would find it. It notes
    whether any tensor in use requires a gradient, and the random `generators` that calls are given.
    """

    def __init__(self, recorder: Recorder, arguments: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        super().__init__()
        self._recorder, self._arguments = recorder, {id(stand_in): x for stand_in, x in arguments}
        self._flags = AutogradFlags()
        for stand_in, x in arguments:
            if x.requires_grad:
                self._flags.track(stand_in)
        self.needs_grad = False
        self.generators: list[torch.Generator] = []
        self._readings: dict[tuple[int, Any], tuple[torch.Tensor, object]] = {}

    def readings_of(self, outside: Container[int]) -> Readings:
        """The readings of the tensors with these ids, and the shapes of the plain tensors in use."""
        found, self._readings = self._readings, {}
        kept = {key: reading for key, reading in found.items() if key[0] in outside}
        kept |= {(id(x), plain_key): (x, plain_key(x)) for x in self._recorder.plain.held.values()}
        return [(partial(read, x), value) for (_, read), (x, value) in kept.items()]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _GRAD_ACCESS:
            return self._gradient(function, *args)
        if function in _HISTORY and self._flags.tracks(args[0]):
            return self._history(function, args[0])
        if type(function) is FunctionType or _compat.dispatch_modes() > 1 or not _ORDINARY.issuperset(types):
            self._check(function, args, kwargs)
            return self._flags.call(function, args, kwargs)
        # Only torch and the core run beneath it.
        return unobserved(self._checked_call, function, args, kwargs)

    def _checked_call(self, function: Any, args: Any, kwargs: Any) -> Any:
        self._check(function, args, kwargs)
        return self._flags.call(function, args, kwargs)

    def _check(self, function: Any, args: Any, kwargs: Any) -> None:
        recorder = self._recorder
        self.needs_grad = self.needs_grad or _compat.any_requires_grad(*args, **kwargs)
        if function in _BACKWARD:
            raise CaptureError(
                f"gradients are computed at {describe_site(current_site())}, inside dt.capture, "
                "which records none. Run the backward pass uncaptured."
            )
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

    def _gradient(self, access: Any, tensor: torch.Tensor, *value: Any) -> Any:
        """Get, set or delete `grad`. A stand-in has none of its own."""
        if id(tensor) in self._arguments:
            self._recorder.refuse("it uses an argument's .grad. Pass the gradient as an argument")
            return access(self._arguments[id(tensor)], *value)
        if access != _GRAD.__get__:
            self._recorder.refuse("it replaces a tensor's .grad. Write into it, with zero_ for example")
            return access(tensor, *value)
        return self._read(access, tensor)

    def _history(self, read: Any, tensor: torch.Tensor) -> object:
        """Answer for a tensor that would require a gradient, but has no flag or history here."""
        if read == _REQUIRES_GRAD.__get__:
            return True
        if id(tensor) not in self._arguments:
            raise CaptureError(
                f"a tensor's gradient history is read at {describe_site(current_site())}, inside dt.capture, "
                "which records none. Call the function uncaptured, or under torch.no_grad()."
            )
        self._recorder.refuse("it reads an argument's gradient history")
        return read(self._arguments[id(tensor)])

    def _read(self, read: Any, tensor: torch.Tensor) -> object:
        value = read(tensor)
        self._readings.setdefault((id(tensor), read), (tensor, value))
        return value
