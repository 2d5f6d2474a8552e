"""Pickling what passes between a controller and its workers: InferredOps, and values with tensors in them."""

from __future__ import annotations

import importlib
import io
import itertools
import pickle
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial, reduce
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import torch

import dtorch_core as dt
from dtorch_cluster import _compat, _tensors
from dtorch_cluster._protocol.variables import Mirror, Variables, is_library_code
from dtorch_cluster._transport.shared_memory import Spill
from dtorch_core import extend

_BULK_BYTES = 32 * 1024  # a smaller tensor costs less to encrypt than its pages cost to share


@cache
def _importable(name: str) -> bool:
    """Whether a new process could import this module. pytest and notebooks make some that it could not."""
    top = name.partition(".")[0]
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    return top != "__main__" and any(finder.find_spec(top, None) for finder in finders)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Classes and functions go by name if the other side can import them, and otherwise whole."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        self._undo = ExitStack()
        super().__init__(self._file)

    def dumps(self, value: Any) -> bytes:
        with self._undo:
            self.dump(value)
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            name = value.__module__
            if name in sys.modules and not _importable(name):
                self._undo.enter_context(_by_value(sys.modules[name]))
        elif isinstance(value, ModuleType) and type(value) is not ModuleType:  # such as torch.backends
            return importlib.import_module, (value.__name__,)
        elif isinstance(value, torch.memory_format | torch.qscheme):
            # torch's own way names whichever module was first to import torch, such as the user's.
            return getattr, (torch, str(value).removeprefix("torch."))
        elif isinstance(value, _compat.OpOverload):
            return _overload, (str(value),)
        elif isinstance(value, dt.Tensor):
            raise TypeError("it refers to a dt.Tensor, which must be one of its inputs instead")
        return super().reducer_override(value)


@contextmanager
def _by_value(module: Any) -> Iterator[None]:
    ours = module.__name__ not in cloudpickle.list_registry_pickle_by_value()
    if ours:
        cloudpickle.register_pickle_by_value(module)
    yield
    if ours:
        cloudpickle.unregister_pickle_by_value(module)


def _overload(name: str) -> Any:
    return reduce(getattr, name.split("."), torch.ops)


class _Unsent(dt.Operator):
    """Fails in the place of an operator that cannot reach a worker, so that no peer is left waiting."""

    op_type = "cluster::unsent"
    param_type = dt.OpParam
    mutates: Sequence[int] = ()
    aliases: Mapping[int, int] = {}
    side_effects = True
    title = reason = ""

    @classmethod
    def inferred(cls, original: dt.Operator, reason: str = "") -> extend.InferredOp:
        unsent = cls(dt.OpParam(), original.inputs, original.device_mesh)
        for name in ("outputs", "output_metas", "assign_info", "mutates", "aliases"):
            setattr(unsent, name, getattr(original, name))
        unsent.title, unsent.reason = original.describe(), reason
        return extend.InferredOp(unsent)

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        return self.output_metas

    def compute(self, inputs: Sequence[Any], shard: dt.ShardInfo) -> Any:
        raise dt.PluginError(self.reason)

    def describe(self) -> str:
        return self.title


class _PlanPickler(_Pickler):
    """Each InferredOp, even inside another, is a pickle of its own, so that one that fails spoils no other."""

    def __init__(self, inferred_ops: InferredOps, top: extend.InferredOp | None = None) -> None:
        super().__init__()
        self._inferred_ops, self._top = inferred_ops, top

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not extend.InferredOp or value is self._top or type(value.operator) is _Unsent:
            return super().reducer_override(value)
        return self._inferred_ops.reduced(value)


_epochs = itertools.count(1)
_mirror = Mirror()


class InferredOps:
    """Pickles InferredOps. One that runs the program's own code goes with the variables that it had at its call.

    When one of them is assigned, the calls so far are submitted, and `forget` is told of each such InferredOp.
    """

    def __init__(self, forget: Callable[[extend.InferredOp], None]) -> None:
        self._forget = forget
        self._epoch = next(_epochs)
        self._variables: dict[tuple[object, ...], Variables] = {}
        self._opaque: dict[tuple[object, str], object] = {}
        self._reduced: weakref.WeakKeyDictionary[extend.InferredOp, tuple[Any, ...]] = (
            weakref.WeakKeyDictionary()
        )
        self._watched: weakref.WeakSet[extend.InferredOp] = weakref.WeakSet()

    def dump(self, inferred: extend.InferredOp) -> bytes:
        """What `pickle.loads` turns into the InferredOp, or else into one that fails and says why."""
        return _PlanPickler(self).dumps(inferred)

    def watch(self, inferred: extend.InferredOp) -> None:
        if inferred not in self._watched and (found := list(_foreign_code(inferred))):
            self._watched.add(inferred)
            own = [
                (None if each is inferred else each, code) for each, code in found
            ]  # or a cycle would keep it
            inferred.before_call, inferred.slow_path = partial(self._before_call, own), True

    def _before_call(
        self, found: Sequence[Any], inferred: extend.InferredOp, flush: Callable[[], None]
    ) -> None:
        for inner, code in found:
            variables = self._variables.get(code)
            # New code may share variables with any other.
            if not (
                variables.are_unchanged()
                if variables
                else all(map(Variables.are_unchanged, self._variables.values()))
            ):
                flush()
                self._epoch, self._variables = next(_epochs), {}
                self._reduced.clear()
                for each in list(self._watched):
                    self._forget(each)
                return self._before_call(found, inferred, flush)
            if (inner or inferred) not in self._reduced:
                self._reduced[inner or inferred] = self.reduced(inner or inferred)

    def reduced(self, inferred: extend.InferredOp) -> tuple[Any, ...]:
        if inferred in self._reduced:
            return self._reduced[inferred]
        operator = inferred.operator
        try:
            whole, needs, code = (
                _PlanPickler(self, inferred).dumps(inferred),
                _library_op(operator),
                _code_of(operator),
            )
            if needs is None and not code:  # workers have the same packs
                return pickle.loads, (whole,)
            if code not in self._variables:
                self._variables[code] = Variables(code, _dumps, _importable, self._opaque)
            if refusal := self._variables[code].refusal:
                raise TypeError(refusal)
            assigned = _dumps((self._epoch, self._variables[code].assignments))
        except Exception as error:
            reason = f"it cannot be sent to a worker process: {type(error).__name__}: {error}"
            return pickle.loads, (_dumps(_Unsent.inferred(operator, reason)),)
        return _load_foreign, (needs, assigned, whole, _Unsent.inferred(operator))


