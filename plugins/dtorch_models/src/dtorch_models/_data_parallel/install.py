"""The hooks that shard the batch over `dp`, `fsdp` and `ep`, wherever the program enters the model."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType, MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

import dtorch_core as dt
from dtorch_models import _compat
from dtorch_models._common.meshes import BATCH_DIMS, batch_dims, by_rows, moved, named_placements
from dtorch_models._common.modules import Arguments, ModuleMeshes, StandIn
from dtorch_models._data_parallel.transforms import split_in_transform
from dtorch_models._generation.install import generating_parts

_BATCHED_INPUTS: tuple[str, ...] = ("input_ids", "inputs_embeds", "pixel_values", "input_features")
_BATCHED_INPUTS += ("input_values", "decoder_input_ids", "decoder_inputs_embeds", "encoder_hidden_states")


class _ShardedCall(NamedTuple):
    """A running call whose batch is sharded. `copies` has each input, its shards and their write count."""

    module: nn.Module
    frame: FrameType | None
    copies: list[tuple[torch.Tensor, torch.Tensor, int | None]]


class _Calls(threading.local):
    def __init__(self) -> None:
        self.entries: list[_ShardedCall] = []


_calls = _Calls()


def _running(frame: FrameType | None) -> list[_ShardedCall]:
    """This thread's sharded calls, less those that Ctrl-C ended without running the forward hooks."""
    entries = _calls.entries
    while entries:
        outer = frame
        while outer is not None and outer is not entries[-1].frame:
            outer = outer.f_back
        if outer is not None:
            break
        entries.pop()
    return entries


def _writes(tensor: torch.Tensor) -> int | None:
    return _compat.write_count(torch.func.debug_unwrap(tensor))


def _is_batch(value: object) -> bool:
    """Whether a value has a batch dim. A vector of floats is one sample, and one of integers a batch."""
    return (
        isinstance(value, torch.Tensor)
        and value.ndim > (value.is_floating_point() or value.is_complex())
        and value.layout == torch.strided
        and not value.is_nested
    )


@dataclass(frozen=True)
class SplitBatch:
    """A pre-forward hook that shards the rows of the main inputs. Masks are sliced where they meet them.

    An `inner` module does so only if no call around it has, since its input may be no batch at all.
    """

    mesh: dt.DeviceMesh
    names: Sequence[str]
    inner: bool

    def __deepcopy__(self, memo: dict[int, object]) -> SplitBatch:
        return self

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        frame = inspect.currentframe()
        frame = frame and frame.f_back
        entries = _running(frame)
        if entries and self.inner:
            return None
        names = [name for name, value in kwargs.items() if name in self.names and _is_batch(value)]
        if not names and not any(map(_is_batch, args[:1])):
            names = [name for name, value in kwargs.items() if _is_batch(value)][:1]
        mains = {id(x): x for x in (*args[:1], *(kwargs[name] for name in names)) if _is_batch(x)}
        if not mains:  # the batch may be in a dict, say, and the first layers will find it
            return None
        split = {key: self._split(x) for key, x in mains.items()}
        copies = [(x, split[key], _writes(split[key])) for key, x in mains.items() if split[key] is not x]
        entries.append(_ShardedCall(module, frame, copies))

        def placed(x: Any, main: bool) -> Any:
            # Activations given twice stay one tensor, as attention expects. Ids given as labels stay whole.
            return split[id(x)] if id(x) in split and (main or x.is_floating_point()) else x

        keywords = {name: placed(x, name in names) for name, x in kwargs.items()}
        return tuple([placed(x, k == 0) for k, x in enumerate(args)]), keywords

    def _split(self, value: Any) -> Any:
        if self.inner and len(value) == 1:  # such as the positions, which all rows share
            return value
        if _compat.in_transform():
            return split_in_transform(value, self._split)
        if self.inner and isinstance(value, dt.Tensor):
            own = named_placements(value)
            whole = not any(
                p != dt.Replicate() if name in BATCH_DIMS else p.is_shard(0) for name, p in own.items()
            )
            return moved(value, dt.Shard(0), *BATCH_DIMS) if whole else value
        if not isinstance(value, dt.Tensor) and not value.requires_grad:
            return dt.distribute_tensor(value, self.mesh, by_rows(self.mesh))
        if not isinstance(value, dt.Tensor):  # a copy keeps the input in the autograd graph
            value = dt.empty(value.shape, dtype=value.dtype, device_mesh=self.mesh).copy_(value)
        return value.redistribute(self.mesh, by_rows(self.mesh))


def finish_call(module: nn.Module, args: object, output: object) -> None:
    """A forward hook. If the module wrote to the sharded copy of an input, it copies that write back."""
    entries = _calls.entries
    if entries and entries[-1].module is module:
        for given, copy, writes in entries.pop().copies:
            if _writes(copy) != writes:
                if not isinstance(copy, dt.Tensor):  # a transform wraps both
                    given.copy_(copy)
                elif isinstance(given, dt.Tensor):
                    given.copy_(copy.redistribute(given.device_mesh))
                else:
                    given.copy_(copy.full_tensor())


@dataclass(frozen=True, eq=False)
class _Forward(StandIn):
    """Stands in for the `forward` of a model with weights of its own, which no inner module would serve."""

    module: nn.Module
    split: SplitBatch

    def arguments(self) -> tuple[object, ...]:
        return self.module, self.split

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return MethodType(type(self.module).forward, self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _running(inspect.currentframe()):
            return self.__wrapped__(*args, **kwargs)
        args, kwargs = self.split(self.module, args, kwargs) or (args, kwargs)
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            finish_call(self.module, args, None)


def split_batches(module: nn.Module, mesh: dt.DeviceMesh, inner: bool = True) -> SplitBatch | None:
    """Add a SplitBatch to a module. None for a scripted one, or an inner one with no weights or `forward`."""
    if isinstance(module, torch.jit.ScriptModule):
        return None
    if inner and (type(module).forward is nn.Module.forward or next(module.parameters(), None) is None):
        return None
    try:
        first = tuple(inspect.signature(module.forward).parameters)[:1]
    except ValueError:  # a builtin has no signature
        first = ()
    hook = SplitBatch(mesh, first + _BATCHED_INPUTS, inner)
    module.register_forward_pre_hook(hook, with_kwargs=True)
    module.register_forward_hook(finish_call, always_call=True)
    return hook


def install_data_parallel(model: nn.Module, mesh: dt.DeviceMesh, meshes: ModuleMeshes) -> None:
    """Add the hooks that shard the batch, if the mesh has a dim that splits it."""
    if not batch_dims(mesh):
        return
    # generate() calls an encoder by itself, and a PeftModel's calls the model inside it.
    callers: list[Any] = [model, *generating_parts(model)]
    two_part = [
        x for x in callers if getattr(getattr(x, "config", None), "is_encoder_decoder", False) is True
    ]
    outer = {*callers, *(x.get_encoder() for x in two_part)}
    hooks = {module: split_batches(module, meshes[module], module not in outer) for module in model.modules()}
    if (hook := hooks[model]) and list(model.parameters(recurse=False)) and "forward" not in vars(model):
        vars(model)["forward"] = _Forward(model, hook)
