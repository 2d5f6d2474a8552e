"""Every private name of torch, and every detail of CPython, that the core uses."""

from __future__ import annotations

import ctypes
import gc
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch._library import simple_registry
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils import _device, _python_dispatch, _pytree

from dtorch_core._interrupts import uninterrupted

_C: Any = torch._C

OpOverload = torch._ops.OpOverload
LOCAL_SCALAR_DENSE = torch.ops.aten._local_scalar_dense.default
CONJ_VIEW = torch.ops.aten._conj.default
NEG_VIEW = torch.ops.aten._neg_view.default
CAN_SHARE_DATA = torch.ops.aten._has_compatible_shallow_copy_type.default
PAD_PACKED_SEQUENCE = torch.ops.aten._pad_packed_sequence.default
VALUES_ONLY: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.linalg_svdvals.default: lambda x, **rest: torch._linalg_svd(x, False, False, **rest)[1],
    torch.ops.aten.linalg_eigvalsh.default: lambda x, UPLO="L": torch._linalg_eigh(x, UPLO, False)[0],
    torch.ops.aten.linalg_eigvals.default: torch.ops.aten._linalg_eigvals.default,
}
PARAMETER_FLAG = "_is_param"
no_autocast: Any = _C._DisableAutocast
make_wrapper: Any = torch.Tensor._make_wrapper_subclass
forbid_data_ptr: Callable[[torch.Tensor], None] = _C._set_throw_on_mutable_data_ptr
disabled_torch_function = _C._disabled_torch_function_impl
get_data: Callable[[torch.Tensor], torch.Tensor] = _C.TensorBase.data.__get__
set_data: Callable[[torch.Tensor, torch.Tensor], None] = _C.TensorBase.data.__set__

# A dispatch key that torch reserves but does not use, above autograd and autocast. Only dt.Tensors carry
# it, so a kernel there sees `linear` before torch takes it apart, and costs plain tensors nothing.
_SPARE = "DeferredInit"
_SPARE_KEYS = _C.DispatchKeySet(_C._dispatch_key_parse(_SPARE))
_libraries = {name: torch.library.Library(name, "IMPL") for name in ("_", "aten")}
_libraries["_"].fallback(torch.library.fallthrough_kernel, _SPARE)
_kept_whole: set[Any] = set()


