"""Proving, before a stack runs, that micro-batches would give the whole batch's answer."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import nn

import dtorch_core as dt
from dtorch_core import extend
from dtorch_models import _compat
from dtorch_models._dry_run.libraries import LIBRARIES
from dtorch_models._pipeline_parallel.batch_dims import BatchDims
from dtorch_models._pipeline_parallel.micro_batches import (
    Call,
    MicroBatches,
    UnsplittableError,
    fields_of,
    is_cache,
    leaves,
    replace_tensors,
    tensors_in,
)
from dtorch_models._pipeline_parallel.tracing import (
    TracedCall,
    TracedTensor,
    Tracer,
    fake_copy,
    is_own,
)


class StatefulError(UnsplittableError):
    """A call changes Python state, which micro-batches would do several times."""


class _Leaf(NamedTuple):
    name: str
    cached: bool
    value: Any


class _Run(NamedTuple):
    steps: Sequence[TracedCall]
    results: Sequence[_Leaf]


def check_hooks(modules: Sequence[nn.Module]) -> None:
    """A hook expects one call, with every row. `modules` lie inside the stack."""
    if _compat.has_global_forward_hooks() or _compat.has_backward_hooks(None):
        raise UnsplittableError("a hook on all modules would see only some rows")
    for module in modules:
        if (
            _compat.has_foreign_hooks(module)
            or _compat.has_backward_hooks(module)
            or "_diffusers_hook" in vars(module)
        ):
            raise UnsplittableError(f"a hook on its {type(module).__name__} would see only some rows")


class Verdict:
    """Whether a call may be cut into micro-batches of the given `sizes`. Finding out computes nothing.

    Attributes:
        obstacle: Why it may not, or None.
        ran_users_code: Whether the stack runs any code that is not a library's.
    """

    def __init__(
        self,
        stack: nn.Module,
        inner: Callable[..., Any] | None,
        call: Call,
        sizes: Sequence[int],
        mesh: dt.DeviceMesh,
    ) -> None:
        kind, grad = mesh.controller_device.type, torch.is_grad_enabled()
        autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        trains = grad and any(x.requires_grad for x in (*stack.parameters(), *tensors_in(call)))
        self.obstacle: UnsplittableError | None = None

        def work() -> extend.PythonState:
            with _compat.below_autograd(), torch.set_grad_enabled(grad):
                device = dt.DeviceMesh(mesh.device_type, [mesh.devices[0].id])
                proof = _Proof(stack, inner, call, device, autocast)
                try:
                    proof.check(sizes, trains)
                except UnsplittableError as error:
                    self.obstacle = type(error)(error.args[0])  # its traceback would keep the arguments alive
                return proof.state

        # In a thread of its own, no mode or capture of the caller's takes the dry runs for real.
        with ThreadPoolExecutor(1) as thread:
            state = thread.submit(contextvars.copy_context().run, work).result()
        self.ran_users_code = state.ran_users_code
        self._roots = _roots(stack, inner, call)
        self._change = state.guard(self._roots)

    def holds(self, stack: nn.Module, inner: Callable[..., Any] | None, call: Call) -> bool:
        """Whether all the Python state that the stack's code could read is as it was."""
        roots = _roots(stack, inner, call)
        return len(roots) == len(self._roots) and all(map(is_, roots, self._roots)) and not self._change()


def _roots(stack: nn.Module, inner: Callable[..., Any] | None, call: Call) -> list[object]:
    """The stack's parts and not the stack, which a cycle would keep in memory after it is deleted."""
    return [
        type(stack),
        inner,
        *vars(stack),
        *(x for x in vars(stack).values() if not is_own(x)),
        *_callables(call),
    ]


def _callables(call: Call) -> list[object]:
    return [x for _, x in leaves(call) if callable(x)]


