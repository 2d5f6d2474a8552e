"""Asking the operators' placement rules whether a list of calls keeps the rows of a batch apart.

A dry run on fewer rows shows which dim of each tensor holds them. A call keeps them apart if its operator can
run with just those dims sharded, and then does the same on every shard.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

import dtorch_core as dt
from dtorch_core import extend
from dtorch_models import _compat
from dtorch_models._dry_run.fake import call_key
from dtorch_models._pipeline_parallel.micro_batches import UnsplittableError
from dtorch_models._pipeline_parallel.tracing import FILLS, RESHAPES, TracedCall, TracedTensor

_SIZED = RESHAPES | FILLS | {"expand", "repeat"}  # their lists of integers show in the result's shape
_Dims = Sequence[int | None]


class BatchDims:
    """Finds each tensor's batch dim, from dry runs on `whole` rows and on `part` rows.

    `mesh` has one device. `known` holds the calls that have already passed, and may be shared.
    """

    def __init__(self, whole: int, part: int, mesh: dt.DeviceMesh, known: set[Any]) -> None:
        self._whole, self._part, self._mesh, self._known = whole, part, mesh, known
        # By label: how often the rows repeat along their dim, as they do once [tokens, rows] is flattened.
        self._repeats: dict[object, int] = {}

    def dim(self, whole: TracedTensor, part: TracedTensor) -> int | None:
        """The dim that holds the rows, or None if the tensor does not depend on them."""
        pairs = list(zip(whole.shape, part.shape, strict=False))
        dims = [dim for dim, (a, b) in enumerate(pairs) if a != b]
        scales = all(pairs[dim][0] * self._part == pairs[dim][1] * self._whole for dim in dims)
        if whole.label != part.label or whole.ndim != part.ndim:
            raise UnsplittableError("what it does depends on the number of rows")
        if len(dims) > 1 or not scales:
            raise UnsplittableError(
                f"its rows depend on each other, in a tensor of shape {list(whole.shape)}"
            )
        return dims[0] if dims else None

    def is_batch_first(self, whole: TracedTensor, part: TracedTensor) -> bool:
        """Whether dim 0 is just the batch, so that `cat` joins the micro-batches' results."""
        return self.dim(whole, part) == 0 and self._repeats.get(whole.label, 1) == 1

    def check(self, whole: Sequence[TracedCall], part: Sequence[TracedCall]) -> None:
        """Raise UnsplittableError unless both runs make the same calls, and each keeps rows apart."""
        for ours, theirs in zip(whole, part, strict=False):
            if _constants(ours) != _constants(theirs):
                raise UnsplittableError(f"its call of {ours.op} depends on the number of rows")
            given = list(map(self.dim, ours.inputs, theirs.inputs))
            made = list(map(self.dim, ours.outputs, theirs.outputs))
            if any(dim is not None for dim in given + made):
                repeats = self._follow(ours, given, made)
                if repeats is None:
                    raise UnsplittableError(f"{ours.op} has no rule that keeps its rows apart")
                self._repeats.update({y.label: repeats for y in ours.outputs})
        if len(whole) != len(part):
            raise UnsplittableError("what it does depends on the number of rows")

    def _follow(self, step: TracedCall, given: _Dims, made: _Dims) -> int | None:
        """How often the rows repeat along a call's outputs, or None if the call may mix rows."""
        if step.name in FILLS:
            return 1
        held = [x for x, dim in zip(step.inputs, given, strict=True) if dim is not None]
        repeats, *others = {self._repeats.get(x.label, 1) for x in held} or {1}
        if step.name in RESHAPES:
            if given[0] is None or made[0] is None:
                return None
            before, shape = math.prod(step.inputs[0].shape[: given[0]]) * repeats, step.outputs[0].shape
            repeats, rest = divmod(before, math.prod(shape[: made[0]]) or 1)
            return None if rest or not repeats or shape[made[0]] % (repeats * self._whole) else repeats
        if step.name in ("expand", "repeat") and not held and made[0] is not None:
            dim = made[0] - step.outputs[0].ndim
            return 1 if step.inputs[0].shape[dim:][:1] == (1,) or -dim > step.inputs[0].ndim else None
        key = step.op, call_key((step.args, step.kwargs)), *given, *made, repeats, self._whole
        if others or (key not in self._known and not self._has_rule(step, given, made, repeats)):
            return None
        self._known.add(key)
        return repeats

    def _has_rule(self, step: TracedCall, given: _Dims, made: _Dims, repeats: int) -> bool:
        """Whether the call's operator can run with just the batch dims sharded, alike on every shard."""
        dims, remaining = dict[Any, int | None](), iter(given)

        def operand(x: TracedTensor) -> dt.Operand:
            dim = next(remaining)
            found = dt.Operand.of(dt.TensorMeta.of(x), self._mesh, None if dim is None else [dt.Shard(dim)])
            dims[found] = dim
            return found

        factory = dt.OperatorFactory.default()
        cls = factory.for_torch(step.op) or factory.fallback(step.op)
        args, kwargs = _compat.tree_map_only(TracedTensor, operand, (step.args, step.kwargs))
        if not (isinstance(cls, type) and issubclass(cls, dt.Operator)):
            return False
        call = cls.from_torch(step.op, args, kwargs)
        if not call:
            return False
        operator = cls(call[0], call[1], self._mesh)
        if operator.random or operator.data_dependent or operator.side_effects:
            return False
        operator.infer()
        inputs, outputs = [x and dims[x] for x in operator.inputs], made[: len(operator.outputs)]
        metas = [x.meta if x else None for x in (*operator.inputs, *operator.outputs)]
        if len(outputs) != len(operator.outputs):
            return False
        # What the shards that hold the first row and the last would hold.
        shards = [
            [meta and self._region(meta, dim, repeats, row) for meta, dim in zip(metas, [*inputs, *outputs])]  # noqa: B905
            for row in (0, self._whole - 1)
        ]
        return any(_fits(rule, [*inputs, *outputs], shards) for rule in operator.rows) and (
            _calls(operator, shards[0]) == _calls(operator, shards[1])
        )

    def _region(self, meta: dt.TensorMeta, dim: int | None, repeats: int, row: int) -> tuple[dt.Ranges, ...]:
        region = [dt.Ranges.span(0, length) for length in meta.shape]
        if dim is not None:
            period = meta.shape[dim] // repeats
            region[dim] = dt.Ranges.span(row, row + 1).scale(period // self._whole).tile(period, repeats)
        return tuple(region)


def _constants(step: TracedCall) -> Any:
    """A call's overload and other arguments than tensors and sizes, which both runs must share."""

    def constant(value: Any) -> Any:
        if isinstance(value, list | tuple):
            sizes = step.name in _SIZED and all(type(item) is int for item in value)
            return None if sizes else [constant(item) for item in value]
        return None if isinstance(value, torch.Tensor) else repr(value)

    return step.op, [constant(value) for value in (*step.args, *step.kwargs.values())]


def _fits(rule: Any, dims: _Dims, shards: Sequence[Sequence[Any]]) -> bool:
    """Whether a placement rule shards exactly `dims`, and takes these shards."""
    placements = [*rule.inputs, *rule.outputs]
    if any(
        p is not None and not (p.is_replicate() if dim is None else p.is_shard(dim))
        for p, dim in zip(placements, dims, strict=True)
    ):
        return False
    sharded = [(k, dim) for k, dim in enumerate(dims) if dim is not None]
    for shard in shards:
        held = [shard[k][dim] for k, dim in sharded]
        if rule.derive:
            count = sum(k < len(rule.inputs) for k, _ in sharded)
            if list(rule.derive(*held[:count]) or ()) != held[count:]:
                return False
        else:
            blocks = {each.blocks(placements[k].block) for each, (k, _) in zip(held, sharded, strict=True)}
            if len(blocks) > 1 or None in blocks:
                return False
    return True


class _Log(extend.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []

    def __torch_dispatch__(
        self, op: _compat.OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.calls.append((op, call_key(args), call_key(kwargs)))
        return op(*args, **kwargs or {})


def _calls(operator: dt.Operator, regions: Sequence[Any]) -> list[Any]:
    """The torch calls of `compute` on one shard. They may depend on its position, as `tril`'s do."""
    count = len(operator.inputs)
    shard = dt.ShardInfo(torch.device("meta"), (0,), tuple(regions[:count]), tuple(regions[count:]))
    inputs = [
        x and torch.empty(shape, dtype=x.dtype, device="meta")
        for x, shape in zip(operator.inputs, shard.input_shapes, strict=True)
    ]
    log = _Log()
    try:
        with log:
            operator.compute(inputs, shard)
    except (RuntimeError, TypeError) as error:  # it needs values
        log.calls.append(type(error))
    return log.calls
