"""Copying a model so that running the copy cannot reach the original."""

from __future__ import annotations

import copy
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn


def copy_model(model: nn.Module, replacements: dict[int, Any]) -> nn.Module:
    """A deep copy in which the objects with these ids are replaced, and closures refer to the copy."""
    memo = dict(replacements)
    try:
        result = copy.deepcopy(model, memo)
    except TypeError:  # an attribute such as a lock or an open file cannot be copied, so it is shared
        memo, modules = dict(replacements), {id(module): module for module in model.modules()}
        for value in (value for module in modules.values() for value in vars(module).values()):
            try:
                copy.deepcopy(value, memo | modules)
            except TypeError:
                memo[id(value)] = value
        result = copy.deepcopy(model, memo)
    for module in result.modules():
        for name, value in vars(module).items():
            if isinstance(value, FunctionType):
                vars(module)[name] = _rebound(value, memo)
            elif type(value) is list and memo.get(id(value)) is not value:
                value[:] = [_rebound(x, memo) if isinstance(x, FunctionType) else x for x in value]
    return result


def _rebound(value: Any, memo: dict[int, Any]) -> Any:
    """A function whose closure and defaults refer to the copies in `memo`.

    deepcopy shares functions, so `self.f = lambda x: self.layer(x)` would call the original's layer.
    """
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, MethodType):
        return MethodType(value.__func__, memo.get(id(value.__self__), value.__self__))
    if not isinstance(value, FunctionType) or not (value.__closure__ or value.__defaults__):
        return value
    cells = tuple(CellType() for _ in value.__closure__ or ())
    new = memo[id(value)] = FunctionType(value.__code__, value.__globals__, value.__name__, None, cells)
    for cell, old in zip(cells, value.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is empty
            cell.cell_contents = _rebound(old.cell_contents, memo)
    new.__defaults__ = tuple(_rebound(x, memo) for x in value.__defaults__ or ()) or None
    new.__kwdefaults__ = value.__kwdefaults__
    vars(new).update(vars(value))
    return new
