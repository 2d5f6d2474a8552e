"""The fake tensors that a plan is derived on, and a copy of a model that is made of them."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

import dtorch_core as dt
from dtorch_models import _compat
from dtorch_models._dry_run.copying import copy_model
from dtorch_models._dry_run.fake import FakeTensor, call_key, meta_result

Observer = Callable[[_compat.OpOverload, tuple[Any, ...], dict[str, Any], Any], None]
"""What a dry run calls with each torch call's overload, arguments and result."""

_observer: ContextVar[Observer | None] = ContextVar("dtorch_dry_run", default=None)
_results: dict[Hashable, Any] = {}  # meta kernels are slow, and a model's layers repeat their calls


class DataflowTensor(FakeTensor):
    """A fake tensor that shows each call on it to the dry run's observer. Its values read as zeros."""

    weight_name: str | None = None
    reads_as = 0
    flow: Any = None  # the observer's notes

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: _compat.OpOverload, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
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


def _result(op: _compat.OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """A call's result as fake tensors, or with made-up values where even its shape depends on them."""
    name = op.overloadpacket.__name__
    if "out" in kwargs:
        return kwargs["out"]
    if name.endswith("_") and torch.Tag.inplace_view not in op.tags:
        return args[0] if _compat.schema(op).returns else None
    key = op, call_key(args), call_key(kwargs)
    if key not in _results:
        try:
            _results[key] = meta_result(op, args, kwargs)
        except RuntimeError:  # it needs values, or else the real kernel refuses it too
            return _made_up(op, args, kwargs)
    found = _results[key]
    if isinstance(found, torch.Tensor):
        return DataflowTensor.shaped_like(found)
    return _compat.tree_map_only(torch.Tensor, DataflowTensor.shaped_like, found)


def _made_up(op: _compat.OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a call on made-up values: `isinf(x).any()` finds no fault, and a selection takes all."""
    value = int(torch.Tag.dynamic_output_shape in op.tags)

    def real(fake: DataflowTensor) -> torch.Tensor:
        if fake.is_floating_point():
            return torch.zeros((), dtype=fake.dtype).expand(fake.shape)
        return _filled(fake, value or fake.reads_as)

    args, kwargs = _compat.tree_map_only(DataflowTensor, real, (args, kwargs))
    return _compat.tree_map_only(torch.Tensor, fake_if_float, op(*args, **kwargs))


def fake_if_float(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor for a dry run. Integers and booleans steer a model's code, so they keep their values."""
    if (
        tensor.is_floating_point()
        or tensor.is_complex()
        or tensor.is_meta
        or type(tensor) is not torch.Tensor
    ):
        return DataflowTensor.shaped_like(tensor)
    return tensor.to("cpu", copy=True)


def weightless_copy(model: nn.Module) -> nn.Module:
    """A deep copy of a model in eval mode, with fake weights and none of the user's hooks."""
    memo: dict[int, Any] = {}
    for name, parameter in model.named_parameters():
        memo[id(parameter)] = DataflowTensor.shaped_like(parameter)
        memo[id(parameter)].weight_name = name
    for module in model.modules():
        for table in _compat.forward_hook_tables(module):
            needed = [(key, hook) for key, hook in table.items() if hasattr(type(hook), "changes_shape")]
            memo[id(table)] = OrderedDict(needed)
        for value in (*module.buffers(False), *vars(module).values()):
            if isinstance(value, torch.Tensor) and id(value) not in memo:
                memo[id(value)] = fake_if_float(value)
    copy = copy_model(model, memo)
    for module in copy.modules():
        module.training = False
        _compat.use_torch_attention(vars(module).get("config"))
    return copy


@contextmanager
def dry_run(observer: Observer) -> Iterator[None]:
    """Show the observer every call on a DataflowTensor, and put torch's random stream back afterwards."""
    token = _observer.set(observer)
    try:
        # The device context also turns off the fast paths of torch's own attention layers.
        with torch.device("cpu"), torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
                yield
    finally:
        _observer.reset(token)
        _results.clear()


@contextmanager
def global_hooks_muted() -> Iterator[None]:
    """Hide dry runs from torch's global forward hooks, which still see other threads' calls."""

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
