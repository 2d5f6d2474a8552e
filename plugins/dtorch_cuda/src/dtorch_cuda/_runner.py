"""The runner of a captured Program on a GPU. It runs it step by step once, and from then on as one graph.

NCCL needs all ranks to capture a collective, or none, and to launch the graphs of one capture together. So
the devices vote on each of these choices.
"""

from __future__ import annotations

import logging
import weakref
from collections import Counter
from collections.abc import Sequence
from operator import call
from typing import Any

import torch

import dtorch_core as dt
from dtorch_core import extend
from dtorch_cuda._collective import Collective, is_local, is_served
from dtorch_cuda._graph import Graph, GraphMemory, Shards
from dtorch_cuda._nccl import Nccl

_log = logging.getLogger("dtorch")
_NAME = "a CUDA graph"


def _switches() -> object:
    """The settings that torch reads as it launches a kernel, and that a recording does not depend on."""
    backends: Any = torch.backends
    matmul, cudnn = backends.cuda.matmul, backends.cudnn
    reductions = matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction
    return reductions, matmul.allow_fp16_accumulation, cudnn.conv.fp32_precision, cudnn.deterministic


def _refusal(program: extend.Program) -> str | None:
    """Why no graph could do all that the Program does, if so."""
    for inferred in program.inferred_ops:
        operator = inferred.operator
        if inferred.transfer:
            continue
        if operator.side_effects or not (operator.traceable or operator.uses_kernel):
            return f"{operator.describe()} is not traceable"
        if inferred.stream_kind != "compute":
            return f"{operator.describe()} runs on the communicate stream"
    return None


