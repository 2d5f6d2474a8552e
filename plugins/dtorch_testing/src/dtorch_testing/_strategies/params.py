"""Params: other values for a dataclass's fields or a torch call's arguments, by their declared types."""

from __future__ import annotations

import dataclasses
import enum
import math
import types
import typing
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import torch
from hypothesis import strategies as st

import dtorch_core as dt
from dtorch_testing import _compat
from dtorch_testing._binding import TorchCall, param_of, tensors_in, torch_call
from dtorch_testing._call import Call, Inputs
from dtorch_testing._errors import Refused
from dtorch_testing._strategies.shapes import chance
from dtorch_testing._strategies.tensors import FLOATS

_Param = TypeVar("_Param", bound=dt.OpParam)
_Strategy = st.SearchStrategy[object]

_FLOATS = (0.0, 1.0, -1.0, 0.5, 2.0, -0.5, -2.5, 1e-3, 1e-6, 100.0, 1e4, -1e3)
_INTEGERS = (0, 1, -1, 2, -2, 3, -3, 4, 5, 8, 17)
_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last)


class _Scalar:
    """Stands for the schema type Scalar: an int or a float."""


_SCHEMA_TYPES: dict[str, object] = {
    "bool": bool,
    "int": int,
    "SymInt": int,
    "float": float,
    "number": _Scalar,
    "str": str,
    "ScalarType": torch.dtype,
    "MemoryFormat": torch.memory_format,
}


class Field(NamedTuple):
    """A value of a param that is not a tensor, with its declared type."""

    value: object
    annotation: object


class Context(NamedTuple):
    """`ndim` is the inputs' largest rank, for ints that are dims. `seen` are the examples' values."""

    ndim: int = 3
    seen: Sequence[object] = ()


def alternatives(field: Field, context: Context, bounds: Sequence[object] = ()) -> _Strategy | None:
    """Values for a field, or None if its type offers none."""
    value, kind = field
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        for narrowing in arguments[1:]:
            if isinstance(narrowing, st.SearchStrategy):
                return narrowing
            if isinstance(narrowing, range | tuple | list):
                return st.sampled_from(narrowing)
        return alternatives(Field(value, arguments[0]), context, arguments[1:])
    if origin is Literal:
        return st.sampled_from(arguments)
    if origin in (typing.Union, types.UnionType):
        found = [alternatives(Field(value, each), context, bounds) for each in arguments]
        return _one_of(found)
    if origin in (tuple, Sequence):
        return _tuples(value if isinstance(value, tuple | list) else None, arguments, context)
    if kind in (Any, object) and value is not None:
        inferred = tuple[Any, ...] if type(value) is tuple else type(value)
        return None if inferred is object else alternatives(Field(value, inferred), context)
    return _leaves(value, kind, context, bounds) if isinstance(kind, type) else None


def _leaves(value: object, kind: type, context: Context, bounds: Sequence[object]) -> _Strategy | None:
    options: Sequence[object] = ()
    if kind is int:
        near = value if isinstance(value, int) else 1
        dims = list(range(context.ndim)) + list(range(-1, -context.ndim - 1, -1))
        numbers = [*dims * (2 if near in dims else 0), near - 1, near + 1, 2 * near, *_INTEGERS]
        options = _within([n for n in numbers if abs(n) < 2**62], bounds, 1)
    elif kind in (float, _Scalar):
        eighths = [k / 8 for k in range(-21, 22, 6)]
        options = _within([*_FLOATS, *eighths, *([0, 1, 2, -3] if kind is _Scalar else ())], bounds, 1e-3)
    elif kind is bool:
        options = [not value] if isinstance(value, bool) else [False, True]
    elif issubclass(kind, enum.Enum):
        options = list(kind)
    elif kind is str:
        options = sorted({each for each in context.seen if isinstance(each, str) and each != value})
    elif dataclasses.is_dataclass(kind) and isinstance(value, kind):
        return _records(value, context) if _variable(_fields(value), context) else None
    else:
        known: dict[type, Sequence[object]] = {
            types.NoneType: [None],
            torch.dtype: [*FLOATS, torch.int64, torch.int32, torch.bool, torch.complex64],
            torch.memory_format: _MEMORY_FORMATS,
        }
        options = known.get(kind, ())
    return st.sampled_from(options) if options else None


def _within(numbers: list[float], bounds: Sequence[object], step: float) -> list[float]:
    """The numbers that bounds such as `annotated_types.Interval(gt=0, le=1)` allow, and the ends."""
    lows, highs = [], []
    for bound in bounds:
        lows += [
            at + gap
            for name, gap in (("ge", 0), ("gt", step))
            if (at := getattr(bound, name, None)) is not None
        ]
        highs += [
            at - gap
            for name, gap in (("le", 0), ("lt", step))
            if (at := getattr(bound, name, None)) is not None
        ]
    low, high = max(lows, default=-math.inf), min(highs, default=math.inf)
    return [n for n in (*numbers, *(type(step)(end) for end in lows + highs)) if low <= n <= high]


