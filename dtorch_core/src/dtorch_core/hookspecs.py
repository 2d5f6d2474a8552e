"""Every hook that a pack can implement. A pack is a module named in the entry-point group `dtorch`."""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from dtorch_core._compat import OpOverload
    from dtorch_core._execution.collective import Launch
    from dtorch_core._execution.device_context import DeviceContext
    from dtorch_core._execution.executor import Batch, Executor
    from dtorch_core._graph.graph import LogicalGraph, Node
    from dtorch_core._graph.program import Program
    from dtorch_core._layout.spec import ShardInfo
    from dtorch_core._operators.inferred import InferredOp
    from dtorch_core._operators.operator import Operator, Stream

__all__ = ["hookimpl"]

_hookspec = pluggy.HookspecMarker("dtorch")
hookimpl = pluggy.HookimplMarker("dtorch")
"""The decorator that marks a pack's function as an implementation of the hook of that name."""


@_hookspec
def dtorch_operators() -> Iterable[type[Operator]]:
    """Return the pack's Operator classes."""


@_hookspec
def dtorch_decompositions() -> Mapping[str, Callable[[Operator, Sequence[Any]], Any]]:
    """Return decompositions for other packs' operators, by `op_type`.

    Each takes the operator and its inputs, and acts as `Operator.decompose` does. They are tried before
    the operator's own.
    """


@_hookspec(firstresult=True)
def dtorch_fallback(op: OpOverload) -> Callable[..., Any] | None:
    """Say how to serve a torch overload that no operator takes and that torch cannot decompose.

    Return an Operator class, whose `from_torch` then gets the call; a function, which gets the call's own
    arguments; or None. It is asked once for each overload. `dtorch ops` lists a function as derived from
    other overloads, unless its attribute `fallback` is true.
    """


@_hookspec
def dtorch_intercepts() -> Mapping[OpOverload, Callable[..., Any]]:
    """Return functions that take calls on dt.Tensors before autograd and torch's own decomposition do.

    This is for an overload that goes wrong for a tensor subclass before any operator hears of it. Its
    function is called as `function(proceed, *args, **kwargs)`. It may compute the result by other torch
    calls, which autograd then sees, or pass the call on with `proceed(*args, **kwargs)`.

    If an operator lists the overload too, and it is a composite, the function gets only the calls that the
    operator declines or that a layer such as autograd must see.
    """


@_hookspec
def dtorch_rewrites() -> Iterable[Callable[[LogicalGraph], None]]:
    """Return functions that edit `graph.entries` before each batch goes to the workers.

    A rewrite must keep every value that a tensor can still read. If `graph.complete` is false, it may
    `graph.hold` back the entries at the end, and sees them again with the next batch.
    """


@_hookspec(firstresult=True)
def dtorch_runner(program: Program, device: DeviceContext) -> Callable[[list[Any]], Sequence[Any]] | None:
    """Return what runs a whole Program on one device, or None to leave it to the core's loop in Python.

    The function gets a list of the inputs, which it empties, and returns the results, with None for those
    that lie elsewhere. It hands any step that it cannot run to `device.run_step`. If it runs collectives
    itself, it must do so on all their devices. Both are called on the device's worker.
    """


@_hookspec(firstresult=True)
def dtorch_collective(inferred: InferredOp, device: DeviceContext) -> Launch | None:
    """Return what does one device's part of `inferred.transfer`, or None to leave it to the executor.

    It is asked once on each device, and must answer on all of them or on none. The function is called on the
    compute thread, as `launch(node, shard, build)`. `shard` may be an error, and is None on a device that
    only receives. `build({sender: piece})` makes the new shard from the source regions of the device's
    routes. It returns a list with the new shard, an error or an `extend.Pending`, or `[]` if it only sends.
    """


@_hookspec
def dtorch_status() -> str | None:
    """Return a line for `dtorch plugins`, such as why a part of the pack is not in use."""


@_hookspec(firstresult=True)
def dtorch_kernel(operator: Operator, shard: ShardInfo) -> Callable[..., Any] | None:
    """Return a faster kernel for an inferred operator of any pack, on one device, or None.

    It is asked once, for an operator with one output, and replaces `Operator.specialize`. The function
    must work by torch calls alone. Its attribute `narrow_inputs` may list the float32 inputs that it also
    takes in the 16-bit type that a weight is held in.
    """


@_hookspec
def dtorch_executors() -> Mapping[str, Callable[..., Executor]]:
    """Return executor factories by name. A factory gets the keyword options of `dt.init`."""


@_hookspec
def dtorch_test_strategies(operator: type[Operator]) -> Any:
    """Return a hypothesis strategy of `(param, inputs)` for an operator of any pack, or None.

    The conformance kit draws from it as well as from `examples()`. Import hypothesis inside the hook.
    """


@_hookspec
def dtorch_operator_created(node: Node) -> None:
    """Observe a call as it enters the graph, on the caller's thread."""


@_hookspec
def dtorch_batch_submitted(batch: Batch) -> None:
    """Observe a batch that has gone to the executor."""


@_hookspec
def dtorch_before_compute(operator: Operator, stream: Stream) -> None:
    """Observe a kernel or collective about to run, on its worker's thread."""


@_hookspec
def dtorch_after_compute(operator: Operator, stream: Stream) -> None:
    """Observe that it has ended, well or not. On CUDA that means launched, not finished."""