def _dumps(value: object) -> bytes:
    return _Pickler().dumps(value)


def _code_of(operator: dt.Operator) -> tuple[object, ...]:
    """The classes and functions, of no library, that its kernel starts from."""
    call = operator.to_torch(operator.param, operator.inputs)
    custom = call and isinstance(call[0], _compat.OpOverload) and call[0].namespace != "aten"
    code = [type(operator), *(_compat.wrapped_code(call[0]) if call and custom else ())]
    return tuple([each for each in code if not is_library_code(each)])


def _foreign_code(inferred: extend.InferredOp) -> Iterator[tuple[extend.InferredOp, tuple[object, ...]]]:
    program = getattr(inferred.operator.param, "program", None)
    for inner in program.inferred_ops if isinstance(program, extend.Program) else ():
        yield from _foreign_code(inner)
    with suppress(Exception):  # pickling it fails too, and says why
        if code := _code_of(inferred.operator):
            yield inferred, code


def _library_op(operator: dt.Operator) -> tuple[Any, ...] | None:
    """If it calls a `torch.library` operator: the arguments with which `_import_op` gives a worker that."""
    call = operator.to_torch(operator.param, operator.inputs)
    if call is None or not isinstance(op := call[0], _compat.OpOverload) or op.namespace == "aten":
        return None
    parts = _compat.custom_op(op)
    module = op.namespace if parts is None else parts.function.__module__
    made_by_import = parts is None or "<locals>" not in parts.function.__qualname__
    if made_by_import and module in sys.modules and _importable(module):
        return str(op), module, None
    return str(op), None, parts and _dumps(parts)


_defined: dict[str, tuple[bytes, Any]] = {}


def _import_op(name: str, module: str | None, parts: bytes | None) -> None:
    if module is not None:
        importlib.import_module(module)
    namespace, function, _ = name.split(".")
    # It may have been defined otherwise before, as when a notebook's cell is run again.
    if parts is not None and _defined.get(name, (None,))[0] != parts:
        body, schema, mutates, kernels = pickle.loads(parts)
        made = torch.library.custom_op(
            f"{namespace}::{function}", body, schema=schema, mutates_args=mutates, device_types=()
        )
        for kind, kernel in kernels.items():
            made.register_kernel(kind, kernel)
        _defined[name] = parts, made
    _overload(name)


def _load_foreign(needs: tuple[Any, ...] | None, assigned: bytes, whole: bytes, unsent: Any) -> Any:
    try:
        if needs is not None:
            _import_op(*needs)
        _mirror.apply(*pickle.loads(assigned))
        return pickle.loads(whole)
    except Exception as error:
        unsent.operator.reason = f"its worker cannot load it: {type(error).__name__}: {error}"
        return unsent


class _ValuePickler(_Pickler):
    def __init__(self, spill: Spill | None) -> None:
        super().__init__()
        self._spill = spill

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.is_meta or value.layout != torch.strided:
            return super().reducer_override(value)
        meta = dt.TensorMeta.of(value).compact()
        data = _tensors.memory(_tensors.as_meta(value.detach(), meta))
        if self._spill is None or len(data) < _BULK_BYTES:
            return _tensor, (meta, pickle.PickleBuffer(data))
        return _tensor, (meta, self._spill.write(data))


def _tensor(meta: dt.TensorMeta, data: Any, spill: Any = None) -> torch.Tensor:
    tensor = _tensors.empty(meta)
    if type(data) is int:
        spill.move(data, _tensors.memory(tensor))
    elif data:
        _tensors.memory(tensor)[:] = data
    return tensor


class _ValueUnpickler(pickle.Unpickler):
    spill: Spill | None = None

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return partial(_tensor, spill=self.spill) if found is _tensor else found


def dump_value(value: Any, spill: Spill | None) -> bytes:
    """For one reader, who gets its tensors on the CPU. Large ones go through `spill`, if there is one."""
    return _ValuePickler(spill).dumps(value)


def load_value(data: bytes, spill: Spill | None) -> Any:
    unpickler = _ValueUnpickler(io.BytesIO(data))
    unpickler.spill = spill
    return unpickler.load()
