"""Pickling InferredOps for workers, with the user's code, custom ops and variables that they need."""

from __future__ import annotations

import importlib
import itertools
import pickle
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, NoReturn

import torch

import dtorch_core as dt
from dtorch_cluster import _compat
from dtorch_cluster._protocol.pickling import Pickler, Reduction, dumps, find_overload, is_importable
from dtorch_cluster._protocol.variables import VariableMirror, Variables, is_library_code
from dtorch_core import extend

_Code = tuple[object, ...]  # the classes and functions that a kernel starts from

_epochs = itertools.count(1)


class _LibraryOp(NamedTuple):
    """How a worker gets a `torch.library` operator: by importing `module`, or from a pickled CustomOp."""

    name: str
    module: str | None
    definition: bytes | None


class _Unsent(dt.Operator):
    """Fails in the place of an operator that cannot reach a worker, so that no peer is left waiting."""

    op_type = "cluster::unsent"
    param_type = dt.OpParam
    mutates: Sequence[int] = ()
    aliases: Mapping[int, int] = {}
    side_effects = True
    title = reason = ""

    @classmethod
    def replacing(cls, original: dt.Operator, reason: str = "") -> extend.InferredOp:
        unsent = cls(dt.OpParam(), original.inputs, original.device_mesh)
        for name in ("outputs", "output_metas", "assign_info", "mutates", "aliases"):
            setattr(unsent, name, getattr(original, name))
        unsent.title, unsent.reason = original.describe(), reason
        return extend.InferredOp(unsent)

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        return self.output_metas

    def compute(self, inputs: Sequence[torch.Tensor], shard: dt.ShardInfo) -> NoReturn:
        raise dt.PluginError(self.reason)

    def describe(self) -> str:
        return self.title


class _NestingPickler(Pickler):
    """Makes each InferredOp but `outer` a pickle of its own, so that one that fails spoils no other."""

    def __init__(self, owner: OperatorPickler, outer: extend.InferredOp | None = None) -> None:
        super().__init__()
        self._owner, self._outer = owner, outer

    def reducer_override(self, value: object) -> object:
        if type(value) is not extend.InferredOp or value is self._outer or type(value.operator) is _Unsent:
            return super().reducer_override(value)
        return self._owner.reduce(value)


class OperatorPickler:
    """Pickles InferredOps. One that runs the user's code goes with the variables that it had at its call.

    When the program assigns such a variable, a new epoch begins: the calls so far are submitted, and `forget`
    is called with each InferredOp of user code, so that it is sent again.
    """

    def __init__(self, forget: Callable[[extend.InferredOp], None]) -> None:
        self._forget = forget
        self._epoch = next(_epochs)
        self._variables: dict[_Code, Variables] = {}
        self._opaque: dict[tuple[object, str], object] = {}
        # Not a WeakKeyDictionary and a WeakSet, whose callbacks are Python code that would swallow a Ctrl-C.
        self._snapshots: dict[weakref.ref[extend.InferredOp], Reduction] = {}
        self._watched: set[weakref.ref[extend.InferredOp]] = set()

    def dump(self, inferred: extend.InferredOp) -> bytes:
        """What `pickle.loads` turns into the InferredOp, or else into one that fails and says why."""
        return _NestingPickler(self).dumps(inferred)

    def watch(self, inferred: extend.InferredOp) -> None:
        """If an InferredOp runs the user's code, check that code's variables before each of its calls."""
        if weakref.ref(inferred) not in self._watched and (found := list(_user_code(inferred))):
            self._watched.add(weakref.ref(inferred, self._watched.discard))
            # None stands for the InferredOp itself, which a cycle would keep alive.
            parts = [(None if each is inferred else each, code) for each, code in found]
            inferred.before_call, inferred.slow_path = partial(self._before_call, parts), True

    def _before_call(
        self,
        parts: Sequence[tuple[extend.InferredOp | None, _Code]],
        inferred: extend.InferredOp,
        flush: Callable[[], None],
    ) -> None:
        for inner, code in parts:
            if not self._are_unchanged(code):
                flush()
                self._start_epoch()
                return self._before_call(parts, inferred, flush)
            if weakref.ref(part := inner or inferred) not in self._snapshots:
                self._snapshots[weakref.ref(part, self._snapshots.pop)] = self.reduce(part)

    def _are_unchanged(self, code: _Code) -> bool:
        """Whether the variables of this code are as in this epoch. New code may share those of any other."""
        if variables := self._variables.get(code):
            return variables.are_unchanged()
        return all(map(Variables.are_unchanged, self._variables.values()))

    def _start_epoch(self) -> None:
        self._epoch, self._variables = next(_epochs), {}
        self._snapshots.clear()
        for reference in list(self._watched):
            if inferred := reference():
                self._forget(inferred)

    def reduce(self, inferred: extend.InferredOp) -> Reduction:
        """The call that loads an InferredOp on a worker."""
        if snapshot := self._snapshots.get(weakref.ref(inferred)):
            return snapshot
        operator = inferred.operator
        try:
            pickled = _NestingPickler(self, inferred).dumps(inferred)
            library_op, code = _library_op(operator), _code_of(operator)
            if library_op is None and not code:  # workers have the same packs
                return pickle.loads, (pickled,)
            if code not in self._variables:
                self._variables[code] = Variables(code, self._opaque)
            if refusal := self._variables[code].refusal:
                raise TypeError(refusal)
            assignments = dumps((self._epoch, self._variables[code].assignments))
        except Exception as error:
            reason = f"it cannot be sent to a worker process: {type(error).__name__}: {error}"
            return pickle.loads, (dumps(_Unsent.replacing(operator, reason)),)
        return _load_user_op, (library_op, assignments, pickled, _Unsent.replacing(operator))