def _tuples(value: Sequence[object] | None, kinds: Sequence[object], context: Context) -> _Strategy | None:
    """Tuples that differ from `value` in one element or in all, or if their length is free, in that."""
    free = len(kinds) == 1 or kinds[-1:] == (...,)
    items = tuple(value) if value is not None else () if free else (None,) * len(kinds)
    types_of = [kinds[0]] * (len(items) + 1) if free else list(kinds)
    if len(types_of) < len(items):
        return None
    each = [
        alternatives(Field(*pair), context)
        for pair in zip((*items, *items[-1:], None), types_of, strict=False)
    ]

    def at(k: int, strategy: _Strategy, stop: int) -> _Strategy:
        return strategy.map(lambda item: (*items[:k], item, *items[stop:]))

    options: list[_Strategy | None] = []
    if value is not None or free:
        options += [at(k, strategy, k + 1) for k, strategy in enumerate(each) if strategy is not None]
    present = [strategy for strategy in each[: len(items)] if strategy is not None]
    if items and len(present) == len(items):
        options.append(st.tuples(*present))
    if free and present:
        options += [
            st.just(items[1:]),
            st.just(items[::-1]),
            present[0].map(lambda item: (item,) * len(items)),
        ]
    return _one_of(options)


def _one_of(options: Sequence[_Strategy | None]) -> _Strategy | None:
    present = [strategy for strategy in options if strategy is not None]
    return st.one_of(present) if present else None


def _annotations(kind: type) -> Mapping[str, object]:
    try:
        return typing.get_type_hints(kind, include_extras=True)
    except NameError:  # a class in a function, whose annotations name that function's locals
        return {}


def _fields(record: Any) -> dict[str, Field]:
    annotations = _annotations(type(record))
    return {
        field.name: Field(getattr(record, field.name), annotations.get(field.name, Any))
        for field in dataclasses.fields(record)
        if field.init
    }


def _variable(fields: Mapping[str, Field], context: Context) -> dict[str, _Strategy]:
    found = {name: alternatives(field, context) for name, field in fields.items()}
    return {name: strategy for name, strategy in found.items() if strategy is not None}


def changes(draw: st.DrawFn, strategies: Mapping[str, _Strategy]) -> Iterator[tuple[str, object]]:
    """New values for about half of a few fields, or for one or two of many."""
    for name, strategy in strategies.items():
        if draw(chance(min(2 + len(strategies) // 3, 5))):
            yield name, draw(strategy)


@st.composite
def _records(draw: st.DrawFn, example: Any, context: Context) -> Any:
    try:
        return dataclasses.replace(example, **dict(changes(draw, _variable(_fields(example), context))))
    except (ValueError, AssertionError):  # `__post_init__` refuses it
        return example


def params(example: _Param, *, ndim: int = 3) -> st.SearchStrategy[_Param]:
    """Params like `example`, with other values in some fields. Ints are often dims, for a rank of `ndim`."""
    if not isinstance(example, dt.OpParam):
        raise dt.InputError(f"expected an instance of a dt.OpParam subclass, not {example!r}")
    return _records(example, Context(ndim))


class ParamSpace(ABC):
    """The `fields` of one example's param, and the way to make a param with other values in them."""

    fields: Mapping[str, Field]

    @staticmethod
    def of(example: Call) -> ParamSpace:
        """By the dataclass, unless that only holds the arguments of a torch call."""
        declared = _DataclassSpace(example)
        typed = all("typing.Any" not in str(field.annotation) for field in declared.fields.values())
        bound = None if typed else torch_call(example, example.inputs)
        served = bound is not None and bound.op in example.operator.torch_ops
        return _SchemaSpace(example, bound) if bound and served else declared

    @abstractmethod
    def build(self, values: Mapping[str, object], inputs: Inputs) -> dt.OpParam:
        """The param with these values in its fields, for these inputs. Raises Refused if there is none."""


class _DataclassSpace(ParamSpace):
    def __init__(self, example: Call) -> None:
        self._param, self.fields = example.param, _fields(example.param)

    def build(self, values: Mapping[str, object], inputs: Inputs) -> dt.OpParam:
        try:
            return dataclasses.replace(self._param, **values)
        except (ValueError, AssertionError) as error:
            raise Refused(f"the param refuses these values: {error}") from None


class _SchemaSpace(ParamSpace):
    def __init__(self, example: Call, bound: TorchCall) -> None:
        self._example, self._schema = example, _compat.arguments(bound.op)
        self._defaults = {a.name: a.default_value for a in self._schema if a.has_default_value()}
        given = self._defaults | self._named(bound)
        self.fields = {
            a.name: Field(given[a.name], annotation)
            for a in self._schema
            if not tensors_in(given.get(a.name)) and (annotation := _schema_type(a, given.get(a.name)))
        }

    def _named(self, bound: TorchCall) -> dict[str, object]:
        return dict(zip([a.name for a in self._schema], bound.args, strict=False)) | dict(bound.kwargs)

    def build(self, values: Mapping[str, object], inputs: Inputs) -> dt.OpParam:
        bound = torch_call(self._example, inputs)
        assert bound is not None
        given = self._named(bound) | dict(values)
        positional = [a.name for a in self._schema if not a.kwarg_only]
        while positional and positional[-1] not in given:  # as the dispatcher leaves out trailing defaults
            positional.pop()
        args = [given.pop(name) if name in given else self._defaults[name] for name in positional]
        try:
            param = param_of(self._example, TorchCall(bound.op, args, given), inputs)
        except dt.InputError as error:
            raise Refused(str(error)) from None
        if param is None:
            raise Refused("from_torch leaves this call to others")
        return param


def _schema_type(argument: torch.Argument, value: object) -> object:
    """The annotation that stands for a schema's type, or None for a tensor, a device or the like."""

    def parse(text: str) -> Any:
        outer, _, inner = text.removesuffix("]").partition("[")
        if not inner:
            return _SCHEMA_TYPES.get(outer)
        item = parse(inner)
        return item and (item | None if outer == "Optional" else tuple[item, ...])  # type: ignore[valid-type]

    declared = _compat.declared_type(argument)
    return _Scalar if declared == "Tensor" and isinstance(value, int | float) else parse(declared)
