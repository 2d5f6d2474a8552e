"""The private parts of autograd's graph and of `torch.optim` that a captured training step meets."""

from __future__ import annotations

from collections.abc import Iterable
from types import CodeType
from typing import Any

import torch

_C: Any = torch._C

BACKWARD_CODE: CodeType = torch.autograd.graph._engine_run_backward.__code__
BACKWARD_FIELDS = frozenset(["_backward_hooks", "_backward_pre_hooks"])  # of a module
HOOK_TABLES = _C.TensorBase._backward_hooks.__get__, _C.TensorBase._post_accumulate_grad_hooks.__get__
STEP_WRAPPER_CODE: CodeType = torch.optim.Optimizer.profile_hook_step(len).__code__
# Counters that torch advances by itself, by class: they number all hooks, and all calls of compiled code.
IDLE_COUNTERS = {
    ("torch.utils.hooks", "RemovableHandle"): "next_id",
    ("torch._dynamo.mutation_guard", "GenerationTracker"): "generation",
}
next_node_number = _C._autograd._get_sequence_nr


def node_number(node: Any) -> int:
    """What `next_node_number` gave on the thread that made this node of autograd's graph, just before."""
    return int(node._sequence_nr())


def graph_behind(outputs: Iterable[Any]) -> list[Any]:
    """The nodes that a backward pass from these tensors or gradient edges can reach."""
    nodes: list[Any] = [y.grad_fn if isinstance(y, torch.Tensor) else y.node for y in outputs]
    seen = {None, *nodes}
    nodes = [node for node in nodes if node is not None]
    for node in nodes:  # it grows
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes


def leaf_of(node: Any) -> torch.Tensor | None:
    """The tensor into whose `grad` the node accumulates, if it does."""
    return node.variable if type(node) is _C._functions.AccumulateGrad else None


def has_node_hooks(node: Any) -> bool:
    """Whether Python hooks are on the node itself. Only a new hook's handle leads to their table."""
    for register in (node.register_hook, node.register_prehook):
        handle = register(id)
        handle.remove()
        if handle.hooks_dict_ref():
            return True
    return False


def watches_autograd() -> bool:
    """Whether anomaly detection or hooks on saved tensors are on."""
    return bool(torch.is_anomaly_enabled() or _C._autograd._top_saved_tensors_default_hooks(True))