class _Proof:
    def __init__(
        self,
        stack: nn.Module,
        inner: Callable[..., Any] | None,
        call: Call,
        mesh: dt.DeviceMesh,
        autocast: torch.autocast,
    ) -> None:
        memo: dict[int, Any] = {}
        copy = fake_copy(stack, memo)
        self._forward = fake_copy(None if is_own(inner) else inner, memo) or type(stack).forward.__get__(copy)
        self._call, self._batch, self._mesh, self._autocast = call, call.batch_size(), mesh, autocast
        self._metas: dict[Any, Any] = {}
        self.state = extend.PythonState([copy, self._forward, *_callables(call)], LIBRARIES)

    def check(self, sizes: Sequence[int], trains: bool) -> None:
        whole, known = self._run(self._batch), set[Any]()
        for size in sorted(set(sizes), reverse=True):
            part, rows = self._run(size), BatchDims(self._batch, size, self._mesh, known)
            try:
                rows.check(whole.steps, part.steps)
            except dt.DTorchError as error:
                raise UnsplittableError(f"placement inference fails ({error})") from None
            if [leaf.name for leaf in whole.results] != [leaf.name for leaf in part.results]:
                raise UnsplittableError("what it returns depends on the number of rows")
            for ours, theirs in zip(whole.results, part.results, strict=True):
                _check_result(ours, theirs.value, rows, trains)

    def _arguments(self, size: int) -> Call:
        """The call's first rows, as tensors without values."""
        cached = {id(x) for _, leaf in leaves(self._call) if is_cache(leaf) for x in tensors_in(leaf)}
        made: dict[int, TracedTensor] = {}
        numbers = count()

        def traced(x: torch.Tensor) -> TracedTensor:
            if id(x) not in made:
                made[id(x)] = TracedTensor.like(
                    x, ("given", next(numbers)), "cache" if id(x) in cached else "argument"
                )
                if id(x) in cached and isinstance(x, dt.Tensor):  # a fixed cache finds its cursor by this
                    vars(made[id(x)])["device_mesh"] = x.device_mesh
            return made[id(x)]

        call = replace_tensors(self._call, traced, caches=True)
        if size == self._batch:
            return call  # type: ignore[no-any-return]
        with Tracer(self._metas, self._mesh):
            part: Call = MicroBatches(self._batch, [size]).split(call)[0]
        for source, piece in zip(tensors_in(call), tensors_in(part), strict=True):
            vars(piece).update(vars(source), used=False)
        return part

    def _run(self, size: int) -> _Run:
        call, run = self._arguments(size), Tracer(self._metas, self._mesh)
        given = leaves(call)
        try:
            # A device context turns off the fast paths of torch's attention layers, which have no rules.
            with self._autocast, torch.device("cpu"), run:
                result = self.state.run(
                    partial(call.run_with_reports, self._forward), [Tracer.__torch_dispatch__.__code__]
                )
        except UnsplittableError:
            raise
        except dt.CaptureError as error:
            raise UnsplittableError(str(error)) from None
        except Exception as error:
            where = "in a dry run" if size == self._batch else "on part of a batch"
            raise UnsplittableError(f"it fails {where} ({type(error).__name__}: {error})") from None
        finally:
            change = self.state.undo()
        if change:
            raise StatefulError(f"a call changes {change}")
        if [id(x) for _, x in given] != [id(x) for _, x in leaves(call)]:
            raise UnsplittableError("it changes its arguments")
        return _Run(run.steps, list(_leaves([result, [x for _, x in given if is_cache(x)]], "the result")))


def _leaves(value: Any, name: str, cached: bool = False) -> Iterator[_Leaf]:
    fields = fields_of(value)
    if fields is None:
        yield _Leaf(name, cached, value)
    for key, item in (fields or {}).items():
        yield from _leaves(item, key if type(key) is str else name, cached or is_cache(value))


def _check_result(leaf: _Leaf, part: Any, rows: BatchDims, trains: bool) -> None:
    name, cached, whole = leaf
    if not (isinstance(whole, TracedTensor) and isinstance(part, TracedTensor)):
        if whole is not part and not (cached and name == "batch_size") and repr(whole) != repr(part):
            raise UnsplittableError(f"{name} is no tensor, and may depend on the rows")
    elif rows.is_batch_first(whole, part):
        if trains and whole.used and whole.is_floating_point() and not cached:
            raise UnsplittableError(f"a gradient could not pass through {name}, once its parts were joined")
    elif rows.dim(whole, part) is not None or not (cached and whole.numel() <= 1):
        raise UnsplittableError(f"{name} has shape {tuple(whole.shape)}, which does not start with the batch")
