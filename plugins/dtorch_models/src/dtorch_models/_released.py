"""Loading the pickles of earlier releases. The core's importer reads `MOVED` when one names a missing module.

A whole model from 0.1.0 (6dabb63) holds plain weights, and the hooks and methods that `parallelize` gave it.
Those are dropped as each module is unpickled, which leaves a plain model.
"""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from dtorch_models import _compat
from dtorch_models._tensor_parallel.plan import PLAN_ATTRIBUTE
from dtorch_models._weights.additions import LOCATION_ATTRIBUTE

# By released module, the modules in which to look for its names today, in order.
MOVED: dict[str, tuple[str, ...]] = {
    "dtorch_models._context": (__name__,),
    "dtorch_models._context_pipelines": (__name__,),
    "dtorch_models._decoding": ("dtorch_models",),
    "dtorch_models._derive": (),
    "dtorch_models._derive.kv_heads": (__name__,),
    "dtorch_models._divergence": ("dtorch_models",),
    "dtorch_models._loading": ("dtorch_models",),
    "dtorch_models._parallelize": ("dtorch_models", __name__),
    "dtorch_models._pipeline_schedule": (__name__,),
    "dtorch_models._pipeline_sends": (__name__,),
    "dtorch_models._plan": ("dtorch_models._tensor_parallel.plan",),
    "dtorch_models._planning": ("dtorch_models",),
    "dtorch_models._saving": ("dtorch_models", __name__),
    "dtorch_models._styles": ("dtorch_models._tensor_parallel.styles",),
}


class _Dropped:
    """A hook that only moved distributed tensors. It does nothing, should a module keep it."""

    def __call__(self, *args: object) -> None:
        return None


_Replicate = _SplitBatch = _SplitSequence = _GatherSequence = Receive = _Dropped
open_stack = close_stack = return_writes = plain_outputs = _Dropped()
Repeat = SimpleNamespace  # in a plan's `repeats`, which nothing reads


def MicroBatched(module: nn.Module, first: object, count: int, inner: Callable[..., Any] | None) -> object:
    return inner or MethodType(type(module).forward, module)


def SavePretrained(model: Any) -> object:
    return MethodType(type(model).save_pretrained, model)


class RepeatHeads:
    """A forward hook that repeats each KV head `times` times, in the `marked` segments of a layer's output.

    It stays, since the attention module's head counts were changed to match, and the file lacks the old ones.
    """

    heads: int
    times: int
    lengths: tuple[int, ...]
    marked: tuple[bool, ...]
    changes_shape = True  # so a dry run keeps it

    def __setstate__(self, state: dict[str, object]) -> None:
        # It changes values, so it must count as the model's own hook and not as one of DTorch's.
        vars(self).update(state, __module__="")

    def __call__(self, module: nn.Module, args: object, output: torch.Tensor) -> torch.Tensor:
        parts = zip(output.split(self.lengths, -1), self.marked, strict=True)
        return torch.cat([self._repeated(part) if kv else part for part, kv in parts], -1)

    def _repeated(self, part: torch.Tensor) -> torch.Tensor:
        heads: torch.Tensor = part.unflatten(-1, (self.heads, 1, -1))
        return heads.expand(*part.shape[:-1], -1, self.times, -1).flatten(-3)


def _migrate(module: nn.Module) -> None:
    state = vars(module)
    for names in _compat.HOOK_TABLES:
        hooks, *flags = [state.get(name, {}) for name in names]
        for key in [key for key, hook in hooks.items() if isinstance(hook, _Dropped)]:
            for table in (hooks, *flags):
                table.pop(key, None)
        if any(isinstance(hook, RepeatHeads) for hook in hooks.values()):
            # Ids start from 0 in each process, so a hook that is registered later could replace it.
            for position, key in enumerate(list(hooks)):
                hook = hooks.pop(key)
                hooks[~position if isinstance(hook, RepeatHeads) else key] = hook
    for name in ("forward", "save_pretrained"):
        method, usual = state.get(name), getattr(type(module), name, None)
        if isinstance(method, MethodType) and method.__self__ is module and method.__func__ is usual:
            del state[name]
    state.pop(PLAN_ATTRIBUTE, None)


def _set_state(module: nn.Module, state: dict[str, Any]) -> None:
    _torch_set_state(module, state)
    if LOCATION_ATTRIBUTE not in state:  # otherwise it is a copy of a distributed module
        _migrate(module)


# A hook is unpickled with no reference to its module, so only the module itself can drop it.
_torch_set_state: Callable[..., None] = nn.Module.__setstate__
nn.Module.__setstate__ = _set_state  # type: ignore[method-assign]
