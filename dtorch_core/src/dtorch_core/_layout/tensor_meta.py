"""Shape, strides and dtype: what is known of a tensor without its values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch


def dense_stride(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """The strides of a tensor without gaps whose dims lie in memory in `order`, outermost first."""
    stride, step = [0] * len(shape), 1
    for dim in reversed(order):
        stride[dim] = step
        step *= shape[dim] or 1
    return tuple(stride)


@dataclass(frozen=True)
class TensorMeta:
    """The global shape, strides and dtype of a tensor."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    def __post_init__(self) -> None:
        self.__dict__.update(shape=tuple(self.shape), stride=tuple(self.stride))

    @classmethod
    def contiguous(cls, shape: Sequence[int], dtype: torch.dtype) -> TensorMeta:
        """The meta of a tensor in row-major order."""
        return cls.dense(shape, dtype, range(len(shape)))

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int]) -> TensorMeta:
        """The meta of a tensor without gaps whose dims lie in memory in `order`, outermost first."""
        return cls(tuple(shape), dense_stride(shape, order), dtype)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorMeta:
        """The meta of a plain or a distributed tensor."""
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    @property
    def ndim(self) -> int:
        """The number of dims."""
        return len(self.shape)

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of all elements, not counting gaps."""
        return self.numel * self.dtype.itemsize

    @property
    def dim_order(self) -> list[int]:
        """The dims from outermost to innermost in memory. Dims with equal strides keep their order."""
        return sorted(range(self.ndim), key=lambda dim: -self.stride[dim])

    @property
    def overlaps(self) -> bool:
        """Whether a dim is broadcast, so that several elements share one address."""
        return self.numel > 0 and any(
            n > 1 and step == 0 for n, step in zip(self.shape, self.stride, strict=True)
        )

    @property
    def may_overlap(self) -> bool:
        """False if the strides show that every element has an address of its own."""
        reach = 0
        for step, length in sorted(zip(self.stride, self.shape, strict=True)):
            if length > 1 and step <= reach:
                return self.numel > 0
            reach += step * (length - 1)
        return False

    def has_order(self, order: Sequence[int]) -> bool:
        """Whether it has no gaps and its dims lie in memory in `order`, outermost first."""
        steps = zip(self.shape, self.stride, dense_stride(self.shape, order), strict=True)
        return self.numel == 0 or all(n == 1 or own == wanted for n, own, wanted in steps)

    def compact(self) -> TensorMeta:
        """The meta of a copy: no gaps, and the same order of dims. A broadcast tensor becomes contiguous."""
        order = self.dim_order
        if self.has_order(order):
            return self
        return TensorMeta.dense(self.shape, self.dtype, range(self.ndim) if self.overlaps else order)
