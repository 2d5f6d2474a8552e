"""From one example to many inputs: other sizes, dtypes, memory layouts and values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch

from dtorch_testing._case import Case
from dtorch_testing._choices import Choices
from dtorch_testing._compare import is_inexact
from dtorch_testing._memory import LAYOUTS, laid_out_like, rearranged

_LENGTHS = (1, 2, 3, 0, 4, 5, 7, 8, 12)
_MAX_ELEMENTS = 20_000
_VALUES = ("small", "resampled", "wide", "extreme")
_FLOATS = {
    "cpu": (torch.float32, torch.float64, torch.bfloat16, torch.float16),
    "cuda": (torch.float32, torch.float16, torch.bfloat16),
}
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_COMPLEX = (torch.complex64, torch.complex128)


class Change(NamedTuple):
    """One way to differ from an example. `key` says what changes: lengths, inputs, or one input."""

    kind: Literal["size", "dtype", "layout", "values"]
    key: Any
    to: Any


def dtypes_like(dtype: torch.dtype, device: str) -> Sequence[torch.dtype]:
    return next((kind for kind in (_FLOATS[device], _INTEGERS, _COMPLEX) if dtype in kind), None) or (
        _FLOATS[device] if dtype == torch.float64 else (dtype,)
    )


@dataclass(frozen=True)
class Variations:
    """The changes that an example allows, and the cases that they lead to."""

    example: Case

    def _present(self) -> list[tuple[int, torch.Tensor]]:
        return [(index, x) for index, x in enumerate(self.example.inputs) if x is not None]

    def lengths(self) -> list[int]:
        """The lengths that may vary. Dims of length 1 stay, since they are what broadcasts."""
        kept = self.example.hints.keep_values
        if any(index in kept and not is_inexact(x) for index, x in self._present()):
            return []  # they may be indices into any dim, which an unchecked kernel would then overrun
        frozen = {n for index, x in self._present() if index in kept for n in x.shape}
        return sorted({n for x in self.example.tensors for n in x.shape if n > 1} - frozen)

    def draw(self, choices: Choices) -> list[Change]:
        changes, lengths, device = [], self.lengths(), self.example.device
        for length in lengths:
            # "Unchanged" comes late, so that shrinking makes tensors smaller than the example's.
            to = choices.pick((*_LENGTHS, *[length] * 4))
            # A dim such as heads * width has to follow its factor.
            multiples = [n for n in lengths if n > length and n % length == 0]
            followers = multiples if multiples and choices.one_in(3) else []
            if to != length:
                changes.append(Change("size", (length, *followers), to))
        for dtype in dict.fromkeys(x.dtype for x in self.example.tensors):
            group = tuple(index for index, x in self._present() if x.dtype == dtype)
            if (other := choices.pick((dtype, dtype, *dtypes_like(dtype, device)))) != dtype:
                changes.append(Change("dtype", group, other))
            if len(group) > 1 and choices.one_in(6):
                changes.append(
                    Change("dtype", (choices.pick(group),), choices.pick(dtypes_like(dtype, device)))
                )
        for index, x in self._present():
            if x.ndim and index not in self.example.hints.keep_layouts and choices.one_in(2):
                layouts = [
                    n for n in LAYOUTS if n != "broadcast" or index not in self.example.hints.keep_values
                ]
                changes.append(Change("layout", index, (choices.pick(layouts), choices.below(x.ndim))))
        if (mode := choices.pick((*_VALUES, "resampled", "wide", None))) is not None:
            changes.append(Change("values", None, mode))
        return changes

    def in_dtype(self, dtype: torch.dtype) -> Case:
        """The example with its floats in another dtype."""
        floats = tuple(index for index, x in self._present() if x.is_floating_point())
        return self.apply([Change("dtype", floats, dtype)], self.example.seed)

    def apply(self, changes: Sequence[Change], seed: int) -> Case:
        sizes: dict[int, int] = {}
        for change in changes:
            if change.kind == "size":
                for length in change.key:
                    sizes.setdefault(length, length // change.key[0] * change.to)
        if any(math.prod(sizes.get(n, n) for n in x.shape) > _MAX_ELEMENTS for x in self.example.tensors):
            sizes = {old: min(old, new) for old, new in sizes.items()}
        dtypes = {index: c.to for c in changes if c.kind == "dtype" for index in c.key}
        layouts = {c.key: c.to for c in changes if c.kind == "layout"}
        mode = next((c.to for c in changes if c.kind == "values"), None)
        generator = torch.Generator().manual_seed(seed)
        inputs = list(self.example.inputs)
        for index, x in self._present():
            shape, values = tuple(sizes.get(n, n) for n in x.shape), x
            if index not in self.example.hints.keep_values and (mode or shape != x.shape):
                values = self._values(x, shape, mode or "resampled", sizes, generator)
            values = values.to(dtypes.get(index, x.dtype))
            if index in layouts:
                inputs[index] = rearranged(values, *layouts[index])
            elif values is not x:
                inputs[index] = laid_out_like(values, x, "cpu")
        return replace(self.example, inputs=inputs, seed=seed)

    def _values(
        self,
        x: torch.Tensor,
        shape: Sequence[int],
        mode: str,
        sizes: dict[int, int],
        generator: torch.Generator,
    ) -> torch.Tensor:
        def integers(low: int, high: int) -> torch.Tensor:
            return torch.randint(low, high + 1, shape, generator=generator)

        if x.dtype == torch.bool:
            return integers(0, 1 if mode == "small" else 3) > 0
        if mode == "resampled" and x.numel():  # this keeps to the example's domain, whatever that is
            pool = x.flatten()[integers(0, x.numel() - 1).flatten()].reshape(shape)
            bound = None if is_inexact(x) else self._indexed_length(x)
            return pool if bound not in sizes else pool.long().fmod(max(sizes[bound or 0], 1))
        if not is_inexact(x):
            return integers(*self._integer_range(x, mode, sizes))
        if mode == "small" or (mode == "extreme" and x.is_complex()):
            return integers(-3, 4) + (integers(-3, 3) * 1j if x.is_complex() else 0)
        wide = torch.complex128 if x.is_complex() else torch.float64
        values = torch.randn(shape, generator=generator, dtype=wide) * 2
        if mode != "extreme" or self.example.hints.finite:
            return values
        # Not always all of them, since a NaN would hide what an infinity does.
        count = int(torch.randint(3, 6, (), generator=generator))
        odd = torch.tensor([0.0, -0.0, -math.inf, math.inf, math.nan], dtype=wide)
        return torch.where(integers(0, 3) == 0, odd[integers(0, count - 1)], values)

    def _indexed_length(self, x: torch.Tensor) -> int | None:
        """If `x` holds indices, the likeliest length for them to index: the least that fits them all."""
        needed = max(int(x.max()) + 1, -int(x.min())) if x.numel() else 0
        return min(
            (n for y in self.example.tensors if y is not x for n in y.shape if n >= needed), default=None
        )

    def _integer_range(self, x: torch.Tensor, mode: str, sizes: dict[int, int]) -> tuple[int, int]:
        low, high = (int(x.min()), int(x.max())) if x.numel() else (0, 1)
        if (bound := self._indexed_length(x)) is not None:
            length = max(sizes.get(bound, bound), 1)
            return {"extreme": (-length, length), "wide": (-length, length - 1)}.get(mode, (0, length - 1))
        return {"small": (-3, 4), "extreme": (-100, 100)}.get(mode, (low, min(high, 2**62)))