def wrapper_args(
    shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Any:
    """The arguments of `make_wrapper` after the class. Positional ones parse faster than keywords."""
    return shape, stride, 0, None, dtype, torch.strided, device, False, False, None, False, False, _SPARE_KEYS


def set_flags(wrapper: torch.Tensor, conj: bool, neg: bool) -> None:
    _C._set_conj(wrapper, conj)
    _C._set_neg(wrapper, neg)


def set_offset(wrapper: torch.Tensor, offset: int) -> None:
    """Change the storage offset that torch's C++ code sees."""
    if _C.TensorBase.storage_offset(wrapper) == offset:
        return
    shape, stride, _, *rest = wrapper_args(wrapper.shape, wrapper.stride(), wrapper.dtype, wrapper.device)
    with torch.inference_mode(wrapper.is_inference()):
        moved = make_wrapper(type(wrapper), shape, stride, offset, *rest)
    forbid_data_ptr(moved)
    set_flags(moved, wrapper.is_conj(), wrapper.is_neg())
    moved.__dict__.update(wrapper.__dict__)
    set_data(wrapper, moved)


def schema(op: Any) -> Any:
    return op._schema


def overload_of(op: Any) -> Any:
    """The overload behind what `torch.library.custom_op` returns, or a packet's default one."""
    if isinstance(op, torch._ops.OpOverloadPacket):
        return op.default if "default" in op.overloads() else op
    return getattr(op, "_opoverload", op)


def is_composite(op: Any) -> bool:
    """Whether torch defines `op` only in terms of other operators."""
    return bool(_C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"))


def run_composite(op: Any, args: Any, kwargs: Any) -> Any:
    """Run torch's own C++ definition, not a Python one that the compiler may have registered over it."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


_grad_enabled, _needs_grad = torch.is_grad_enabled, _C._any_requires_grad
_autocast, _functorch = _C._is_any_autocast_enabled, _C._are_functorch_transforms_active
_dispatch_modes, function_modes = _C._len_torch_dispatch_stack, _C._len_torch_function_stack


def bypassable(args: Any, kwargs: Any) -> bool:
    """Whether no layer of torch, such as autograd, autocast or a mode, would act on a call with these."""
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
    transparent = False

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or the first call would import the compiler."""
        return False

    # torch's own two also set flags of the whole process, which threads would restore in the wrong order.

    def __enter__(self) -> None:
        _C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *error: object) -> None:
        _C._pop_torch_dispatch_stack(None)


FunctionMode = TorchFunctionMode
dispatch_modes: Callable[[], int] = _dispatch_modes
any_requires_grad: Callable[..., bool] = _needs_grad
flatten: Callable[..., tuple[Any, Any]] = _pytree.tree_flatten


def is_container(kind: type) -> bool:
    """Whether `flatten` may open a value of this type."""
    return kind in _pytree.SUPPORTED_NODES or issubclass(kind, tuple)


# `_is_compiling` runs with the globals of torch.compiler, so these two names are looked up there.
_is_compiling_flag = False
_dtorch_recording_threads: list[int] = vars(torch.compiler).setdefault("_dtorch_recording_threads", [])
_IS_COMPILING = torch.compiler.is_compiling
_TORCHS_IS_COMPILING = _IS_COMPILING.__code__
_compiling_lock = threading.Lock()


def _is_compiling() -> bool:
    import inspect
    import threading

    frame = inspect.currentframe()
    for _ in range(2):
        frame = frame.f_back if frame else None
        # This class of transformers and of kernels would turn into a global, which all threads would share.
        if frame and frame.f_code.co_qualname.startswith("CompileableContextVar."):
            return _is_compiling_flag
    return _is_compiling_flag or threading.get_ident() in _dtorch_recording_threads


@contextmanager
def compiling() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true on this thread. Libraries then avoid reading values.

    The function's code is replaced, since libraries import the function itself.
    """
    with _compiling_lock:
        _dtorch_recording_threads.append(threading.get_ident())
        _IS_COMPILING.__code__ = _is_compiling.__code__
    try:
        yield
    finally:
        with _compiling_lock:
            _dtorch_recording_threads.remove(threading.get_ident())
            if not _dtorch_recording_threads:
                _IS_COMPILING.__code__ = _TORCHS_IS_COMPILING


def is_intercepted() -> bool:
    """Whether forward-mode AD, a transform such as vmap, a tracer or a mode wants to see each call."""
    if forward_ad._current_level >= 0 or _functorch() or _dispatch_modes() or _C._is_tracing():
        return True
    return bool(function_modes()) and len(default_devices()) < function_modes()


def default_devices() -> tuple[torch.device, ...]:
    """Those of `torch.set_default_device` and `with torch.device(...)`, which are modes too."""
    modes = map(_C._get_function_stack_at, range(function_modes()))
    return tuple([mode.device for mode in modes if type(mode) is _device.DeviceContext])


BACKEND_SWITCHES: tuple[Callable[[], object], ...] = (
    _C._get_deterministic_algorithms,
    _C._get_mkldnn_enabled,
    _C._get_cudnn_enabled,
    _C._get_flash_sdp_enabled,
    _C._get_mem_efficient_sdp_enabled,
    _C._get_math_sdp_enabled,
    _C._get_cudnn_sdp_enabled,
    lambda: _C._get_fp32_precision_getter("mkldnn", "matmul"),
    lambda: _C._get_fp32_precision_getter("cuda", "matmul"),
)
RULES_FILE = simple_registry.__file__  # torch looks there before each call of a dispatch mode
# Most of a module's tables do not decide a forward pass: they serve state_dict or a backward pass, or change
# only along with the tables of forward hooks. The code in MODULE_CALL names them even so.
IDLE_MODULE_FIELDS = frozenset(vars(torch.nn.Module())).difference(
    ["training", "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"]
)
MODULE_CALL = ("Module.__init__", "Module._call_impl", "Module._call_impl.<locals>.inner")
VERSION = _C.TensorBase._version


def direct(op: Any) -> Callable[..., Any]:
    """An overload's C function, which skips a Python frame."""
    return op._op  # type: ignore[no-any-return]


def autocast_state() -> Any:
    if not _autocast():
        return None
    return tuple([torch.is_autocast_enabled(on) and torch.get_autocast_dtype(on) for on in ("cpu", "cuda")])


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def is_torchs_own(op: Any) -> bool:
    """Whether it is no custom operator, whose kernel might have state."""
    return op.namespace in ("aten", "prims", "profiler")


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def reads_values(op: Any, args: Any) -> bool:
    """Whether a call on plain tensors gives a Python value, or a shape, that depends on their elements."""
    if op is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags


def keep_whole(op: Any, serve: Callable[..., Any]) -> None:
    """Send calls of a composite `op` to `serve` in one piece, unless a layer of torch must see them first."""
    if op in _kept_whole:
        return
    _kept_whole.add(op)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if not bypassable(args, kwargs):
            return op.redispatch(keys - _SPARE_KEYS, *args, **kwargs)
        return serve(None, op, (), args, kwargs)

    if op.namespace not in _libraries:
        _libraries[op.namespace] = torch.library.Library(op.namespace, "IMPL")
    _libraries[op.namespace].impl(op, kernel, _SPARE, with_keyset=True)


def intercept(op: Any, function: Callable[..., Any]) -> None:
    """Send calls of `op` on dt.Tensors to `function(proceed, *args, **kwargs)` before autograd sees them."""

    def proceed(*args: Any, **kwargs: Any) -> Any:
        with _C._ExcludeDispatchKeyGuard(_SPARE_KEYS):
            return op(*args, **kwargs)

    _kept_whole.add(op)
    _libraries["aten"].impl(op, lambda *args, **kwargs: function(proceed, *args, **kwargs), _SPARE)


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


_SWITCH_SETTER = re.compile(
    r"_set_(sdp_|math_sdp|mkldnn|onednn|nnpack|cudnn|cublas|cpu_allow|deterministic|float32_matmul|fp32_precision"
    r"|(linalg|blas)_preferred).*"
)


def wrap_switch_setters(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replace each function that sets a backend switch, also where a property of torch.backends holds it."""
    setters = {name: getattr(_C, name) for name in dir(_C) if _SWITCH_SETTER.fullmatch(name)}
    wrapped = {setter: wrap(setter) for setter in setters.values()}
    for name, setter in setters.items():
        setattr(_C, name, wrapped[setter])
    for module in list(vars(torch.backends).values()):
        for member in vars(type(module)).values():
            if isinstance(member, torch.backends.ContextProp):
                member.setter = wrapped.get(member.setter, member.setter)


# Another key that torch leaves unused. Only some views in long chains carry it.
_MARK = "TESTING_ONLY_GenericWrapper"
_MARK_KEYS = _C.DispatchKeySet(_C._dispatch_key_parse(_MARK))
MARKED_KEYS = _SPARE_KEYS | _MARK_KEYS
_VIEWS = """
    alias diagonal expand permute select.int slice.Tensor split.Tensor split_with_sizes squeeze squeeze.dim
    squeeze.dims t transpose.int unbind.int unfold unsqueeze view
"""


def intercept_marked_views(function: Callable[..., Any]) -> None:
    """As `intercept`, for the views of wrappers whose last argument was MARKED_KEYS."""

    def kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
        with _C._ExcludeDispatchKeyGuard(_MARK_KEYS):
            return function(op, *args, **kwargs)

    _libraries["_"].fallback(torch.library.fallthrough_kernel, _MARK)
    for name, _, variant in (each.partition(".") for each in _VIEWS.split()):
        op = getattr(getattr(torch.ops.aten, name), variant or "default")
        _libraries["aten"].impl(op, partial(kernel, op), _MARK)


def at_threads_exit(function: Callable[[], None]) -> None:
    """Call it when the main thread ends. Unlike in `atexit`, threads can then still be started."""
    with suppress(RuntimeError):  # that moment has passed
        threading._register_atexit(function)  # type: ignore[attr-defined]


_AUTOGRAD = _C.DispatchKey.AutogradFunctionality


def has_tangent(tensor: torch.Tensor) -> bool:
    """Inside `__torch_dispatch__` none counts, since autograd has already dealt with the outer call."""
    if forward_ad._current_level < 0 or _C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD):
        return False
    return forward_ad.unpack_dual(tensor).tangent is not None


def is_parameter(tensor: torch.Tensor) -> bool:
    return bool(getattr(tensor, PARAMETER_FLAG, False))


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


make_subclass: Callable[..., torch.Tensor] = torch.Tensor._make_subclass


def swap_impl(a: torch.Tensor, b: torch.Tensor) -> None:
    """Exchange the C++ tensors of two Python objects. Unlike `swap_tensors` it allows views and weakrefs."""
    _C._swap_tensor_impl(a, b)


def is_in_use(tensor: torch.Tensor) -> bool:
    """Whether a view or an autograd graph holds its C++ tensor."""
    return bool(_C.TensorBase._use_count(tensor) > 1)


def gradient_hooks(tensor: torch.Tensor) -> tuple[Any, Any]:
    """The tables of hooks that run before and after accumulation. Either may be None."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def set_gradient_hooks(tensor: torch.Tensor, before: Any, after: Any) -> None:
    """Make its C++ tensor call these tables, and no others."""
    tensor._backward_hooks = before
    if after is not None:
        tensor._post_accumulate_grad_hooks = after


def overload_names() -> list[str]:
    """Every overload that the dispatcher knows, such as "aten::add.Tensor"."""
    return list(torch._C._dispatch_get_all_op_names())


_WORD = ctypes.sizeof(ctypes.c_void_p)
_HEADER = object.__basicsize__  # which ends with the object's type
_IMMUTABLE_TYPE = 1 << 8
_object_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)
_generic_dict = _object_function(("PyObject_GenericGetDict", ctypes.pythonapi))
_dict_address = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object)(
    ("_PyObject_GetDictPtr", ctypes.pythonapi)
)
definition_of = attrgetter("__code__", "__defaults__", "__kwdefaults__")
_DEFINITION = slice(5, 8)  # where a function's struct has those three, counted from its type


