"""Named ranges and marks, in order with the kernels: real NVTX on CUDA, and in the timeline everywhere.

No call here waits for a device or starts a batch. Without a mesh, they go to every device that has held a
tensor. Each thread and asyncio task has its own stack of ranges.
"""

from __future__ import annotations

import functools
import inspect
import time
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Self, TypeVar, cast

import torch
from torch.utils.hooks import RemovableHandle

import dtorch_core as dt
from dtorch_core import extend
from dtorch_ops_system._devices import check_mesh
from dtorch_ops_system._operators import LabelParam, Mark, MarkParam, PopParam, PushParam, RangePop, RangePush

__all__ = ["mark", "modules", "pop", "push", "range"]

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _OpenRange(NamedTuple):
    name: str
    meshes: Sequence[dt.DeviceMesh]
    owner: object
    started: bool  # whether the runtime had tensors then


_stack: ContextVar[tuple[_OpenRange, ...]] = ContextVar("dtorch_nvtx", default=())


@functools.lru_cache(maxsize=64)
def _union(meshes: tuple[dt.DeviceMesh, ...]) -> Sequence[dt.DeviceMesh]:
    """The devices of these meshes, as one mesh for each device type, so that each gets a range once."""
    numbers: dict[str, set[int]] = {}
    for mesh in meshes:
        numbers.setdefault(mesh.device_type, set()).update(device.id for device in mesh.devices)
    return [dt.DeviceMesh(kind, sorted(ids)) for kind, ids in numbers.items()]


def _check_arguments(name: str, mesh: dt.DeviceMesh | None) -> Sequence[dt.DeviceMesh]:
    if not isinstance(name, str):
        raise dt.InputError(f'a range or mark needs a name, as in nvtx.range("step"), not {name!r}')
    return () if mesh is None else (check_mesh(mesh),)


def _emit(param: LabelParam, op_type: str, meshes: Iterable[dt.DeviceMesh]) -> None:
    if not torch.compiler.is_compiling():  # a step that reads the clock cannot be captured
        extend.note_span(param.text, time.perf_counter_ns(), op_type)
    for mesh in meshes:
        dt.call(param, device_mesh=mesh)


def _open(name: str, meshes: Sequence[dt.DeviceMesh], owner: object) -> None:
    used = tuple(extend.used_meshes())
    meshes = meshes or _union(used)
    _emit(PushParam(name), RangePush.op_type, meshes)
    _stack.set((*_stack.get(), _OpenRange(name, meshes, owner, bool(used))))


def _pop() -> _OpenRange:
    *rest, last = _stack.get()
    _stack.set(tuple(rest))
    shut_down = last.started and not extend.used_meshes()  # ending the range must not start new workers
    _emit(PopParam(last.name), RangePop.op_type, () if shut_down else last.meshes)
    return last


def _close(owner: object) -> None:
    """End the owner's range, and any that an exception has left open inside it."""
    if any(each.owner is owner for each in _stack.get()):
        while _pop().owner is not owner:
            pass


def push(name: str, mesh: dt.DeviceMesh | None = None) -> None:
    """Begin a named range on the devices of `mesh`, or on all that are in use. `pop` ends it."""
    _open(name, _check_arguments(name, mesh), None)


def pop() -> None:
    """End the innermost range of this thread or task. Raises `dt.InputError` if it has none."""
    if not _stack.get():
        raise dt.InputError("nvtx.pop() has no range to end: this thread or task has pushed none")
    _pop()


def mark(name: str, mesh: dt.DeviceMesh | None = None) -> None:
    """Put a named instant between the calls so far and the next, on `mesh` or on all devices in use."""
    meshes = _check_arguments(name, mesh) or _union(tuple(extend.used_meshes()))
    _emit(MarkParam(name), Mark.op_type, meshes)


class range:
    """A named range around a `with` block, or as a decorator around each call of a function.

    It goes to the devices of `mesh`, or to all that are in use. The function may be `async`.
    """

    def __init__(self, name: str, mesh: dt.DeviceMesh | None = None) -> None:
        self._name, self._meshes = name, _check_arguments(name, mesh)

    def __enter__(self) -> None:
        _open(self._name, self._meshes, self)

    def __exit__(self, *_: object) -> None:
        _close(self)

    def __call__(self, function: _Function) -> _Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        wrapper = call_async if inspect.iscoroutinefunction(function) else call
        return cast(_Function, functools.wraps(function)(wrapper))


class modules:
    """A range for each forward of a model and its submodules, until `remove()` or the end of a `with` block.

    Each is named by the submodule's path, and goes to the devices that hold its weights now, or its parent's.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        if not isinstance(model, torch.nn.Module):
            raise dt.InputError(f"nvtx.modules takes a torch.nn.Module, not a {type(model).__name__}")
        self._hooks: list[RemovableHandle] = []
        meshes: dict[str, Sequence[dt.DeviceMesh]] = {}
        for path, module in model.named_modules():
            weights = (*module.parameters(), *module.buffers())
            own = tuple(dict.fromkeys(x.device_mesh for x in weights if isinstance(x, dt.Tensor)))
            meshes[path] = _union(own) or meshes.get(path.rpartition(".")[0], ())
            self._add_hooks(module, path or type(model).__name__, meshes[path])

    def _add_hooks(self, module: torch.nn.Module, name: str, meshes: Sequence[dt.DeviceMesh]) -> None:
        owner = object()
        self._hooks += [
            module.register_forward_pre_hook(lambda *_: _open(name, meshes, owner), prepend=True),
            module.register_forward_hook(lambda *_: _close(owner), always_call=True),
        ]

    def remove(self) -> None:
        """Remove the hooks from the model, so that its forwards make no more ranges."""
        while self._hooks:
            self._hooks.pop().remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
