"""What every family shares: a param that holds a torch call, and ways to rerun that call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar

import torch

import dtorch_core as dt
from dtorch_ops_standard import _compat
from dtorch_ops_standard._compat import OpOverload

aten = torch.ops.aten

Example = tuple[dt.OpParam, Sequence[torch.Tensor | None]]
Shards = Sequence[torch.Tensor]
"""One device's parts of an operator's inputs or outputs."""

Results = torch.Tensor | Sequence[torch.Tensor] | None
"""What a decomposition returns: its one result or several, or None if it does not apply."""


@dataclass(frozen=True)
class Slot:
    """Stands for an operator's input among the arguments of a call."""

    index: int


@dataclass(frozen=True)
class TorchCall(dt.OpParam):
    """An overload, by name so that it pickles, and its arguments with Slots for tensors."""

    op: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]


@cache
def overload(name: str) -> OpOverload:
    """The overload with a name such as "aten.add.Tensor"."""
    namespace, packet, variant = name.split(".")
    op: OpOverload = getattr(getattr(getattr(torch.ops, namespace), packet), variant)
    return op


def overloads(names: str) -> list[OpOverload]:
    """Overloads from a table such as "sum.dim_IntList mm". Those that this torch lacks are left out."""
    pairs = (name.partition(".") for name in names.split())
    found = (getattr(getattr(aten, packet, None), variant or "default", None) for packet, _, variant in pairs)
    return [op for op in found if op is not None]


def fill(value: Any, inputs: Sequence[Any]) -> Any:
    """Put inputs in the place of Slots."""
    if type(value) is Slot:
        return inputs[value.index]
    return [fill(item, inputs) for item in value] if type(value) is tuple else value


@cache
def parameters(op: OpOverload) -> dict[str, Any]:
    """The names of an overload's arguments, in order, with their defaults."""
    return {argument.name: argument.default_value for argument in _compat.schema(op).arguments}


