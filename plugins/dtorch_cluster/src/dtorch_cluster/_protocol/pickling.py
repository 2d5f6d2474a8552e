"""cloudpickle, taught about torch's objects and about modules that a worker cannot import."""

from __future__ import annotations

import importlib
import io
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from operator import attrgetter
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import torch

import dtorch_core as dt
from dtorch_cluster import _compat, _tensors
from dtorch_cluster._transport.shared_memory import BulkBuffer

Reduction = tuple[Callable[..., object], tuple[object, ...]]
"""A function and its arguments, as `__reduce__` returns them."""

_BULK_BYTES = 32 * 1024  # a smaller tensor costs less to encrypt than its pages cost to share


@cache
def is_importable(name: str) -> bool:
    """Whether a new process could import this module. pytest and notebooks make some that it could not."""
    top = name.partition(".")[0]
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    return top != "__main__" and any(finder.find_spec(top, None) for finder in finders)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a class or function by name if the other process can import it, and otherwise by value."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        self._undo = ExitStack()
        super().__init__(self._file)

    def dumps(self, value: object) -> bytes:
        with self._undo:
            self.dump(value)
        return self._file.getvalue()

    def reducer_override(self, value: object) -> object:
        if isinstance(value, type | FunctionType):
            name = value.__module__
            if name in sys.modules and not is_importable(name):
                self._undo.enter_context(_by_value(sys.modules[name]))
        elif isinstance(value, ModuleType) and type(value) is not ModuleType:  # such as torch.backends
            return importlib.import_module, (value.__name__,)
        elif isinstance(value, torch.memory_format | torch.qscheme):
            # torch's own way names whichever module was first to import torch, such as the user's.
            return getattr, (torch, str(value).removeprefix("torch."))
        elif isinstance(value, _compat.OpOverload):
            return find_overload, (str(value),)
        elif isinstance(value, dt.Tensor):
            raise TypeError("it refers to a dt.Tensor, which must be one of its inputs instead")
        return super().reducer_override(value)


@contextmanager
def _by_value(module: ModuleType) -> Iterator[None]:
    """Make cloudpickle copy a module's code, unless the user has asked for that already."""
    ours = module.__name__ not in cloudpickle.list_registry_pickle_by_value()
    if ours:
        cloudpickle.register_pickle_by_value(module)
    yield
    if ours:
        cloudpickle.unregister_pickle_by_value(module)


def find_overload(name: str) -> object:
    """The overload with a name such as `aten.add.Tensor`. Raises AttributeError if torch has none."""
    return attrgetter(name)(torch.ops)


def dumps(value: object) -> bytes:
    """Pickle a value for another process, with any of the user's code in it."""
    return Pickler().dumps(value)


class _ValuePickler(Pickler):
    """Pickles a tensor as its bytes, or if it is large, as the offset in `bulk` that it wrote them to."""

    def __init__(self, bulk: BulkBuffer | None) -> None:
        super().__init__()
        self._bulk = bulk

    def reducer_override(self, value: object) -> object:
        if type(value) is not torch.Tensor or value.is_meta or value.layout != torch.strided:
            return super().reducer_override(value)
        meta = dt.TensorMeta.of(value).compact()
        data = _tensors.memory(_tensors.as_meta(value.detach(), meta))
        if self._bulk is None or len(data) < _BULK_BYTES:
            return _load_tensor, (meta, pickle.PickleBuffer(data))
        return _load_tensor, (meta, self._bulk.write(data))


def _load_tensor(meta: dt.TensorMeta, data: bytes | int, bulk: BulkBuffer | None = None) -> torch.Tensor:
    tensor = _tensors.empty(meta)
    if isinstance(data, int):
        assert bulk is not None
        bulk.take(data, _tensors.memory(tensor))
    elif data:
        _tensors.memory(tensor)[:] = data
    return tensor


class _ValueUnpickler(pickle.Unpickler):
    bulk: BulkBuffer | None = None

    def find_class(self, module: str, name: str) -> object:
        found = super().find_class(module, name)
        return partial(_load_tensor, bulk=self.bulk) if found is _load_tensor else found


def dump_value(value: object, bulk: BulkBuffer | None) -> bytes:
    """Pickle a value that will be loaded once. Its large tensors go through `bulk`, if there is one."""
    return _ValuePickler(bulk).dumps(value)


def load_value(data: bytes, bulk: BulkBuffer | None) -> Any:
    """Load what `dump_value` made. Its tensors are on the CPU."""
    unpickler = _ValueUnpickler(io.BytesIO(data))
    unpickler.bulk = bulk
    return unpickler.load()
