"""Torch's dispatcher: spare dispatch keys, modes, and the layers that act before `__torch_dispatch__`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from types import CodeType
from typing import Any

import torch
from torch._functorch import pyfunctorch
from torch._library import simple_registry
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils import _device, _python_dispatch

from dtorch_core._compat.overloads import OpOverload, run_composite
from dtorch_core._interrupts import uninterrupted

_C: Any = torch._C

no_autocast: Any = _C._DisableAutocast
no_dispatch_modes: Any = _C._DisableTorchDispatch
RULES_FILE = simple_registry.__file__  # torch looks there before each call of a dispatch mode

# A dispatch key that torch reserves but does not use, above autograd and autocast. Only dt.Tensors carry
# it, so a kernel there sees `linear` before torch takes it apart, and costs plain tensors nothing.
_SPARE = "DeferredInit"
SPARE_KEYS = _C.DispatchKeySet(_C._dispatch_key_parse(_SPARE))
_kept_whole: dict[OpOverload, Callable[..., Any]] = {}
_intercepts: dict[OpOverload, Callable[..., Any]] = {}


@cache
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "IMPL")


_library("_").fallback(torch.library.fallthrough_kernel, _SPARE)


_grad_enabled, _needs_grad = torch.is_grad_enabled, _C._any_requires_grad
_autocast, _functorch = _C._is_any_autocast_enabled, _C._are_functorch_transforms_active
_dispatch_modes, function_modes = _C._len_torch_dispatch_stack, _C._len_torch_function_stack


def bypassable(args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Whether no layer of torch, such as autograd, autocast or a mode, acts on a call with these."""
    if _grad_enabled() and _needs_grad(*args, **kwargs):
        return False
    return not (
        forward_ad._current_level >= 0 or _autocast() or _functorch() or (_dispatch_modes() and _has_mode())
    )


def _has_mode() -> bool:
    """Whether some dispatch mode wants to see the calls on dt.Tensors."""
    modes = map(_C._get_dispatch_stack_at, range(_dispatch_modes()))
    return not all(isinstance(mode, DispatchMode) and mode.transparent for mode in modes)


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A `TorchDispatchMode` that is local to its thread, and does not import torch's compiler.

    A subclass sets `transparent` if it need not see the calls on dt.Tensors, which then keep their fast path.
    """

    transparent = False

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import the compiler

    # torch's own two also set flags of the whole process, which threads would restore in the wrong order.

    def __enter__(self) -> None:
        _C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *error: object) -> None:
        _C._pop_torch_dispatch_stack(None)


FunctionMode = TorchFunctionMode
dispatch_modes: Callable[[], int] = _dispatch_modes


def is_intercepted(besides: Sequence[object] = ()) -> bool:
    """Whether forward-mode AD, a transform such as vmap, a tracer or a mode wants to see each call."""
    if forward_ad._current_level >= 0 or _functorch() or _C._is_tracing():
        return True
    if not (_dispatch_modes() or function_modes()):
        return False
    modes = [*map(_C._get_dispatch_stack_at, range(_dispatch_modes()))]
    modes += map(_C._get_function_stack_at, range(function_modes()))
    return any(type(mode) is not _device.DeviceContext and mode not in besides for mode in modes)


def outside_transforms(function: Callable[..., Any], *args: object) -> Any:
    """Make a call on tensors that no transform of `torch.func` wraps, and which are constants to them."""
    if not _functorch():
        return function(*args)
    with pyfunctorch.temporarily_clear_interpreter_stack():
        return function(*args)


def default_devices() -> tuple[torch.device, ...]:
    """The devices set by `torch.set_default_device` and `with torch.device(...)`, which are modes too."""
    modes = map(_C._get_function_stack_at, range(function_modes()))
    return tuple([mode.device for mode in modes if type(mode) is _device.DeviceContext])


def autocast_state() -> Any:
    if not _autocast():
        return None
    return tuple([torch.is_autocast_enabled(on) and torch.get_autocast_dtype(on) for on in ("cpu", "cuda")])


def _serve_on_spare_key(op: OpOverload) -> None:
    """Register the kernel for what `keep_whole` and `intercept` have been told of `op`."""
    serve, function = _kept_whole.get(op), _intercepts.get(op)

    def proceed(*args: Any, **kwargs: Any) -> Any:
        with _C._ExcludeDispatchKeyGuard(SPARE_KEYS):
            return op(*args, **kwargs)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if serve and bypassable(args, kwargs):
            return serve(None, op, (), args, kwargs)
        if function is None:
            return op.redispatch(keys - SPARE_KEYS, *args, **kwargs)
        # A whole composite must come by again once autocast has cast its inputs.
        return function(partial(op.redispatch, keys - SPARE_KEYS) if serve else proceed, *args, **kwargs)

    _library(op.namespace).impl(op, kernel, _SPARE, with_keyset=True)


def keep_whole(op: OpOverload, serve: Callable[..., Any]) -> None:
    """Send calls of a composite `op` to `serve` in one piece, unless a layer of torch must see them first."""
    if op not in _kept_whole and op not in _intercepts:
        _kept_whole[op] = serve
        _serve_on_spare_key(op)


def intercept(op: OpOverload, function: Callable[..., Any], serve: Callable[..., Any] | None = None) -> None:
    """Send calls of `op` on dt.Tensors to `function(proceed, *args, **kwargs)` before autograd sees them.

    With `serve`, that gets the calls that `keep_whole` would give it.
    """
    _intercepts[op] = function
    if serve:
        _kept_whole[op] = serve
    _serve_on_spare_key(op)


def taking_apart(op: OpOverload) -> Callable[..., Any]:
    """What serves a call of a composite that no operator takes: its intercept, or torch's definition."""

    def run(*args: Any, **kwargs: Any) -> Any:
        return run_composite(op, args, kwargs)

    return partial(_intercepts[op], run) if op in _intercepts and op in _kept_whole else run


