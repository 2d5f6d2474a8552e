"""This package's uses of the private names of torch and transformers."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

# The names that are only imported here.
__all__ = ["tree_flatten", "tree_leaves", "tree_map_only", "tree_unflatten"]

OpOverload: TypeAlias = "torch._ops.OpOverload[..., Any]"
TO_COPY = torch.ops.aten._to_copy.default
disabled_torch_function: Any = torch._C._disabled_torch_function_impl
make_wrapper: Any = torch.Tensor._make_wrapper_subclass


def schema(op: OpOverload) -> Any:
    return op._schema


# The public attention does not return the log-sum-exp that ring attention merges by.
cpu_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
flash_attention = torch.ops.aten._scaled_dot_product_flash_attention.default
efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention.default


def forbid_data_access(tensor: torch.Tensor) -> None:
    """Make C++ code raise, and not crash, if it asks for the memory of a tensor that has none."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)


def tensor_leaves(value: object) -> list[Any]:
    """The tensors in nested lists, tuples and dicts, such as the arguments of a call."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def forward_hook_tables(module: nn.Module) -> list[Any]:
    return [module._forward_hooks, module._forward_pre_hooks]


_OWN_HOOKS = ("dtorch_", "transformers.modeling_utils", "transformers.utils.output_capturing")


def has_foreign_hooks(module: nn.Module) -> bool:
    """Whether a module has a forward hook that is neither DTorch's nor transformers'."""
    hooks = [hook for table in forward_hook_tables(module) for hook in table.values()]
    return not all(str(getattr(hook, "__module__", "")).startswith(_OWN_HOOKS) for hook in hooks)


# The attributes of a module that hold a kind of hook that this package adds, and then those hooks' options.
HOOK_TABLES = (
    ("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
    ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
    ("_load_state_dict_pre_hooks",),
)


def is_own_hook(hook: object) -> bool:
    """Whether a hook is this package's."""
    hook = hook.hook if isinstance(hook, nn.modules.module._WrappedHook) else hook
    return str(getattr(hook, "__module__", "")).startswith("dtorch_models")


def own_hooks(module: nn.Module) -> list[Any]:
    """The forward hooks and pre-hooks that this package has put on a module."""
    return [hook for table in forward_hook_tables(module) for hook in table.values() if is_own_hook(hook)]


def copy_hook(hook: Any, source: nn.Module, target: nn.Module) -> None:
    """Register one of `source`'s forward hooks or pre-hooks on `target`, with the same options."""
    for key in [key for key, each in source._forward_pre_hooks.items() if each is hook]:
        target.register_forward_pre_hook(hook, with_kwargs=key in source._forward_pre_hooks_with_kwargs)
    for key in [key for key, each in source._forward_hooks.items() if each is hook]:
        target.register_forward_hook(
            hook,
            with_kwargs=key in source._forward_hooks_with_kwargs,
            always_call=key in source._forward_hooks_always_called,
        )


def own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """A module's parameters and buffers, without those of its children."""
    return {name: x for name, x in (*module._parameters.items(), *module._buffers.items()) if x is not None}


def unsaved_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """A module's own buffers that `state_dict` leaves out."""
    unsaved = module._non_persistent_buffers_set
    return {name: x for name, x in module._buffers.items() if name in unsaved and x is not None}


def saved_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return {k: x for k, x in own_tensors(module).items() if k not in module._non_persistent_buffers_set}


def unchecked_prefixes(module: nn.Module) -> list[str]:
    """How the keys start, after a module's own prefix, that torch's usual loading does not judge."""
    hooks = [*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values()]
    usual = str(module._load_from_state_dict.__module__).startswith("torch.nn.modules")
    if not usual or not all(map(is_own_hook, hooks)):
        return [""]
    extra = ["_extra_state"] if type(module).set_extra_state is not nn.Module.set_extra_state else []
    return extra + [f"{name}." for name, inner in module._modules.items() if inner is None]


def has_loading_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_load_state_dict_pre_hooks)


def initialiser(module: nn.Module) -> Any:
    """The method with which a transformers model initialises each module in it. None for another module."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return module._init_weights if isinstance(module, kind) else None


def child(module: nn.Module, name: str) -> nn.Module | None:
    """A module's child by name. Unlike `getattr`, it does not look in a model that a wrapper forwards to."""
    return None if isinstance(module, torch.jit.ScriptModule) else module._modules.get(name)


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def global_forward_hook_tables() -> list[Any]:
    return [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]


def has_global_forward_hooks() -> bool:
    return any(global_forward_hook_tables())