def _custom_overload(operator: dt.Operator) -> _compat.OpOverload | None:
    """The overload that an operator calls, unless that is ATen's."""
    call = operator.to_torch(operator.param, operator.inputs)
    op = call[0] if call else None
    return op if isinstance(op, _compat.OpOverload) and op.namespace != "aten" else None


def _code_of(operator: dt.Operator) -> _Code:
    """The user's classes and functions that an operator's kernel starts from."""
    op = _custom_overload(operator)
    code = [type(operator), *(_compat.wrapped_code(op) if op else ())]
    return tuple([each for each in code if not is_library_code(each)])


def _user_code(inferred: extend.InferredOp) -> Iterator[tuple[extend.InferredOp, _Code]]:
    """Each InferredOp that runs the user's code, of this one and those in its Program, with that code."""
    program = getattr(inferred.operator.param, "program", None)
    for inner in program.inferred_ops if isinstance(program, extend.Program) else ():
        yield from _user_code(inner)
    with suppress(Exception):  # pickling it fails too, and says why
        if code := _code_of(inferred.operator):
            yield inferred, code


def _library_op(operator: dt.Operator) -> _LibraryOp | None:
    if (op := _custom_overload(operator)) is None:
        return None
    custom = _compat.custom_op(op)
    module = op.namespace if custom is None else custom.function.__module__
    made_by_import = custom is None or "<locals>" not in custom.function.__qualname__
    if made_by_import and module in sys.modules and is_importable(module):
        return _LibraryOp(str(op), module, None)
    return _LibraryOp(str(op), None, None if custom is None else dumps(custom))


# The rest runs on workers.

_mirror = VariableMirror()
_defined: dict[str, tuple[bytes, object]] = {}  # each custom op's definition, and what keeps it registered


def _define(op: _LibraryOp) -> None:
    if op.module is not None:
        importlib.import_module(op.module)
    namespace, function, _ = op.name.split(".")
    # It may have been defined otherwise before, as when a notebook's cell is run again.
    if op.definition is not None and _defined.get(op.name, (None,))[0] != op.definition:
        body, schema, mutates, kernels = pickle.loads(op.definition)
        made = torch.library.custom_op(
            f"{namespace}::{function}", body, schema=schema, mutates_args=mutates, device_types=()
        )
        for kind, kernel in kernels.items():
            made.register_kernel(kind, kernel)
        _defined[op.name] = op.definition, made
    find_overload(op.name)


def _load_user_op(
    library_op: _LibraryOp | None, assignments: bytes, pickled: bytes, unsent: extend.InferredOp
) -> extend.InferredOp:
    """Load an InferredOp after what it needs. If that fails, return `unsent` with the reason."""
    try:
        if library_op is not None:
            _define(library_op)
        _mirror.apply(*pickle.loads(assignments))
        inferred: extend.InferredOp = pickle.loads(pickled)
        return inferred
    except Exception as error:
        assert isinstance(unsent.operator, _Unsent)
        unsent.operator.reason = f"its worker cannot load it: {type(error).__name__}: {error}"
        return unsent
