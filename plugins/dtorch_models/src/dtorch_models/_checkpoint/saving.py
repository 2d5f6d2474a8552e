"""Saving a distributed model in the form that its own library writes."""

from __future__ import annotations

import inspect
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

import dtorch_core as dt
from dtorch_models._checkpoint.deferred import Deferred
from dtorch_models._checkpoint.host_memory import note_passed
from dtorch_models._checkpoint.sources import Memo, Source, window
from dtorch_models._checkpoint.writing import staged_weights, write_weights
from dtorch_models._common.modules import StandIn
from dtorch_models._common.quantization import check_unquantized

_STREAMED_OPTIONS = {"is_main_process", "max_shard_size", "save_original_format", "state_dict", "variant"}


def _derives_from(cls: type, library: str, name: str) -> bool:
    return any(base.__name__ == name and base.__module__.startswith(library) for base in cls.__mro__)


def is_diffusers(cls: type) -> bool:
    return _derives_from(cls, "diffusers.", "ModelMixin")


def weights_stem(cls: type) -> str:
    """The name that a class's library gives its files of weights, without the suffix."""
    return "diffusion_pytorch_model" if is_diffusers(cls) else "model"


def _tied(state: Mapping[str, Any]) -> list[list[str]]:
    """The names of each distinct tensor."""
    found: dict[Any, list[list[str]]] = {}
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            alike = found.setdefault((value.shape, getattr(value, "device_mesh", None)), [])
            names = next((names for names in alike if state[names[0]].is_set_to(value)), None)
            if names is None:
                alike.append([name])
            else:
                names.append(name)
    return [names for alike in found.values() for names in alike]


def full_state_dict(source: nn.Module | Mapping[str, Any]) -> dict[str, Any]:
    """Gather a distributed model's state into plain CPU tensors, which must all fit in this process.

    Args:
        source: A module, or a state dict such as a part of one.

    Returns:
        A new dict with the same keys. Tied weights are one tensor, and plain values pass unchanged.
    """
    state = dict(source.state_dict() if isinstance(source, nn.Module) else source)
    for names in _tied(state):
        if isinstance(value := state[names[0]], dt.Tensor):
            state |= dict.fromkeys(names, value.full_tensor_async(on_cpu=True).result())
    return state


@dataclass(frozen=True)
class _InMemory(Source):
    tensor: torch.Tensor

    def fill(self, out: torch.Tensor, starts: Sequence[int], memo: Memo) -> None:
        part = self.tensor if out.shape == self.shape else self.tensor[window(starts, out.shape)]
        out.copy_(part.full_tensor() if isinstance(part, dt.Tensor) else part)

    def read(self, memo: Memo | None = None) -> torch.Tensor:
        if isinstance(self.tensor, dt.Tensor):
            note_passed(self.tensor.nbytes)
            return self.tensor.full_tensor_async(on_cpu=True).result().contiguous()
        return super().read(memo)


def in_memory(tensor: torch.Tensor) -> Source:
    """The Source that reads a plain or distributed tensor."""
    return _InMemory(tuple(tensor.shape), tensor.dtype, tensor.detach())


def _sources(model: Any, state: dict[str, Any], original_format: bool) -> dict[str, Source]:
    """What the files will hold: transformers keeps a tied weight once, and undoes its conversions."""
    if not is_diffusers(type(model)):
        for name in model._keys_to_ignore_on_save or ():
            state.pop(name, None)
        for names in _tied(state):
            aliases = [name for name in names if name in model.all_tied_weights_keys]
            for name in aliases[len(aliases) == len(names) :]:
                del state[name]
    state = {name: Deferred(in_memory(x)) for name, x in state.items()}
    if original_format and not is_diffusers(type(model)):
        from transformers.core_model_loading import revert_weight_conversion

        state = revert_weight_conversion(model, state)
    return {name: x.source if isinstance(x, Deferred) else in_memory(x) for name, x in state.items()}


def _with_adapter_gathered(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Of a model with an adapter, transformers saves that alone. The rest can stay on the devices."""
    saved = {x.data_ptr() for x in model.get_adapter_state_dict(state_dict=dict(state)).values()}
    return state | full_state_dict({key: x for key, x in state.items() if x.data_ptr() in saved})


def _byte_count(size: int | str) -> int:
    from transformers.utils.hub import convert_file_size_to_int

    try:
        return int(convert_file_size_to_int(size))
    except (AttributeError, ValueError):
        raise dt.InputError(
            f"max_shard_size must be a number of bytes or such as '5GB', not {size!r}"
        ) from None


class SavePretrained(StandIn):
    """Stands in for a model's `save_pretrained`. The weights pass through the controller in small parts."""

    method = "save_pretrained"

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)  # a cycle would keep a deleted model's memory until a collection

    def arguments(self) -> tuple[object, ...]:
        return (self._model(),)

    def _method(self) -> Any:
        model: Any = self._model()
        if model is None:
            raise dt.InputError("the model was deleted before its save_pretrained was called")
        return type(model).save_pretrained.__get__(model)

    @property
    def __signature__(self) -> inspect.Signature:
        """A diffusers pipeline reads it to choose what to pass."""
        return inspect.signature(self._method())

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        from dtorch_models._checkpoint.transformers_models import no_progress_bar

        method, signature = self._method(), self.__signature__
        model, cls = method.__self__, type(method.__self__)
        options = dict(signature.bind(*args, **kwargs).arguments)
        options |= options.pop("kwargs", {})
        folder = Path(os.path.expanduser(options.pop(next(iter(signature.parameters)))))
        defaults = {"safe_serialization": True, "max_shard_size": "50GB"}
        defaults |= {name: each.default for name, each in signature.parameters.items()}
        limit = _byte_count(options.get("max_shard_size", defaults["max_shard_size"]))
        special = [name for name in options.keys() - _STREAMED_OPTIONS if options[name] != defaults.get(name)]
        special = [name for name in special if name != "save_peft_format"]
        if special and is_diffusers(cls):
            raise dt.InputError(
                f"a distributed diffusers model is saved only as safetensors, without {special[0]}"
            )
        if not options.get("is_main_process", True):
            return
        given = options.pop("state_dict", None)
        state = dict(model.state_dict() if given is None else given)
        if not (adapted := getattr(model, "_hf_peft_config_loaded", False)):  # then only that is written
            check_unquantized(state)
        quantized = getattr(model, "hf_quantizer", None)

        with staged_weights(folder, weights_stem(cls), options.get("variant")) as staging:
            if is_diffusers(cls):
                model.save_config(staging)
            elif adapted:
                method(str(staging), state_dict=_with_adapter_gathered(model, state), **options)
                return
            elif special or quantized or not _derives_from(cls, "transformers.", "PreTrainedModel"):
                method(str(staging), state_dict=full_state_dict(state), **options)
                return
            else:
                with no_progress_bar():
                    method(str(staging), state_dict={}, **options | {"save_original_format": False})
                for empty in staging.glob("model*.safetensors"):
                    empty.unlink()
            sources = _sources(model, state, options.get("save_original_format", True))
            write_weights(staging, sources, weights_stem(cls), options.get("variant"), limit)


def install_saving(model: nn.Module) -> None:
    """Give a model, and each model inside it such as a backbone, a `save_pretrained` that streams."""
    for part in model.modules():
        method = getattr(type(part), "save_pretrained", None)
        if method and (is_diffusers(type(part)) or "state_dict" in inspect.signature(method).parameters):
            vars(part)["save_pretrained"] = SavePretrained(part)
