"""What `dtorch ops` says of the installed operators."""

from __future__ import annotations

import re
from difflib import get_close_matches
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._dispatch.binding import BUILT_IN
from dtorch_core._errors import InputError
from dtorch_core._layout.mesh import DeviceMesh
from dtorch_core._operators.factory import OperatorFactory, create, spec_of
from dtorch_core._operators.operator import Operator
from dtorch_core._plugins import plugins

WAYS = {
    "built in": "the tensor serves these itself",
    "composite": "torch takes these apart into other overloads, which dt.trace() lists",
    "derived": "these are built from other overloads, and share their rules",
    "decomposition": "these go through torch's decomposition, unless the inputs are replicated",
    "fallback": "these run on whole tensors, after gathering what is sharded",
    "none": "no installed pack serves these",
}


def _names(op: _compat.OpOverload) -> set[str]:
    """aten.add.Tensor also answers to aten.add, add.Tensor and add."""
    namespace, function, variant = str(op).split(".")
    return {str(op), f"{namespace}.{function}", f"{function}.{variant}", function}


def _aten_name(name: str) -> str:
    """torch.nn.functional.gelu is gelu, and torch.linalg.svd is linalg_svd."""
    name = re.sub(r"^(torch\.)?(ops\.|nn\.functional\.|Tensor\.|F\.)?", "", name)
    return re.sub(r"^(linalg|fft|special)\.", r"\1_", name)


def _overloads(name: str) -> list[_compat.OpOverload]:
    registered = (full.replace("::", ".").split(".") for full in _compat.overload_names())
    found = (
        getattr(getattr(getattr(torch.ops, space), function), variant[0] if variant else "default")
        for space, function, *variant in registered
        if function in name.split(".") and space != "prims"
    )
    return sorted((op for op in found if name in _names(op)), key=str)


def _way(op: _compat.OpOverload) -> str:
    """How an overload that no operator lists is served, in the order that a call tries."""
    if op in BUILT_IN:
        return "built in"
    if _compat.is_composite(op):
        return "composite"
    server = plugins().manager.hook.dtorch_fallback(op=op)
    if isinstance(server, type) and issubclass(server, Operator):
        return "fallback" if server.decompose is Operator.decompose else "decomposition"
    return "none" if server is None else "fallback" if getattr(server, "fallback", False) else "derived"


def catalog(name: str | None) -> list[dict[str, Any]]:
    """All operators; or, with their rules, those of an `op_type`, a plugin or a torch function.

    A torch function also gets an entry for each other way in which some of its overloads are served.
    """
    name = name and _aten_name(name)
    factory = OperatorFactory.default()
    entries, known = [], set()
    for cls in factory.operators():
        plugin, ops = factory.plugin_of(cls), [op for op in cls.torch_ops if factory.for_torch(op) is cls]
        known |= {cls.op_type, plugin}.union(*map(_names, ops))
        whole = name in (None, cls.op_type, plugin)
        ops = ops if whole else [op for op in ops if name in _names(op)]
        if whole or ops:
            entry = {"op_type": cls.op_type, "plugin": plugin, "torch_ops": sorted(map(str, ops))}
            entries.append(
                entry
                if name is None
                else entry | {"way": "rule", "rules": _rules(cls, None if whole else ops)}
            )
    ways: dict[str, list[str]] = {}
    for op in _overloads(name) if name else ():
        if factory.for_torch(op) is None:
            ways.setdefault(_way(op), []).append(str(op))
    entries += [{"way": way, "torch_ops": ways[way]} for way in WAYS if way in ways]
    if name is not None and not entries:
        hint = "".join(f" Did you mean {close!r}?" for close in get_close_matches(name, known, 1))
        raise InputError(f"no operator has the op_type, plugin or torch function {name!r}.{hint}")
    return entries


def _rules(cls: type[Operator], ops: list[_compat.OpOverload] | None) -> list[dict[str, Any]]:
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
