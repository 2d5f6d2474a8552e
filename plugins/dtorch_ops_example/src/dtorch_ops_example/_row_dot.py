"""A `torch.library` operator that knows nothing of DTorch, and the few lines that shard it."""

from collections.abc import Iterator
from typing import Any

import torch

import dtorch_core as dt


@torch.library.custom_op("example::row_dot", mutates_args=())
def row_dot(a: torch.Tensor, b: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
    """The dot product of each row of `a` with the same row of `b`, times `scale`."""
    return ((a * b).sum(-1) * scale).contiguous()


@row_dot.register_fake
def _(a: torch.Tensor, b: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
    return ((a * b).sum(-1) * scale).contiguous()


class RowDot(dt.LibraryOperator):
    op = row_dot
    rule = "... k, ... k -> ..."
    linear = (0, 1)

    @classmethod
    def examples(cls) -> Iterator[Any]:
        yield cls.example(torch.randn(4, 6), torch.randn(4, 6), scale=0.5)