def named(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All arguments of a call by name, with the defaults of those that were left out."""
    return parameters(op) | dict(zip(parameters(op), args, strict=False)) | dict(kwargs)


@contextmanager
def as_input_errors() -> Iterator[None]:
    """Re-raise torch's exceptions as `dt.InputError` or `dt.DimError`, with torch's message."""
    try:
        yield
    except dt.DTorchError:
        raise
    except IndexError as error:
        raise dt.DimError(str(error)) from None
    except (RuntimeError, ValueError, TypeError, OverflowError) as error:
        raise dt.InputError(str(error)) from None


class TorchOperator(dt.Operator):
    """An operator that serves a family of overloads by calling each on local shards.

    Its inputs are the call's tensors, in order. Each subclass gets a param type of its own.
    """

    param: TorchCall
    probe_value: ClassVar[int] = 1

    def __init_subclass__(cls) -> None:
        names = {"__module__": cls.__module__, "__qualname__": f"{cls.__qualname__}.param_type"}
        cls.param_type = type(f"{cls.__name__}Param", (TorchCall,), names)

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        """Whether the family has rules for this call. If not, torch decomposes it or the fallback runs it."""
        return True

    @classmethod
    def from_torch(cls, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not cls.takes(op, named(op, args, kwargs)):
            return None
        inputs: list[Any] = []

        def to_slots(value: Any) -> Any:
            if isinstance(value, dt.Operand | torch.Tensor):
                inputs.append(value)
                return Slot(len(inputs) - 1)
            return tuple([to_slots(item) for item in value]) if isinstance(value, list | tuple) else value

        make: Any = cls.param_type
        return make(
            str(op), to_slots(args), tuple([(name, to_slots(value)) for name, value in kwargs.items()])
        ), inputs

    @classmethod
    def to_torch(
        cls, param: TorchCall, inputs: Sequence[Any]
    ) -> tuple[Any, Sequence[Any], Mapping[str, Any]]:
        return overload(param.op), fill(param.args, inputs), {k: fill(v, inputs) for k, v in param.kwargs}

    @classmethod
    def example(cls, op: OpOverload, *args: Any, **kwargs: Any) -> Example:
        """An example, written as the torch call that it stands for."""
        found: Example = cls.from_torch(op, args, kwargs)
        return found

    @cached_property
    def op(self) -> OpOverload:
        return overload(self.param.op)

    @cached_property
    def op_name(self) -> str:
        """The overload's name without namespace and variant, such as "add_"."""
        return self.param.op.split(".")[1]

    @property
    def traceable(self) -> bool:
        return True

    def arguments(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """All the call's arguments by name, with `inputs` for its tensors."""
        return named(*self.to_torch(self.param, inputs))

    @cached_property
    def options(self) -> dict[str, Any]:
        """All the call's arguments by name, with Slots for its tensors."""
        return self.arguments([Slot(index) for index in range(len(self.inputs))])

    def rerun(self, inputs: Sequence[Any], **changes: Any) -> Any:
        """Make the call on other tensors, with some arguments changed."""
        op, args, kwargs = self.to_torch(self.param, inputs)
        args = [changes.pop(name, value) for name, value in zip(parameters(op), args, strict=False)]
        return _compat.kernel(op)(*args, **{**kwargs, **changes})

    def function(self) -> Callable[..., Any]:
        """The function that `call` calls. A family may name torch's Python binding, which is faster."""
        return _compat.kernel(self.op)

    @cached_property
    def direct(self) -> Callable[..., Any]:
        """The call as a function of the input tensors. It skips `fill` if they are its first arguments."""
        function, count, args = self.function(), len(self.inputs), self.param.args
        if args[:count] != tuple([Slot(index) for index in range(count)]):
            return lambda *inputs: self.rerun(inputs)
        rest, kwargs = args[count:], dict(self.param.kwargs)
        return (lambda *inputs: function(*inputs, *rest, **kwargs)) if rest or kwargs else function

    def call(self, inputs: Shards) -> Any:
        """Make the call on these tensors."""
        return self.direct(*inputs)

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        result = self.call(inputs)
        return [result] if type(result) is torch.Tensor else result

    def probe(self, shapes: Iterable[Sequence[int]] | None = None, **changes: Any) -> Any:
        """Make the call on tiny CPU tensors, which quickly gives torch's own dtypes and errors.

        They are full of `probe_value`. By default every dim longer than 1 shrinks to 1.
        """
        shapes = shapes or [[min(length, 1) for length in x.shape] for x in self.inputs]
        tiny = [
            torch.full(tuple(shape), self.probe_value, dtype=x.dtype, device="cpu")
            for shape, x in zip(shapes, self.inputs, strict=True)
        ]
        with as_input_errors():
            return self.rerun(tiny, **changes)

    def on_meta(self, **changes: Any) -> list[dt.TensorMeta]:
        """The outputs' meta by torch's meta kernel. Except for views, that is slow and sometimes lenient."""
        metas = [torch.empty_strided(x.shape, x.stride, dtype=x.dtype, device="meta") for x in self.inputs]
        with as_input_errors():
            result = self.rerun(metas, **changes)
        results = [result] if isinstance(result, torch.Tensor) else result or ()
        for tensor in results:
            if min(tensor.shape, default=0) < 0:  # torch misses it beside a length of 0
                raise dt.InputError(f"{self.op_name}: a length in {list(tensor.shape)} is negative")
        return [dt.TensorMeta.of(tensor) for tensor in results]

    def describe(self) -> str:
        return self.param.op


class InferredOnMeta(TorchOperator):
    """A family whose outputs are those of torch's meta kernel, unless it overrides `_metas`."""

    @cached_property
    def _metas(self) -> list[dt.TensorMeta]:
        return self.on_meta()

    def infer_output_size(self) -> int:
        return len(self._metas)

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        return self._metas


class MaybeInPlace(TorchOperator):
    """A family that serves its in-place overloads too, which write their first input and return it."""

    @cached_property
    def mutates(self) -> Sequence[int]:
        return (0,) if _compat.schema(self.op).is_mutable else ()

    @property
    def aliases(self) -> Mapping[int, int]:
        return {0: 0} if self.mutates else {}