def attributes_of(value: object) -> dict[str, Any]:
    """The real dict behind `vars(value)`, even of a class. It runs no `__getattribute__`."""
    if issubclass(type(value), type):
        return cast("dict[str, Any]", gc.get_referents(vars(type)["__dict__"].__get__(value))[0])
    return cast("dict[str, Any]", _generic_dict(ctypes.py_object(value), None))


def is_immutable(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE)


def builtin_base(kind: type) -> type:
    """The nearest of its classes that is written in C."""
    for base in kind.__mro__:
        new = vars(base).get("__new__")
        if is_immutable(base) or (type(new) is BuiltinFunctionType and new.__self__ is base):
            return base
    return object


def fields_of(base: type, value: object) -> bytes:
    """The C struct of an instance of `base`: where an iterator keeps its position, for example."""
    return ctypes.string_at(id(value) + _HEADER, base.__basicsize__ - _HEADER)


class Stamps:
    """Tells which of many dicts may have changed, and whether any of some other objects may have.

    Up to Python 3.12 each change gives a dict a new version number. One gather reads those of thousands,
    straight from memory, in microseconds. With them it reads the class and the `__dict__` pointer of each of
    the `instances`, and all fields of the `structs`. The objects are held, so the addresses stay valid.
    """

    available = sys.version_info < (3, 13) and _WORD == 8

    def __init__(
        self, tables: Sequence[dict[Any, Any]], instances: Sequence[object], structs: Sequence[object]
    ) -> None:
        self._held, self._tables = (tables, instances, structs), len(tables)
        addresses = [id(table) + _HEADER + _WORD for table in tables]  # after the count of items
        addresses += [id(x) + _HEADER - _WORD for x in instances]
        addresses += [_dict_address(ctypes.py_object(x)) for x in instances]
        for x in structs:
            fields = range(id(x) + _HEADER - _WORD, id(x) + type(x).__basicsize__, _WORD)
            addresses += fields[_DEFINITION] if type(x) is FunctionType else fields
        self._order = np.argsort(addresses)  # to read memory in order, as the caches are cold after a step
        start, end = min(addresses), max(addresses) + _WORD
        span = {"data": (start, True), "shape": ((end - start) // _WORD,), "typestr": "=u8", "version": 3}
        self._gather = np.asarray(SimpleNamespace(__array_interface__=span)).take  # most of it is unmapped
        self._places = (np.array(addresses)[self._order] - start) // _WORD
        self._stamps = self._gather(self._places).tobytes()

    def stale(self) -> tuple[bytes, list[int], bool] | None:
        """None if all is as before. Else the stamps, the dicts that differ, and whether more does."""
        now, old = self._gather(self._places), self._stamps
        if (stamps := now.tobytes()) == old:
            return None
        places = self._order[now != np.frombuffer(old, now.dtype)].tolist()
        return stamps, [k for k in places if k < self._tables], max(places) >= self._tables

    def accept(self, stamps: bytes) -> None:
        self._stamps = stamps
