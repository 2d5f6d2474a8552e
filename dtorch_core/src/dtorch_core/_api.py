"""The public names. The package imports this on first use, so that `dtorch --help` needs no torch."""

from dtorch_core._client.call import call, register
from dtorch_core._client.capture.captured import capture
from dtorch_core._client.creation import (
    arange,
    distribute_tensor,
    empty,
    eye,
    from_local_tensors,
    full,
    linspace,
    ones,
    rand,
    randint,
    randn,
    zeros,
)
from dtorch_core._client.in_place import set_data
from dtorch_core._client.runtime import init, scratch_runtime, shutdown, synchronize, used_meshes
from dtorch_core._client.stages import one_batch
from dtorch_core._client.tensor import Tensor
from dtorch_core._client.trace import Trace, note_fallback, strict, trace
from dtorch_core._errors import (
    CaptureError,
    DeviceError,
    DimError,
    DTorchError,
    InputError,
    PlacementError,
    PluginError,
    WorkerError,
)
from dtorch_core._execution.device import DeviceContext
from dtorch_core._execution.eager import EagerGraphExecutor
from dtorch_core._execution.exchange import Exchange, Transport
from dtorch_core._execution.executor import Batch, Executor
from dtorch_core._execution.future import Future
from dtorch_core._execution.memory import DeviceMemory, MemoryStats
from dtorch_core._execution.reports import ErrorLog
from dtorch_core._execution.spans import Span, note_span
from dtorch_core._execution.worker import Worker
from dtorch_core._graph.graph import LogicalGraph, Node
from dtorch_core._graph.operand import Handle, Operand
from dtorch_core._graph.program import Program
from dtorch_core._interrupts import Monitor, uninterrupted
from dtorch_core._layout.mesh import Device, DeviceMesh, init_device_mesh
from dtorch_core._layout.meta import TensorMeta
from dtorch_core._layout.placement import Partial, Placement, Replicate, Shard
from dtorch_core._layout.ranges import Ranges
from dtorch_core._layout.spec import ShardInfo
from dtorch_core._operators.factory import OperatorFactory
from dtorch_core._operators.fuse import FuseOp
from dtorch_core._operators.library import LibraryOperator
from dtorch_core._operators.operator import CheckHints, Cost, Operator, OperatorAssignInfo, OpParam, Stream
from dtorch_core._operators.plan import Plan
from dtorch_core._operators.signature import PlacementSignature
from dtorch_core._operators.subgraph import SubGraphOp
from dtorch_core.hookspecs import hookimpl

__all__ = [
    "Batch",
    "CaptureError",
    "CheckHints",
    "Cost",
    "DTorchError",
    "Device",
    "DeviceContext",
    "DeviceError",
    "DeviceMemory",
    "DeviceMesh",
    "DimError",
    "EagerGraphExecutor",
    "ErrorLog",
    "Exchange",
    "Executor",
    "FuseOp",
    "Future",
    "Handle",
    "InputError",
    "LibraryOperator",
    "LogicalGraph",
    "MemoryStats",
    "Monitor",
    "Node",
    "OpParam",
    "Operand",
    "Operator",
    "OperatorAssignInfo",
    "OperatorFactory",
    "Partial",
    "Placement",
    "PlacementError",
    "PlacementSignature",
    "Plan",
    "PluginError",
    "Program",
    "Ranges",
    "Replicate",
    "Shard",
    "ShardInfo",
    "Span",
    "Stream",
    "SubGraphOp",
    "Tensor",
    "TensorMeta",
    "Trace",
    "Transport",
    "Worker",
    "WorkerError",
    "arange",
    "call",
    "capture",
    "distribute_tensor",
    "empty",
    "eye",
    "from_local_tensors",
    "full",
    "hookimpl",
    "init",
    "init_device_mesh",
    "linspace",
    "note_fallback",
    "note_span",
    "one_batch",
    "ones",
    "rand",
    "randint",
    "randn",
    "register",
    "scratch_runtime",
    "set_data",
    "shutdown",
    "strict",
    "synchronize",
    "trace",
    "uninterrupted",
    "used_meshes",
    "zeros",
]
