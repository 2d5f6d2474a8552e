"""Pickling a distributed model as the plain model, while a copy of it stays distributed.

pickle and copy both ask a module for its state. They part only at the state itself: deepcopy calls its
`__deepcopy__`, and pickle its `__reduce__`, which leaves out all that `parallelize` added.
"""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Sequence
from functools import cache
from typing import Any, SupportsIndex
from weakref import WeakValueDictionary

from torch import nn
from torch.utils.hooks import RemovableHandle

from dtorch_models import _compat
from dtorch_models._common.modules import StandIn
from dtorch_models._generation.install import POOL_ATTRIBUTE
from dtorch_models._tensor_parallel.plan import PLAN_ATTRIBUTE
from dtorch_models._weights.additions import LOCATION_ATTRIBUTE

_Table = dict[int, object]

# By the id of a table. A pickler keeps these alive, so a module and a hook's handle share one in a file.
_plain_tables: WeakValueDictionary[int, _Table] = WeakValueDictionary()


def _without_own_hooks(tables: Sequence[_Table]) -> list[_Table]:
    """A table of hooks and the tables of their options, less the entries of DTorch's hooks."""
    own = {key for key, hook in tables[0].items() if _compat.is_own_hook(hook)}
    result = []
    for table in tables:
        plain: _Table = table
        if own & table.keys():
            plain = OrderedDict((key, value) for key, value in table.items() if key not in own)
            if _plain_tables.get(id(table)) != plain:
                _plain_tables[id(table)] = plain
            plain = _plain_tables.get(id(table), plain)
        result.append(plain)
    return result


class _ModuleState(dict[str, Any]):
    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(dict(self), memo)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {}
        for name, value in self.items():
            while isinstance(value, StandIn) and value.inner is not None:
                value = value.inner
            replaces = isinstance(value, StandIn) and value.method == name
            if not replaces and name not in (LOCATION_ATTRIBUTE, PLAN_ATTRIBUTE, POOL_ATTRIBUTE):
                state[name] = value
        for names in _compat.HOOK_TABLES:
            if state.keys() >= set(names):
                state.update(zip(names, _without_own_hooks([state[name] for name in names]), strict=True))
        return OrderedDict, (), None, None, iter(state.items())  # `weights_only` allows this and not dict


class _HandleState(tuple[Any, ...]):
    """A RemovableHandle's table of hooks, its hook's id, and the tables of options if it has any."""

    def __deepcopy__(self, memo: dict[int, Any]) -> tuple[Any, ...]:
        return copy.deepcopy(tuple(self), memo)

    def __reduce__(self) -> tuple[Any, ...]:
        hooks, key, *more = self
        hooks, *options = _without_own_hooks([hooks, *(more[0] if more else ())])
        return tuple, ((hooks, key, tuple(options)),)


def _marked(value: Any) -> Any:
    """A reduction, with a distributed module's attributes as a _ModuleState wherever it has them."""
    if type(value) is tuple:
        return tuple(map(_marked, value))
    return _ModuleState(value) if type(value) is dict and LOCATION_ATTRIBUTE in value else value


def _reduce_module(module: nn.Module, protocol: SupportsIndex) -> Any:
    reduction = super(nn.Module, module).__reduce_ex__(protocol)
    return _marked(reduction) if LOCATION_ATTRIBUTE in vars(module) else reduction


def _reduce_handle(handle: RemovableHandle, protocol: SupportsIndex) -> Any:
    reduction: Any = object.__reduce_ex__(handle, protocol)
    make, arguments, state, *rest = reduction
    hooks = state[0] if type(state) is tuple else None  # None too if its module is gone
    shared = hooks and any(map(_compat.is_own_hook, hooks.values()))
    return make, arguments, _HandleState(state) if shared else state, *rest


@cache
def install_pickling() -> None:
    """Patch torch's classes, since a method set on one module would also serve its shallow copies."""
    nn.Module.__reduce_ex__ = _reduce_module  # type: ignore[assignment,method-assign]
    RemovableHandle.__reduce_ex__ = _reduce_handle  # type: ignore[assignment,method-assign]
