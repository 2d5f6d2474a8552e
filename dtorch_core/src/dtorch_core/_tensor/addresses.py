"""Where a tensor would lie in its storage on one device.

No device has that storage, and no Spec holds an offset, since caches would then miss for every slice. The
few calls that need one add it up along the chain of views.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import torch

from dtorch_core import _compat
from dtorch_core._errors import DTorchError
from dtorch_core._layout.spec import allocate
from dtorch_core._layout.tensor_meta import TensorMeta
from dtorch_core._operators.kernel import compute_unsharded
from dtorch_core._runtime.strategy import CallStrategy
from dtorch_core._tensor.aliasing import Ref, root_of

NO_STORAGE = "a distributed tensor has no single storage: use tensor.full_tensor()"
_META = torch.device("meta")


def extent(meta: TensorMeta) -> int:
    """The number of elements from a tensor's first to its last, gaps included."""
    return meta.numel and 1 + sum((n - 1) * step for n, step in zip(meta.shape, meta.stride, strict=True))


def _view_offsets(strategy: CallStrategy) -> list[int]:
    """How many bytes after its input each output of a view operator starts."""
    if strategy.offsets is None:
        with _compat.plain_torch():
            inputs = [spec and allocate(spec.meta, _META) for spec in strategy.given]
        views = compute_unsharded(strategy.operator, inputs, _META)
        strategy.offsets = [view.storage_offset() * view.dtype.itemsize for view in views]
    return strategy.offsets


def byte_offset(ref: Ref) -> int:
    """How many bytes into its storage the tensor would start on one device."""
    unknown = []
    while ref.parent is not None and ref.offset is None:
        unknown.append(ref)
        ref = ref.parent
    total = ref.offset or 0
    for link in reversed(unknown):
        link.offset = total = total + _view_offsets(link.strategy)[link.position]
    return total


class Window(NamedTuple):
    """The bytes of a storage that one tensor covers."""

    meta: TensorMeta
    start: int

    @classmethod
    def of(cls, ref: Ref) -> Window:
        return cls(ref.operand.meta, byte_offset(ref))

    @property
    def stop(self) -> int:
        return self.start + extent(self.meta) * self.meta.dtype.itemsize

    @property
    def dense(self) -> bool:
        return self.meta.compact() is self.meta

    def may_meet(self, other: Window) -> bool:
        return max(self.start, other.start) < min(self.stop, other.stop)

    def meets(self, other: Window) -> bool:
        """Whether they share an element. Where both have gaps this takes a flag for each address."""
        if not self.may_meet(other) or (self.dense and other.dense):
            return self.may_meet(other)
        unit = min(self.meta.dtype.itemsize, other.meta.dtype.itemsize)
        first = min(self.start, other.start)

        def covered(flags: torch.Tensor, window: Window) -> torch.Tensor:
            width = window.meta.dtype.itemsize // unit
            stride = [step * width for step in window.meta.stride]
            return flags.as_strided((*window.meta.shape, width), (*stride, 1), (window.start - first) // unit)

        with _compat.plain_torch():
            flags = torch.zeros((max(self.stop, other.stop) - first) // unit, dtype=torch.bool, device="cpu")
            covered(flags, self).fill_(True)
            return bool(covered(flags, other).any())


def storage_bytes(ref: Ref) -> int:
    meta = root_of(ref).operand.meta
    return extent(meta) * meta.dtype.itemsize


@dataclass(frozen=True, order=True)
class Address:
    """What `data_ptr()` gives. Libraries compare two to find a tie or an overlap. It is no number."""

    storage: int
    offset: int

    def __add__(self, count: int) -> Address:
        return Address(self.storage, self.offset + count)

    def __index__(self) -> NoReturn:
        raise DTorchError("a distributed tensor has no single memory address: use tensor.full_tensor()")

    def _refuse(self, other: object) -> NoReturn:
        self.__index__()

    __radd__ = __sub__ = __rsub__ = __mod__ = _refuse
    _as_parameter_ = property(__index__)  # what ctypes asks for


@dataclass(frozen=True)
class Storage:
    """What `untyped_storage()` gives: enough to tell which tensors share one, and how large it is."""

    start: Address
    length: int

    def data_ptr(self) -> Address:
        return self.start

    def nbytes(self) -> int:
        return self.length

    size = nbytes

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(NO_STORAGE)
