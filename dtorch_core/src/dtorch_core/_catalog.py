"""What `dtorch ops` says of the installed operators."""

from __future__ import annotations

from difflib import get_close_matches
from typing import Any

from dtorch_core._errors import InputError
from dtorch_core._layout.mesh import DeviceMesh
from dtorch_core._operators.factory import OperatorFactory, create, spec_of
from dtorch_core._operators.operator import Operator


def _names(op: Any) -> set[str]:
    """aten.add.Tensor also answers to aten.add, add.Tensor and add."""
    namespace, function, variant = str(op).split(".")
    return {str(op), f"{namespace}.{function}", f"{function}.{variant}", function}


def catalog(name: str | None) -> list[dict[str, Any]]:
    """All operators; or, with their rules, those of an `op_type`, a plugin or a torch function."""
    factory = OperatorFactory.default()
    entries, known = [], set()
    for cls in factory.operators():
        plugin, ops = factory.plugin_of(cls), [op for op in cls.torch_ops if factory.for_torch(op) is cls]
        known |= {cls.op_type, plugin}.union(*map(_names, ops))
        whole = name in (None, cls.op_type, plugin)
        ops = ops if whole else [op for op in ops if name in _names(op)]
        if whole or ops:
            entry = {"op_type": cls.op_type, "plugin": plugin, "torch_ops": sorted(map(str, ops))}
            entries.append(entry if name is None else entry | {"rules": _rules(cls, None if whole else ops)})
    if name is not None and not entries:
        hint = "".join(f" Did you mean {close!r}?" for close in get_close_matches(name, known, 1))
        raise InputError(f"no operator has the op_type, plugin or torch function {name!r}.{hint}")
    return entries


def _rules(cls: type[Operator], ops: list[Any] | None) -> list[dict[str, Any]]:
    """Rows depend on the shapes, so they are shown for the examples. Calls with equal rows are merged."""
    mesh = DeviceMesh("cpu", [0])
    merged: dict[tuple[tuple[str, ...], tuple[str, ...]], dict[str, None]] = {}
    for param, inputs in cls.examples():
        if ops is not None and (call := cls.to_torch(param, inputs)) and call[0] not in ops:
            continue
        operator = create(cls, param, [spec_of(x, mesh) for x in inputs], mesh)
        if not (operator.random or operator.data_dependent):
            operator.infer()
        given = [x and f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in operator.inputs]
        key = tuple(map(str, given)), tuple(map(str, operator.rows))
        merged.setdefault(key, {})[operator.describe()] = None
    return [
        {"calls": list(calls), "inputs": list(given), "rows": list(rows)}
        for (given, rows), calls in merged.items()
    ]
