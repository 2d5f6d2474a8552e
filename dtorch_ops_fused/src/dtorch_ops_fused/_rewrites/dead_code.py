"""Dead code elimination: the rewrite that drops calls whose results nothing reads."""

from __future__ import annotations

from itertools import chain
from operator import itemgetter
from typing import Any

import torch

from dtorch_core import extend
from dtorch_ops_fused._rewrites.torch_calls import torch_call

# Inference refuses all that these would, so dropping one hides no error. A bad index or a singular matrix
# shows only when its kernel runs, and so may anything in an operator that is not torch's.
_CANNOT_FAIL = """
    _softmax _to_copy addmm amax amin baddbmm bmm cat clone convolution layer_norm linear matmul mean mm
    native_layer_norm rms_norm scaled_dot_product_attention softmax sum gelu silu
""".split()  # noqa: SIM905
_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")


def _can_drop(inferred: extend.InferredOp) -> bool:
    if _can_drop not in inferred.memo:
        call = torch_call(inferred)
        name = call.name.partition(".")[0] if call else None
        if call is None or name == "masked_fill":  # whose value may overflow
            inferred.memo[_can_drop] = False
        elif name in _DIVISIONS:
            inferred.memo[_can_drop] = inferred.operator.outputs[0].dtype.is_floating_point
        else:
            inferred.memo[_can_drop] = (
                bool(inferred.views) or name in _CANNOT_FAIL or torch.Tag.pointwise in call.op.tags
            )
    return bool(inferred.memo[_can_drop])


def drop_dead(graph: extend.LogicalGraph) -> None:
    """Drop each harmless call whose outputs are freed unread, and those that only such calls read."""
    entries: list[Any] = graph.entries
    freed = {entry for entry in entries if type(entry) is extend.Handle}
    if not freed:
        return
    nodes = [entry for entry in entries if type(entry) is not extend.Handle]
    unread = set(freed)
    unread.difference_update(chain.from_iterable(map(itemgetter(1), nodes)))
    if not unread or not any(_can_drop(node[0]) for node in nodes if unread.issuperset(node[2])):
        return
    dropped = set[int]()
    for node in reversed(nodes):
        if freed.issuperset(node[2]) and _can_drop(node[0]):
            dropped.update(map(id, (node, *node[2])))
        else:
            freed.difference_update(node[1])
    entries[:] = [entry for entry in entries if id(entry) not in dropped]
