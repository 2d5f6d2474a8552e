"""The private parts of tensors and modules: wrapper subclasses, flags, versions and hook tables."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from dtorch_core._compat.dispatcher import SPARE_KEYS

_C: Any = torch._C

PARAMETER_FLAG = "_is_param"
make_wrapper: Any = torch.Tensor._make_wrapper_subclass
forbid_data_ptr: Callable[[torch.Tensor], None] = _C._set_throw_on_mutable_data_ptr
disabled_torch_function = _C._disabled_torch_function_impl
get_data: Callable[[torch.Tensor], torch.Tensor] = _C.TensorBase.data.__get__
set_data: Callable[[torch.Tensor, torch.Tensor], None] = _C.TensorBase.data.__set__
make_subclass: Callable[..., torch.Tensor] = torch.Tensor._make_subclass
# Most of a module's tables do not decide a forward pass: they serve state_dict or a backward pass, or change
# only along with the tables of forward hooks. The code in MODULE_CALL names them even so.
IDLE_MODULE_FIELDS = frozenset(vars(torch.nn.Module())).difference(
    ["training", "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"]
)
MODULE_CALL = ("Module.__init__", "Module._call_impl", "Module._call_impl.<locals>.inner")
running_node: Callable[[], Any] = _C._current_autograd_node
GRAD_ALIAS = "_grad"  # an older name of `grad`, which programs still use
VERSION = _C.TensorBase._version


def wrapper_args(
    shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Any:
    """The arguments of `make_wrapper` after the class. Positional ones parse faster than keywords."""
    return shape, stride, 0, None, dtype, torch.strided, device, False, False, None, False, False, SPARE_KEYS


def set_flags(wrapper: torch.Tensor, conj: bool, neg: bool) -> None:
    """Set the conjugate and negative bits of a tensor."""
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


def is_archiver(frame: FrameType | None) -> bool:
    """Whether a frame is the one in which `torch.save` pickles an object for its zip format."""
    return frame is not None and frame.f_code is torch.serialization._save.__code__


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def weights_in(module: torch.nn.Module) -> Iterator[object]:
    """Its parameters and its descendants', even while it is being built. It runs none of the user's code."""
    modules, seen = [module], {id(module)}
    for each in modules:  # it grows
        yield from vars(each).get("_parameters", {}).values()
        children = {id(x): x for x in vars(each).get("_modules", {}).values() if x is not None}
        modules += [x for key, x in children.items() if key not in seen]
        seen.update(children)


def is_parameter(tensor: torch.Tensor) -> bool:
    return bool(getattr(tensor, PARAMETER_FLAG, False))


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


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
