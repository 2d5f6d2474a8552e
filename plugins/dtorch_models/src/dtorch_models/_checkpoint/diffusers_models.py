"""Building a diffusers model whose weights are deferred."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

import dtorch_core as dt
from dtorch_models._checkpoint.deferred import Deferred, NeedsValuesError
from dtorch_models._checkpoint.files import HUB_OPTIONS, Checkpoint
from dtorch_models._checkpoint.matching import listed
from dtorch_models._checkpoint.sources import Source

_LOADER_OPTIONS = (*HUB_OPTIONS, "dtype", "torch_dtype", "variant", "low_cpu_mem_usage", "use_safetensors")


def choose_class(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Any:
    """The diffusers class that a config names."""
    try:
        import diffusers
    except ImportError:
        raise dt.InputError(f"{checkpoint} is a diffusers model: install diffusers to load it") from None
    cls = getattr(diffusers, str(config["_class_name"]), None)
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise dt.InputError(
            f"diffusers has no model {config['_class_name']!r}: pass its class as model_class"
        )
    return cls


@contextmanager
def _meta_parameters(dtype: torch.dtype | None) -> Iterator[None]:
    """Create parameters on the meta device. Buffers stay real, since the files may not hold them."""
    thread, default = threading.get_ident(), torch.get_default_dtype()

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter | None) -> Any:
        if weight is None or weight.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        torch.set_default_dtype(dtype if dtype and dtype.itemsize > 1 else default)
        try:
            yield
        finally:
            torch.set_default_dtype(default)


def build_diffusers(
    checkpoint: Checkpoint, cls: Any, sources: dict[str, Source], strict: bool, options: dict[str, Any]
) -> Any:
    """A diffusers model whose weights are Deferred tensors of these sources."""
    dtype = options.get("dtype") or options.get("torch_dtype")
    dtype = None if dtype == "auto" else getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
        raise dt.InputError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
    overrides = {name: value for name, value in options.items() if name not in _LOADER_OPTIONS}
    resize = overrides.pop("ignore_mismatched_sizes", False)
    with _meta_parameters(dtype):
        config = cls.load_config(checkpoint.name, **checkpoint.hub)
        model, unused = cls.from_config(config, return_unused_kwargs=True, **overrides)
    if unknown := overrides.keys() & unused.keys():
        raise dt.InputError(f"{cls.__name__} has no option {listed(unknown)}")

    stored: dict[str, Any] = {key: Deferred(source) for key, source in sources.items()}
    model._fix_state_dict_keys_on_load(stored)
    state = model.state_dict(keep_vars=True)
    # A tied weight needs only one of its names.
    keys = {id(state[key]): key for key in stored if key in state}
    missing = [key for key, x in state.items() if id(x) not in keys]
    shapes = [(key, stored[key].shape, state[key].shape) for key in keys.values()]
    mismatched = [(key, got, wanted) for key, got, wanted in shapes if got != wanted]
    checkpoint.check_fit(cls, missing if strict else (), () if resize else mismatched)
    if missing or mismatched:
        raise NeedsValuesError("diffusers initialises new weights only along with all the others")
    if extra := stored.keys() - state.keys():
        warnings.warn(
            f"{cls.__name__} does not use these weights of {checkpoint}: {listed(extra)}", stacklevel=4
        )

    loaded = {}
    for key in keys.values():
        own, precise = state[key], set(key.split(".")) & set(model._keep_in_fp32_modules or ())
        wanted = (torch.float32 if precise else dtype) if dtype and own.is_floating_point() else own.dtype
        value = stored[key].to(wanted)
        loaded[id(own)] = nn.Parameter(value, own.requires_grad) if isinstance(own, nn.Parameter) else value
    for key, own in state.items():
        path, _, name = key.rpartition(".")
        setattr(model.get_submodule(path), name, loaded[id(own)])
    model.register_to_config(_name_or_path=checkpoint.name)
    return model.eval()
