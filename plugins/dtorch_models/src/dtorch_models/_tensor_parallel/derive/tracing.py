"""Tensors with a shape and no values, and a copy of a model that is made of them."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

import dtorch_core as dt
from dtorch_models import _compat
from dtorch_models._dry_run.copying import copy_model
from dtorch_models._tensor_parallel.derive.restoring import RandomStreams

Observer = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], None]
"""Is told each call's overload, arguments and result."""

_observer: ContextVar[Observer | None] = ContextVar("dtorch_dry_run", default=None)
_results: dict[Any, Any] = {}  # meta kernels are slow, and a model's layers repeat their calls


class Probe(torch.Tensor):
    """Says that it is on the CPU, since model code treats the meta device specially. It reads as zeros."""

    weight_name: str | None = None
    reads_as = 0
    flow: Any = None  # the observer's notes
    __torch_function__ = _compat.disabled_torch_function

    @staticmethod
    def like(tensor: torch.Tensor) -> Probe:
        probe: Probe = _compat.hollow(Probe, tensor.shape, tensor.stride(), tensor.dtype)
        return probe

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, observer = kwargs or {}, _current_observer()
        result = _result(op, args, kwargs)
        if op.overloadpacket is torch.ops.aten.all:
            result.reads_as = 1
        observer(op, args, kwargs, result)
        if torch.Tag.inplace_view in op.tags:
            args[0].data, args[0].flow = result, result.flow
            return args[0]
        return result

    def tolist(self) -> Any:
        return self._zeros().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._zeros().numpy()

    def _zeros(self) -> torch.Tensor:
        _current_observer()
        return _filled(self, 0)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Probe({list(self.shape)}, {self.dtype})"


def _current_observer() -> Observer:
    observer = _observer.get()
    if observer is None:
        raise dt.InputError(
            "this tensor has no values: forward() made it in the dry run that planned tp, and stored it "
            "outside the model, as in a cache. Clear that cache after parallelize(), "
            "or keep it on the module"
        )
    return observer


def _filled(tensor: torch.Tensor, value: int) -> torch.Tensor:
    return torch.full(tensor.shape, value, dtype=tensor.dtype)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _key(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_key, value)) if isinstance(value, list | tuple) else (type(value), value)


def _result(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = op.overloadpacket.__name__
    if "out" in kwargs:
        return kwargs["out"]
    if name.endswith("_") and torch.Tag.inplace_view not in op.tags:
        return args[0] if _compat.schema(op).returns else None
    if name == "_grouped_mm" and args[0].ndim == 2:  # its meta kernel takes only bfloat16
        return Probe.like(torch.empty(len(args[0]), args[1].shape[-1], dtype=args[0].dtype, device="meta"))
    key = op, _key(args), _key(list(kwargs.items()))
    if key not in _results:
        meta_args, meta_kwargs = _compat.tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
        try:
            _results[key] = op(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        except RuntimeError:  # it needs values, or else the real kernel refuses it too
            return _made_up(op, args, kwargs)
    found = _results[key]
    if isinstance(found, torch.Tensor):
        return Probe.like(found)
    return _compat.tree_map_only(torch.Tensor, Probe.like, found)


def _made_up(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A check such as `isinf(x).any()` or `isfinite(x).all()` finds no fault, and a selection takes all."""
    value = int(torch.Tag.dynamic_output_shape in op.tags)

    def real(probe: Probe) -> torch.Tensor:
        if probe.is_floating_point():
            return torch.zeros((), dtype=probe.dtype).expand(probe.shape)
        return _filled(probe, value or probe.reads_as)

    args, kwargs = _compat.tree_map_only(Probe, real, (args, kwargs))
    return _compat.tree_map_only(torch.Tensor, stand_in, op(*args, **kwargs))


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """Integers and booleans steer a model's code, so they keep their values where they have any."""
    if (
        tensor.is_floating_point()
        or tensor.is_complex()
        or tensor.is_meta
        or type(tensor) is not torch.Tensor
    ):
        return Probe.like(tensor)
    return tensor.to("cpu", copy=True)


def twin_of(model: nn.Module) -> nn.Module:
    """A copy in eval mode that has no weights, and none of the user's hooks."""
    memo: dict[int, Any] = {}
    for name, parameter in model.named_parameters():
        memo[id(parameter)] = Probe.like(parameter)
        memo[id(parameter)].weight_name = name
    for module in model.modules():
        memo |= {id(table): OrderedDict() for table in _compat.forward_hook_tables(module)}
        for value in (*module.buffers(False), *vars(module).values()):
            if isinstance(value, torch.Tensor) and id(value) not in memo:
                memo[id(value)] = stand_in(value)
    twin = copy_model(model, memo)
    for module in twin.modules():
        module.training = False
        _compat.use_torch_attention(vars(module).get("config"))
    return twin


@contextmanager
def dry_run(observer: Observer) -> Iterator[None]:
    """Show the observer every call on a probe, and put the random streams back afterwards."""
    streams, token = RandomStreams(), _observer.set(observer)
    try:
        # The device context also turns off the fast paths of torch's own attention layers.
        with torch.device("cpu"), torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
                yield
    finally:
        _observer.reset(token)
        _results.clear()
        streams.undo()


@contextmanager
def global_hooks_muted() -> Iterator[None]:
    """Hooks on all modules do not hear of a dry run. They still hear of other threads' calls."""

    def muted(hook: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: None if _observer.get() else hook(*args)

    hooks = [(table, *item) for table in _compat.global_forward_hook_tables() for item in table.items()]
    try:
        for table, key, hook in hooks:
            table[key] = muted(hook)
        yield
    finally:
        for table, key, hook in hooks:
            if key in table:
                table[key] = hook
