"""The base class of every operator."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, ClassVar, Literal, NamedTuple, final

import torch

from dtorch_core._compat import OpOverload
from dtorch_core._errors import PluginError
from dtorch_core._layout.mesh import Device, DeviceMesh
from dtorch_core._layout.spec import ShardInfo, Spec
from dtorch_core._layout.tensor_meta import TensorMeta
from dtorch_core._operators.matching import Match, match
from dtorch_core._operators.operand import Operand
from dtorch_core._operators.signature import PlacementSignature, Row

_ids = count(1)

StreamKind = Literal["compute", "communicate"]


@dataclass(frozen=True)
class OpParam:
    """The arguments of one operator type that are not tensors. Subclass it as a frozen dataclass."""


class Stream(NamedTuple):
    """An ordered queue of work on a device. `kind` is "compute" or "communicate"."""

    device: Device
    kind: StreamKind


@dataclass(frozen=True)
class OperatorAssignInfo:
    """The streams that an operator runs on: one on each device, all of one kind."""

    streams: tuple[Stream, ...]

    @classmethod
    def on(cls, mesh: DeviceMesh, kind: StreamKind = "compute") -> OperatorAssignInfo:
        """The streams of this kind on every device of `mesh`."""
        return cls(tuple([Stream(device, kind) for device in mesh.devices]))


class Cost(NamedTuple):
    """The work of one call over the whole tensors: its FLOPs, and the bytes that it reads and writes."""

    flops: int
    bytes: int


@dataclass(frozen=True)
class CheckHints:
    """What the conformance kit cannot find out about an operator by running it.

    `uninitialized`: the outputs' values are arbitrary, as with `empty_like`.
    `keep_values`: these inputs have a precondition that no kernel checks, such as being sorted or unique.
    `keep_layouts`: the kernel relies, without checking, on these inputs lying in memory as in the example.
    `late_errors`: inference cannot tell all shapes and dtypes that the kernel refuses.
    `tolerance`: a factor on the tolerance for floats, for an ill-conditioned function.
    `finite`: what non-finite inputs give depends on which of its kernels torch picks, so none are drawn.
    `params`: the only values that a field of the param, or an argument of the torch call, may take. With an
    empty list it keeps the example's.
    `trusts_arguments`: the torch function does not validate its arguments, and may crash the process on bad
    ones. It is never given a call that inference refuses.
    `surrogate_gradient`: the gradient is meant to differ from the derivative, as a straight-through one does.
    """

    uninitialized: bool = False
    keep_values: Sequence[int] = ()
    keep_layouts: Sequence[int] = ()
    late_errors: bool = False
    tolerance: float = 1.0
    finite: bool = False
    params: Mapping[str, Sequence[object]] = field(default_factory=dict, hash=False)
    trusts_arguments: bool = False
    surrogate_gradient: bool = False


class Operator(ABC):
    """One operation on tensors of known shapes and placements.

    A subclass sets `op_type` and `param_type`, and writes `infer_output_meta` and `compute`. An instance
    serves every call with the same param and input specs, on all devices at once: it must keep no state
    between calls of `compute`.

    `inputs` are Operands (None for an absent optional one) and `outputs` are filled in by `infer`.
    """

    op_type: ClassVar[str]
    """A unique name, such as "acme::softcap"."""

    param_type: ClassVar[type[OpParam]]
    """The operator's own subclass of `OpParam`."""

    torch_ops: ClassVar[Sequence[OpOverload]] = ()
    """The ATen or `torch.library` overloads that this operator serves, through `from_torch`."""

    overrides: ClassVar[bool] = False
    """Whether it takes the place of another pack's operator with the same `op_type` or torch overloads."""

    def __init__(self, param: Any, inputs: Sequence[Operand | None], device_mesh: DeviceMesh) -> None:
        self.id = next(_ids)
        self.param = param
        self.inputs: Sequence[Any] = tuple(inputs)
        self.outputs: Sequence[Operand] = ()
        self.device_mesh = device_mesh
        self.assign_info = OperatorAssignInfo(())
        self.output_metas: Sequence[TensorMeta] = ()
        self.declared_rows: Sequence[Row] = ()
        self.rows: Sequence[Row] = ()  # those that `compute` runs on: none reduces a pending sum first

    def __getstate__(self) -> dict[str, Any]:
        """A worker needs no placement rules, and works out again a cached property that is a function."""
        state = {
            name: value
            for name, value in self.__dict__.items()
            if name != "_match"
            and not (callable(value) and isinstance(getattr(type(self), name, None), cached_property))
        }
        return state | {"rows": (), "declared_rows": ()}

    # The declarations below are plain class attributes in most operators, and properties where they
    # depend on the param.

    @property
    def mutates(self) -> Sequence[int]:
        """The inputs that `compute` writes to."""
        return ()

    @property
    def aliases(self) -> Mapping[int, int]:
        """Outputs that share memory with an input, as {output: input}: views, or a mutated input itself."""
        return {}

    @property
    def random(self) -> bool:
        """Whether it draws from torch's generator. It then runs once, on whole tensors, at the call."""
        return False

    @property
    def data_dependent(self) -> bool:
        """Whether output shapes depend on values. It then runs like a random operator, with no inference."""
        return False

    @property
    def ignores(self) -> Sequence[int]:
        """Inputs whose values it never reads. Neither a random operator nor a stored Shard gathers them."""
        return ()

    @property
    def side_effects(self) -> bool:
        """Whether it must run, in order, even if its outputs are empty or unused."""
        return False

    @property
    def answers(self) -> bool:
        """Of an operator with no output tensor: whether a call starts it at once and gives a future."""
        return True

    @property
    def traceable(self) -> bool:
        """Whether `compute` works only by torch calls, which a runner may record once and repeat."""
        return False

    @property
    def narrow_inputs(self) -> Sequence[int]:
        """The float32 inputs that `compute` also takes in the 16-bit type that a weight may be held in."""
        return ()

    @property
    def fallback(self) -> bool:
        """Whether it serves a call that has no placement rule. Traces list such calls under `fallbacks`."""
        return False

    @property
    def uses_kernel(self) -> bool | None:
        """Of a fused operator: whether its kernel runs, and not its composite. Traces say which."""
        return None

    @property
    def name(self) -> str:
        """The `op_type` and the instance's id."""
        return f"{self.op_type}#{self.id}"

    @final
    def infer(self) -> Match:
        """Run the lifecycle: check, infer meta, match placements, assign streams."""
        self.check_input()
        self.output_metas = metas = tuple(self.infer_output_meta())
        if len(metas) != self.infer_output_size() or not all(isinstance(meta, TensorMeta) for meta in metas):
            raise PluginError(
                f"{self.op_type}.infer_output_meta must return {self.infer_output_size()} dt.TensorMeta, "
                f"as infer_output_size says, not {metas}"
            )
        specs = [x and x.spec for x in self.inputs]
        given = [spec and spec.meta for spec in specs]
        self.declared_rows = self.placement_signature().rows(given, metas)
        # On one device a sum has one part, and a copy of it could change the strides and so the kernel.
        one_part = self.device_mesh.size() == 1 and any(spec and spec.partial for spec in specs)
        self.rows = [row for row in self.declared_rows if one_part or not row.reduces_first(given)]
        found = match(self.rows, specs, metas, self.device_mesh, self.mutates)
        self.outputs = [
            Operand(Spec.of(m, self.device_mesh, y)) for m, y in zip(metas, found.outputs, strict=True)
        ]
        self.assign_info = self.infer_assign_info()
        self._match = found
        return found

    @final
    def matched_inputs(self) -> list[Operand | None]:
        """After `infer`: the inputs as `compute` gets them. One that needs no redistribution is itself."""
        pairs: Any = zip(self.inputs, self._match.inputs, strict=True)
        return [x if x is None or to == x.spec.layout else Operand(x.spec.moved(to)) for x, to in pairs]

    def check_input(self) -> None:  # noqa: B027
        """Raise `dt.InputError` for inputs that the kernel would refuse."""

    def infer_output_size(self) -> int:
        """The number of output tensors."""
        return 1

    @abstractmethod
    def infer_output_meta(self) -> Sequence[TensorMeta]:
        """The global shape, strides and dtype of each output."""

    def placement_signature(self) -> PlacementSignature:
        """The placements that `compute` is right on. By default only Replicate."""
        return PlacementSignature()

    def infer_assign_info(self) -> OperatorAssignInfo:
        """The streams to run on. By default the compute stream of each device."""
        return OperatorAssignInfo.on(self.device_mesh)

    @abstractmethod
    def compute(self, inputs: Sequence[Any], shard: ShardInfo) -> Any:
        """Return one device's output shards from its input shards, without communicating.

        It is skipped on a device where all outputs are empty. An operator with no output tensor returns
        any Python value, which the caller gets through a future.
        """

    def specialize(self, shard: ShardInfo) -> Callable[..., torch.Tensor] | None:
        """For speed, an operator with one output may give a function that replaces `compute` on a device.

        It takes the input shards as its arguments and returns the output shard.
        """
        return None

    def decompose(self, inputs: Sequence[Any]) -> Any:
        """Build the result from other operators and `redistribute` calls on these dt.Tensors, or return None.

        It is tried when no row matches the placements. The calls that it makes are recorded once and
        replayed, so it cannot read values, draw random numbers or use plain tensors.
        """
        return None

    def draw_sharded(self, inputs: Sequence[Any]) -> Any:
        """Of a random operator, under `rng="sharded"`: its outputs, built from these dt.Tensors, or None.

        It runs at every call, and may seed itself from torch's generator. None leaves it to the controller.
        """
        return None

    def backward(self, grads: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        """The gradient of each input, or None, for a call made with `dt.call`."""
        raise PluginError(f"cannot differentiate through {self.op_type}: it defines no backward()")

    def cost(self) -> Cost:
        """The work of the call. By default no FLOPs, and the bytes of the inputs and outputs."""
        metas = [x.meta for x in self.inputs if x is not None] + list(self.output_metas)
        return Cost(flops=0, bytes=sum(meta.nbytes for meta in metas))

    def describe(self) -> str:
        """How traces and errors name this call."""
        return self.op_type

    @classmethod
    def from_torch(
        cls, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[OpParam, Sequence[Operand | None]] | None:
        """Turn a call of one of `torch_ops`, with Operands for tensors, into a param and inputs.

        Return None to leave this call to torch's decomposition or the fallback.
        """
        raise PluginError(f"{cls.op_type} lists torch_ops but defines no from_torch()")

    def to_results(self, outputs: Sequence[Any]) -> Sequence[Any]:
        """The overload's results from the output tensors, if some of its results are None or not tensors."""
        return outputs

    @classmethod
    def to_torch(
        cls, param: Any, inputs: Sequence[Any]
    ) -> tuple[Any, Sequence[Any], Mapping[str, Any]] | None:
        """The inverse of `from_torch`: the overload, args and kwargs that this call must equal. For tests."""
        return None

    @classmethod
    def examples(cls) -> Iterable[tuple[OpParam, Sequence[torch.Tensor | None]]]:
        """Params and plain inputs that the operator accepts, as seeds for tests."""
        return ()

    @classmethod
    def check_hints(cls, param: Any) -> CheckHints:
        """What the conformance kit must know to check calls with this param."""
        return CheckHints()
