"""Serving an existing `torch.library` operator, given its placement rule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch

from dtorch_core import _compat
from dtorch_core._errors import InputError, PluginError
from dtorch_core._layout.spec import ShardInfo
from dtorch_core._layout.tensor_meta import TensorMeta
from dtorch_core._operators.einsum import Equation
from dtorch_core._operators.operand import Operand
from dtorch_core._operators.operator import CheckHints, Operator, OpParam
from dtorch_core._operators.signature import PlacementSignature


@dataclass(frozen=True)
class _Input:
    """Stands for one of the operator's inputs among the arguments of a call."""

    index: int


@dataclass(frozen=True)
class _Arguments(OpParam):
    """Every argument of the call, by name and in the schema's order."""

    arguments: tuple[tuple[str, Any], ...]

    def __getitem__(self, name: str) -> Any:
        return dict(self.arguments)[name]


def _fill(value: Any, inputs: Sequence[Any]) -> Any:
    if isinstance(value, _Input):
        return inputs[value.index]
    return [_fill(item, inputs) for item in value] if isinstance(value, tuple) else value


def _tensors(result: Any) -> list[Any]:
    return [] if result is None else list(result) if isinstance(result, list | tuple) else [result]


class LibraryOperator(Operator):
    """Serves an existing `torch.library` operator. A subclass sets `op` and `rule`, and writes `examples`.

    The outputs' meta comes from the op's fake kernel. `self.param["name"]` is an argument of the call.

    Attributes:
        op: The operator, as `torch.library.custom_op` returns it, or an overload.
        rule: An einsum-like placement rule with a term for each tensor argument, in order. Without one,
            inputs are replicated.
        linear: The inputs in which the operator is linear, as in the builder's `einsum`.
        any_split: Whether a device may hold several ranges of a sharded dim.
    """

    op: ClassVar[Any]
    rule: ClassVar[str | None] = None
    linear: ClassVar[Sequence[int | Sequence[int]]] = ()
    any_split: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "op" not in vars(cls):
            return
        cls.op = op = _compat.overload_of(cls.op)
        if not isinstance(op, _compat.OpOverload):
            raise PluginError(
                f"{cls.__name__}.op must be a torch.library operator or an overload, not {op!r}"
            )
        if any("Tensor" not in str(result.type) for result in _compat.schema(op).returns):
            raise PluginError(f"{op} returns something other than tensors, so {cls.__name__} cannot serve it")
        if cls.rule is not None:
            # So that a typo fails here, and not in a call.
            PlacementSignature.builder().einsum(cls.rule, linear=cls.linear)
        cls.op_type = vars(cls).get("op_type", op.name())
        cls.torch_ops = (op,)
        names = {"__module__": cls.__module__, "__qualname__": f"{cls.__qualname__}.param_type"}
        cls.param_type = type(f"{cls.__name__}Param", (_Arguments,), names)

    @classmethod
    def example(cls, *args: Any, **kwargs: Any) -> tuple[OpParam, Sequence[Any]]:
        """An example, written as the arguments of a call of `op`."""
        return cls.from_torch(cls.op, args, kwargs)

    @classmethod
    def from_torch(
        cls, op: _compat.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[OpParam, Sequence[Any]]:
        inputs: list[Any] = []

        def template(value: Any, holds_tensors: bool) -> Any:
            if isinstance(value, list | tuple):
                return tuple([template(item, holds_tensors) for item in value])
            if isinstance(value, Operand | torch.Tensor) or (holds_tensors and value is None):
                inputs.append(value)
                return _Input(len(inputs) - 1)
            return value

        schema = _compat.schema(op).arguments
        given = {a.name: a.default_value for a in schema if a.has_default_value()}
        given |= dict(zip([a.name for a in schema], args, strict=False)) | dict(kwargs)
        if len(args) > len(schema) or given.keys() != {a.name for a in schema}:
            raise InputError(f"the arguments given do not fit {_compat.schema(op)}")
        make: Any = cls.param_type
        return make(
            tuple([(a.name, template(given[a.name], "Tensor" in str(a.type))) for a in schema])
        ), inputs

    @classmethod
    def to_torch(cls, param: Any, inputs: Sequence[Any]) -> tuple[Any, Sequence[Any], Mapping[str, Any]]:
        values = {name: _fill(value, inputs) for name, value in param.arguments}
        return (
            cls.op,
            [values.pop(a.name) for a in _compat.schema(cls.op).arguments if not a.kwarg_only],
            values,
        )

    @classmethod
    def check_hints(cls, param: Any) -> CheckHints:
        return CheckHints(late_errors=True)  # fake kernels seldom check what the real one does

    def _call(self, inputs: Sequence[Any]) -> list[Any]:
        op, args, kwargs = self.to_torch(self.param, inputs)
        return _tensors(op(*args, **kwargs))

    def _inputs_of(self, argument: torch.Argument) -> list[int]:
        found = _tensors(_fill(self.param[argument.name], range(len(self.inputs))))
        return [index for index in found if self.inputs[index] is not None]

    @property
    def mutates(self) -> Sequence[int]:
        written = [a for a in _compat.schema(self.op).arguments if a.alias_info and a.alias_info.is_write]
        return [index for argument in written for index in self._inputs_of(argument)]

    @property
    def aliases(self) -> Mapping[int, int]:
        schema = _compat.schema(self.op)
        return {
            position: self._inputs_of(a)[0]
            for position, result in enumerate(schema.returns)
            for a in schema.arguments
            if result.alias_info and a.alias_info and result.alias_info.before_set == a.alias_info.before_set
        }

    @property
    def traceable(self) -> bool:
        return type(self).compute is LibraryOperator.compute

    @property
    def random(self) -> bool:
        return _compat.is_random(self.op)

    @cached_property
    def _metas(self) -> list[TensorMeta]:
        with _compat.plain_torch():
            inputs = [
                x and torch.empty_strided(x.shape, x.stride, dtype=x.dtype, device="meta")
                for x in self.inputs
            ]
            try:
                return [TensorMeta.of(y) for y in self._call(inputs)]
            except (RuntimeError, ValueError, IndexError, TypeError, AssertionError) as error:
                if "register_fake" in str(error) or "fake impl" in str(error):
                    raise PluginError(
                        f"{self.op} needs a fake kernel: see torch.library.register_fake"
                    ) from error
                raise InputError(f"{self.op_type}: {error}") from error

    def infer_output_size(self) -> int:
        return len(self._metas)

    def infer_output_meta(self) -> Sequence[TensorMeta]:
        return self._metas

    def placement_signature(self) -> PlacementSignature:
        """The rows of `rule`. The op may take other ranks than the rule names, and then runs whole."""
        if self.rule is None:
            return PlacementSignature()
        rule = Equation.parse(self.rule, self.linear, self.any_split)
        fits = rule.fits_ranks([x and x.meta for x in self.inputs], self.output_metas)
        return PlacementSignature((rule,) if fits else ())

    def compute(self, inputs: Sequence[Any], shard: ShardInfo) -> Any:
        return self._call(inputs)
