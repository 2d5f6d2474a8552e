"""Listening to the nodes that one thread emits, and to where their inputs come from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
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
from dtorch_core._tensor.tensor import Tensor, wrap_view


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


class Recorder:
    """Collects the nodes that the recording thread emits, with a label for each operand.

    An operand of unknown origin is foreign, and so is all that depends on it.
    The inputs are `arguments`, the roots of tensors `held` from outside, and `uploads`.
    """

    def __init__(self, rt: Runtime) -> None:
        self.rt = rt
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
        self.refusal: str | None = None
        self.interleaved = False  # whether another thread made calls meanwhile
        self.plain = PlainRecorder(rt.is_busy, self.refuse)
        self._foreign: WeakMap[Operand, None] = WeakMap()
        self._next = count()

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    def new_label(self, spec: Spec) -> int:
        label = next(self._next)
        self.specs[label] = spec
        return label

    def _label(self, operand: Operand) -> int:
        label = self.labels[operand] = self.new_label(operand.spec)
        return label

    def stand_in(self, tensor: torch.Tensor, site: Site) -> torch.Tensor:
        """An alias of an argument. Make all before recording starts."""
        if not isinstance(tensor, Tensor):
            alias = tensor.detach()
            self.plain.enter(alias)
            return alias
        rt = self.rt
        with rt.lock:
            source = current(rt, tensor._ref, site)
            strategy: Any = strategy_for(rt, _Alias, _AliasParam(), [source.spec], source.spec.mesh)
            ref = view_ref(tensor._ref, strategy, 0, rt.emit(strategy.inferred, [source], site)[0])
        self.arguments[ref] = self._label(ref.operand)
        self.rebinds[root_of(ref)] = root_of(ref).rebinds
        return wrap_view(rt, ref, tensor)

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
            self.note_foreign(outputs)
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

    def made(self, tensor: torch.Tensor) -> bool:
        """Whether the recorded call made the tensor's memory."""
        if not isinstance(tensor, Tensor):
            return self.plain.made(tensor)
        return root_of(tensor._ref) not in self.rebinds

    def note_upload(self, tensor: torch.Tensor, operand: Operand) -> None:
        label = self._label(operand)
        with _compat.plain_torch():
            key = self.uploads[label] = self.plain.note_upload(tensor, operand.spec, label)
            if not self.plain.varies(tensor) and key not in self.constants:
                self.constants[key] = tensor.clone()
