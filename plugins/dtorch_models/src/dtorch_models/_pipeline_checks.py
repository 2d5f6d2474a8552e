"""Telling whether micro-batches would give the whole batch's answer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

import dtorch_core as dt
from dtorch_models import _compat
from dtorch_models._pipeline_batches import SHARED, UnsplittableError, leaves, tensors_in

_LIBRARIES = ("transformers.", "diffusers.")
# The arguments that those libraries lay out batch first, with the fewest dims that each then has.
_BATCH_FIRST = {
    **dict.fromkeys(("class_labels", "guidance", "timestep"), 0),
    **dict.fromkeys(("attention_mask", "encoder_attention_mask", "pooled_projections"), 2),
    **dict.fromkeys(("input_ids", "position_ids", "token_type_ids"), 2),
    **dict.fromkeys(("encoder_hidden_states", "hidden_state", "hidden_states"), 3),
    **dict.fromkeys(("input_features", "inputs_embeds"), 3),
    "pixel_values": 4,
}


def _mixes_rows(module: nn.Module) -> str | None:
    own = vars(module)
    if "track_running_stats" in own:
        instance, tracked = "Instance" in type(module).__name__, own["track_running_stats"]
        if (module.training and tracked) or not (instance or tracked):
            return "takes statistics of the batch"
    if any(kind in str(own.get("rope_type")) for kind in ("dynamic", "longrope")):
        return "scales by the batch's longest row"
    if "moe_eval_capacity_token_fraction" in own:
        return "shares the experts' capacity among the rows"
    return None


def check_layers(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if reason := _mixes_rows(module):
            raise UnsplittableError(f"its {type(module).__name__} {reason}")


def check_hooks(modules: Iterable[nn.Module]) -> None:
    """A hook that keeps or changes a layer's output expects one call, with every row."""
    for module in modules:
        if _compat.has_foreign_hooks(module) or "_diffusers_hook" in vars(module):
            raise UnsplittableError(f"a hook on its {type(module).__name__} would see only some rows")


def _kept(modules: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, str]]:
    """The plain attributes that hold a distributed tensor, which only an earlier call can have put there."""
    return ((each, name) for each in modules for name, x in vars(each).items() if isinstance(x, dt.Tensor))


def attribute_check(modules: Sequence[nn.Module]) -> Callable[[], None]:
    """A function that puts back and raises if a layer has since kept a result, as a cache of its own."""
    before = {module: dict(vars(module)) for module in modules}

    def check() -> None:
        kept = list(_kept(modules))
        for module, name in kept:
            del vars(module)[name]
            if name in before[module]:
                vars(module)[name] = before[module][name]
        if kept:
            raise UnsplittableError(f"its {type(kept[0][0]).__name__} keeps {kept[0][1]} between calls")

    return check


def is_known(modules: Sequence[nn.Module], arguments: Mapping[str, Any]) -> bool:
    """Whether it is a library's model, called in a way known to keep rows apart. Others need a trial."""
    origins = [type(module).__module__ for module in modules]
    return (
        origins[0].startswith(_LIBRARIES)
        and all(origin.startswith((*_LIBRARIES, "torch.nn.")) for origin in origins)
        and not any(_kept(modules))
        and all(
            name in SHARED or x.ndim >= _BATCH_FIRST.get(name, x.ndim + 1)
            for name, value in arguments.items()
            for _, x in leaves(value)
            if isinstance(x, torch.Tensor)
        )
    )


class Randomness:
    """The state of torch's generators, to see whether a call drew from them."""

    REASON = "it draws random numbers, as dropout does, and would draw others"

    def __init__(self, device: torch.device) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index or 0])
        self._states = [generator.get_state() for generator in self._generators]

    def drew(self) -> bool:
        now = [generator.get_state() for generator in self._generators]
        return list(map(_compat.state_bytes, now)) != list(map(_compat.state_bytes, self._states))

    def rewind(self) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)


class State:
    """The attributes, weights and buffers of some modules, to see whether a call changed any."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        self._values = self._now()  # held, so that no id is used again
        self._marks = list(map(_mark, self._values))

    def _now(self) -> list[Any]:
        values: list[Any] = []
        for value in (value for module in self._modules for value in vars(module).values()):
            values += value.values() if isinstance(value, dict) else value if type(value) is list else [value]
        return values

    def changed(self) -> bool:
        return self._marks != list(map(_mark, self._now()))


def _mark(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return id(value), _compat.write_count(value)
    return repr(value) if isinstance(value, int | float | str) else id(value)


def values_in(value: Any) -> list[torch.Tensor]:
    return [
        x.full_tensor_async().result() if isinstance(x, dt.Tensor) else x.detach() for x in tensors_in(value)
    ]


def are_close(wanted: Sequence[torch.Tensor], found: Sequence[torch.Tensor]) -> bool:
    return len(wanted) == len(found) and all(map(_close, wanted, found))


def _close(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype or not a.is_floating_point() or not a.numel():
        return a.dtype == b.dtype and torch.equal(a, b)
    slack = max(1e-5, 4 * torch.finfo(a.dtype).eps)
    return torch.allclose(a, b, slack, slack * float(a.nan_to_num(0, 0, 0).abs().max()), equal_nan=True)
