"""Listening to the nodes that one thread emits, and to where their inputs come from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._call_site import Site, describe_site
from dtorch_core._capture.plain_calls import PlainRecorder, read_error
from dtorch_core._capture.weak_map import WeakMap
from dtorch_core._execution.future import Future
from dtorch_core._graph.graph import Node
from dtorch_core._layout.placement import Partial, Shard
from dtorch_core._layout.spec import ShardInfo, Spec
from dtorch_core._layout.tensor_meta import TensorMeta
from dtorch_core._operators.inferred import InferredOp
from dtorch_core._operators.operand import Operand
from dtorch_core._operators.operator import Operator, OpParam
from dtorch_core._operators.signature import PlacementSignature
from dtorch_core._runtime.runtime import Runtime
from dtorch_core._runtime.strategy import strategy_for
from dtorch_core._tensor.aliasing import Ref, current, root_of, view_ref
from dtorch_core._tensor.tensor import Tensor


@dataclass(frozen=True)
class _AliasParam(OpParam):
    pass


class _Alias(Operator):
    """The function gets this view of an argument, which tells it from the same tensor in a closure."""

    op_type = "dtorch::alias"
    param_type = _AliasParam
    aliases: Mapping[int, int] = {0: 0}

    def infer_output_meta(self) -> Sequence[TensorMeta]:
        return [self.inputs[0].meta]

    def placement_signature(self) -> PlacementSignature:
        rules = PlacementSignature.builder()
        for dim in range(self.inputs[0].ndim):
            rules.add([Shard(dim)], [Shard(dim)], any_split=True)
        for placement in self.inputs[0].placements:
            if isinstance(placement, Partial):
                rules.add([placement], [placement])
        return rules.finish()

    def compute(self, inputs: Sequence[Any], shard: ShardInfo) -> Any:
        return inputs[:1]


def _tied_alias(tensor: torch.Tensor) -> Any:
    """Another object for the tensor. Gradients pass through it, and a write gives both a history."""
    if tensor.layout == torch.strided and (tensor.requires_grad or torch.is_grad_enabled()):
        with torch.enable_grad():
            return torch.ops.aten.alias.default(tensor)
    return tensor.detach()


class Recorder:
    """Collects the nodes that the recording thread emits, with a label for each operand.

    An operand of unknown origin is foreign, and so is all that depends on it.
    The inputs are `arguments`, the roots of tensors `held` from outside, and `uploads`.
    `refuse` takes a reason why there can be no replay, and `backward` surrounds each backward pass.
    `random` says whether the call may draw numbers for distributed tensors.
    """

    def __init__(
        self,
        rt: Runtime,
        refuse: Callable[[str], None],
        backward: Callable[[Any], AbstractContextManager[None]],
        random: bool,
    ) -> None:
        self.rt, self.refuse, self.backward, self.random = rt, refuse, backward, random
        self.steps: list[Any] = []
        self.causes: dict[int, str] = {}  # of implicit collectives, by their output
        self.specs: dict[int, Spec] = {}
        self.labels: WeakMap[Operand, int] = WeakMap()
        self.arguments: dict[Ref, int] = {}
        self.held: dict[Ref, int] = {}
        self.rebinds: dict[Ref, int] = {}
        self.uploads: dict[int, Any] = {}  # a key that equal ones share
        self.constants: dict[Any, torch.Tensor] = {}  # by that key
        self.refreshed: WeakMap[Ref, None] = WeakMap()  # views from outside
        self.interleaved = False  # whether another thread made calls meanwhile
        self.plain = PlainRecorder(rt.is_busy, self.refuse)
        self._foreign: WeakMap[Operand, None] = WeakMap()
        self._next = count()

    def new_label(self, spec: Spec) -> int:
        label = next(self._next)
        self.specs[label] = spec
        return label

    def _label(self, operand: Operand) -> int:
        label = self.labels[operand] = self.new_label(operand.spec)
        return label

    def stand_in(self, tensor: torch.Tensor, site: Site) -> torch.Tensor:
        """An alias of an argument. Make all before recording starts."""
        rt, alias = self.rt, _tied_alias(tensor)
        if isinstance(tensor, Tensor):
            with rt.lock:
                source = current(rt, tensor._ref, site)
                strategy: Any = strategy_for(rt, _Alias, _AliasParam(), [source.spec], source.spec.mesh)
                alias._ref = view_ref(tensor._ref, strategy, 0, rt.emit(strategy.inferred, [source], site)[0])
        self.take_argument(alias, site)
        return alias  # type: ignore[no-any-return]

    def take_argument(self, stand_in: torch.Tensor, site: Site) -> None:
        """Make it the next input. Take all before recording starts."""
        if not isinstance(stand_in, Tensor):
            self.plain.enter(stand_in)
            return
        ref = stand_in._ref
        with self.rt.lock:
            self.arguments[ref] = self._label(current(self.rt, ref, site))
        self.rebinds[root_of(ref)] = root_of(ref).rebinds

    def see(self, ref: Ref) -> None:
        """A tensor is about to be used. A view from outside is outdated, so that making it is recorded."""
        if ref.operand in self.labels:
            return
        views = []
        while self._is_new(ref) and ref.parent is not None:
            views.append(ref)
            ref = ref.parent
        # Making a view again replaces any copy that it lives in, which must not leave other views behind.
        if self._is_new(ref) and ref.operand not in self._foreign:
            if ref not in self.rebinds:  # else it is an argument's base, whose views may be in use
                ref.writes += 1
                ref.recordings += 1
            ref.operand.reduced = None  # a later value may have no reduced copy
            self.held[ref], self.rebinds[ref] = self._label(ref.operand), ref.rebinds
        self.refreshed.update(dict.fromkeys(views))
        if any(view.copy is not None and view.seen == view.root.writes for view in views):
            self.refuse("it reaches a view of an argument's memory that needed a redistribution")
            return
        for view in views:
            view.seen = -1

    def _is_new(self, ref: Ref) -> bool:
        return ref.operand not in self.labels and ref not in self.arguments

    def check(self, payload: Any, site: Site) -> None:
        if isinstance(payload, Future):
            raise read_error(site)

    def note(self, node: Node, inputs: Sequence[Any], outputs: Sequence[Operand], cause: str | None) -> None:
        inferred: InferredOp = node.inferred
        reads: Any = tuple([None if x is None else self.labels.get(x, -1) for x in inputs])
        if node.payload is not None or -1 in reads:
            self.interleaved |= -1 in reads
            self._foreign.update(dict.fromkeys(outputs))  # until `note_upload` claims it
            if inferred.operator.side_effects:
                self.refuse(f"the inputs of {inferred.operator.describe()} cannot be traced to their source")
            return
        makes: Any = tuple(map(self._label, outputs))
        self.steps.append(Node(inferred, reads, makes, describe_site(node.site), None))
        if cause and inferred.transfer:
            self.causes[makes[0]] = cause

    def note_foreign(self, outputs: Sequence[Operand]) -> None:
        self.interleaved = True
        self._foreign.update(dict.fromkeys(outputs))

    def note_upload(self, tensor: torch.Tensor, operand: Operand) -> None:
        label = self._label(operand)
        with _compat.plain_torch():
            key = self.uploads[label] = self.plain.note_upload(tensor, operand.spec, label)
            if not self.plain.varies(tensor) and key not in self.constants:
                self.constants[key] = tensor.clone()
