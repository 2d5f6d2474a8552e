"""The rewrite that starts each gather of a stored weight one use early, so that it overlaps with compute."""

from __future__ import annotations

from typing import Any

from dtorch_core import extend

_MOST_HELD = 256  # entries that may wait for the next gather


def _is_gather(inferred: extend.InferredOp) -> bool:
    moved = inferred.transfer
    return bool(moved and moved.source.layout.stored and not moved.target.layout.stored)


def _is_preparation(inferred: extend.InferredOp) -> bool:
    """Whether a call only makes another stored tensor of one, as a transpose or a cast does."""
    specs = (*inferred.inputs, *inferred.outputs)
    pure = not (inferred.written or inferred.transfer or inferred.operator.side_effects)
    return pure and len(inferred.inputs) == 1 < len(specs) and all(x and x.layout.stored for x in specs)


def _gathered_inputs(entry: Any) -> list[extend.Handle]:
    handles = entry.inputs if type(entry) is extend.Node else ()
    return [x for x in handles if x is not None and _is_gather(x.inferred)]


def _hoist(entries: list[Any], start: int, gather: int) -> None:
    """Move a gather, and the calls that prepare its input, up to `start`, unless another call makes that."""
    chain = [gather]
    for at in range(gather - 1, start - 1, -1):
        entry = entries[at]
        if type(entry) is extend.Node and entries[chain[0]].inputs[0] in entry.outputs:
            if not _is_preparation(entry.inferred):
                return
            chain.insert(0, at)
    rest = [entries[at] for at in range(start, gather) if at not in chain]
    entries[start : gather + 1] = [*(entries[at] for at in chain), *rest]


def prefetch(graph: extend.LogicalGraph) -> None:
    """Put each gather before the call that uses the one before it. So two weights are whole at once."""
    if not any("fsdp" in (mesh.mesh_dim_names or ()) for mesh in extend.used_meshes()):
        return
    entries: list[Any] = graph.entries
    last_use, gathers = None, []
    for at in range(len(entries)):
        entry = entries[at]
        if type(entry) is extend.Node and _is_gather(entry.inferred):
            gathers.append(at)
        elif used := _gathered_inputs(entry):
            # A gather that some other call uses was moved by an earlier pass.
            if last_use is not None and gathers and entries[gathers[0]].outputs[0] in used:
                _hoist(entries, last_use, gathers[0])
            last_use, gathers = at, []
    if last_use is not None and not graph.complete and len(entries) - last_use < _MOST_HELD:
        graph.hold(last_use)