class GraphRunner:
    """Runs one Program on one device, again and again."""

    @classmethod
    def of(cls, program: extend.Program, device: extend.DeviceContext) -> GraphRunner | None:
        transfers = [each for each in program.inferred_ops if each.transfer]
        if not all(is_served(each, device.communicator) for each in transfers):
            _log.info("%s replays a capture without a CUDA graph: a collective is not NCCL's", device.device)
            return None
        linked = set[dt.Device]().union(*[each.devices for each in transfers if not is_local(each)])
        return cls(program, device, tuple(sorted(linked)) if device.device in linked else ())

    def __init__(
        self, program: extend.Program, device: extend.DeviceContext, members: tuple[dt.Device, ...]
    ) -> None:
        self._program, self._device, self._members = program, device, members
        self._nccl = Nccl.of(device) if members else None
        positions = {slot: k for k, slot in enumerate(program.inputs)}
        held, self._written, origins = set[int](), set[int](), dict(positions)
        for step in program.calls:
            for slot, spec in zip(step.inputs, step.inferred.inputs, strict=True):
                if slot in positions and spec and device.device in spec.mesh.devices:
                    held.add(positions[slot])
            for position, source, written in step.inferred.shared:
                if (origin := origins.get(step.inputs[source])) in held:
                    origins[step.outputs[position]] = origin
                    self._written.update([origin] if written else [])
        self._held = sorted(held)
        self._origins = [origins.get(slot) for slot in program.results]  # the inputs that results lie in
        self._graph: Graph | None = None
        self._switches: object = None
        self._refused: bool | None = None
        self._warm = False  # whether the last run took the steps one by one, with no error
        self._places: dict[int, tuple[weakref.ref[torch.UntypedStorage], int]] = {}
        self._moves = Counter[int]()
        self._captures = self._delay = 0

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        if self._refused is None:
            self._refuse(_refusal(self._program), logging.INFO)
        if not self._refused:
            shards = {k: self._device.resolve(inputs[k]) for k in self._held}
            if graph := self._graph_for(shards):
                inputs.clear()
                return self._launch(graph, shards)
        results, error = self._run_steps(inputs)
        self._warm, self._delay = error is None, self._delay - 1
        return results

    def _vote(self, objection: str | None) -> str | None:
        if self._nccl is None:
            return objection
        found = self._nccl.vote(self._members, _NAME, objection[:2000].encode() if objection else None)
        return found.decode(errors="replace") if found else None

    def _agree(self, own: bool) -> bool:
        return self._vote(None if own else "no") is None

    def _refuse(self, reason: str | None, level: int) -> None:
        """Give graphs up for good, if any device has a reason to."""
        reason = self._vote(reason)
        self._refused = reason is not None
        if reason is not None:
            _log.log(level, "%s replays a capture without a CUDA graph: %s", self._device.device, reason)

    def _graph_for(self, shards: Shards) -> Graph | None:
        """The graph to launch on these inputs, which are staged. It is captured now if that is due."""
        sound = not any(isinstance(shard, dt.WorkerError) for shard in shards.values())
        if self._agree(sound and self._stage(shards)):
            return self._graph
        moved = self._note_moves(shards) if sound else set()
        # The run before it loads kernels and connects NCCL, which no capture can.
        ready = sound and self._warm and self._delay <= 0 and self._device.communicator.exclusive
        if not self._agree(ready):
            return None
        self._refuse(self._capture(shards, moved), logging.WARNING)
        if self._refused:
            self._graph = None
        return self._graph

    def _stage(self, shards: Shards) -> bool:
        if self._graph is None or not self._graph.fits(shards) or _switches() != self._switches:
            return False
        self._graph.stage(shards)
        return True

    def _note_moves(self, shards: Shards) -> set[int]:
        """The inputs to stage: those that have just moved, or often do. A weight that moved once is not."""
        storages = {k: shard.untyped_storage() for k, shard in shards.items()}
        places = {k: (weakref.ref(storages[k]), int(shard.storage_offset())) for k, shard in shards.items()}
        moved = {
            k
            for k, (ref, offset) in self._places.items()
            if ref() is not storages[k] or offset != places[k][1]
        }
        self._places = places
        self._moves.update(moved)
        return moved | {k for k, count in self._moves.items() if count > 1}

    def _capture(self, shards: Shards, staged: set[int]) -> str | None:
        """Capture a new graph, and stage its inputs. Returns why that failed, if it did."""
        device, errors, entered = self._device, list[str](), list[bool]()
        self._delay, self._captures = 2**self._captures, self._captures + 1  # inputs may never settle
        self._graph, self._switches = None, _switches()

        def record(given: Shards) -> list[torch.Tensor | int | None]:
            entered.append(True)
            results, error = self._run_steps([given.get(k) for k in range(len(self._program.inputs))])
            errors.extend([str(error)] if error else [])
            if self._nccl:
                self._nccl.join()
            return [y if k is None else k for y, k in zip(results, self._origins, strict=True)]

        if self._nccl:
            self._nccl.join()
        with device.capture():
            try:
                if GraphMemory not in device.extras:
                    device.extras[GraphMemory] = GraphMemory(device.torch_device)
                self._graph = Graph(shards, staged)
                self._graph.capture(device.extras[GraphMemory], shards, record)
                self._graph.stage(shards)
            except RuntimeError as error:
                errors.append(str(error))
            if not entered:  # the peers are waiting in their captures' collectives
                self._run_steps([None] * len(self._program.inputs), dt.WorkerError(errors[0]))
        return errors[0] if errors else None

    def _run_steps(
        self, inputs: list[Any], error: dt.WorkerError | None = None
    ) -> tuple[list[Any], dt.WorkerError | None]:
        """The results, and the first error. A capture that has failed only passes its error to the peers."""
        program, device = self._program, self._device
        slots = program.frame(inputs)
        inputs.clear()
        for node, values in program.run(slots):
            if error and device.capturing:
                if node.inferred.transfer and device.device in node.inferred.devices:
                    Collective.fail(node, device, error)
                continue
            # A capture that CUDA has refused makes any call raise, a wait between streams too.
            outputs: Any = (device.guard(node) if device.capturing else call)(device.run_step, node, values)
            if isinstance(outputs, dt.WorkerError):
                error = outputs
                continue
            slots.update(zip(node.outputs, outputs, strict=False))
            error = error or next((y for y in outputs if isinstance(y, dt.WorkerError)), None)
            values.clear()  # or the loop would keep them alive past their frees
            del outputs
        results = list(map(slots.get, program.results))
        if device.capturing and not error:
            results = list(map(device.resolve, results))
            error = next((y for y in results if isinstance(y, dt.WorkerError)), None)
        return results, error

    def _launch(self, graph: Graph, shards: Shards) -> Sequence[Any]:
        device, self._warm = self._device, False
        for k in self._written if device.readers else ():
            device.wait_for_readers(shards[k])
        if self._nccl:
            self._nccl.run(self._members, _NAME, graph.launch)
            launched = None
        else:
            launched = device.guard(self._program.calls[0])(device.timed, _NAME, graph.launch)
        results = launched or device.guard(self._program.calls[-1])(graph.results, shards)
        if isinstance(results, dt.WorkerError):
            return [results if held else None for held in graph.has_results]
        return list(results)
