"""From a match to the FuseOp that replaces it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import dtorch_core as dt
from dtorch_core import extend
from dtorch_ops_fused._kernels import selection
from dtorch_ops_fused._kernels.formulas import ELEMENTWISE
from dtorch_ops_fused._kernels.spec import KernelSpec
from dtorch_ops_fused._rewrites.matcher import Match, VisitedNode
from dtorch_ops_fused._rewrites.terms import Pattern
from dtorch_ops_fused._rewrites.torch_calls import torch_call


class _Launch(NamedTuple):
    """`arguments` are positions among the FuseOp's inputs, and `dims` the result's order in memory."""

    spec: KernelSpec
    arguments: tuple[int | None, ...]
    dims: tuple[int, ...]


class KernelFuseOp(extend.FuseOp):
    """Runs a kernel, or the composite if there turns out to be none."""

    @property
    def uses_kernel(self) -> bool:
        return selection.runs(self.param.options.spec)

    @property
    def traceable(self) -> bool:
        calls = all(operator.traceable for operator in self.operators)
        return calls and selection.is_traceable(self.param.options.spec)

    def compute(self, inputs: Sequence[Any], shard: dt.ShardInfo) -> Any:
        return [self.specialize(shard)(*inputs)]

    def specialize(self, shard: dt.ShardInfo) -> Callable[..., torch.Tensor]:
        (spec, arguments, dims), composite = self.param.options, self.composite(shard)

        def run(*inputs: Any) -> torch.Tensor:
            result = selection.launch(spec, [None if k is None else inputs[k] for k in arguments], dims)
            return composite(*inputs) if result is None else result

        return run


def _name(found: VisitedNode) -> str:
    call = torch_call(found.inferred)
    return call.name if call else ""


class Replacement(NamedTuple):
    """The FuseOp for a match, the slots of its inputs, and the earlier nodes that it makes needless."""

    inferred: extend.InferredOp
    slots: Sequence[int]
    dropped: Sequence[int]


class Fusion:
    """A match of a pattern on certain InferredOps.

    `inner` has, for each output of a call before the last, its slot and how often the match reads it.
    """

    def __init__(self, pattern: Pattern, match: Match) -> None:
        self._pattern, self._match = pattern, match
        *before, last = match.calls
        reads = Counter(
            match.sources[slot] for call in match.calls for slot in call.inputs if slot in match.sources
        )
        self.inner = [(slot, reads[slot]) for call in before for slot in call.outputs]
        self.visits = [call.visit for call in before]
        self._result = last.inferred.operator.outputs[0]
        self._operands: dict[Any, dt.Operand] = {
            match.sources[slot]: operand
            for call in match.calls
            for slot, operand in zip(call.inputs, call.inferred.operator.inputs, strict=True)
            if operand is not None
        }
        self._constants = tuple([match.bound[name] for name in pattern.constants])
        self._replacements: dict[tuple[int, ...], Replacement] = {}

    @property
    def is_sound(self) -> bool:
        """Whether these are floats, and the other inputs run along the rows of x as a formula expects."""
        shape, named = self._result.shape, [x for name, x in self._operands.items() if isinstance(name, str)]
        if not all(x.dtype.is_floating_point for x in (self._result, *self._operands.values())):
            return False
        rows = (
            bool(shape)
            and self._operands["x"].shape == shape
            and all(x.shape[-1:] == shape[-1:] for x in named)
        )
        return rows or not self._pattern.formula

    def _launch(self, inputs: Sequence[str]) -> _Launch | None:
        pattern, y = self._pattern, self._result
        if not pattern.formula or not selection.is_worthwhile(pattern.formula, y):
            return None
        dims = selection.memory_order(pattern.formula, y.stride)
        if not (y.meta.has_order(dims) and self._rounds_alike() and self._has_whole_rows()):
            return None
        arguments = [self._operands.get(name) for name in pattern.inputs]
        spec = selection.choose(pattern.formula, arguments, self._constants, y)
        places = tuple([inputs.index(name) if name in inputs else None for name in pattern.inputs])
        return spec and _Launch(spec, places, dims)

    def _rounds_alike(self) -> bool:
        """Whether the formula, in float32 throughout, stays within the rounding of the result's dtype."""
        for call in self._match.calls:
            y, name = call.inferred.operator.outputs[0], _name(call)
            exact = call.inferred.views or name in ("neg", "cat")
            if not exact and y.dtype not in (torch.float32, self._result.dtype):
                return False
            if name == "mean.dim" and y.dtype == torch.float16:  # its squares overflow early
                return False
        return True

    def _has_whole_rows(self) -> bool:
        x = self._operands["x"]
        cut = any(isinstance(p, dt.Shard) and p.dim == x.ndim - 1 for p in x.placements)
        return self._pattern.formula in ELEMENTWISE or not cut

    def replacement(self, needed: tuple[int, ...]) -> Replacement:
        """What to run when the values in the slots `needed` are read elsewhere, so that their calls stay."""
        found = self._replacements.get(needed)
        if found is None:
            found = self._replacements[needed] = self._replace(needed)
        return found

    def _replace(self, needed: tuple[int, ...]) -> Replacement:
        calls, sources, bound = self._match
        staying: set[Any] = set(needed)
        dropped = []
        for call in reversed(calls[:-1]):
            if staying.isdisjoint(call.outputs):
                dropped.append(call)
            else:
                staying.update(sources.get(slot) for slot in call.inputs)
        # A kernel always starts from the pattern's inputs, so that its bits do not depend on what else is
        # alive. A composite gives the same bits from wherever it starts, and need not repeat a call.
        pattern = self._pattern
        inputs: list[Any] = [name for name in pattern.inputs if name in self._operands]
        fused, cls, options = list(calls), extend.FuseOp, object()
        if launch := self._launch(inputs):
            cls, options = KernelFuseOp, launch
        else:
            fused, options = [*reversed(dropped), calls[-1]], None
            inside = {None, *(slot for call in fused for slot in call.outputs)}
            read = (sources.get(slot) for call in fused for slot in call.inputs)
            inputs = list(dict.fromkeys(source for source in read if source not in inside))
        node: Any = extend.Node  # wired by names and slots in place of handles
        nodes = [node(c.inferred, list(map(sources.get, c.inputs)), c.outputs, None, None) for c in fused]
        dominant = next(call for call in calls if _name(call) in pattern.dominant).inferred.operator.op_type
        inferred = extend.InferredOp(cls.of(pattern.name, nodes, inputs, dominant, options))
        return Replacement(inferred, [bound.get(k, k) for k in inputs], [call.visit for call in dropped])