BACKWARD_WRAPPERS: list[CodeType] = []


def wrap_backward(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replace the function through which `backward` and `torch.autograd.grad` start autograd's engine."""
    names = vars(torch.autograd)
    names["_engine_run_backward"] = wrap(names["_engine_run_backward"])
    BACKWARD_WRAPPERS.append(names["_engine_run_backward"].__code__)


_DEFAULT_KEYS = _C.DispatchKeySet(_C.DispatchKey.BackendSelect) | _C.DispatchKeySet(
    _C.DispatchKey.ADInplaceOrView
)
_AUTOCAST_KEYS = _C.DispatchKeySet(_C.DispatchKey.AutocastCPU) | _C.DispatchKeySet(
    _C.DispatchKey.AutocastCUDA
)


class plain_torch(uninterrupted):
    """Run calls as a new thread would: free of modes, autocast, and the keys that dispatch switches off."""

    def __enter__(self) -> None:
        super().__enter__()  # or Ctrl-C could leave the thread so
        self._guards = _C._ForceDispatchKeyGuard(_DEFAULT_KEYS, _AUTOCAST_KEYS), _C.DisableTorchFunction()
        for guard in self._guards:
            guard.__enter__()
        self._grad = _grad_enabled()
        _C._set_grad_enabled(False)

    def __exit__(self, *error: Any) -> None:
        _C._set_grad_enabled(self._grad)
        for guard in reversed(self._guards):
            guard.__exit__(*error)
        super().__exit__(*error)


# Another key that torch leaves unused. Only some views in long chains carry it.
_MARK = "TESTING_ONLY_GenericWrapper"
_MARK_KEYS = _C.DispatchKeySet(_C._dispatch_key_parse(_MARK))
MARKED_KEYS = SPARE_KEYS | _MARK_KEYS
_VIEWS = """
    alias diagonal expand permute select.int slice.Tensor split.Tensor split_with_sizes squeeze squeeze.dim
    squeeze.dims t transpose.int unbind.int unfold unsqueeze view
"""


def intercept_marked_views(function: Callable[..., Any]) -> None:
    """As `intercept`, for the views of wrappers whose last argument was MARKED_KEYS."""

    def kernel(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        with _C._ExcludeDispatchKeyGuard(_MARK_KEYS):
            return function(op, *args, **kwargs)

    _library("_").fallback(torch.library.fallthrough_kernel, _MARK)
    for name, _, variant in (each.partition(".") for each in _VIEWS.split()):
        op = getattr(getattr(torch.ops.aten, name), variant or "default")
        _library("aten").impl(op, partial(kernel, op), _MARK)


_AUTOGRAD = _C.DispatchKey.AutogradFunctionality


def has_tangent(tensor: torch.Tensor) -> bool:
    """Whether it has a forward-mode tangent that autograd has not dealt with in an outer call."""
    if forward_ad._current_level < 0 or _C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD):
        return False
    return forward_ad.unpack_dual(tensor).tangent is not None
