"""The calls on plain tensors inside a capture. Those whose results can vary are made again at each replay."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from dtorch_core import _compat
from dtorch_core._call_site import Site, current_site, describe_site
from dtorch_core._capture.weak_map import WeakMap
from dtorch_core._dispatch.arguments import map_tensors, written_tensors
from dtorch_core._errors import CaptureError
from dtorch_core._layout.spec import Spec
from dtorch_core._operators.operand import Operand
from dtorch_core._runtime import data_movement
from dtorch_core._runtime.runtime import runtime
from dtorch_core._tensor.tensor import Tensor


def read_error(site: Any) -> CaptureError:
    return CaptureError(
        f"a tensor's value is read at {describe_site(site)}, inside dt.capture. A replay runs no Python, so "
        "it could not act on a new value. Return the tensor and read it outside, or use torch.where. "
        "Writing a distributed value into a plain tensor is a read too: distribute the target. "
        "So is any other answer from the devices, such as memory_stats."
    )


def plain_key(tensor: torch.Tensor) -> tuple[Any, ...]:
    strided = tensor.layout == torch.strided
    return tensor.shape, strided and tensor.stride(), tensor.dtype, tensor.device, tensor.is_conj()


def _storage(tensor: torch.Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout == torch.strided else None


def _has_state(op: Any) -> bool:
    return not isinstance(op, _compat.OpOverload) or _compat.is_random(op) or not _compat.is_torchs_own(op)


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(found.append, [value], {})
    return found


class _Slot(int):
    """Stands for a plain tensor among the arguments of a step."""


def _fill(value: Any, tensors: dict[int, Any]) -> Any:
    if type(value) is list:
        return [_fill(item, tensors) for item in value]
    return tensors[value] if type(value) is _Slot else value


class Step(NamedTuple):
    """A call, or an upload: then `op` is None, and `args` are the tensor, its spec and its label."""

    op: Any
    args: list[Any]
    kwargs: dict[str, Any]
    reads: list[int]
    makes: list[int]
    writes: list[int]


@dataclass
class PlainProgram:
    """The calls on plain tensors that a replay makes on the client.

    `held` are the tensors from outside that are not arguments, by slot. `fixed` slots never change.
    """

    steps: list[Step]
    held: dict[int, torch.Tensor]
    fixed: set[int]

    def fold(self) -> PlainProgram:
        """Make the `fixed` tensors now, and return a program that holds them in place of their steps."""
        once = [step for step in self.steps if step.makes and self.fixed.issuperset(step.makes)]
        rest = [step for step in self.steps if not (step.makes and self.fixed.issuperset(step.makes))]
        made = PlainProgram(once, {}, set()).run({}, {}, None)
        read = {slot for step in rest for slot in step.reads}
        return PlainProgram(rest, self.held | {slot: x for slot, x in made.items() if slot in read}, set())

    @cached_property
    def _calls(self) -> list[Any]:
        """Each step, with where its arguments have slots, or None if any lies deeper."""
        calls = []
        for op, args, kwargs, reads, makes, _ in self.steps:
            places = [(k, slot) for k, slot in enumerate(args) if type(slot) is _Slot]
            calls.append(
                (
                    _compat.direct(op) if isinstance(op, _compat.OpOverload) else op,
                    args,
                    kwargs,
                    places if len(places) == len(reads) else None,
                    makes,
                )
            )
        return calls

    def run(self, given: dict[int, Any], uploaded: dict[int, Operand], site: Site) -> dict[int, Any]:
        """Return the tensors by slot, of which the arguments have the first. Fill in `uploaded`, by label."""
        tensors = given | self.held
        if not self.steps:
            return tensors
        with torch.no_grad(), _compat.no_autocast():  # the steps were recorded below both
            for op, args, kwargs, places, makes in self._calls:
                if op is None:
                    rt = runtime()
                    with rt.lock:
                        uploaded[args[2]] = data_movement.upload(rt, tensors[args[0]], args[1], site)
                    continue
                if places is None:
                    args, kwargs = _fill(args, tensors), {k: _fill(v, tensors) for k, v in kwargs.items()}
                else:
                    args = args.copy()
                    for k, slot in places:
                        args[k] = tensors[slot]
                result = op(*args, **kwargs)
                if type(result) is torch.Tensor:
                    tensors[makes[0]] = result
                else:
                    tensors.update(zip(makes, tensors_in(result), strict=True))
        return tensors


class PlainMode(_compat.DispatchMode):
    """Hands the calls on plain tensors to its `recorder`, while it has one."""

    transparent = True
    recorder: PlainRecorder | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Tensor in types:
            return NotImplemented
        kwargs = kwargs or {}
        inputs = tensors_in([*args, *kwargs.values()])
        if any(isinstance(x, Tensor) for x in inputs):
            return NotImplemented
        if self.recorder is None:
            return op(*args, **kwargs)
        if _compat.is_composite(op):  # they arrive whole in inference mode, and may hide a read
            with self:
                return _compat.run_composite(op, args, kwargs)
        return self.recorder.call(op, args, kwargs, inputs)


class PlainRecorder:
    """Records the calls on plain tensors, and tracks which results may differ at a replay.

    A tensor varies if it comes from outside, from a random or custom operator, or from one that varies.

    Tensors that share memory are one family, named by its first slot. `internal` tells whether the core
    itself is making the call, and `refuse` takes the reason why the recording cannot be replayed.
    """

    def __init__(self, internal: Callable[[], bool], refuse: Callable[[str], None]) -> None:
        self._internal, self._refuse = internal, refuse
        self._slots: WeakMap[torch.Tensor, _Slot] = WeakMap()
        self._families: list[int] = []
        self._varying: set[int] = set()
        self._outside: set[int] = set()
        self.held: dict[int, torch.Tensor] = {}
        self._scratch: set[int] = set()
        self._made: WeakMap[torch.UntypedStorage, None] = WeakMap()
        self._steps: list[Step] = []
        self._writes = Counter[int]()  # by family

    def _add(self, tensor: torch.Tensor, family: int | None = None) -> _Slot:
        slot = self._slots[tensor] = _Slot(len(self._families))
        self._families.append(slot if family is None else family)
        return slot

    def enter(self, tensor: torch.Tensor) -> _Slot:
        """Take a tensor from outside."""
        slot = self._add(tensor)
        self._varying.add(slot)
        self._outside.add(slot)
        return slot

    def slot(self, tensor: torch.Tensor) -> _Slot:
        if tensor not in self._slots:
            if _storage(tensor) is not None and _storage(tensor) in self._made:
                self._refuse("a plain tensor was made in a way that torch does not report")
            self.held[self.enter(tensor)] = tensor
        return self._slots[tensor]

    def knows(self, tensor: torch.Tensor) -> bool:
        return tensor in self._slots

    def derived(self, tensor: torch.Tensor) -> bool:
        """Whether a recorded call gave it."""
        return tensor in self._slots and self._slots[tensor] not in self._outside

    def varies(self, tensor: torch.Tensor) -> bool:
        return tensor not in self._slots or self._families[self._slots[tensor]] in self._varying

    def note_call(self, function: Any, args: Sequence[Any], result: Any, written: Sequence[Any] = ()) -> None:
        """Note a call that no dispatcher has seen. Each replay makes it, and gets other values from it."""
        with _compat.plain_torch():
            writes = [self.slot(x) for x in tensors_in(written)]
            self._keep(function, *map_tensors(self.slot, args, {}), tensors_in(args), result, writes)

    def call(self, op: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor]) -> Any:
        """Make a call of an overload, whose tensors are `inputs`, and note it."""
        if op is torch.ops.aten.lift_fresh.default:  # as from torch.tensor([1, 2])
            self._keep(torch.ops.aten.clone.default, [args[0].clone()], {}, [], args[0], [])
            return args[0]
        result = op(*args, **kwargs)
        if any(x.is_meta for x in inputs or tensors_in(result)):
            return result
        if any(map(self.varies, inputs)) and _compat.reads_values(op, args):
            raise read_error(current_site())
        writes = [self.slot(x) for x in written_tensors(op, args, kwargs)]
        if torch.Tag.inplace_view in op.tags and self._outside.intersection(writes):
            self._refuse("it changes the shape or storage of a tensor from outside")
        self._keep(op, *map_tensors(self.slot, args, kwargs), inputs, result, writes)
        return result

    def _keep(
        self, op: Any, args: Any, kwargs: Any, inputs: list[Any], result: Any, writes: list[Any]
    ) -> None:
        reads = [self.slot(x) for x in inputs]
        makes: list[int] = []
        shared = {_storage(x): self._families[slot] for x, slot in zip(inputs, reads, strict=True)}
        shared.pop(None, None)
        for y in tensors_in(result):
            if not any(y is x for x in inputs):
                slot = self._add(y, shared.get(_storage(y)))
                if _storage(y) is not None and shared.setdefault(_storage(y), slot) == slot:
                    self._made[_storage(y)] = None
                if self._internal():
                    self._scratch.add(slot)
            makes.append(self._slots[y])
        if _has_state(op) or any(map(self.varies, inputs)):
            self._varying.update([self._families[slot] for slot in makes + writes])
        self._writes.update([self._memory(slot) for slot in writes])
        self._steps.append(Step(op, args, kwargs, list(reads), makes, writes))

    def _memory(self, slot: int) -> int:
        """Tensors from outside count as one, since any two may share memory at a later call."""
        return -1 if self._families[slot] in self._outside else self._families[slot]

    def note_upload(self, tensor: torch.Tensor, spec: Spec, label: int) -> tuple[Any, ...]:
        """Return a key that two uploads share only if they carry the same value at every replay."""
        slot = self.slot(tensor)
        if self.varies(tensor):
            self._steps.append(Step(None, [slot, spec, label], {}, [slot], [], []))
        version = self._writes[self._memory(slot)]
        return self._families[slot], version, tensor.storage_offset(), plain_key(tensor), spec

    def outlives(self, results: Iterable[torch.Tensor]) -> bool:
        """Whether something other than these results still holds a tensor that was made inside."""
        returned = {id(each) for y in results for each in (y, _compat.base_of(y))}
        known = self._scratch.union(self.held)
        return any(slot not in known and id(x) not in returned for x, slot in list(self._slots.items()))

    def finish(self, results: Iterable[int], uploads: Iterable[int]) -> tuple[PlainProgram, dict[int, Any]]:
        """Keep the steps that these slots and the uploads with these labels need, and those with effects.

        Also return the new number of each slot, which does not depend on the steps that are left out.
        """
        family, labels = self._families.__getitem__, set(uploads)
        slots = set(results)
        changing = self._varying | set(self._writes) | set(map(family, slots))
        needed = set(map(family, slots)) | self._outside
        kept: list[Step] = []
        for step in reversed(self._steps):
            if step.op is None:
                wanted = step.args[2] in labels
            else:
                changes = any(family(slot) in needed for slot in step.writes)
                # What the core draws while it infers an operator is no effect of the function's.
                acts = _has_state(step.op) and self._scratch.isdisjoint(step.makes)
                wanted = changes or acts or not slots.isdisjoint(step.makes)
            if wanted:
                kept.append(step)
                slots.update(step.reads)
                needed.update(map(family, step.reads))
        kept.reverse()
        used = dict.fromkeys([*sorted(self._outside), *(slot for step in kept for slot in step.makes)])
        numbers: dict[int, Any] = {slot: _Slot(k) for k, slot in enumerate(used)}
        steps = [
            Step(
                step.op,
                _fill(list(step.args), numbers),
                {name: _fill(value, numbers) for name, value in step.kwargs.items()},
                *([numbers[slot] for slot in each] for each in (step.reads, step.makes, step.writes)),
            )
            for step in kept
        ]
        fixed = {numbers[slot] for slot in used if family(slot) not in changing}
        for step in steps:  # one that reads a changing tensor is made again, and so is all that follows it
            if not fixed.issuperset([*step.reads, *step.makes]):
                fixed.difference_update(step.makes)
        return PlainProgram(steps, {numbers[slot]: x for slot, x in self.held.items()}, fixed), numbers
