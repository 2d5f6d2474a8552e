"""A call that writes to memory which another of its inputs shares."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._call_site import Site
from dtorch_core._errors import InputError
from dtorch_core._layout.tensor_meta import TensorMeta
from dtorch_core._operators.operand import Operand
from dtorch_core._runtime import data_movement
from dtorch_core._runtime.runtime import Runtime
from dtorch_core._runtime.strategy import CallStrategy
from dtorch_core._tensor.addresses import Window
from dtorch_core._tensor.aliasing import Ref, is_copied, root_of
from dtorch_core._tensor.tensor import Tensor

_COPY = torch.ops.aten.copy_.default


def _sharing(strategy: CallStrategy, tensors: Sequence[Any]) -> list[tuple[int, int]]:
    """The pairs of a written input and another one that have the same storage."""
    by_root: dict[Ref, list[int]] = {}
    for index, x in enumerate(tensors):
        if isinstance(x, Tensor):
            by_root.setdefault(root_of(x._ref), []).append(index)
    written = [k for k in strategy.operator.mutates if isinstance(tensors[k], Tensor)]
    return [(k, other) for k in written for other in by_root[root_of(tensors[k]._ref)] if other != k]


def check(strategy: CallStrategy, tensors: Sequence[Any]) -> list[int]:
    """Raise for overlaps that torch refuses or that would lose a write. Returns the inputs to copy first.

    Shards overlap otherwise than whole tensors do, so the kernels' own checks cannot be relied on.
    """
    aside = []
    for written, other in _sharing(strategy, tensors):
        a, b = tensors[written]._ref, tensors[other]._ref
        target, source = Window.of(a), Window.of(b)
        if other in strategy.operator.mutates:
            apart = (
                strategy.inferred is None
                or {written, other} & set(strategy.redistributions)
                or is_copied(a)
                or is_copied(b)
            )
            if apart and target.meets(source):
                raise InputError(
                    f"{strategy.operator.describe()} writes to two tensors that share elements, and has to "
                    "work on copies of them, so one write would be lost. Write them in separate calls."
                )
        elif a is not b and target.may_meet(source):
            if not _same_elements(target, source):
                _check_order(
                    strategy.operator.describe(), _elementwise_overload(strategy, other), target, source
                )
            aside.append(other)
    return aside


def checking_out(op: _compat.OpOverload, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Check a pointwise call with `out=`, then have `function` serve it."""
    if isinstance(out := kwargs.get("out"), Tensor):
        for x in args:
            if isinstance(x, Tensor) and root_of(x._ref) is root_of(out._ref):
                target, source = Window.of(out._ref), Window.of(x._ref)
                if target.may_meet(source) and not _same_elements(target, source):
                    _check_order(str(op), op, target, source)
    return function(*args, **kwargs)


def _check_order(name: str, op: _compat.OpOverload | None, target: Window, source: Window) -> None:
    """Raise unless torch takes the call, and gives what reading all of `source` first would give.

    `op` is the overload if it reads `source` element by element, and otherwise None.
    """
    if target.dense and source.dense:
        if op or source.meta.ndim:
            raise InputError(
                f"{name}: some elements of the input tensor and the written-to tensor refer to a single "
                "memory location. Please clone() the tensor first."
            )
    elif op and not _is_read_in_time(target, source, op is _COPY) and target.meets(source):
        raise InputError(
            f"{name} overwrites elements that it has yet to read, so that torch's result depends on the "
            "order of the elements. Please clone() the input first."
        )


def _elementwise_overload(strategy: CallStrategy, index: int) -> _compat.OpOverload | None:
    """The call's overload, if its kernel reads this input element by element while it writes."""
    operator = strategy.operator
    call = operator.to_torch(operator.param, operator.inputs)
    if call is None or not isinstance(op := call[0], _compat.OpOverload):
        return None
    names = [
        a.name
        for a, x in zip(_compat.schema(op).arguments, call[1], strict=False)
        if x is operator.inputs[index]
    ]
    walks = torch.Tag.pointwise in op.tags or op is _COPY
    return op if walks and names != ["value"] else None  # a fill reads its one value at the start


def _is_read_in_time(target: Window, source: Window, copies: bool) -> bool:
    """Whether a walk through memory reads each element before changing it."""
    own = dict(enumerate(reversed(_steps(source.meta))))
    pairs = [(step, own.get(k, 0)) for k, step in enumerate(reversed(_steps(target.meta))) if step]
    ahead = source.start - target.start
    if ahead < 0 or any(other not in (0, step) for step, other in pairs):
        return False
    broadcast = sorted((step for step, other in pairs if not other), reverse=True)
    for step in broadcast:
        ahead %= step
    # A copy such as `x[:] = x[:, :1]` leaves its source as it is.
    return not broadcast or (copies and not ahead)


def _steps(meta: TensorMeta) -> list[int]:
    """The strides in bytes, with 0 for a dim of length 1."""
    return [step * meta.dtype.itemsize * (n > 1) for step, n in zip(meta.stride, meta.shape, strict=True)]


def _same_elements(a: Window, b: Window) -> bool:
    first, second = ((x.start, x.stop, *filter(None, _steps(x.meta))) for x in (a, b))
    return first == second


def set_aside(rt: Runtime, operands: list[Operand], indices: Sequence[int], site: Site) -> None:
    """Copy these operands where they lie, so that a write to their storage leaves them as they were."""
    for index in dict.fromkeys(indices):
        operands[index] = data_movement.copy_to(rt, operands[index], operands[index].spec, site)
