"""Serving `a + b` and the like without torch's dispatcher, which is most of the cost of a small call.

Nothing here knows what a method does. The first call with given arguments goes the long way. If all that it
did was record one plain node on those very tensors, later calls record that node directly.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._call_site import current_site
from dtorch_core._dispatch.fast_path import add_keys, record
from dtorch_core._graph.graph import Node
from dtorch_core._operators.inferred import InferredOp
from dtorch_core._runtime import runtime as _runtime
from dtorch_core._tensor.aliasing import Ref
from dtorch_core._tensor.tensor import Tensor, wrap

# Never a view or a write: autograd must see those, to keep version counters right.
_METHODS = """
    __add__ __radd__ __sub__ __mul__ __rmul__ __truediv__ __neg__ add sub mul div neg pow mean sum
"""

_default_dtype, _bypassable, _function_modes = (
    torch.get_default_dtype,
    _compat.bypassable,
    _compat.function_modes,
)


def _shortcut(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def shortcut(*args: Any, **kwargs: Any) -> Any:
        rt = _runtime.active
        if rt is None or _function_modes() or not _bypassable(args, kwargs):
            return method(*args, **kwargs)
        site = current_site(2)
        with rt.mutex:
            tensors: list[Any] = []
            key = [method, _default_dtype()]
            try:
                add_keys(rt, args, key, tensors, site)
                if kwargs:
                    key += dict, *kwargs
                    add_keys(rt, kwargs.values(), key, tensors, site)
                inferred = rt.bindings.get(tuple(key))
            except TypeError:  # an unhashable argument, such as an array, is torch's to judge
                inferred = False
            if inferred:
                return wrap(rt, Ref(record(rt, inferred, tensors, site)))
            if inferred is None and rt.tape is None:
                return _learn(rt, tuple(key), tensors, lambda: method(*args, **kwargs))
        return method(*args, **kwargs)

    return shortcut


def _learn(rt: _runtime.Runtime, key: Hashable, tensors: list[Any], call: Callable[[], Any]) -> Any:
    """Make the call through torch's dispatcher, and remember whether it can be recorded directly."""
    eager = rt.eager
    flushes, start = eager.flushes, len(eager.graph.entries)
    result = call()
    nodes = [entry for entry in eager.graph.entries[start:] if isinstance(entry, Node)]
    # With one operand given twice, as in `x * x`, the node would not show which argument went where.
    distinct = len({id(getattr(x, "_ref", x)) for x in tensors}) == len(tensors)
    if eager.flushes == flushes and distinct:
        rt.bindings.remember(key, len(nodes) == 1 and _inferred_of(nodes[0], tensors, result))
    return result


def _inferred_of(node: Node, tensors: list[Any], result: Any) -> InferredOp | bool:
    """The node's InferredOp, if recording it again would do all that the call did."""
    inferred = node.inferred
    if any(type(x) is not Tensor or x._ref.operand.spec.partial for x in (*tensors, result)):
        return False
    linked = [*node.inputs, *node.outputs] == [x._ref.operand.handle for x in (*tensors, result)]
    return linked and not (inferred.shared or inferred.slow_path) and inferred


def _for_numbers(reflected: Callable[..., Any]) -> Callable[..., Any]:
    """Python asks a subclass first for `plain + x`. Swapping the operands would change the strides."""

    @wraps(reflected)
    def method(x: Tensor, other: object) -> Any:
        return NotImplemented if isinstance(other, torch.Tensor) else reflected(x, other)

    return method


def install() -> None:
    for name in _METHODS.split():
        method = getattr(torch.Tensor, name)
        setattr(Tensor, name, _shortcut(_for_numbers(method) if name.startswith("__r") else method))
