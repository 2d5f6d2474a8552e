"""Contractions that are one equation each: `einsum`, `outer`, `addr` and `addbmm`."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, Shards, aten, overloads
from dtorch_ops_standard._common.layers import Layer, resized
from dtorch_ops_standard._common.shapes import broadcast_shapes, is_safe_factor
from dtorch_ops_standard._compat import OpOverload

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _letters(term: str, spare: int) -> list[str] | None:
    """A name for each dim of a term whose ellipsis stands for `spare` dims, counted from the right."""
    parts = _TERM.fullmatch(term)
    if not parts or spare < 0:
        return None
    letters = [*parts[1], *[f"e{k}" for k in reversed(range(spare if parts[2] else 0))], *parts[3]]
    return letters if len(set(letters)) == len(letters) else None


def _parse(
    equation: str, operands: Sequence[Any]
) -> tuple[list[list[str]], list[str], dict[str, int]] | None:
    """The letters of each operand and of the result, and their lengths. None for diagonals and mistakes."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts, terms, widest = left.split(","), [], 0
    lengths: dict[str, int] = {}
    if len(texts) != len(operands):
        return None
    for text, x in zip(texts, operands, strict=True):
        spare = x.ndim - len(text.replace("...", ""))
        term, widest = _letters(text, spare), max(widest, spare)
        if term is None or len(term) != x.ndim:
            return None
        terms.append(term)
        for letter, length in zip(term, x.shape, strict=True):
            if lengths.get(letter, 1) == 1:
                lengths[letter] = length
            elif length not in (1, lengths[letter]):
                return None
    if not arrow:
        right = "..." + "".join(sorted(c for c, count in Counter(left).items() if c.isalpha() and count == 1))
    result = _letters(right, widest)
    return None if result is None or set(result) - set(lengths) else (terms, result, lengths)


class Einsum(Layer):
    """`einsum`, taken whole. Torch's own composite would flatten dims together, and lose some shardings."""

    op_type = "standard::einsum"
    torch_ops = overloads("einsum")

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        """Decline a single operand, whose result may be a view, and integers, whose dtype changes."""
        tensors, dtype = arguments["tensors"], arguments["tensors"][0].dtype
        alike = all(x.dtype == dtype for x in tensors) and (dtype.is_floating_point or dtype.is_complex)
        return len(tensors) > 1 and alike and _parse(arguments["equation"], tensors) is not None

    @cached_property
    def slots(self) -> dict[str, int]:
        return {str(index): index for index in range(len(self.inputs))}

    @cached_property
    def _parsed(self) -> Any:
        return _parse(self.options["equation"], self.inputs)

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        _, result, lengths = self._parsed
        return [resized(self.dry_run()[0], [lengths[letter] for letter in result])]

    def placement_signature(self) -> dt.PlacementSignature:
        terms, result, lengths = self._parsed
        # A factor that lacks a summed letter would scale each device's part of that sum.
        full = [
            {k for k, n in zip(term, x.shape, strict=True) if n == lengths[k]}
            for term, x in zip(terms, self.inputs, strict=True)
        ]
        splittable = set.intersection(*full).union(result)
        sides = [" ".join(k if k in splittable else "_" for k in term) for term in terms]
        equation = f"{', '.join(sides)} -> {' '.join(result)}"
        return (
            dt.PlacementSignature.builder()
            .einsum(equation, linear=range(len(terms)), any_split=True)
            .finish()
        )

    def cost(self) -> dt.Cost:
        """The cost of contracting the operands from left to right."""
        terms, result, lengths = self._parsed
        flops, live = 0, set(terms[0])
        for index, term in enumerate(terms[1:], 2):
            flops += 2 * math.prod(lengths[letter] for letter in live.union(term))
            live = live.union(term) & set(result).union(*terms[index:])
        return super().cost()._replace(flops=flops)

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for equation, *shapes in (
            ("bhqd,bhkd->bhqk", (2, 3, 4, 6), (2, 3, 5, 6)),
            ("...ij,...jk", (2, 1, 4, 6), (3, 6, 5)),
            ("bi,oij,bj->ob", (3, 4), (2, 4, 5), (3, 5)),
            ("ij,k->", (4, 6), (5,)),
        ):
            yield cls.example(aten.einsum.default, equation, [torch.randn(shape) for shape in shapes])


# The two factors' letters. The result is "m n", and an addend broadcasts to it.
_FACTORS = {"outer": ("m", "n"), "addr": ("m", "n"), "addbmm": ("b m k", "b k n")}


class Outer(Layer):
    """An outer product, or a sum of them, perhaps added to a matrix."""

    op_type = "standard::outer"
    torch_ops = overloads(" ".join(_FACTORS))

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        *addends, left, right = self.inputs
        self._lengths: dict[str, int] = {}
        for term, x in zip(_FACTORS[self.op_name], (left, right), strict=True):
            pairs = zip(term.split(), x.shape, strict=False)
            if len(term.split()) != x.ndim or any(self._lengths.setdefault(k, n) != n for k, n in pairs):
                raise dt.InputError(
                    f"{self.op_name} cannot multiply {list(left.shape)} and {list(right.shape)}"
                )
        shape = self._lengths["m"], self._lengths["n"]
        if broadcast_shapes([shape, *(x.shape for x in addends)]) != shape:
            raise dt.InputError(f"{self.op_name}: an addend of {addends[0].shape} does not fit {shape}")
        return [resized(self.dry_run()[0], shape)]

    def placement_signature(self) -> dt.PlacementSignature:
        *addends, _, _ = self.inputs
        terms = [" ".join(["m", "n"][2 - x.ndim :]) for x in addends] + list(_FACTORS[self.op_name])
        equation = f"{', '.join(terms)} -> m n"
        # With no terms, no device would hold the first and so add the addend. `alpha` scales each part.
        if 0 in self._lengths.values() or not is_safe_factor(
            self.options.get("alpha", 1), self.inputs[-1].dtype
        ):
            equation = equation.replace("k", "_").replace("b", "_")
        alike = all(x.dtype == self.output_metas[0].dtype != torch.bool for x in self.inputs)
        linear = [(*range(len(addends)), len(addends) + k) for k in range(2 * alike)]
        return dt.PlacementSignature.builder().einsum(equation, linear=linear, any_split=True).finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        later = self.op_name == "addbmm" and any(held.start for held in shard.input_ranges[1][::2])
        if later and not self.has_empty_shard(inputs):
            return [self.rerun([inputs[0].new_zeros(()), *inputs[1:]], beta=0)]
        return super().compute(inputs, shard)

    def cost(self) -> dt.Cost:
        return super().cost()._replace(flops=math.prod(self._lengths.values()) * (len(self.inputs) - 1))

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.outer.default, torch.randn(4), torch.randn(6))
        yield cls.example(aten.outer.default, torch.randint(0, 9, (4,)), torch.randn(6))
        yield cls.example(
            aten.addr.default, torch.randn(4, 6), torch.randn(4), torch.randn(6), beta=0.5, alpha=2
        )
        yield cls.example(
            aten.addbmm.default, torch.randn(5), torch.randn(3, 4, 6), torch.randn(3, 6, 5), beta=2
        )
