"""The public names. The package imports this on first use, so that `dtorch --help` needs no torch."""

from dtorch_core._capture.captured import capture
from dtorch_core._dispatch.call import call, register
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
from dtorch_core._execution.future import Future
from dtorch_core._execution.memory import DeviceMemory, MemoryStats
from dtorch_core._layout.mesh import Device, DeviceMesh, init_device_mesh
from dtorch_core._layout.placement import Partial, Placement, Replicate, Shard
from dtorch_core._layout.ranges import Ranges
from dtorch_core._layout.spec import ShardInfo
from dtorch_core._layout.tensor_meta import TensorMeta
from dtorch_core._operators.factory import OperatorFactory
from dtorch_core._operators.library import LibraryOperator
from dtorch_core._operators.operand import Operand
from dtorch_core._operators.operator import CheckHints, Cost, Operator, OperatorAssignInfo, OpParam, Stream
from dtorch_core._operators.signature import PlacementSignature
from dtorch_core._runtime.runtime import init, shutdown, synchronize
from dtorch_core._tensor.creation import (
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
from dtorch_core._tensor.set_data import set_data
from dtorch_core._tensor.tensor import Tensor
from dtorch_core._tracing.spans import Span
from dtorch_core._tracing.trace import Trace, note_fallback, strict, trace
from dtorch_core.hookspecs import hookimpl

__all__ = [
    "CaptureError",
    "CheckHints",
    "Cost",
    "DTorchError",
    "Device",
    "DeviceError",
    "DeviceMemory",
    "DeviceMesh",
    "DimError",
    "Future",
    "InputError",
    "LibraryOperator",
    "MemoryStats",
    "OpParam",
    "Operand",
    "Operator",
    "OperatorAssignInfo",
    "OperatorFactory",
    "Partial",
    "Placement",
    "PlacementError",
    "PlacementSignature",
    "PluginError",
    "Ranges",
    "Replicate",
    "Shard",
    "ShardInfo",
    "Span",
    "Stream",
    "Tensor",
    "TensorMeta",
    "Trace",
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
    "ones",
    "rand",
    "randint",
    "randn",
    "register",
    "set_data",
    "shutdown",
    "strict",
    "synchronize",
    "trace",
    "zeros",
]
