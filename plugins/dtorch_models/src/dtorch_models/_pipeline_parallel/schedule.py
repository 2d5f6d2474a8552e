"""Running a stack of layers one micro-batch after another, so that all stages work at once.

The head and the loss usually lie outside the stack. They see the whole batch, so a mean stays a mean.
"""

from __future__ import annotations

import inspect
import math
import warnings
import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn

import dtorch_core as dt
from dtorch_core import extend
from dtorch_models import _compat
from dtorch_models._common.meshes import BATCH_DIMS, batch_dims, named_placements
from dtorch_models._common.modules import StandIn
from dtorch_models._pipeline_parallel.micro_batches import (
    Call,
    MicroBatches,
    UnsplittableError,
    is_cache,
    leaves,
    replace_tensors,
    tensors_in,
)
from dtorch_models._pipeline_parallel.proof import StatefulError, Verdict, check_hooks
from dtorch_models._pipeline_parallel.sends import send

_MOST_KINDS = 64


class MicroBatched(StandIn):
    """Stands in for a stack's `forward`. It uses micro-batches only where they are proved to be right."""

    def __init__(self, module: nn.Module, first: dt.DeviceMesh, count: int, inner: Any = None) -> None:
        self._module = weakref.ref(module)  # a cycle would keep a deleted model's memory until a collection
        self._first, self._count, self.inner = first, count, inner
        self._verdicts: dict[Any, Verdict] = {}  # by kind of call
        self._stateful: dict[Any, UnsplittableError] = {}
        self._warned: set[str] = set()

    def arguments(self) -> tuple[object, ...]:
        return self._module(), self._first, self._count, self.inner

    def _forward(self) -> Callable[..., Any]:
        module = self._module()
        if module is None:
            raise dt.InputError("the model was deleted before its forward was called")
        return self.inner or type(module).forward.__get__(module)

    @cached_property
    def __signature__(self) -> inspect.Signature:
        """`generate` reads it to choose what to pass."""
        return inspect.signature(self._forward())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        names = [
            name for name, p in self.__signature__.parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD
        ]
        names += [f"argument {k}" for k in range(len(names), len(args))]
        forward, call = self._forward(), Call(dict(zip(names, args, strict=False)), kwargs)
        batch = call.batch_size()
        count = min(self._count, batch // math.prod(map(self._first.size, batch_dims(self._first))))
        if count < 2:
            return call.run(forward)
        sizes = [batch // count + (k < batch % count) for k in range(count)]
        if (obstacle := self._obstacle(call, sizes)) is None:
            return self._run(call, sizes)
        name = type(self._module()).__name__
        dt.note_fallback(name, f"it ran without micro-batches, since {obstacle}")
        if str(obstacle) not in self._warned:
            self._warned.add(str(obstacle))
            warnings.warn(f"{name} runs without micro-batches, since {obstacle}", stacklevel=2)
        return call.run(forward)

    def _obstacle(self, call: Call, sizes: list[int]) -> UnsplittableError | None:
        """A proof holds for calls of one kind, until something that the code can reach is assigned."""
        modules = list(self._module().modules())  # type: ignore[union-attr]
        try:
            check_hooks(modules[1:])
        except UnsplittableError as error:
            return UnsplittableError(error.args[0])
        stack, inner = modules[0], self.inner
        loose, exact = (_kind(call, sum(sizes), exact) for exact in (False, True))
        earlier = self._verdicts.get(exact) or self._verdicts.get(loose)
        was_stateful = earlier is not None and isinstance(earlier.obstacle, StatefulError)
        if obstacle := self._stateful.get(exact) or self._stateful.get(loose):
            return obstacle
        if earlier and not was_stateful and earlier.holds(stack, inner, call):
            return earlier.obstacle
        verdict = Verdict(stack, inner, call, sizes, self._first)
        if len(self._verdicts) >= _MOST_KINDS:
            self._verdicts, self._stateful = {}, {}
        kind = exact if verdict.ran_users_code else loose
        self._verdicts.pop(exact, None)
        self._verdicts[kind] = verdict
        if was_stateful and isinstance(verdict.obstacle, StatefulError):  # a first call often only sets up
            self._stateful[kind] = verdict.obstacle
        return verdict.obstacle

    def _run(self, call: Call, sizes: list[int]) -> Any:
        forward, batches = self._forward(), MicroBatches(sum(sizes), sizes)
        # Fetched later, an input would make the first stage wait until its holder had done a micro-batch.
        parts = [_spread(part) for part in batches.split(replace_tensors(call, partial(_fetch, self._first)))]
        outputs = []
        for part in parts:
            with extend.one_batch():
                outputs.append(part.run_with_reports(forward))
        result, reports = batches.finish(outputs)
        for name, values in reports.items():
            _compat.output_collector().get()[name] += values
        return result


def _kind(call: Call, batch: int, exact: bool) -> Any:
    """What a proof depends on. A library's code is taken to treat all lengths above 1 alike."""

    def form(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            shape = [n if exact or n < 2 else (k < 2 and n == batch, None) for k, n in enumerate(value.shape)]
            return *shape, value.dtype, value.requires_grad
        if is_cache(value):
            return type(value), frozenset(map(form, tensors_in(value)))
        return repr(value) if isinstance(value, bool | str) or (exact and np.isscalar(value)) else type(value)

    collector = _compat.output_collector()
    reported = tuple((collector and collector.get()) or ())
    return exact, batch, torch.is_grad_enabled(), reported, *[(name, form(x)) for name, x in leaves(call)]


def _fetch(mesh: dt.DeviceMesh, x: torch.Tensor) -> torch.Tensor:
    return send(x, mesh) if isinstance(x, dt.Tensor) and x.device_mesh != mesh else x


def _row_shards(x: torch.Tensor) -> dict[str, dt.Placement]:
    own = named_placements(x) if isinstance(x, dt.Tensor) else {}
    return {name: p for name, p in own.items() if name in BATCH_DIMS and p.is_shard(0)}


def _spread(part: Call) -> Call:
    """Neighbouring rows lie on one replica. Share them among all, or as a cache has them."""
    caches = [x for _, x in leaves(part) if not isinstance(x, torch.Tensor)]
    wanted = next(filter(None, map(_row_shards, tensors_in(caches))), {})

    def move(x: Any) -> Any:
        if not (rows := {name: wanted.get(name, dt.Shard(0)) for name in _row_shards(x)}):
            return x
        return x.redistribute(placements=list((named_placements(x) | rows).values()))

    spread: Call = replace_tensors(part, move)
    return spread