def has_backward_hooks(module: nn.Module | None) -> bool:
    """Whether a module has backward hooks. With None: whether there are global ones."""
    if module is None:
        return bool(nn.modules.module._global_backward_hooks or nn.modules.module._global_backward_pre_hooks)
    return bool(module._backward_hooks or module._backward_pre_hooks)


below_autograd: Any = torch._C._AutoDispatchBelowADInplaceOrView  # there a mode gets composites whole


def is_composite(op: OpOverload) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"))


def run_composite(op: OpOverload, args: Any, kwargs: Any) -> Any:
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def use_torch_attention(config: Any) -> None:
    """Make a transformers config choose attention that is written in torch's own operators."""
    if getattr(config, "_attn_implementation", None) not in (None, "sdpa", "eager"):
        config._attn_implementation = "eager"


def apply_gate(experts: Any, gate_up: torch.Tensor) -> Any:
    return experts._apply_gate(gate_up)


def apply_expert_norm(experts: Any, rows: torch.Tensor, ids: torch.Tensor) -> Any:
    return experts._apply_post_expert_norm(rows, ids)


def write_count(tensor: torch.Tensor) -> int | None:
    """The writes so far to a plain or distributed tensor, or None if they are not counted."""
    if hasattr(tensor, "write_count"):
        return int(tensor.write_count)
    return None if tensor.is_inference() else tensor._version


in_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active


def is_functionalizing() -> bool:
    transforms: Any = torch._C._functorch
    return any(
        x.key() == transforms.TransformType.Functionalize for x in transforms.get_interpreter_stack() or ()
    )


def output_collector() -> Any:
    """The context variable through which transformers' layers report their outputs, if it is in use."""
    return getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)


def state_bytes(state: torch.Tensor) -> bytes:
    """A generator's state, read where no mode sees it. A capture would take it for a value of the model's."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return state.numpy().tobytes()


def set_own_threads(count: int) -> None:
    """Set the calling thread's intra-op threads. torch's setter also changes the default of all others."""
    with suppress(AttributeError, OSError, TypeError):  # this torch shows no OpenMP
        ctypes.pythonapi.omp_set_num_threads(count)


def drop_vocabulary_copy(tokenizer: Any) -> None:
    """Free the Python tables that a fast tokenizer was built from, and decodes without."""
    for name in ("_vocab", "_merges") if tokenizer.is_fast else ():
        vars(tokenizer).pop(name, None)


# What follows is transformers' `generate()`. These are the methods that run its decoding loops.
SAMPLING_LOOP = "_sample"
OTHER_LOOPS = {"_beam_search": "beam search", "_assisted_decoding": "assisted decoding"}


def generation_mixin() -> Any:
    """transformers' GenerationMixin, or None if no model has imported it."""
    return getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)


def has_known_loop() -> bool:
    """Whether transformers is 5.17 or later. Earlier ones prepare a step's inputs in other ways."""
    return tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2])) >= (5, 17)


def has_static_step(model: nn.Module) -> bool:
    """Whether the model declares that it works with a cache of fixed length."""
    return bool(getattr(model, "_can_compile_fullgraph", False))


def is_stateful(model: nn.Module) -> bool:
    """Whether the model declares a recurrent state, which it may keep in its modules."""
    return bool(getattr(model, "_is_stateful", False))


def masks_windows(model: nn.Module) -> bool:
    """Whether a model's code has a sliding mask. Without one, only a growing cache forgets old tokens."""
    modules = {sys.modules.get(type(part).__module__) for part in model.modules()}
    return any(hasattr(module, "create_sliding_window_causal_mask") for module in modules)


def overrides(model: nn.Module, method: str) -> bool:
    """Whether the model or its class replaces this method of GenerationMixin."""
    return getattr(getattr(model, method), "__func__", None) is not getattr(generation_mixin(), method)


def has_own_progression(model: nn.Module) -> bool:
    return overrides(model, "_update_model_kwargs_for_generation")


def prefill(model: Any, ids: torch.Tensor, config: Any, arguments: dict[str, Any]) -> Any:
    return model._prefill(ids, config, arguments, is_first_iteration=True)


def next_arguments(model: Any, outputs: Any, arguments: dict[str, Any]) -> Any:
    two_part = model.config.is_encoder_decoder
    return model._update_model_kwargs_for_generation(outputs, arguments, is_encoder_decoder=two_part)


def pad_token(config: Any) -> Any:
    """The pad token of a running generation: a tensor, the end token if there is no other, or None."""
    return config._pad_token_tensor


def is_callers(cache: object) -> bool:
    """Whether a cache was passed to `generate()`."""
    return bool(getattr(cache, "_is_user_defined", False))
