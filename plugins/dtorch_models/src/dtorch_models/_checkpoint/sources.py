"""Where a weight's values come from. A source is small, pickles, and can produce any window of its tensor."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch

import dtorch_core as dt

_BLOCK_ELEMENTS = 1 << 22
_HALVES = (torch.bfloat16, torch.float16)

DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
"""By their names in a safetensors header."""

Memo = dict[Any, Any]
"""The open files and the computed tensors of one read."""


def window(starts: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple([slice(start, start + size) for start, size in zip(starts, shape, strict=True)])


def open_file(path: str) -> Any:
    from safetensors import SafetensorError, safe_open

    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise dt.InputError(f"{path} is truncated, or is no safetensors file: {error}") from None
    except OSError as error:
        raise dt.InputError(f"cannot read {path}: {error}") from None


@dataclass(frozen=True)
class Source(ABC):
    """A recipe for a tensor's values."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def stored_dtype(self) -> torch.dtype:
        """The narrowest dtype that is known to hold the values exactly."""
        return self.dtype

    @abstractmethod
    def fill(self, out: torch.Tensor, starts: Sequence[int], memo: Memo) -> None:
        """Copy into `out`, which is not empty and may have any dtype, the window that begins at `starts`."""

    def read(self, memo: Memo | None = None) -> torch.Tensor:
        """The whole tensor, in new memory."""
        out = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        if out.numel():
            self.fill(out, [0] * out.ndim, {} if memo is None else memo)
        return out

    def blocks(self) -> Iterator[torch.Tensor]:
        """The tensor a few rows at a time, since an embedding can be much of a model."""
        if not self.shape or 0 in self.shape:
            yield self.read()
            return
        rows, *rest = self.shape
        step, memo = max(1, _BLOCK_ELEMENTS // math.prod(rest)), Memo()
        for start in range(0, rows, step):
            out = torch.empty(min(step, rows - start), *rest, dtype=self.dtype, device="cpu")
            self.fill(out, [start] + [0] * len(rest), memo)
            yield out


@dataclass(frozen=True)
class InFile(Source):
    """The tensor `key` of a safetensors file."""

    path: str
    key: str

    def fill(self, out: torch.Tensor, starts: Sequence[int], memo: Memo) -> None:
        if self.path not in memo:  # it is mapped, so only the pages that are copied are read
            memo[self.path] = open_file(self.path)
        file = memo[self.path]
        stored = file.get_slice(self.key) if self.key in file.keys() else None  # noqa: SIM118
        if not stored or (tuple(stored.get_shape()), DTYPES.get(stored.get_dtype())) != (
            self.shape,
            self.dtype,
        ):
            raise dt.InputError(
                f"{self.path} does not hold {self.key} as {self.dtype} {self.shape}. It has changed since "
                "loading began, or differs between hosts."
            )
        out.copy_(stored[window(starts, out.shape)] if self.shape else file.get_tensor(self.key))


def file_sources(path: str) -> dict[str, Source]:
    """A Source for each tensor of a safetensors file. Only the header is read."""
    file, sources = open_file(path), dict[str, Source]()
    for key in file.keys():  # noqa: SIM118
        stored = file.get_slice(key)
        if stored.get_dtype() not in DTYPES:
            raise dt.InputError(f"{path} holds {key} as {stored.get_dtype()}, which DTorch cannot read")
        sources[key] = InFile(tuple(stored.get_shape()), DTYPES[stored.get_dtype()], path, key)
    return sources


@dataclass(frozen=True)
class Cast(Source):
    """Another source in another dtype."""

    inner: Source

    @property
    def stored_dtype(self) -> torch.dtype:
        stored = self.inner.stored_dtype
        return stored if self.dtype == torch.float32 and stored in _HALVES else self.dtype

    def fill(self, out: torch.Tensor, starts: Sequence[int], memo: Memo) -> None:
        rounded = (
            out if out.dtype in (self.dtype, self.stored_dtype) else torch.empty_like(out, dtype=self.dtype)
        )
        self.inner.fill(rounded, starts, memo)
        if rounded is not out:
            out.copy_(rounded)


@dataclass(frozen=True)
class Joined(Source):
    """Sources concatenated along `dim`."""

    parts: tuple[Source, ...]
    dim: int

    @property
    def stored_dtype(self) -> torch.dtype:
        stored = {part.stored_dtype for part in self.parts}
        return stored.pop() if len(stored) == 1 else self.dtype

    def fill(self, out: torch.Tensor, starts: Sequence[int], memo: Memo) -> None:
        dim, start = self.dim, starts[self.dim]  # counted from the present part
        for part in self.parts:
            low, high = max(start, 0), min(start + out.shape[dim], part.shape[dim])
            if low < high:
                part.fill(
                    out.narrow(dim, low - start, high - low), [*starts[:dim], low, *starts[dim + 1 :]], memo
                )
            start -= part.shape[dim]


@dataclass(frozen=True)
class Viewed(Source):
    """A window of `inner` that begins at `corner`. Each of its dims runs along one of ours, or along none."""

    inner: Source
    corner: tuple[int, ...]
    along: tuple[int | None, ...]

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.inner.stored_dtype

    def fill(self, out: torch.Tensor, starts: Sequence[int], memo: Memo) -> None:
        shape = [1 if dim is None else out.shape[dim] for dim in self.along]
        stride = [1 if dim is None else out.stride(dim) for dim in self.along]
        moved = [
            at + (0 if dim is None else starts[dim]) for at, dim in zip(self.corner, self.along, strict=True)
        ]
        self.inner.fill(out.as_strided(shape, stride), moved, memo)


@dataclass(frozen=True)
class Computed(Source):
    """An output of any other ATen overload, such as "aten.flip.default". Its inputs are read whole."""

    op: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()
    position: int | None = None

    def fill(self, out: torch.Tensor, starts: Sequence[int], memo: Memo) -> None:
        def value(x: Any) -> Any:
            if type(x) is tuple:
                return [value(item) for item in x]
            return x.read(memo) if isinstance(x, Source) else x

        if id(self) not in memo:
            op: Any = reduce(getattr, self.op.split("."), torch.ops)
            result = op(*value(self.args), **{name: value(x) for name, x in self.kwargs})
            memo[id(self)] = result if self.position is None else result[self.position]
        out.copy_(memo[id(self)][window(starts, out.shape)])
