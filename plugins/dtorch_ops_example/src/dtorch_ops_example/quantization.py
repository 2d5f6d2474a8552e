"""Three of torchao's `torch.library` operators, sharded. Importing this module registers them.

Each works on blocks of a matrix, with one scale for each block, so a dim may be cut between its blocks.
"""

from collections.abc import Iterator, Sequence
from importlib import import_module

import torch

import dtorch_core as dt

import_module("torchao")  # which defines the operators

_Example = tuple[dt.OpParam, Sequence[torch.Tensor | None]]


@dt.register
class ChooseQParams(dt.LibraryOperator):
    op = torch.ops.torchao.choose_qparams_affine
    rule = "(m h) (n w) -> m n, m n"

    def placement_signature(self) -> dt.PlacementSignature:
        # Without keepdim it drops dims of length 1, and a shard has more of those than the whole.
        return super().placement_signature() if self.param["keepdim"] else dt.PlacementSignature()

    @classmethod
    def examples(cls) -> Iterator[_Example]:
        yield cls.example(torch.randn(4, 24), "ASYMMETRIC", [1, 8], torch.int8, keepdim=True)


@dt.register
class Quantize(dt.LibraryOperator):
    op = torch.ops.torchao.quantize_affine
    rule = "(m h) (n w), m n, m n -> (m h) (n w)"

    @classmethod
    def examples(cls) -> Iterator[_Example]:
        scales, zero_points = torch.rand(4, 3) + 0.01, torch.ones(4, 3, dtype=torch.int32)
        yield cls.example(torch.randn(4, 24), [1, 8], scales, zero_points, torch.int8)


@dt.register
class Dequantize(dt.LibraryOperator):
    op = torch.ops.torchao.dequantize_affine
    rule = "(m h) (n w), m n, m n -> (m h) (n w)"

    @classmethod
    def examples(cls) -> Iterator[_Example]:
        codes = torch.randint(-128, 128, (4, 24), dtype=torch.int8)
        yield cls.example(codes, [1, 8], torch.rand(4, 3), torch.ones(4, 3).int(), torch.int8)
