"""The machinery for authors of executors, runners, rewrites and parallelisms."""

from dtorch_core._capture.guards.python_state import PythonState
from dtorch_core._compat import DispatchMode, bypassable
from dtorch_core._errors import worker_error
from dtorch_core._execution.communicator import Communicator
from dtorch_core._execution.device_context import DeviceContext, Pending
from dtorch_core._execution.device_worker import DeviceWorker
from dtorch_core._execution.executor import MAX_HOST_DEVICES, Batch, Executor
from dtorch_core._execution.graph_executor import EagerGraphExecutor
from dtorch_core._graph.fuse_op import FuseOp
from dtorch_core._graph.graph import Handle, LogicalGraph, Node
from dtorch_core._graph.program import Program
from dtorch_core._graph.subgraph_op import SubGraphOp
from dtorch_core._interrupts import Monitor, uninterrupted
from dtorch_core._layout.cost import CostModel
from dtorch_core._layout.ranges import take
from dtorch_core._layout.transfer import Transfer
from dtorch_core._operators.inferred import InferredOp
from dtorch_core._plugins import loaded_packs
from dtorch_core._runtime.runtime import holds_values, one_batch, scratch_runtime, used_meshes
from dtorch_core._tensor.tensor import placements_like
from dtorch_core._tracing.spans import note_span

__all__ = [
    "MAX_HOST_DEVICES",
    "Batch",
    "Communicator",
    "CostModel",
    "DeviceContext",
    "DeviceWorker",
    "DispatchMode",
    "EagerGraphExecutor",
    "Executor",
    "FuseOp",
    "Handle",
    "InferredOp",
    "LogicalGraph",
    "Monitor",
    "Node",
    "Pending",
    "Program",
    "PythonState",
    "SubGraphOp",
    "Transfer",
    "bypassable",
    "holds_values",
    "loaded_packs",
    "note_span",
    "one_batch",
    "placements_like",
    "scratch_runtime",
    "take",
    "uninterrupted",
    "used_meshes",
    "worker_error",
]
